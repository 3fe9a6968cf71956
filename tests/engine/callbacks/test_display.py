from types import SimpleNamespace

from orchestrator.engine.callbacks import display
from orchestrator.engine.progress import Progress


def test_the_pace_counts_neither_the_first_calls_nor_the_first_evaluation(monkeypatch, capsys):
    clock = SimpleNamespace(now=100.0)
    monkeypatch.setattr(display, "time", SimpleNamespace(monotonic=lambda: clock.now))
    shown = display.Display(100, "val/loss")

    def train_to(step, seconds):
        clock.now += seconds
        progress = Progress(step=step, total_steps=1000, examples=step)
        shown.after_steps(progress, None)
        return progress

    train_to(99, 1)
    progress = train_to(100, 0.1)
    clock.now += 5
    shown.on_due(progress, {})
    train_to(150, 0.5)
    shown.on_due(train_to(200, 0.5), {})

    first, second = capsys.readouterr().err.splitlines()
    assert "left" not in first and "examples/s" not in first
    assert "100 examples/s  8.0 s left" in second
