"""The Ray actor of every worker but the chief. It reads its rows and runs the chief's traced functions.

It builds no model and decides nothing, so no callback, hook or line of a script runs twice.
"""

import contextlib
import gc
import os
import pickle
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from orchestrator.config.placement import DeviceSettings
from orchestrator.config.user_code import code_root, import_object
from orchestrator.engine.workers.network import free_port, join_workers
from orchestrator.errors import OrchestratorError
from orchestrator.runtime.devices import runtime
from orchestrator.runtime.devices.discovery import NO_GPU_MASK
from orchestrator.runtime.devices.quiet import import_tensorflow
from orchestrator.runtime.devices.session import accept_assignment, use_device
from orchestrator.runtime.stacks import from_users_code

if TYPE_CHECKING:
    from orchestrator.engine.workers.portable import PortableFunction

# Reading and answering go on while a step runs.
THREADS = {"input": 1, "health": 1}
_KEPT_SHARES = 4  # of each reader


@dataclass(frozen=True)
class Failure:
    """An error, as the chief raises it again. `code` is TensorFlow's, for an error in a graph."""

    message: str
    code: int | None = None
    kind: type[OrchestratorError] | None = None


@dataclass(frozen=True)
class Surroundings:
    """What a follower takes over from the chief. `names` are the user's objects that reading may need."""

    folder: Path
    code: Path
    names: Sequence[str]
    variables: Mapping[str, str]


class Follower:
    def __init__(self, rank: int, workers: int) -> None:
        self._rank, self._workers = rank, workers
        self._stack = contextlib.ExitStack()
        self.forget()

    def warm_up(self, surroundings: Surroundings) -> tuple[str, int]:
        """Import TensorFlow. Returns this worker's host, and a port for it."""
        import ray

        gc.set_threshold(50_000)
        os.environ.update(surroundings.variables)
        with contextlib.suppress(OSError):
            os.chdir(surroundings.folder)
        if surroundings.code.is_dir():
            self._stack.enter_context(code_root(surroundings.code))
        self._names = surroundings.names
        gpus = [str(gpu) for gpu in ray.get_gpu_ids()]
        os.environ.update({} if gpus else NO_GPU_MASK)
        accept_assignment(gpus)
        self._tf = import_tensorflow()
        return ray.util.get_node_ip_address(), free_port()

    def join(
        self, device: DeviceSettings, threads: int, addresses: Sequence[tuple[str, int]]
    ) -> str | Failure:
        """Start TensorFlow as the chief has. Returns what this worker computes on."""

        def start() -> str:
            cards = self._stack.enter_context(use_device(replace(device, threads=threads))).cards
            join_workers(addresses, self._rank)
            return runtime.hardware(cards)

        return self._attempt(start)

    def sees(self, file: Path, size: int) -> bool:
        return file.is_file() and file.stat().st_size == size

    def keep_reader(self, key: int, parts: tuple[bytes, list[np.ndarray]]) -> Failure | None:
        def keep() -> None:
            for name in self._names:
                import_object(name)
            self._readers[key], self._shares[key] = pickle.loads(parts[0], buffers=parts[1]), OrderedDict()

        return self._attempt(keep)

    def read(self, key: int, ticket: int, request: Any) -> bool | Failure:
        """Whether this worker has a share."""

        def read() -> bool:
            shares = self._shares[key]
            shares[ticket] = self._readers[key].read(request, self._rank, self._workers)
            if len(shares) > _KEPT_SHARES:
                shares.popitem(last=False)
            return shares[ticket] is not None

        return self._attempt(read)

    def assign(self, values: Mapping[int, np.ndarray]) -> Failure | None:
        def assign() -> None:
            for key, value in values.items():
                copy = np.array(value)  # out of Ray's store, which is read-only
                if key in self._variables:
                    self._variables[key].assign(copy)
                else:
                    self._variables[key] = self._tf.Variable(copy)

        return self._attempt(assign)

    def keep_function(self, function: "PortableFunction") -> Failure | None:
        return self._attempt(
            lambda: self._functions.update({function.name: function.loaded(self._variables)})
        )

    def call(self, name: str, ticket: int, arguments: Sequence[np.ndarray]) -> list[np.ndarray] | Failure:
        share = next(shares[ticket] for shares in list(self._shares.values()) if ticket in shares)
        return self._attempt(lambda: self._functions[name](self._tf.nest.flatten((share, *arguments))))

    def forget(self) -> None:
        self._readers: dict[int, Any] = {}
        self._shares: dict[int, OrderedDict[int, Any]] = {}
        self._variables: dict[int, Any] = {}
        self._functions: dict[str, Callable] = {}

    def ping(self) -> None:
        """Only a process that is neither dead nor frozen answers."""

    def _attempt(self, work: Callable[[], Any]) -> Any:
        try:
            return work()
        except self._tf.errors.OpError as error:
            return Failure(error.message, code=error.error_code)
        except OrchestratorError as error:
            return Failure(str(error), kind=type(error))
        except Exception as error:
            return Failure(from_users_code(error))
