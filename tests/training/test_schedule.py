import pytest

from orchestrator.config.training import ScheduleSettings
from orchestrator.training.cadence import Cadence, default_log_interval, rough_step_seconds
from orchestrator.training.progress import Progress
from orchestrator.training.schedule import lower_on_plateau, rate_factors


def test_warm_up_rises_and_the_cosine_falls_to_its_floor():
    factors = rate_factors(
        ScheduleSettings("cosine", warmup_steps=4, floor=0.1), Progress(total_steps=104), 0, 105
    )
    assert factors[:5].tolist() == [0.25, 0.5, 0.75, 1, 1]
    assert factors[[54, 104]].tolist() == pytest.approx([0.55, 0.1])


def test_a_plateau_lowers_the_rate_after_its_patience_and_never_below_the_floor():
    settings, progress = ScheduleSettings("plateau", patience=2, factor=0.25, floor=0.1), Progress()
    scales = []
    for progress.step, loss in enumerate([3, 2, 2, 2, 1, 1, 1, 1, 1], start=1):
        progress.take_scores({"loss": loss}, "loss", higher_is_better=False)
        lower_on_plateau(settings, progress)
        scales.append(rate_factors(settings, progress, progress.step, 1)[0])
    assert scales == [1, 1, 1, 0.25, 0.25, 0.25, 0.1, 0.1, 0.1]
    assert (progress.best_step, progress.evaluations_since_best) == (5, 4)


def test_the_loss_breaks_a_tie_and_nan_is_never_best():
    progress = Progress()
    scores = [(float("nan"), 0.0), (1.0, 0.5), (1.0, 0.4), (1.0, 0.6)]
    outcomes = [
        progress.take_scores({"accuracy": accuracy, "loss": loss}, "accuracy", True)
        for accuracy, loss in scores
    ]
    assert outcomes == [False, True, True, False]


def test_a_call_ends_where_anything_is_due():
    cadence, stops = Cadence(total_steps=25, log_every=10, eval_every=12, save_every=7, marks=(3,)), [0]
    while stops[-1] < 25:
        stops.append(stops[-1] + cadence.steps_until_due(stops[-1]))
    assert stops == [0, 3, 7, 10, 12, 14, 20, 21, 24, 25]
    assert [default_log_interval(total, step_s=0.01) for total in (5, 5000, 10**7)] == [10, 50, 1000]


def test_a_long_run_of_tiny_steps_logs_about_once_a_second():
    step_s = rough_step_seconds(weights=17_000, batch_size=32)
    assert [default_log_interval(total, step_s) for total in (5000, 300_000, 10**7)] == [50, 2000, 5000]
