"""What a hook is given after each evaluation."""

import io
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from orchestrator.tasks.base import Task


@dataclass
class Evaluation:
    """`scores` holds `val/loss` and the like. `state` is the hook's own dict of JSON values: it is kept from
    call to call and checkpointed. What the hook logs is recorded when it returns."""

    step: int
    epoch: float
    scores: dict[str, float]
    task: "Task"
    state: dict[str, Any]
    is_last: bool = False
    numbers: dict[str, float] = field(default_factory=dict)
    files: dict[str, bytes] = field(default_factory=dict)
    stops: bool = False

    def log(self, name: str, value: float) -> None:
        self.numbers[name] = float(value)

    def log_text(self, name: str, text: str) -> None:
        """Stored as the artifact `<name>/step-<step>.txt`."""
        self.files[f"{name}/step-{self.step:09d}.txt"] = text.encode()

    def log_image(self, name: str, image: Any) -> None:
        """Bytes, or floats from 0 to 1, as [height, width] or [height, width, channels]. Stored as a PNG."""
        from PIL import Image

        pixels = np.asarray(image)
        if pixels.dtype.kind == "f":
            pixels = np.rint(np.clip(pixels, 0, 1) * 255)
        if pixels.shape[2:] == (1,):
            pixels = pixels[..., 0]
        content = io.BytesIO()
        Image.fromarray(pixels.astype(np.uint8)).save(content, "PNG")
        self.files[f"{name}/step-{self.step:09d}.png"] = content.getvalue()

    def stop(self) -> None:
        """Finish the run at this step, as early stopping does."""
        self.stops = True
