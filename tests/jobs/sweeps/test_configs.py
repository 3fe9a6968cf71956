import pytest

from orchestrator.config.compose import compose
from orchestrator.config.schema import Key
from orchestrator.errors import UserError
from orchestrator.jobs.sweeps import plan as plans
from orchestrator.jobs.sweeps.plan import SweepPlan, TrialConfigs, widened
from orchestrator.jobs.sweeps.record import SweepRecord
from orchestrator.jobs.sweeps.space import read_space


def plan(*overrides):
    return SweepPlan.of(read_space(["+experiment=digits", *overrides], None), None)


@pytest.mark.parametrize(
    "overrides",
    [
        ["optimizer=adam,sgd", "optimizer.learning_rate=1,1e-3", "trainer.jit=true,auto"],
        ["model.hidden=[8],[4,4]", "trainer.patience=null,2", "notes=가,'a, b'"],
        ["seed=1,2", "trainer.epochs=${seed}"],
    ],
)
def test_each_config_is_the_one_that_hydra_composes(overrides):
    space = read_space(overrides, None)
    configs = TrialConfigs(space, None)
    for choices in space.corners():
        assert configs.of(choices) == compose(space.overrides(choices))


def test_an_interpolation_in_the_users_file_follows_the_swept_value(workdir):
    (workdir / "conf/experiment").mkdir(parents=True)
    (workdir / "conf/experiment/mine.yaml").write_text("# @package _global_\ntrainer:\n  epochs: ${seed}\n")
    checked = SweepPlan.of(read_space(["+experiment=mine", "seed=1,2"], None), None).checked
    assert [config.trainer.epochs for config in checked] == [1, 2]


def test_a_sweeps_identity_ignores_order_placement_and_length_but_not_settings():
    identity = plan("seed=0,1", "model.dropout=0,0.5").identity()
    reworded = plan("model.dropout=0.5,0", "seed=1,0", "search.parallel=1", "search.trials=3")
    assert reworded.identity() == identity
    assert plan("seed=0,1", "model.dropout=0,0.5", "trainer.epochs=2").identity() != identity
    assert plan("seed=0,1", "model.dropout=0,0.5", "search=tpe").identity() != identity


def test_a_sweeps_identity_survives_a_release_that_adds_a_key(monkeypatch):
    identity = plan("seed=0,1").identity()
    keys, values = plans.schema_keys(), plans.essential_values
    monkeypatch.setattr(plans, "schema_keys", lambda: keys | {"trainer.added": Key(int, 7, {})})
    monkeypatch.setattr(plans, "essential_values", lambda *given: values(*given) | {"trainer.added": 7})
    assert plan("seed=0,1").identity() == identity


def test_a_secret_is_not_stored_with_the_plan_and_is_asked_for_again(tmp_path):
    signed = "data.path=https://example.invalid/rows.csv?signature=abcdef"
    record = SweepRecord(tmp_path)
    record.save_plan(plan(signed, "seed=0,1").space, [])
    assert "abcdef" not in (tmp_path / "plan.json").read_text()
    with pytest.raises(UserError, match=r"Pass data\.path"):
        widened(record.space(), [], None)
    assert widened(record.space(), [signed], None).shared.data.path.endswith("abcdef")


def test_a_large_grid_checks_each_value_once_and_each_kind_of_data():
    large = plan("seed=range(0,5000)", "data.limit=300,400", "data.split_seed=1,2", "model.dropout=0,0.1")
    assert (large.size, len(large.checked)) == (40_000, 6)
    assert len({repr(config.data) for config in large.checked}) == 4
    with pytest.raises(UserError, match=r"trainer\.batch_size=0 is not possible"):
        plan("trainer.batch_size=8,0,16", "seed=range(0,5000)")
