"""A sweep's identity includes the files of its pretrained model."""

from orchestrator.config.compose import compose
from orchestrator.jobs.sweeps.data import SharedData
from orchestrator.store.tracking import tags
from orchestrator.store.tracking.connection import open_store
from tests.tiny_encoders import text_encoder


def test_other_weights_under_the_same_name_make_another_sweep(workdir, sentences):
    store = open_store()
    encoder = text_encoder(workdir / "encoder")
    data = [f"data.path={sentences}", "data.inputs=[a]", "data.target=label"]
    config = compose(["+experiment=text", "model=pretrained", f"model.preset={encoder}", *data])
    first = SharedData(store).prepare(config)

    # An earlier release recorded only the data on the sweep, and the model on each trial.
    plain, _, digest = first.partition(",preset:")
    experiment = store.experiment_id("text")
    sweep = store.get_run(store.create_run(experiment, "sweep", {tags.DATA_FINGERPRINT: plain}))
    trial = store.create_run(experiment, "trial", {tags.PARENT: sweep.id, tags.PRESET_HASH: digest})
    store.client.log_param(trial, "model.preset", str(encoder))
    assert SharedData(store, [sweep]).prepare(config) == plain

    text_encoder(encoder, seed=1)
    assert SharedData(store).prepare(config) != first
    assert SharedData(store, [sweep]).prepare(config) not in (first, plain)
