import contextlib
import threading
from unittest import mock

import pytest

from orchestrator.config.placement import SearchSettings
from orchestrator.errors import Stopped
from orchestrator.jobs.sweeps.driver import MOST_WAITING, SweepDriver
from orchestrator.jobs.sweeps.pool import Pool, PoolJob
from orchestrator.jobs.sweeps.record import SweepRecord
from orchestrator.jobs.sweeps.search import Grid
from orchestrator.jobs.sweeps.space import read_space
from orchestrator.runtime.placement.trials import Demand, Node
from orchestrator.runtime.signals.stop import Stop


def test_a_large_grids_trials_are_made_as_they_are_needed(tmp_path):
    never_ready, stop, record = mock.MagicMock(), threading.Event(), SweepRecord(tmp_path)
    driver = SweepDriver(
        settings=SearchSettings(),
        trials=[],
        planned=10_000,
        objective=None,
        search=Grid(read_space(["seed=range(0,10000)"], None), []),
        pool=Pool(never_ready, lambda: [Node(2, 0, 10**10)], print, reserve_cpus=False),
        record=record,
        board=mock.MagicMock(redraw=lambda _: stop.set(), shown=contextlib.nullcontext),
        job_for=lambda trial: PoolJob(trial.number, Demand(1, 1, 0, None), print),
        on_end=print,
    )
    with pytest.raises(Stopped):
        driver.run(Stop(stop))
    assert [trial.choices["seed"] for trial in record.trials()] == list(map(str, range(MOST_WAITING)))
