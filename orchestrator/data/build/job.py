"""What the passes of one build share, and its workers: this process while that is quick, and else Ray."""

import importlib
import json
import statistics
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa

from orchestrator.config.data import DataSettings
from orchestrator.config.user_code import code_root, user_modules, user_root
from orchestrator.data.progress import ProgressBar
from orchestrator.data.read.sources.watch import Seen
from orchestrator.data.read.tables.pieces import BadRow, Chunk, CountedPiece, Findings, ReadOptions
from orchestrator.errors import OrchestratorError, UserError
from orchestrator.runtime.cluster import ray_job
from orchestrator.runtime.devices.budget import usable_cores

Result = TypeVar("Result")
# A row's role: the index of its split, or why it is in none.
TRAIN, VALIDATION, TEST, SET_ASIDE, BEYOND_LIMIT = range(5)
# Ray takes a few seconds to start. Work that one core finishes in about twice that gains nothing from it.
SECONDS_WORTH_RAY = 6.0
SECONDS_OF_IMPORTS = 1.5
MOST_BYTES_IN_FLIGHT = 160_000_000


class Workers(ExitStack):
    """The processes that run a build's passes.

    `count` of 1 stays in this process, and more always uses Ray, as a cluster's `address` does.
    """

    def __init__(self, count: int | None, address: str | None, user_code: Sequence[str]) -> None:
        super().__init__()
        self._count = count or usable_cores()
        self._address = address
        self._always = bool(address or (count and count > 1))
        self._user_code = user_code
        self._ray: Any = None
        self._is_on_ray = False
        self._starting = threading.RLock()
        self._is_abandoned = False

    def start_if_asked(self, cache_dir: Path, inputs: Iterable[Path]) -> None:
        if self._always:
            self.start()
        if self._address:
            from orchestrator.runtime.cluster.remote import require_shared_storage

            require_shared_storage(self._ray, [cache_dir], inputs)

    def start(self) -> None:
        """Send all further calls to Ray."""
        with self._starting:
            self._connect()
            self._is_on_ray = self._ray is not None

    def start_during(self, work: Callable[[], Result]) -> Result:
        """Run `work` in this process while Ray starts, unless it turns out long enough to wait for Ray."""
        with ThreadPoolExecutor(1) as pool:
            try:
                # Ray is started by this thread, because its processes end with the thread that made them.
                with self._starting:
                    done = pool.submit(work)
                    self._connect()
                result = done.result()
            except BaseException:
                self._is_abandoned = True
                raise
        self.start()
        return result

    def _connect(self) -> None:
        if self._ray is None and (self._count > 1 or self._address):
            from orchestrator.runtime.cluster.connection import connect

            modules = user_modules(self._user_code)
            # Other nodes of a Slurm job may not see the data: it is often copied to this one's disk.
            connection = connect(self._address, cores=self._count, modules=modules, stays_here=True)
            self._ray = self.enter_context(connection)
            options: dict[str, Any] = {"num_cpus": 1}
            if not self._address:
                options = ray_job.task_options(self._ray, self._count)
            self._task = self._ray.remote(**options)(_call)
            for _ in range(self._count):
                self._task.remote(_import_passes, (), None)

    def map(
        self,
        function: Callable[..., Result],
        calls: Iterable[tuple[Any, ...]],
        expected: int,
        bytes_each: int = 1,
    ) -> Iterator[Result]:
        """Yield the results in the order of the calls, of which there are about `expected`."""
        calls = map(self._unless_abandoned, calls)
        # Our own work is all CPU, and a busy machine has no cores to spare. The user's may wait on others.
        clock = time.monotonic if self._user_code else time.thread_time
        times: list[float] = []
        while not self._is_on_ray:
            started = clock()
            arguments = next(calls, None)
            if arguments is None:
                return
            result = function(*arguments)
            times.append(clock() - started)
            yield result
            # The first call also pays for imports, so it counts only for what no import takes.
            each = statistics.fmean(times[1:] or [times[0] - SECONDS_OF_IMPORTS])
            if each * (expected - len(times)) > SECONDS_WORTH_RAY:
                self.start()
        yield from self._map_on_ray(function, calls, MOST_BYTES_IN_FLIGHT // bytes_each)

    def _unless_abandoned(self, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        """Stop the passes in another thread too, since Ctrl-C reaches only the main one."""
        if self._is_abandoned:
            raise KeyboardInterrupt
        return arguments

    def _map_on_ray(
        self, function: Callable[..., Result], calls: Iterator[tuple[Any, ...]], most: int
    ) -> Iterator[Result]:
        # A cluster's workers get the user's modules shipped into their own working folder.
        root = None if self._address else user_root()
        window = min(most, max(8, 4 * int(self._ray.cluster_resources().get("CPU", 1))))
        pending: deque[Any] = deque()
        try:
            for arguments in calls:
                pending.append(self._task.remote(function, arguments, root))
                if len(pending) >= window:
                    yield self._result(pending.popleft())
            while pending:
                yield self._result(pending.popleft())
        finally:
            if self._ray.is_initialized():
                for task in pending:
                    self._ray.cancel(task)

    def _result(self, task: Any) -> Any:
        try:
            return self._ray.get(task)
        except self._ray.exceptions.RayTaskError as error:
            if isinstance(error.cause, OrchestratorError | OSError):
                raise error.cause from error
            raise


def _import_passes() -> None:
    """Get a worker ready while the driver is still busy. Arrow imports pandas on its first array."""
    importlib.import_module("orchestrator.data.build.passes")
    pa.array([])


def _call(function: Callable[..., Result], arguments: tuple[Any, ...], root: Path | None) -> Result:
    pa.set_cpu_count(1)
    with code_root(root or Path.cwd()):
        return function(*arguments)


@dataclass
class BuildJob:
    """The state of one build.

    `roles` has one entry for each row of the pieces: its split, or why it is in none.
    """

    settings: DataSettings
    folder: Path
    workers: Workers
    options: ReadOptions
    pieces: list[CountedPiece] = field(default_factory=list)
    roles: np.ndarray = field(default_factory=lambda: np.zeros(0, np.uint8))
    drew_validation: bool = False
    seen_by_step: Seen = field(default_factory=Seen)
    rows_read: int = 0
    set_aside: int = 0
    first_bad_row: str = ""
    findings: Findings = field(default_factory=Findings)

    @property
    def remarks(self) -> list[str]:
        return self.findings.remarks

    @property
    def warnings(self) -> list[str]:
        return self.findings.warnings

    @property
    def work(self) -> Path:
        return self.folder / "work"

    @property
    def bad_rows_file(self) -> Path:
        return self.work / "set-aside"

    def pieces_with(self, values: np.ndarray) -> list[tuple[CountedPiece, np.ndarray]]:
        """Pair each piece with its stretch of `values`, which has an entry for each row."""
        starts = np.cumsum([piece.rows for piece in self.pieces])[:-1]
        return list(zip(self.pieces, np.split(values, starts), strict=True))

    def marked_pieces(self, marks: np.ndarray) -> list[tuple[CountedPiece, np.ndarray]]:
        """Return the pieces that hold a marked row, each with its stretch of the marks."""
        return [(piece, rows) for piece, rows in self.pieces_with(marks) if rows.any()]

    def run_on_rows(
        self, title: str, function: Callable[..., Result], marks: np.ndarray, *arguments: Any
    ) -> Iterator[Result]:
        """Run `function(piece, its marks, *arguments)` on each piece that holds a marked row."""
        return self.run(title, function, [(*marked, *arguments) for marked in self.marked_pieces(marks)])

    def require_training_rows(self, roles: np.ndarray) -> None:
        if not (roles == TRAIN).any():
            raise UserError(f"No row is left to train on. {self.first_bad_row}")

    def set_pieces(self, pieces: Sequence[CountedPiece], roles: Sequence[int]) -> None:
        """Give all rows of each piece its role. Empty pieces are left out."""
        self.pieces = [piece for piece in pieces if piece.rows]
        self.roles = np.repeat(np.array(roles, np.uint8), [piece.rows for piece in pieces])

    def run(
        self, title: str, function: Callable[..., Result], calls: Sequence[tuple[Any, ...]]
    ) -> Iterator[Result]:
        """Run one pass under a progress bar. The arguments of each call start with its piece."""
        with ProgressBar(title, sum(call[0].rows for call in calls)) as progress:
            for call, result in zip(calls, self.workers.map(function, calls, len(calls)), strict=True):
                progress.advance(call[0].rows)
                yield result

    def reject(self, rows: Sequence[BadRow]) -> None:
        if not rows:
            return
        self.first_bad_row = self.first_bad_row or str(rows[0])
        if self.settings.on_bad_row == "stop":
            raise UserError(
                f"{self.first_bad_row}\n"
                "Fix it, or pass data.on_bad_row=skip to set such rows aside in a file."
            )
        with self.bad_rows_file.open("a", encoding="utf-8") as file:
            file.writelines(json.dumps(asdict(row), ensure_ascii=False) + "\n" for row in rows)
        self.set_aside += len(rows)


def summed(parts: Iterable[dict[Any, Any]]) -> dict[Any, Any]:
    """Add up the values under each key, in the order of the parts."""
    totals: dict[Any, Any] = {}
    for part in parts:
        for key, value in part.items():
            if key in totals:
                totals[key] += value
            else:
                totals[key] = value
    return totals


def with_rows(chunks: Iterable[Chunk], values: np.ndarray) -> Iterator[tuple[Chunk, np.ndarray]]:
    """Pair each chunk with its stretch of `values`. Reading stops where they end."""
    start = 0
    for chunk in chunks:
        yield chunk, values[start : start + len(chunk)]
        start += len(chunk)
        if start >= len(values):
            return


def marked_chunks(piece: CountedPiece, marks: np.ndarray, columns: Sequence[str]) -> Iterator[Chunk]:
    """Read these columns of the marked rows."""
    for chunk, rows in with_rows(piece.chunks(columns), marks):
        if rows.any():
            yield chunk.where(rows)


def bad_rows(piece: CountedPiece, reasons: dict[int, str]) -> list[BadRow]:
    """Read the rows that have a reason again with every column, so that they are set aside whole."""
    if not reasons:
        return []
    found = []
    for chunk, numbers in with_rows(piece.chunks(), np.arange(piece.rows)):
        for row in np.flatnonzero(np.isin(numbers, list(reasons))).tolist():
            found.append(chunk.bad_row(row, reasons[numbers[row]]))
    return found
