"""Settings under `data.`"""

from dataclasses import dataclass

from orchestrator.config.checks import path_field, require, require_at_least, require_choice


@dataclass
class DataSettings:
    source: str | None = None
    path: str | None = path_field()
    validation_path: str | None = path_field()
    test_path: str | None = path_field()
    validation_fraction: float = 0.1
    inputs: list[str] | None = None
    target: str | None = None
    target_kind: str = "class"
    group: str | None = None
    columns: list[str] | None = None
    negatives: int = 0
    limit: int | None = None
    image_size: int | None = None
    on_bad_row: str = "stop"
    cache_dir: str | None = path_field()
    batch_transform: str | None = None

    def __post_init__(self) -> None:
        fraction = self.validation_fraction
        require(0 <= fraction < 1, "data.validation_fraction", fraction, "at least 0 and under 1")
        require_choice("data.target_kind", self.target_kind, ("class", "number", "text", "none"))
        require_choice("data.on_bad_row", self.on_bad_row, ("stop", "skip"))
        require_at_least("data.negatives", self.negatives, 0)
        require_at_least("data.limit", self.limit, 1)
        require_at_least("data.image_size", self.image_size, 1)
