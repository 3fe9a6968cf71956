import pytest

from orchestrator.runtime.clock import TimeLedger


class Clock:
    now = 100.0

    def __call__(self):
        return self.now


def test_each_second_belongs_to_the_innermost_phase_and_all_add_up():
    clock = Clock()
    ledger = TimeLedger(clock)
    clock.now += 1
    with ledger.phase("evaluation"):
        clock.now += 2
        with ledger.phase("compile"):
            clock.now += 4
        clock.now += 8
    with ledger.phase("compute"):
        clock.now += 16
        metrics = ledger.metrics()

    assert {key: value for key, value in metrics.items() if value} == {
        "time/other_s": 1,
        "time/evaluation_s": 10,
        "time/compile_s": 4,
        "time/compute_s": 16,
        "time/total_s": 31,
    }


def test_a_phase_that_raises_is_closed():
    ledger = TimeLedger(Clock())
    with pytest.raises(KeyboardInterrupt), ledger.phase("saving"):
        raise KeyboardInterrupt
    assert ledger.current == "other"


def test_a_resumed_run_carries_on_from_its_earlier_totals():
    clock = Clock()
    first = TimeLedger(clock)
    with first.phase("compute"):
        clock.now += 5
    earlier = first.seconds()
    clock.now += 1000

    second = TimeLedger(clock)
    second.add(earlier)
    with second.phase("compute"):
        clock.now += 2
    assert second.metrics()["time/compute_s"] == second.metrics()["time/total_s"] == 7
