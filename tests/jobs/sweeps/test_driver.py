import contextlib
import threading
from unittest import mock

import pytest

from orchestrator.config.placement import SearchSettings
from orchestrator.errors import Stopped
from orchestrator.jobs.sweeps.driver import MOST_WAITING, RayExecutor
from orchestrator.jobs.sweeps.group import Group
from orchestrator.jobs.sweeps.pool import Pool, PoolJob
from orchestrator.jobs.sweeps.record import SweepRecord
from orchestrator.jobs.sweeps.space import read_space
from orchestrator.runtime.placement.trials import Demand, Node
from orchestrator.runtime.signals.stop import Stop


class Seeds(Group):
    def spec_of(self, trial):
        return trial.number

    on_end = reduce = print


def test_a_large_grids_trials_are_made_as_they_are_needed(tmp_path):
    stop = threading.Event()
    record = SweepRecord(tmp_path)
    group = Seeds(None, None, record, SearchSettings(), read_space(["seed=range(0,10000)"], None))
    group.board = mock.MagicMock(redraw=lambda _: stop.set(), shown=contextlib.nullcontext)
    never_ready = mock.MagicMock()
    capacity = mock.MagicMock(
        pool=Pool(never_ready, lambda: [Node(2, 0, 10**10)], print, reserve_cpus=False),
        place=lambda number, *_: PoolJob(number, Demand(1, 1, 0, None), print),
    )
    with pytest.raises(Stopped):
        RayExecutor(capacity, Stop(stop)).train(group, [])
    assert [trial.choices["seed"] for trial in record.trials()] == list(map(str, range(MOST_WAITING)))
