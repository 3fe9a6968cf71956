"""Open the run of a script, with the seed that it has or is given."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence

from orchestrator.config.identity import Identity
from orchestrator.config.schema import Config
from orchestrator.config.seed import fresh_seed, typed_seed
from orchestrator.inference.model_files import CONFIG
from orchestrator.runs.matching import open_matching_run
from orchestrator.runs.open_run import Command, OpenRun
from orchestrator.runs.provenance import identity_tags, origin_tags
from orchestrator.runs.stored_config import read_config
from orchestrator.store.tracking.store import Store


@contextlib.contextmanager
def open_script_run(
    command: Command, store: Store, config: Config, identity: Identity, overrides: Sequence[str]
) -> Iterator[OpenRun]:
    """Open the unfinished run of this identity, or else a new one.

    Unless the command gives a seed, a new run draws a fresh one, and a continued run keeps its own.
    """
    run_tags = origin_tags(overrides) | identity_tags(identity)
    with open_matching_run(command, store, config, identity, run_tags) as run:
        if config.seed or typed_seed(overrides) is not None:
            yield run
            return
        stored = run.recorder.files / CONFIG
        seed = read_config(stored)["seed"] if stored.exists() else fresh_seed()
        yield dataclasses.replace(run, config=dataclasses.replace(config, seed=seed))
