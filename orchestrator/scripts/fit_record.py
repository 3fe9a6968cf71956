"""What a call of `fit` started from, by which a script that runs again knows the same call."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from orchestrator.files import read_versioned, write_versioned
from orchestrator.scripts.digests import digest_of, graph_digest
from orchestrator.scripts.fit_call import FitCall
from orchestrator.scripts.session import NotTheSameRun, ScriptRun
from orchestrator.scripts.sources import FitSource
from orchestrator.scripts.stream import Stream
from orchestrator.terminal import warn
from orchestrator.training.state import TrainingState

FORMAT = 1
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
    """All but `xla` are digests."""

    data: int
    validation: int | None
    arguments: int
    step: int
    weights: int
    xla: bool = False

    @classmethod
    def of(
        cls, call: FitCall, stream: Stream, validation: FitSource | None, state: TrainingState, step: Any
    ) -> Self:
        lengths = (
            call.epochs,
            call.initial_epoch,
            call.steps_per_epoch,
            call.validation_steps,
            call.validation_freq,
        )
        rates = [float(optimizer.learning_rate) for optimizer in state.optimizers]
        return cls(
            data=stream.source.fingerprint(stream.next_item),
            validation=validation.fingerprint(None) if validation else None,
            arguments=digest_of(lengths),
            step=digest_of([graph_digest(step), rates]),
            weights=digest_of(state.weights_sha256()),
        )

    def compare(self, script: ScriptRun, folder: Path) -> Self | None:
        """The record that an earlier start left in `folder`, if any.

        Raises:
            NotTheSameRun: It differs from this one, and the run need not be continued.
        """
        if not (folder / _FILE).exists():
            return None
        earlier = type(self)(**read_versioned(folder / _FILE, FORMAT))
        changed = [part for part in _IN_WORDS if getattr(self, part) != getattr(earlier, part)]
        if changed == ["weights"] and not script.is_seeded:
            warn(
                "the model's weights are replaced by those of the unfinished run.\n"
                "To start from them, pass resume=never."
            )
        elif changed:
            parts = " and the ".join(_IN_WORDS[part] for part in changed)
            what = f"the {parts} of call {script.fits} of fit changed"
            if not script.must_continue:
                raise NotTheSameRun(what)
            script.not_exact(what)
        return earlier

    def write(self, folder: Path) -> None:
        """The first record stays, since the checkpoints go back to it."""
        if not (folder / _FILE).exists():
            write_versioned(folder / _FILE, FORMAT, dataclasses.asdict(self))
