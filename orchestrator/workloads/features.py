"""What can be asked of a workload or a group, and the one table of what is refused."""

import enum
from dataclasses import dataclass

from orchestrator.errors import UserError


class Feature(enum.StrEnum):
    """Each value is what the user types for it."""

    RESUME = "resume"
    NEW_LENGTH = "resume with trainer.epochs"
    MORE_TIME = "resume after trainer.max_minutes"
    FORK = "fork"
    FORK_INTO_FOLDS = "fork with data.folds"
    RERUN = "rerun"
    TIMED_RERUN = "rerun after trainer.max_minutes"
    WORKERS = "device.workers"
    SWEEP = "-m"
    POPULATION = "search=pbt"
    INIT_FROM = "init_from"
    DIAGNOSE = "diagnose"
    HISTORY = "trainer.history"
    RUN_TIME = "trainer.max_minutes"
    SWEEP_TIME = "search.max_minutes"
    NEW_VALUES = "resume with new values"


CONFIGURED = "a config"
SCRIPT = "a script"
SINGLE_FIT = "a call of orchestrator.fit"
FOLDS = "folds"
POPULATION = "a population"

_NOT_STORED = "RUN is a call of orchestrator.fit, whose model and data are not stored."
_AS_SCRIPT = "Put the call in a script, and start it with: python -m orchestrator run SCRIPT.py"
_ONE_FOLD = "Name one, such as RUN-fold-0."
_TIMED = "would make the outcome depend on timing."
_UNTIMED = "Limit the work with trainer.epochs and search.trials."

# The cause and the way out, in which RUN stands for the run's name. docs/limits.md shows this table.
REFUSALS = {
    (CONFIGURED, Feature.FORK_INTO_FOLDS): (
        "RUN has trained on the rows that the folds would validate on.",
        "Train a new run with data.folds.",
    ),
    (SCRIPT, Feature.NEW_LENGTH): (
        "RUN is the run of a script, which sets its own length.",
        "Run it again with script.args.NAME=VALUE or script.set.NAME=VALUE.",
    ),
    (SCRIPT, Feature.FORK): (
        "RUN is the run of a script, which has no config to change.",
        "Run the script again.",
    ),
    (SCRIPT, Feature.TIMED_RERUN): (
        "RUN ran out of time, and a script's run does not record where that ended each call of fit.",
        "For a run that can be repeated, limit its epochs in place of trainer.max_minutes.",
    ),
    (SCRIPT, Feature.POPULATION): (
        "search=pbt cannot change a script's values while it runs.",
        "Use search=asha.",
    ),
    (SINGLE_FIT, Feature.RESUME): (_NOT_STORED, "To continue it, make the same call again."),
    (SINGLE_FIT, Feature.FORK): (_NOT_STORED, "Call fit again on the model."),
    (SINGLE_FIT, Feature.RERUN): (_NOT_STORED, _AS_SCRIPT),
    (SINGLE_FIT, Feature.WORKERS): (
        "device.workers needs a process that can be started again, which a call of fit has not.",
        "Put the call in a script: python -m orchestrator run device.workers=2 SCRIPT.py",
    ),
    (SINGLE_FIT, Feature.SWEEP): ("A sweep cannot make a call of fit again.", _AS_SCRIPT),
    (FOLDS, Feature.NEW_LENGTH): (
        "The folds of RUN cannot change their length.",
        "Train them anew with it.",
    ),
    (FOLDS, Feature.FORK): ("RUN has folds, and no checkpoint of its own.", _ONE_FOLD),
    (FOLDS, Feature.INIT_FROM): ("RUN has folds, and no weights of its own.", _ONE_FOLD),
    (FOLDS, Feature.DIAGNOSE): ("RUN has folds, and no diagnosis of its own.", _ONE_FOLD),
    (FOLDS, Feature.POPULATION): (
        "search=pbt cannot rank the mean of data.folds after a round.",
        "Use search=asha, tpe or random.",
    ),
    (POPULATION, Feature.WORKERS): (
        "search=pbt trains each member in one process.",
        "Leave out device.workers.",
    ),
    (POPULATION, Feature.HISTORY): ("search=pbt writes trainer.history itself.", "Leave that out."),
    (POPULATION, Feature.RUN_TIME): (f"search=pbt with trainer.max_minutes {_TIMED}", _UNTIMED),
    (POPULATION, Feature.SWEEP_TIME): (f"search=pbt with search.max_minutes {_TIMED}", _UNTIMED),
    (POPULATION, Feature.NEW_VALUES): (
        "A population cannot take new values once it has started.",
        "Start a new sweep with -m.",
    ),
}


def refusal(subject: str, feature: Feature, run_name: str = "") -> UserError:
    """Return the error for a feature that the subject lacks, in general words if the table has no row."""
    general = (f"{feature} is not possible for {subject}.", "Go without it, or start a new run.")
    text = "\n".join(REFUSALS.get((subject, feature), general))
    return UserError(text.replace("RUN", run_name))


@dataclass(frozen=True)
class Support:
    """The features that one kind of workload has. `subject` names the kind in `REFUSALS`."""

    subject: str
    features: frozenset[Feature] = frozenset()

    def require(self, feature: Feature, run_name: str = "") -> None:
        if feature not in self.features:
            raise refusal(self.subject, feature, run_name)
