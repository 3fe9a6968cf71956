"""The trials' data, prepared by the driver, so that a trial only ever finds it in the cache."""

from collections.abc import Iterable, Sequence

from orchestrator.config.schema import Config
from orchestrator.jobs.folds import prepare_folds, trains_all_folds
from orchestrator.jobs.sweeps.plan import SweepPlan
from orchestrator.redaction import without_secrets
from orchestrator.runs.earlier_runs import runs_with_hash
from orchestrator.runs.result import can_continue
from orchestrator.store.tracking import tags
from orchestrator.store.tracking.lookup import is_in_experiment, runs_tagged
from orchestrator.store.tracking.store import RunInfo, Store
from orchestrator.workloads.base import UNSEEN_DATA
from orchestrator.workloads.configured.data import prepare_for, require_children_read_alike
from orchestrator.workloads.registry import workload_of

_PRESET_MARK = "preset:"


def sweeps_alike(store: Store, plan: SweepPlan) -> list[RunInfo]:
    """Return the experiment's sweeps with these settings, whatever their data and code."""
    if plan.shared.resume != "auto":
        return []
    hashes = [plan.identity(), plan.identity(without_secrets)]
    runs = runs_with_hash(store, tags.SWEEP, hashes, plan.modules())
    return [run for run in runs if is_in_experiment(store, run, plan.shared.name)]


class SharedData:
    """`continued` are the sweeps that this command may continue. They keep their fingerprints."""

    def __init__(self, store: Store, continued: Sequence[RunInfo] = ()) -> None:
        self.store = store
        self._continued = continued
        self._fingerprints: dict[str, str] = {}
        self._scored_rows: dict[str, str] = {}

    @classmethod
    def for_plan(cls, store: Store, plan: SweepPlan) -> "SharedData":
        alike = sweeps_alike(store, plan)
        return cls(store, [run for run in alike if can_continue(store, run)][:1])

    def prepare(self, config: Config) -> str:
        """Return the fingerprint of the data, and of the pretrained model if there is one."""
        if workload_of(config).reads_own_data:
            return UNSEEN_DATA
        settings = _data_settings(config)
        if settings not in self._fingerprints:
            self._fingerprints[settings] = self._fingerprint(config)
        return self._fingerprints[settings]

    def scored_rows(self, config: Config) -> str:
        """Return a text that is the same for configs that are validated on the same rows of the same data."""
        self.prepare(config)
        return self._scored_rows[_data_settings(config)]

    def _fingerprint(self, config: Config) -> str:
        if trains_all_folds(config):
            fingerprint = prepare_folds(config, self.store, self._continued)
            data = config.data
            rows = (fingerprint.partition(",")[0], data.limit, data.folds, data.split_seed, data.group)
            self._scored_rows[_data_settings(config)] = repr(rows)
            return fingerprint
        dataset = prepare_for(config, self.store, continued=self._continued)
        for sweep in self._continued:
            require_children_read_alike(self.store, sweep, config, dataset)
        self._scored_rows[_data_settings(config)] = f"{dataset.fingerprint} {dataset.validation_fingerprint}"
        preset = dataset.preprocessor.preset
        if not preset or any(self._began_without(sweep, config, preset.digest) for sweep in self._continued):
            return dataset.fingerprint
        return f"{dataset.fingerprint},{_PRESET_MARK}{preset.digest}"

    def _began_without(self, sweep: RunInfo, config: Config, digest: str) -> bool:
        """Return whether an earlier release left the model out of its identity, and no trial differs."""
        if _PRESET_MARK in sweep.tags.get(tags.DATA_FINGERPRINT, ""):
            return False
        named = {f"model.{key}": str(config.model.get(key)) for key in ("preset", "revision")}
        return all(
            trial.tags.get(tags.PRESET_HASH, digest) == digest
            for trial in runs_tagged(self.store, {tags.PARENT: sweep.id})
            if all(trial.params.get(key, "None") == value for key, value in named.items())
        )

    def prepare_all(self, configs: Iterable[Config]) -> list[str]:
        return sorted({self.prepare(config) for config in configs})


def _data_settings(config: Config) -> str:
    return repr((config.data, config.init_from, config.model.get("preset"), config.model.get("revision")))
