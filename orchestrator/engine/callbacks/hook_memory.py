"""Keep what hooks remember between evaluations in the run's checkpoints, without its secrets."""

import copy
import types
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from orchestrator.credentials import detection
from orchestrator.engine.callbacks.base import Record
from orchestrator.engine.progress import Progress
from orchestrator.engine.python_state.changes import PythonState
from orchestrator.errors import refuse_newer_format
from orchestrator.store.tracking import tags
from orchestrator.tasks.base import Task
from orchestrator.terminal import listed, warn

FORMAT = 1

# Keys among a checkpoint's callback states.
HOOK_OBJECTS = "hook_objects"
HOOK_GENERATORS = "hook_generators"  # the states of the global generators that the hooks have drawn from
_RESTARTED_AT = "hooks_restarted_at"  # the step of a checkpoint that lacked both, though hooks had run

_STATE = "'s state"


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
            roots[f"hooks[{index}]{_STATE}"] = self._secret_entries[index]
        skipped = [*task.models.values(), *task.optimizers.values(), *variables]
        self._objects = PythonState(roots, skipped, stores_unchanged_attributes=False)

    def save(self, progress: Progress) -> list[str]:
        """Write it all into `progress`, and return the names of what a checkpoint cannot hold."""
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
        """Go back to what `progress` holds, and return the names of what could not be restored."""
        lost = []
        if stored := progress.callback_states.get(HOOK_OBJECTS):
            refuse_newer_format("The stored state of the hooks", stored["format"], FORMAT)
            lost = self._objects.restore(stored)
        for index, plain in enumerate(progress.hook_states[: len(self.states)]):
            self.states[index] = copy.deepcopy(plain) | vars(self._secret_entries[index])
        return lost


def tag_if_restarted(progress: Progress, record: Record) -> None:
    """Tag a run whose hooks started afresh on a resume, once they show that they had something to lose.

    Call it after `HookMemory.save`.
    """
    states = progress.callback_states
    if _RESTARTED_AT not in states:
        return
    stored = states[HOOK_OBJECTS]
    # `Evaluation.state` was in that checkpoint.
    lacking = [
        path.removesuffix(":") for path in [*stored["contents"], *stored["lost"]] if _STATE not in path
    ]
    if HOOK_GENERATORS in states:
        lacking.insert(0, "the random generators that the hooks draw from")
    if lacking:
        reason = f"the checkpoint of an earlier release lacks {listed(list(dict.fromkeys(lacking)), 3)}"
        warn(f"the run goes on, but is no longer bit-exact: {reason}.")
        record.set_tags({tags.NOT_BIT_EXACT: f"from step {states.pop(_RESTARTED_AT)}: {reason}"})


def _holds_secret(name: str, value: Any, masked: Callable[[str, str], str]) -> bool:
    if isinstance(value, str):
        return masked(name, value) != value
    if isinstance(value, list):
        return any(_holds_secret(name, each, masked) for each in value)
    if isinstance(value, dict):
        has_secret_key = _holds_secret("", list(value), masked)
        return has_secret_key or any(_holds_secret(key, each, masked) for key, each in value.items())
    return False
