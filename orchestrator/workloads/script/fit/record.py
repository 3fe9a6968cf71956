"""What a call of `fit` started from, by which a script that runs again knows the same call."""

import dataclasses
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from orchestrator.engine.digests import attributes_digest, digest_of, graph_digest
from orchestrator.engine.state import TrainingState
from orchestrator.files import write_versioned
from orchestrator.store import migrations
from orchestrator.terminal import listed, warn
from orchestrator.workloads.script.fit.call import FitCall
from orchestrator.workloads.script.fit.callback_settings import BEGUN
from orchestrator.workloads.script.fit.sources import FitSource
from orchestrator.workloads.script.fit.stream import Stream
from orchestrator.workloads.script.session import ScriptRun

_FILE = "fit.json"
_IN_WORDS = {
    "data": "training data",
    "validation": "validation data",
    "arguments": "epochs or steps",
    "step": "model, loss or optimizer",
    "weights": "starting weights",
}


@dataclass(frozen=True)
class FitRecord:
    """The first five fields are digests. A field that is None was not recorded, and is not compared.

    Attributes:
        attributes: A digest of the numbers that the step's operations are configured with.
        rates: The optimizers' learning rates, which are part of `step` too.
        settings: The digests of `CallbackSettings`.
        follows_batch_hook: Whether the first batch's hook had run when the record was taken.
    """

    data: int
    validation: int | None
    arguments: int
    step: int
    weights: int
    attributes: int | None
    rates: list[float] | None
    initial_epoch: int | None
    settings: dict[str, int] | None
    xla: bool = False
    follows_batch_hook: bool = True

    @classmethod
    def of(
        cls,
        call: FitCall,
        stream: Stream,
        validation: FitSource | None,
        state: TrainingState,
        step: Any,
        rates: list[float],
        settings: dict[str, int],
    ) -> Self:
        lengths = (
            call.epochs,
            call.initial_epoch,
            call.steps_per_epoch,
            call.validation_steps,
            call.validation_freq,
        )
        return cls(
            data=stream.source.fingerprint(stream.next_item),
            validation=validation.fingerprint(None) if validation else None,
            arguments=digest_of(lengths),
            step=digest_of([graph_digest(step), rates]),
            weights=digest_of(state.weights_sha256()),
            attributes=attributes_digest(step),
            rates=rates,
            initial_epoch=call.initial_epoch,
            settings=settings,
        )

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        """Return the record that an earlier start left in `folder`, if any."""
        if not (folder / _FILE).exists():
            return None
        return cls(**migrations.FIT_RECORD.read(folder / _FILE))

    def write(self, folder: Path) -> None:
        """The first record stays, since the checkpoints go back to it."""
        if not (folder / _FILE).exists():
            write_versioned(folder / _FILE, migrations.FIT_RECORD.version, dataclasses.asdict(self))

    def compare(self, earlier: Self, script: ScriptRun, expects_other_weights: bool) -> None:
        """Tell the script's run of any difference from the record of an earlier start.

        Args:
            expects_other_weights: Whether the script has started from a file that this run wrote, and a
                checkpoint is about to replace those weights.

        Raises:
            NotTheSameRun: They differ, and the run need not be continued.
        """
        changed = self._changed_parts(earlier)
        if expects_other_weights and "weights" in changed:
            changed.remove("weights")
        where = f"of call {script.fits} of fit"
        if changed == ["weights"] and not script.is_seeded:
            warn(
                "the model's weights are replaced by those of the unfinished run.\n"
                "To start from them, pass resume=never."
            )
        elif changed == ["weights"] and script.has_retrained:
            script.not_exact("an earlier call of fit was trained again, and ended with other weights")
        elif changed:
            parts = " and the ".join(_IN_WORDS[part] for part in changed)
            if earlier.rates not in (None, self.rates) and changed == ["step"]:
                parts = "learning rate"
            if script.files.has_read_own_checkpoint:
                where += ", which follows the loading of a file that this run saved,"
            script.differs(f"the {parts} {where} changed")
        if names := self._changed_settings(earlier, script.changing_values):
            script.differs(f"{listed(names, 3)} changed in the callbacks {where}")

    def _changed_parts(self, earlier: Self) -> list[str]:
        changed = [part for part in _IN_WORDS if getattr(self, part) != getattr(earlier, part)]
        if earlier.attributes not in (None, self.attributes) and "step" not in changed:
            changed.append("step")
        return changed

    def _changed_settings(self, earlier: Self, ignored: Collection[str]) -> list[str]:
        if earlier.settings is None or self.settings is None:
            return []
        names = dict.fromkeys([*earlier.settings, *self.settings])
        changed = (name for name in names if self.settings.get(name) != earlier.settings.get(name))
        paths = dict.fromkeys(name.removesuffix(BEGUN) for name in changed)
        return [path.removeprefix("__main__.") for path in paths if path not in ignored]
