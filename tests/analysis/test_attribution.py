import pytest

from orchestrator.analysis.attribution import attribute
from orchestrator.analysis.sampler import StackSample
from orchestrator.runtime.stacks import Line, Role

SOURCE = """\
def evaluate():
    step()
def train_and_evaluate():
    for batch in train_dataset:
        loss = step(batch)
        print(loss.numpy())
        evaluate()
def run_test():
    model.fit()
"""


@pytest.mark.parametrize(
    ("stack", "activity", "line"),
    [
        ([Role.COMPILED, 5], "compute", None),
        ([Role.FETCH, Role.FRAMEWORK, 6], "compute", None),
        ([Role.COMPILED, Role.FIT, 9], "compute", None),
        ([Role.COMPILED, 2, 7], "evaluation", 2),
        ([Role.INPUT, 4], "input", 4),
        ([4], "other", None),
        ([6], "python", 6),
    ],
)
def test_a_line_answers_only_for_time_that_changing_it_could_save(tmp_path, stack, activity, line):
    script = tmp_path / "train.py"
    script.write_text(SOURCE, encoding="utf-8")
    items = tuple(item if isinstance(item, Role) else Line(str(script), item) for item in stack)

    (cost,) = attribute({StackSample(None, items): 1.0})

    assert (cost.activity, cost.line and cost.line.number) == (activity, line)
