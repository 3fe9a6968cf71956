"""What a run holds from start to end: the signals, the clock, its record and its device."""

import contextlib
import json
import shutil
import threading
from collections.abc import Iterator, Mapping
from typing import Any

from orchestrator.config.identity import differences
from orchestrator.config.schema import Config, flatten, from_dict
from orchestrator.data.dataset import Dataset
from orchestrator.data.preprocessor import Preprocessor
from orchestrator.devices.kernels import choose_kernels
from orchestrator.devices.session import Device, use_device
from orchestrator.diagnostics.clock import TimeLedger
from orchestrator.errors import RunFailed, Stopped, UserError
from orchestrator.files import whole_folder
from orchestrator.inference.model_files import CONFIG, GRAPH
from orchestrator.run import provenance, stored_config
from orchestrator.run.data import PREPROCESSOR, prepare_for
from orchestrator.run.numerics import Numerics
from orchestrator.run.result import RunResult
from orchestrator.tracking import tags
from orchestrator.tracking.artifacts import fetch
from orchestrator.tracking.lookup import RunInfo
from orchestrator.tracking.recorder import Recorder
from orchestrator.tracking.store import Store
from orchestrator.training.progress import Diverged, Pruner
from orchestrator.training.stop import Stop

# A sweep's earlier worker may still be saving when its trial starts again.
_TRIAL_WAIT_S = 30


@contextlib.contextmanager
def launching(stop_event: threading.Event | None = None) -> Iterator["Launch"]:
    choose_kernels()  # now, because the user's data code may import TensorFlow
    with contextlib.ExitStack() as stack:
        launch = Launch(stack, stack.enter_context(Stop(stop_event)))
        stack.enter_context(launch.ledger.phase("startup"))
        try:
            yield launch
        except Stopped as stop:
            if hasattr(launch, "recorder"):
                # For a fork, `last` now means another run.
                can_repeat = launch.config.resume == "auto" and tags.FORKED_FROM not in launch.run_tags
                advice = provenance.how_to_continue(launch.store, launch.recorder.id[:12], can_repeat)
                stop.message = f"Stopped {launch.recorder.name}.\n{advice}"
            raise


class Launch:
    """Call `prepare`, `open` and `execute` in turn."""

    store: Store
    config: Config
    recorder: Recorder
    device: Device
    earlier: RunInfo | None  # as it was before this launch
    run_tags: Mapping[str, Any]
    is_trial: bool

    def __init__(self, stack: contextlib.ExitStack, stop: Stop) -> None:
        self.ledger, self.stop, self._stack = TimeLedger(), stop, stack
        self._is_accepted = False

    def prepare(self, config: Config, store: Store, like: RunInfo | None) -> Dataset:
        """The data, through the preprocessor of the run `like` if that has one."""
        stored = None
        with contextlib.suppress(FileNotFoundError):
            stored = fetch(store, like, PREPROCESSOR) if like else None
        return prepare_for(config, store, stored)

    def open(
        self,
        store: Store,
        config: Config,
        earlier: RunInfo | None,
        name: str | None,
        run_tags: Mapping[str, Any],
        is_trial: bool = False,
    ) -> None:
        """Reopen `earlier`, or create a run once it is known that there is a device for it."""
        self.store, self.config, self.earlier, self.is_trial = store, config, earlier, is_trial
        renewed = {key: run_tags[key] for key in (tags.LENGTH, tags.CODE_HASH)}
        self.run_tags = {**earlier.tags, **renewed} if earlier else run_tags
        numerics = None
        if earlier:
            wait_s = _TRIAL_WAIT_S if is_trial else 0
            recorder = Recorder.reopen(store, earlier, wait_s, is_known_dead=is_trial)
            self.recorder = self._stack.enter_context(recorder)
            if earlier.status in ("FINISHED", "KILLED") and not is_trial:
                recorder.status_on_error = earlier.status  # until `accept`
            numerics = Numerics.read(recorder.files)
        if numerics:
            choose_kernels(numerics.kernels)
        threads = numerics.threads if numerics else None
        self.device = self._stack.enter_context(use_device(config.device, threads))
        if not earlier:
            self.recorder = self._stack.enter_context(Recorder.create(store, config.name, name, run_tags))

    def execute(self, dataset: Dataset, on_evaluation: Pruner | None = None) -> RunResult:
        from orchestrator.run.execution import Execution  # needs the TensorFlow that `open` started

        if not (self.recorder.files / CONFIG).exists():
            self._record_config()
        try:
            return Execution(self, self._with_stored_preprocessor(dataset), on_evaluation).run()
        except UserError:
            if not (self.earlier or self.is_trial or self._is_accepted):
                self.recorder.discard_at_end()  # or the corrected command would find it as `last`
            raise
        except Diverged as error:
            self.recorder.set_tags({tags.DIVERGED: error.step})
            has_checkpoint = any(self.recorder.files.glob("checkpoints/*.npz"))
            advice = (
                after_divergence(self.store, self.recorder.id, self.config)
                if has_checkpoint
                else "Try a lower optimizer.learning_rate, or optimizer.global_clipnorm=1."
            )
            raise RunFailed(f"{error} {self.recorder.name} has failed.\n{advice}") from None

    def accept(self) -> None:
        """The checkpoint fits. A resume that is refused before this leaves the run as it was."""
        self.recorder.status_on_error = "FAILED"
        self._is_accepted = True
        # Before the new hash is on record, or a kill could leave the old graph for good.
        if self.has_new_code:
            shutil.rmtree(self.recorder.files / GRAPH, ignore_errors=True)
        if self.earlier:
            self.recorder.set_tags({key: self.run_tags[key] for key in (tags.LENGTH, tags.CODE_HASH)})
            self._record_config()

    @property
    def has_new_code(self) -> bool:
        return bool(self.earlier and self.earlier.tags[tags.CODE_HASH] != self.run_tags[tags.CODE_HASH])

    def _record_config(self) -> None:
        recorder, config = self.recorder, self.config
        values = flatten(stored_config.stored_values(config))
        file = recorder.files / CONFIG
        if file.exists():
            before = flatten(stored_config.stored_values(from_dict(stored_config.read_config(file))))
            changed = {key: new for key, (_, new) in differences(before, values).items() if key != "resume"}
            texts = {key: new if isinstance(new, str) else json.dumps(new) for key, new in changed.items()}
            recorder.set_tags({tags.CHANGED_PREFIX + key: text for key, text in texts.items()})
            if changed.get("run_name"):
                recorder.name = changed["run_name"]
                recorder.set_tags({tags.NAME: recorder.name})
        else:
            changed = values
            recorder.log_params(values)
        if "notes" in changed:
            recorder.set_tags({tags.DESCRIPTION: provenance.description(config, recorder, self.store)})
        provenance.store_code(config, recorder.files)
        if changed:
            stored_config.write_config(recorder.files, config)

    def _with_stored_preprocessor(self, dataset: Dataset) -> Dataset:
        """A run keeps the preprocessor that it started with, even where a later release would fit another."""
        folder = self.recorder.files / PREPROCESSOR
        if not folder.exists():
            with whole_folder(folder) as unfinished:
                dataset.preprocessor.save(unfinished)
        elif Preprocessor.load(folder) != dataset.preprocessor:
            return prepare_for(self.config, self.store, folder)
        return dataset


def after_divergence(store: Store, run_id: str, config: Config) -> str:
    lower = f"optimizer.learning_rate={config.optimizer['learning_rate'] / 10:.3g}"
    return (
        "To go on from its last good checkpoint with a lower rate: "
        f"{provenance.command_for(store, 'fork', run_id[:12], lower)}"
    )
