"""At which steps the loop must come back to Python."""

from dataclasses import dataclass

from orchestrator.config.training import TrainerSettings

_MOST_POINTS = 200
_ROUND_INTERVALS = (10, 20, 50, 100, 200, 500, 1000)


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
        return bool(self.save_every) and step % (self.save_every or 1) == 0


def total_steps(settings: TrainerSettings, steps_per_epoch: int) -> int:
    return min(filter(None, (settings.max_steps, (settings.epochs or 0) * steps_per_epoch)))


def default_log_interval(total: int) -> int:
    """A round number that gives a curve of a few hundred points."""
    return next(
        (interval for interval in _ROUND_INTERVALS if total <= interval * _MOST_POINTS), _ROUND_INTERVALS[-1]
    )
