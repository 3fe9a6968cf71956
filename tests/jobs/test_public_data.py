"""The built-in experiments learn real data at their defaults."""

import numpy as np
import pytest

import orchestrator
from orchestrator.config.compose import compose
from orchestrator.data.prepare import prepare

pytestmark = pytest.mark.slow


def test_penguin_species(workdir, shared_data):
    result = orchestrator.train(
        ["+experiment=table", f"data.path={shared_data}/penguins_raw.csv", "data.target=Species"]
    )
    assert result.best_score >= 0.95


def test_penguin_body_mass_beats_the_mean(workdir, shared_data):
    overrides = [
        "+experiment=regression",
        f"data.path={shared_data}/penguins_raw.csv",
        "data.target=Body Mass (g)",
        "data.on_bad_row=skip",
    ]
    result = orchestrator.train(overrides)
    dataset = prepare(compose(overrides).data)
    validation = dataset.splits["validation"]
    off_the_mean = validation.take(np.arange(len(validation)))["target"] * dataset.preprocessor.target_scale
    mean_error = np.sqrt(np.mean(off_the_mean**2))
    print(f"{result.best_score:.0f} g against {mean_error:.0f} g")
    assert result.best_score < 0.6 * mean_error


def test_korean_text_labels(workdir, shared_data):
    result = orchestrator.train(
        [
            "+experiment=text",
            f"data.path={shared_data}/ChatbotData.csv",
            "data.inputs=[Q]",
            "data.target=label",
        ]
    )
    assert result.best_score >= 0.75
