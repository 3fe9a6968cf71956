"""At which steps the loop must come back to Python."""

from dataclasses import dataclass

from orchestrator.config.schema import Config
from orchestrator.terminal import note

_MOST_POINTS = 200
_ROUND_INTERVALS = (10, 20, 50, 100, 200, 500, 1000, 2000, 5000)
# Beyond this, an interval must be over in about a second, or a long run's curve would be slow to appear.
_LONGEST_FOR_ANY_MODEL, _BRIEF_S = 1000, 1.5


@dataclass(frozen=True)
class Cadence:
    total_steps: int
    log_every: int
    eval_every: int
    save_every: int | None
    marks: tuple[int, ...] = ()

    def steps_until_due(self, step: int) -> int:
        intervals = filter(None, (self.log_every, self.eval_every, self.save_every))
        ahead = (mark - step for mark in (self.total_steps, *self.marks) if mark > step)
        return min(*(interval - step % interval for interval in intervals), *ahead)

    def log_due(self, step: int) -> bool:
        return step % self.log_every == 0

    def evaluation_due(self, step: int) -> bool:
        return step % self.eval_every == 0 or step == self.total_steps

    def save_due(self, step: int) -> bool:
        return self.save_every is not None and step % self.save_every == 0


def plan_cadence(
    config: Config, steps_per_epoch: int, step_s: float, earlier_log_every: int | None
) -> Cadence:
    """A run that is extended keeps the logging interval that its first length gave it."""
    trainer = config.trainer
    total = min(filter(None, (trainer.max_steps, (trainer.epochs or 0) * steps_per_epoch)))
    if total < (trainer.max_steps or 0):
        note(
            f"trainer.epochs={trainer.epochs} ends this run at step {total}, before trainer.max_steps. "
            "To lift it: trainer.epochs=null"
        )
    return Cadence(
        total_steps=total,
        log_every=trainer.log_every or earlier_log_every or default_log_interval(total, step_s),
        eval_every=trainer.eval_every or steps_per_epoch,
        save_every=config.checkpoint.every_steps,
        marks=tuple(trainer.profile_steps or ()),
    )


def default_log_interval(total: int, step_s: float) -> int:
    """A round number that gives a curve of a few hundred points."""
    longest = max(_LONGEST_FOR_ANY_MODEL, _BRIEF_S / step_s)
    allowed = [interval for interval in _ROUND_INTERVALS if interval <= longest]
    return next((interval for interval in allowed if total <= interval * _MOST_POINTS), allowed[-1])


def rough_step_seconds(weights: int, batch_size: int) -> float:
    """On a small CPU: a fixed cost, the optimizer's passes over memory, and the matrix products.

    A count rather than a timing, so that what is decided from it is the same on every try.
    """
    return 150e-6 + weights * 1e-9 + weights * batch_size * 1e-10
