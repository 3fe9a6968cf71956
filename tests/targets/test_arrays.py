import numpy as np
import pytest

from orchestrator.config.compose import compose
from orchestrator.config.identity import identify
from orchestrator.data.prepare import prepare
from tests.targets.used import picture, served, trained

FORECAST = [
    "data.source={_target_:series.windows,window:12}",
    "data.target_kind=array",
    "data.input_kind=vector",
]


@pytest.fixture
def series(workdir):
    (workdir / "series.py").write_text(
        "import numpy as np\n"
        "def windows(window, ahead=3):\n"
        "    values = 5000 + 100 * np.sin(np.arange(400)[:, None] / 5 + [0, 1])\n"
        "    rows = np.stack([values[at : at + window + ahead] for at in range(300)]).astype('float32')\n"
        "    return rows[:, :window, 0], rows[:, window:]\n"
    )


def test_a_forecast_is_learned_and_scored_in_the_users_units(series, workdir):
    model, logged = trained(*FORECAST)
    source = {}
    exec((workdir / "series.py").read_text(), source)
    x, y = source["windows"](12)
    predicted, scores = model.predict(x)["prediction"], model.evaluate((x, y))
    assert predicted.shape == y.shape
    assert scores["rmse"] == pytest.approx(np.sqrt(np.mean((predicted - y) ** 2)), rel=1e-3)
    assert scores["mae"] == pytest.approx(np.abs(predicted - y).mean(), rel=1e-3)
    assert scores["loss"] == pytest.approx(scores["rmse"] ** 2, rel=1e-3)
    assert scores["rmse"] < 20
    assert model.evaluate()["val/loss"] <= logged["val/loss"] * 1.0001
    np.testing.assert_allclose(
        np.stack(served(model, {"x": x[:4].tolist()}).prediction), predicted[:4], rtol=1e-5
    )
    assert "true label" in picture(workdir, "predicted_against_true.svg")


def test_a_sources_arguments_make_its_rows_and_the_runs_identity(series):
    configs = [
        compose([*FORECAST, *more]) for more in ([], ["data.source.window=6"], ["+data.source.ahead=1"])
    ]
    fields = [prepare(config.data).preprocessor.fields for config in configs]
    assert [(each["numbers"].shape, each["target"].shape) for each in fields] == [
        ((12,), (3, 2)),
        ((6,), (3, 2)),
        ((12,), (1, 2)),
    ]
    assert len({identify(config, "").settings for config in configs}) == 3


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{_target_:series.windows,widnow:3}", "It takes (window, ahead=3)"),
        ("series.windows", "NAME:VALUE"),
        ("{window:3}", "a function with its arguments"),
    ],
)
def test_arguments_that_a_source_cannot_take_are_refused(series, cli, source, message):
    done = cli("prepare", f"data.source={source}")
    assert done.returncode == 2
    assert message in done.stderr


def test_the_only_column_is_an_autoencoders_input_and_its_unchanged_target(workdir, cli):
    x = np.random.default_rng(0).normal(50, 9, size=(40, 5)).astype("float32")
    np.savez("rows.npz", x=x)
    overrides = [
        "data.path=rows.npz",
        "data.target=x",
        "data.target_kind=array",
        "data.validation_fraction=0",
    ]
    dataset = prepare(compose(overrides).data)
    assert dataset.preprocessor.inputs == ["x"]
    np.testing.assert_array_equal(dataset.splits["train"].take(np.arange(40))["target"], x)
    x[3, 1] = np.nan
    np.savez("rows.npz", x=x)
    assert "row 4: the target x has a value that is missing" in cli("prepare", *overrides).stderr
