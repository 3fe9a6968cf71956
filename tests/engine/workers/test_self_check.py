"""The check of the collectives at a team's start."""

import pytest

from orchestrator.engine.sharding import self_check
from orchestrator.engine.sharding.team import Alone, Shares
from orchestrator.errors import RunFailed


class FirstOfTwo(Alone):
    def read(self, reader, request):
        return Shares(reader.read(request, 0, 2))


def test_workers_whose_sum_leaves_out_the_others_are_stopped(monkeypatch):
    self_check.check_sums(Alone(shards=2))
    monkeypatch.setattr(self_check, "ordered_sum", lambda own, _workers: own[0])
    with pytest.raises(RunFailed, match=r"worker 0 got \[1.0, 2.0, 3.0\] for \[3.0, 6.0, 9.0\]"):
        self_check.check_sums(FirstOfTwo(shards=2, size=2))
