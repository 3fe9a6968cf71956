"""The progress of a download from Hugging Face, shown as ours is: also in a log, where tqdm shows none."""

from typing import Any

from tqdm import tqdm

from orchestrator.data.progress import ProgressBar
from orchestrator.terminal import byte_size, note

_LEAST_BYTES_ANNOUNCED = 1_000_000


class DownloadBar(tqdm):
    def __init__(self, desc: str = "", total: int | None = None, initial: int = 0, **_style: Any) -> None:
        super().__init__(total=total, initial=initial, disable=True)
        title = f"Downloading {desc.rpartition('/')[2]}"
        if (total or 0) >= _LEAST_BYTES_ANNOUNCED:
            note(f"{title} ({byte_size(total or 0)}).")
        self._progress = ProgressBar(title, total, "bytes")
        self._progress.done = initial

    def update(self, n: float | None = 1) -> None:
        self._progress.advance(int(n or 0))

    def close(self) -> None:
        self._progress.__exit__()
