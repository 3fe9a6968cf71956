import pytest
from rich.cells import cell_len

from orchestrator.engine.objective import Objective
from orchestrator.jobs.sweeps import board
from orchestrator.jobs.sweeps.space import read_space
from orchestrator.jobs.sweeps.trials import TrialRecord

SPACE = read_space(["data.target=라벨,감정", "optimizer.learning_rate=1e-3,3e-3"], None)
TRIALS = [
    TrialRecord(number, choices, state, score=12.3456, run_id="0123456789")
    for number, (choices, state) in enumerate(zip(SPACE.corners(), ["finished", "running"], strict=False))
]
RMSE = Objective("val/rmse", "min")


@pytest.mark.parametrize(("width", "heading"), [(80, "target  learning_rate"), (66, "settings")])
def test_settings_have_a_column_each_where_they_fit(width, heading):
    lines = board.trial_table(SPACE, TRIALS, RMSE, width).splitlines()
    assert heading in lines[0]
    assert max(map(cell_len, lines)) <= width
    assert "라벨" in lines[1]
    assert "12.35" in lines[1]


def test_a_terminal_gets_a_live_table_with_the_running_trials_first(monkeypatch, capsys):
    monkeypatch.setattr(board, "is_interactive", lambda: True)
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    live = board.Board(SPACE, TRIALS, planned=4)
    with live.shown():
        live.redraw(RMSE)
    drawn = capsys.readouterr().err
    assert drawn.index("running") < drawn.index("finished") < drawn.index("1 of 4 trials done")
