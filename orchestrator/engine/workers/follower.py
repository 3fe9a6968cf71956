"""The Ray actor of every worker but the chief. It reads its rows and runs the chief's traced functions.

It builds no model and decides nothing, so no callback, hook or line of a script runs twice.
"""

import contextlib
import functools
import gc
import os
import pickle
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from orchestrator.config.placement import DeviceSettings
from orchestrator.config.user_code import code_root, import_object
from orchestrator.engine.workers.network import free_port, join_workers
from orchestrator.errors import OrchestratorError
from orchestrator.runtime.devices import runtime
from orchestrator.runtime.devices.device import use_device
from orchestrator.runtime.devices.discovery import NO_GPU_MASK
from orchestrator.runtime.devices.process_state import state
from orchestrator.runtime.devices.quiet import import_tensorflow
from orchestrator.runtime.stacks import format_user_traceback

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
class WorkerEnv:
    """What a follower takes over from the chief. `names` are the user's objects that reading may need."""

    folder: Path
    code: Path
    names: Sequence[str]
    variables: Mapping[str, str]


def own_gpu_ids() -> list[str]:
    """Return the GPUs that Ray has given this task or actor."""
    import ray

    return [str(gpu) for gpu in ray.get_gpu_ids()]


def _reporting_failure(method: Callable) -> Callable:
    """Make a method return its error as a `Failure`."""

    @functools.wraps(method)
    def attempt(*arguments: Any, **named: Any) -> Any:
        try:
            return method(*arguments, **named)
        except import_tensorflow().errors.OpError as error:
            return Failure(error.message, code=error.error_code)
        except OrchestratorError as error:
            return Failure(str(error), kind=type(error))
        except Exception as error:
            return Failure(format_user_traceback(error))

    return attempt


class Follower:
    def __init__(self, rank: int, workers: int) -> None:
        self._rank = rank
        self._workers = workers
        self._stack = contextlib.ExitStack()
        self.forget()

    def warm_up(self, env: WorkerEnv) -> tuple[str, int]:
        """Import TensorFlow, and return this worker's host and a port for it."""
        import ray

        gc.set_threshold(50_000)
        os.environ.update(env.variables)
        with contextlib.suppress(OSError):
            os.chdir(env.folder)
        if env.code.is_dir():
            self._stack.enter_context(code_root(env.code))
        self._names = env.names
        state.assign_gpus(own_gpu_ids())
        if not state.assigned:
            os.environ.update(NO_GPU_MASK)
        self._tf = import_tensorflow()
        return ray.util.get_node_ip_address(), free_port()

    @_reporting_failure
    def join(self, device: DeviceSettings, addresses: Sequence[tuple[str, int]]) -> str:
        """Start TensorFlow as the chief has, and return what this worker computes on."""
        cards = self._stack.enter_context(use_device(device)).cards
        join_workers(addresses, self._rank)
        return runtime.hardware(cards)

    def sees(self, file: Path, size: int) -> bool:
        return file.is_file() and file.stat().st_size == size

    @_reporting_failure
    def keep_reader(self, key: int, parts: tuple[bytes, list[np.ndarray]]) -> None:
        for name in self._names:
            import_object(name)
        self._readers[key] = pickle.loads(parts[0], buffers=parts[1])
        self._shares[key] = {}

    @_reporting_failure
    def read(self, key: int, ticket: int, request: Any) -> bool:
        """Read this worker's share, and return whether it has one."""
        shares = self._shares[key]
        shares[ticket] = self._readers[key].read(request, self._rank, self._workers)
        if len(shares) > _KEPT_SHARES:
            del shares[next(iter(shares))]
        return shares[ticket] is not None

    @_reporting_failure
    def assign(self, values: Mapping[int, np.ndarray]) -> None:
        for key, value in values.items():
            copy = np.array(value)  # out of Ray's store, which is read-only
            if key in self._variables:
                self._variables[key].assign(copy)
            else:
                self._variables[key] = self._tf.Variable(copy)

    @_reporting_failure
    def keep_function(self, function: "PortableFunction") -> None:
        self._functions[function.name] = function.loaded(self._variables)

    @_reporting_failure
    def call(self, name: str, ticket: int, arguments: Sequence[np.ndarray]) -> list[np.ndarray]:
        share = next(shares[ticket] for shares in list(self._shares.values()) if ticket in shares)
        return self._functions[name](self._tf.nest.flatten((share, *arguments)))

    def forget(self) -> None:
        self._readers: dict[int, Any] = {}
        self._shares: dict[int, dict[int, Any]] = {}
        self._variables: dict[int, Any] = {}
        self._functions: dict[str, Callable] = {}

    def ping(self) -> None:
        """Answer, which only a process that is neither dead nor frozen can."""
