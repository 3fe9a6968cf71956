"""A run's checkpoints: written in the background, thinned out, and chosen from."""

import contextlib
import re
import time
from collections.abc import Callable, Collection
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from orchestrator.errors import UserError
from orchestrator.files import read_versioned, write_versioned
from orchestrator.store.checkpoints.file import (
    FROZEN_FILES,
    Checkpoint,
    DamagedCheckpoint,
    frozen_file_of,
    read_checkpoint,
    write_checkpoint,
    write_frozen,
)
from orchestrator.terminal import warn

FOLDER = "checkpoints"
INDEX = f"{FOLDER}/index.json"
INDEX_FORMAT = 1
FITS = "fits"  # in a script's run, `fits/N/` has the checkpoints of call N of `fit`


def file_name(step: int) -> str:
    """Return a checkpoint's path, relative to the run's files."""
    return f"{FOLDER}/step-{step:09d}.npz"


class Checkpoints:
    """Keeps the newest `keep` checkpoints, and those that they name as best. One save runs at a time."""

    def __init__(self, files: Path, keep: int, before_writing: Callable[[], None] = lambda: None) -> None:
        self._files = files
        self._keep = keep
        self._before_writing = before_writing
        self.write_s = 0.0  # what the last save took
        self._best_of: dict[int, int | None] = {}
        self._unwritten_best: Checkpoint | None = None
        self._frozen_on_disk: str | None = None
        self._writer = ThreadPoolExecutor(1, "orchestrator-saver")
        self._writing: Future[None] | None = None
        with contextlib.suppress(FileNotFoundError, ValueError):
            for entry in read_versioned(files / INDEX, INDEX_FORMAT)["kept"]:
                self._best_of[entry["step"]] = entry["best"]

    @property
    def has_unwritten_best(self) -> bool:
        return self._unwritten_best is not None

    def path(self, step: int) -> Path:
        return self._files / file_name(step)

    def adopt(self, checkpoint: Checkpoint) -> None:
        """Continue from this checkpoint. A kill may have come between writing it and writing the index."""
        self._best_of[checkpoint.step] = checkpoint.progress["best_step"]
        kept = [step for step in self._steps_on_disk() if step <= checkpoint.step]
        self._write_index(checkpoint.step, kept)

    def newest(self) -> Checkpoint | None:
        """Return the newest undamaged checkpoint whose best is undamaged too."""
        without_best = None
        for step in reversed(self._steps_on_disk()):
            try:
                checkpoint = read_checkpoint(self.path(step))
            except DamagedCheckpoint as damage:
                warn(f"the checkpoint {damage}; falling back to the one before it.")
                continue
            best = checkpoint.progress["best_step"]
            self._best_of[step] = best
            try:
                if best not in (None, step):
                    read_checkpoint(self.path(best), kinds=())
                return checkpoint
            except DamagedCheckpoint as damage:
                if without_best is None:
                    warn(f"the best checkpoint {damage}; looking for one from before it.")
                    without_best = checkpoint
        if without_best:
            warn("there is none, so the best weights are chosen anew from here on.")
            without_best.progress.update(best_step=None, best_scores={})
        return without_best

    def hold_best(self, checkpoint: Checkpoint) -> None:
        """Keep it for the next save. A quick run improves more often than it should write."""
        self._unwritten_best = checkpoint

    def save(self, checkpoint: Checkpoint) -> None:
        self.wait()
        pending = [checkpoint]
        best = self._unwritten_best
        if best and best.step != checkpoint.step:
            # The best goes first: no checkpoint on disk may refer to one that is not there.
            pending.insert(0, best)
        self._unwritten_best = None
        self._writing = self._writer.submit(self._write, pending)

    def raise_if_failed(self) -> None:
        if self._writing and self._writing.done():
            self.wait()

    def wait(self) -> None:
        writing = self._writing
        self._writing = None
        if writing:
            writing.result()

    def close(self) -> None:
        self._writer.shutdown()

    def _write(self, pending: list[Checkpoint]) -> None:
        started = time.monotonic()
        self._before_writing()
        for checkpoint in pending:
            if checkpoint.frozen and checkpoint.frozen.file_name != self._frozen_on_disk:
                write_frozen(self._files / FOLDER, checkpoint.frozen)
                self._frozen_on_disk = checkpoint.frozen.file_name
            write_checkpoint(self.path(checkpoint.step), checkpoint)
            self._best_of[checkpoint.step] = checkpoint.progress["best_step"]
        last = pending[-1].step
        on_disk = self._steps_on_disk()
        # Later steps are on disk only if this run fell back to an older checkpoint.
        newest = [step for step in on_disk if step <= last][-self._keep :]
        wanted = {*newest, *map(self._best_of.get, newest)}
        kept = [step for step in on_disk if step in wanted]
        self._write_index(last, kept)
        for step in set(on_disk) - set(kept):
            # Windows cannot remove a file that is being read. The next save tries again.
            with contextlib.suppress(PermissionError):
                self.path(step).unlink()
        self._remove_unused_frozen(kept)
        self.write_s = time.monotonic() - started

    def _remove_unused_frozen(self, kept: list[int]) -> None:
        if files := list((self._files / FOLDER).glob(FROZEN_FILES)):
            used = {self._frozen_on_disk, *(frozen_file_of(self.path(step)) for step in kept)}
            for file in files:
                if file.name not in used:
                    file.unlink()

    def _write_index(self, last: int, kept: list[int]) -> None:
        entries = [{"step": step, "best": self._best_of.get(step)} for step in kept]
        write_versioned(
            self._files / INDEX, INDEX_FORMAT, {"last": last, "best": self._best_of[last], "kept": entries}
        )

    def _steps_on_disk(self) -> list[int]:
        names = (re.fullmatch(r"step-(\d+)\.npz", path.name) for path in (self._files / FOLDER).glob("*"))
        return sorted(int(match[1]) for match in names if match)


def load_choice(
    fetch: Callable[[str], Path], choice: str, kinds: Collection[str] = ("model", "other")
) -> Checkpoint:
    """Read `best`, `last` or a step. Without validation the best is the last.

    `fetch` gives a local path for a file of the run, or raises FileNotFoundError.
    """
    if choice not in ("best", "last") and not choice.isdecimal():
        raise UserError(f"--checkpoint {choice} is not possible: it must be best, last or a step.")
    try:
        index = read_versioned(fetch(INDEX), INDEX_FORMAT)
    except FileNotFoundError:
        raise UserError("The run has no checkpoint yet. Let it train for longer, or resume it.") from None
    kept = [entry["step"] for entry in index["kept"]]
    if choice.isdecimal():
        candidates = [int(choice)]
    elif choice == "best" and index["best"] is not None:
        candidates = [index["best"]]
    else:
        candidates = kept[::-1]
    problem = ""
    for step in candidates:
        if problem:
            warn(f"{problem}; falling back to step {step}.")
        try:
            return read_checkpoint(fetch(file_name(step)), kinds, lambda name: fetch(f"{FOLDER}/{name}"))
        except FileNotFoundError:
            problem = f"the run has no checkpoint of step {step}"
        except DamagedCheckpoint as damage:
            problem = f"the checkpoint {damage}"
    raise UserError(
        f"Cannot load: {problem}.\nPass --checkpoint with one of the steps {', '.join(map(str, kept))}."
    )
