"""Keep what hooks remember between evaluations in the run's checkpoints, without its secrets."""

import copy
import types
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from orchestrator.credentials import detection
from orchestrator.engine.progress import Progress
from orchestrator.engine.python_state.changes import PythonState
from orchestrator.errors import refuse_newer_format
from orchestrator.tasks.base import Task

HOOK_OBJECTS = "hook_objects"  # the key among a checkpoint's callback states
FORMAT = 1


class HookMemory:
    """Watches the hooks' attributes, closures and globals, and holds each hook's `Evaluation.state`.

    Args:
        variables: Those that a checkpoint holds already.
    """

    def __init__(self, hooks: Sequence[Callable[..., None]], task: Task, variables: Iterable[Any]) -> None:
        self.states: list[dict[str, Any]] = [{} for _ in hooks]
        # An entry of a state that holds a secret is stored as an attribute is: as where to find it again.
        self._secret_entries = [types.SimpleNamespace() for _ in hooks]
        roots: dict[str, Any] = {"task": task}
        for index, hook in enumerate(hooks):
            roots[f"hooks[{index}]"] = hook
            roots[f"hooks[{index}]'s state"] = self._secret_entries[index]
        skipped = [*task.models.values(), *task.optimizers.values(), *variables]
        self._objects = PythonState(roots, skipped, stores_unchanged_attributes=False)

    def save(self, progress: Progress) -> list[str]:
        """Write it all into `progress`. Returns the names of what a checkpoint cannot hold."""
        masked = detection.masker()
        lost = []
        progress.hook_states = []
        for index, state in enumerate(self.states):
            plain = {}
            secret = vars(self._secret_entries[index])
            secret.clear()
            for key, value in state.items():
                if _holds_secret("", key, masked):
                    lost.append(f"a secret key of hooks[{index}]'s state")
                elif _holds_secret(key, value, masked):
                    secret[key] = value
                else:
                    plain[key] = value
            progress.hook_states.append(copy.deepcopy(plain))
        changes = self._objects.changes()
        changes["lost"] += lost
        progress.callback_states[HOOK_OBJECTS] = {"format": FORMAT, **changes}
        return list(changes["lost"])

    def restore(self, progress: Progress) -> list[str]:
        """Go back to what `progress` holds. Returns the names of what could not be restored."""
        lost = []
        if stored := progress.callback_states.get(HOOK_OBJECTS):
            refuse_newer_format("The stored state of the hooks", stored["format"], FORMAT)
            lost = self._objects.restore(stored)
        for index, plain in enumerate(progress.hook_states[: len(self.states)]):
            self.states[index] = copy.deepcopy(plain) | vars(self._secret_entries[index])
        return lost


def _holds_secret(name: str, value: Any, masked: Callable[[str, str], str]) -> bool:
    if isinstance(value, str):
        return masked(name, value) != value
    if isinstance(value, list):
        return any(_holds_secret(name, each, masked) for each in value)
    if isinstance(value, dict):
        has_secret_key = _holds_secret("", list(value), masked)
        return has_secret_key or any(_holds_secret(key, each, masked) for key, each in value.items())
    return False
