"""What a run does after its last step. It is safe to do again, for a run that is killed meanwhile."""

from collections.abc import Callable
from typing import Any

from orchestrator.data.dataset import Dataset
from orchestrator.files import write_atomically
from orchestrator.inference.mlflow_model import write_model
from orchestrator.reports.pictures import draw
from orchestrator.run.launch import Launch
from orchestrator.run.result import RunResult
from orchestrator.tasks.base import Task
from orchestrator.tracking import tags
from orchestrator.training.checkpoint_file import read_checkpoint
from orchestrator.training.checkpoints import file_name
from orchestrator.training.evaluation import Scored
from orchestrator.training.progress import Progress
from orchestrator.training.state import TrainingState


def finish(
    launch: Launch,
    dataset: Dataset,
    task: Task,
    state: TrainingState,
    progress: Progress,
    score: Callable[[str], Scored] | None,
) -> RunResult:
    recorder, ledger = launch.recorder, launch.ledger
    ending = {
        **score_tags(task, progress),
        tags.STEPS: progress.step,
        tags.WEIGHTS_SHA256: state.weights_sha256(),  # before the best weights take their place
        tags.STOPPED_EARLY: progress.stopped_by,
        tags.PRUNED: "true" if progress.stopped_by == "pruning" else None,
    }
    best = recorder.files / file_name(progress.best_step or progress.step)
    split = next((name for name in ("test", "validation") if name in dataset.splits), None)
    if score and split:
        with ledger.phase("evaluation"):
            if progress.best_step not in (None, progress.step):
                state.restore(read_checkpoint(best, ("model", "other")), ("model", "other"))
            scored = score(split)
            for name, content in draw(scored.rows, dataset.preprocessor).items():
                write_atomically(recorder.files / name, content)
        if split == "test":
            recorder.log_metrics(
                progress.step, {f"test/{name}": value for name, value in scored.scores.items()}
            )
    with ledger.phase("saving"):
        write_model(recorder.files, best, recorder.id)
    recorder.log_metrics(progress.step, ledger.metrics() | launch.device.sample())
    recorder.set_tags(ending)
    earlier_metrics = launch.earlier.metrics if launch.earlier else {}
    return RunResult.from_record(recorder.id, recorder.name, {**earlier_metrics, **recorder.metrics}, ending)


def score_tags(task: Task, progress: Progress) -> dict[str, Any]:
    return {
        tags.MAIN_METRIC: f"val/{task.main_metric}",
        tags.DIRECTION: "maximize" if task.higher_is_better else "minimize",
        tags.BEST_STEP: progress.best_step,
        tags.BEST_SCORE: progress.best_scores.get(task.main_metric),
    }
