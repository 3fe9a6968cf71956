"""The trials' data, prepared by the driver, so that a trial only ever finds it in the cache."""

from collections.abc import Iterable

from orchestrator.config.schema import Config
from orchestrator.run.data import prepare_for
from orchestrator.run.folds import prepare_folds, trains_all_folds
from orchestrator.scripts.command import UNSEEN_DATA
from orchestrator.tracking.store import Store


class SharedData:
    def __init__(self, store: Store) -> None:
        self.store = store
        self._fingerprints: dict[str, str] = {}

    def prepare(self, config: Config) -> str:
        """Returns the data's fingerprint."""
        if config.script.path:
            return UNSEEN_DATA
        settings = repr(
            (config.data, config.init_from, config.model.get("preset"), config.model.get("revision"))
        )
        if settings not in self._fingerprints:
            self._fingerprints[settings] = (
                prepare_folds(config, self.store)
                if trains_all_folds(config)
                else prepare_for(config, self.store).fingerprint
            )
        return self._fingerprints[settings]

    def prepare_all(self, configs: Iterable[Config]) -> list[str]:
        return sorted({self.prepare(config) for config in configs})
