import keras
import pytest

from orchestrator.config.training import ScheduleSettings
from orchestrator.engine.callbacks.meter import default_log_interval
from orchestrator.engine.learning_rates import LearningRates
from orchestrator.engine.progress import Progress
from orchestrator.engine.steps.base import rough_step_seconds


@pytest.mark.parametrize("warm_up", [{"warmup_steps": 4}, {"warmup_fraction": 0.04}])
def test_warm_up_rises_and_the_cosine_falls_to_its_floor(warm_up):
    schedule = LearningRates([keras.optimizers.SGD(1.0)], ScheduleSettings("cosine", floor=0.1, **warm_up))
    rates = schedule.at(Progress(total_steps=104), 0, 105)[:, 0]
    assert rates[:5].tolist() == [0.25, 0.5, 0.75, 1, 1]
    assert rates[[54, 104]].tolist() == pytest.approx([0.55, 0.1])


def test_a_plateau_lowers_the_rate_after_its_patience_and_never_below_the_floor():
    settings, progress = ScheduleSettings("plateau", patience=2, factor=0.25, floor=0.1), Progress()
    schedule, rates = LearningRates([keras.optimizers.SGD(1.0)], settings), []
    for progress.step, loss in enumerate([3, 2, 2, 2, 1, 1, 1, 1, 1], start=1):
        progress.take_scores({"loss": loss}, "loss", higher_is_better=False)
        schedule.lower_on_plateau(progress)
        rates.append(schedule.at(progress, progress.step, 1).item())
    assert rates == [1, 1, 1, 0.25, 0.25, 0.25, 0.1, 0.1, 0.1]
    assert (progress.best_step, progress.evaluations_since_best) == (5, 4)


def test_the_loss_breaks_a_tie_and_nan_is_never_best():
    progress = Progress()
    scores = [(float("nan"), 0.0), (1.0, 0.5), (1.0, 0.4), (1.0, 0.6)]
    outcomes = [
        progress.take_scores({"accuracy": accuracy, "loss": loss}, "accuracy", True)
        for accuracy, loss in scores
    ]
    assert outcomes == [False, True, True, False]


def test_a_curve_has_a_few_hundred_points():
    assert [default_log_interval(total, step_s=0.01) for total in (5, 5000, 10**7)] == [10, 50, 1000]


def test_a_long_run_of_tiny_steps_logs_about_once_a_second():
    step_s = rough_step_seconds(weights=17_000, batch_size=32)
    assert [default_log_interval(total, step_s) for total in (5000, 300_000, 10**7)] == [50, 2000, 5000]
