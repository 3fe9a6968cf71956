"""Call the user's hooks at each evaluation."""

import contextlib
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from orchestrator.compat import features
from orchestrator.compat.keras import layers_of, rate_variable
from orchestrator.engine.callbacks.base import Callback, Logs, Record
from orchestrator.engine.callbacks.hook_memory import HOOK_GENERATORS, HookMemory, tag_if_restarted
from orchestrator.engine.digests import digest_of
from orchestrator.engine.learning_rates import LearningRates
from orchestrator.engine.progress import Progress
from orchestrator.engine.python_state.global_generators import generator_states, restore_generators
from orchestrator.errors import UserError
from orchestrator.files import write_atomically
from orchestrator.runtime.clock import TimeLedger
from orchestrator.store.tracking import tags
from orchestrator.tasks.base import Evaluation, Task
from orchestrator.terminal import listed, warn

Hook = Callable[[Evaluation], None]


@dataclass
class Hooks(Callback):
    hooks: Sequence[Hook]
    task: Task
    steps_per_epoch: int
    record: Record
    ledger: TimeLedger
    rates: LearningRates
    variables: Sequence[Any]  # those that a checkpoint holds
    _memory: HookMemory = field(init=False)
    _named_losses: set[str] = field(init=False, default_factory=set)
    follows_evaluation = True
    needs_snapshot = True

    @contextlib.contextmanager
    def running(self, progress: Progress) -> Iterator[None]:
        restore_generators(progress.callback_states.get(HOOK_GENERATORS, {}))
        self._memory = HookMemory(self.hooks, self.task, self.variables)
        lost = list(self._memory.restore(progress))
        if progress.step and features.GLOBAL_GENERATORS.obstacle():
            lost.append("the generators behind eager tf.random and keras.random")
        if lost:
            reason = f"{listed(lost, 3)} could not be restored"
            warn(f"the run goes on, but is no longer bit-exact: {reason}.")
            self.record.set_tags({tags.NOT_BIT_EXACT: f"from step {progress.step}: {reason}"})
        yield

    def on_due(self, progress: Progress, logs: Logs) -> None:
        step = progress.step
        states = self._memory.states
        generators = generator_states()
        for index, hook in enumerate(self.hooks):
            epoch = step / self.steps_per_epoch
            event = Evaluation(step, epoch, dict(logs), self.task, states[index], progress.finished)
            with self.ledger.phase("evaluation"), self._changes_applied(event, progress):
                hook(event)
            # As a checkpoint would give it back, so that a hook sees the same with and without a resume.
            states[index] = json.loads(json.dumps(event.state, default=_as_list))
            if event.numbers:
                self.record.log_metrics(step, event.numbers)
            for name, content in event.files.items():
                write_atomically(self.record.files / name, content)
            if event.stops and not progress.finished:
                progress.stopped_by = "hook"
            logs |= event.numbers
        for name, state in generator_states().items():
            if digest_of(state) != digest_of(generators[name]):
                progress.callback_states.setdefault(HOOK_GENERATORS, {})[name] = state
        lost = [name for name in self._memory.save(progress) if name not in self._named_losses]
        if lost:
            warn(f"a checkpoint cannot hold {listed(lost, 3)}, so a resume would not be exact.")
            self._named_losses.update(lost)
        tag_if_restarted(progress, self.record)

    @contextlib.contextmanager
    def _changes_applied(self, event: Evaluation, progress: Progress) -> Iterator[None]:
        """Apply what a hook does to the models and optimizers, or refuse what the traced step cannot see."""
        rates = self.rates.current()
        settings = self._traced_settings()
        yield
        now = self._traced_settings()
        if changed := [name for name in settings if now.get(name) != settings[name]]:
            raise UserError(
                f"A hook changed {changed[0]}, which the compiled step cannot see.\n"
                "A hook may assign variables and the learning rate. For another setting, end the run and "
                "fork it, as in: fork last trainer.freeze=[]"
            )
        self.rates.adopt_changes(rates, progress)
        event.stops |= any(getattr(model, "stop_training", False) for model in self.task.models.values())

    def _traced_settings(self) -> dict[str, object]:
        """Return the Python values that became constants of the step."""
        layers = layers_of(*self.task.models.values())
        settings: dict[str, object] = {
            f"{layer.path or layer.name}.trainable": layer.trainable for layer in layers
        }
        for name, optimizer in self.task.optimizers.items():
            values = vars(getattr(optimizer, "inner_optimizer", optimizer)).items()
            settings |= {f"{name}.{key}": value for key, value in values if isinstance(value, float | None)}
            settings[f"the learning rate of {name} to a schedule"] = id(rate_variable(optimizer))
        return settings


def _as_list(value: object) -> object:
    if hasattr(value, "numpy"):
        value = value.numpy()
    if not hasattr(value, "tolist"):
        raise UserError(
            f"A hook's state must hold numbers, text, lists and dicts, not {type(value).__name__}."
        )
    return value.tolist()
