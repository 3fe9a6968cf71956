"""Choose GPUs and claim them, so that commands started together on one machine take different ones.

A claim is a locked file, which the system frees however its process ends.
"""

import re
import tempfile
import uuid
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from orchestrator.errors import UserError
from orchestrator.runtime.devices.gpu import Gpu, listed_gpus
from orchestrator.terminal import note, warn

CLAIMS = Path(tempfile.gettempdir(), "orchestrator-gpu-claims")
WHOLE = 100


def candidates(gpus: Sequence[Gpu], select: str | None) -> list[Gpu]:
    """Return the GPUs that `device.select` names. Without it, integrated ones count only if all are."""
    if select is None or not gpus:
        return [gpu for gpu in gpus if not gpu.integrated] or list(gpus)
    wanted = [part.strip(" '\"") for part in select.strip("[]").split(",")]
    selected: dict[Gpu, None] = {}
    for part in wanted:
        # "4090" is part of a name, and "1" is not.
        if part.isdecimal() and len(part) <= 2:
            matches = [gpu for gpu in gpus if gpu.index == int(part)]
        else:
            matches = [gpu for gpu in gpus if part.casefold() in gpu.name.casefold()]
        if not matches:
            raise UserError(
                f"device.select={select}: no GPU matches {part}. There is {listed_gpus(gpus)}.\n"
                "Give indices or part of a name."
            )
        selected |= dict.fromkeys(matches)
    return list(selected)


@contextmanager
def claim(gpus: Sequence[Gpu], *, least: int, most: int, share: float = 1.0) -> Iterator[list[Gpu]]:
    """Claim `share` of up to `most` free GPUs. Busy ones are added only if fewer than `least` are free."""
    if not gpus or not most:
        yield []
        return
    percent = round(share * WHOLE)
    with ExitStack() as held:
        try:
            with suppress(FileExistsError):
                CLAIMS.mkdir()
                CLAIMS.chmod(0o777)  # all users of a machine share its GPUs
            with FileLock(CLAIMS / "choosing.lock", timeout=10, mode=0o666):
                chosen = _choose(gpus, _claimed_percent(), percent, least, most)
                for gpu in chosen:
                    path = CLAIMS / f"{_file_name(gpu)}.{percent}.{uuid.uuid4().hex}.claim"
                    held.callback(path.unlink, missing_ok=True)
                    held.enter_context(FileLock(path, mode=0o666, thread_local=False))
        except OSError as error:
            warn(f"could not claim a GPU in {CLAIMS} ({error}), so another run may choose the same one.")
            chosen = _choose(gpus, Counter(), percent, least, most)
        yield chosen


def _choose(gpus: Sequence[Gpu], claimed: Counter[str], percent: int, least: int, most: int) -> list[Gpu]:
    ranked = sorted(gpus, key=lambda gpu: (claimed[_file_name(gpu)], gpu.integrated, -(gpu.free_bytes or 0)))
    free = [gpu for gpu in ranked if claimed[_file_name(gpu)] + percent <= WHOLE]
    chosen = ranked[: max(least, min(most, len(free)))]
    if shared := chosen[len(free) :]:
        note(f"No other GPU is free, so {listed_gpus(shared)} is shared with another run.")
    return sorted(chosen, key=lambda gpu: gpu.index)


def _claimed_percent() -> Counter[str]:
    claimed: Counter[str] = Counter()
    for path in CLAIMS.glob("*.*.*.claim"):
        name, percent, *_ = path.name.split(".")
        try:
            with FileLock(path, timeout=0, mode=0o666):
                pass
        except Timeout:
            claimed[name] += int(percent)
        else:
            path.unlink(missing_ok=True)
    return claimed


def _file_name(gpu: Gpu) -> str:
    return re.sub(r"\W", "-", gpu.identity)
