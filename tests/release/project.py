"""The project folder that version 0.1.0 left in `project-0.1.0.tar.xz`, and how to look into it.

Like all of this folder, it imports nothing from inside the package, so it runs against any version.
"""

import json
import tarfile
from pathlib import Path

from mlflow import MlflowClient

HERE = Path(__file__).parent
ARCHIVE = "project-0.1.0"

_ROWS = "device=cpu trainer.jit=false data.path=rows.csv trainer.batch_size=8 trainer.log_every=3"
_NUMBERS = f"{_ROWS} data.inputs=[size,shop]"
_HOOKED = "hooks=[shop.remember] trainer.eval_every=4 checkpoint.every_steps=5 trainer.epochs=3"
_BINARY = f"+experiment=regression {_NUMBERS} data.target=large task.loss=binary_crossentropy"
_BINARY += " model._target_=shop.net model.activation=sigmoid"

# The commands that wrote the runs. An epoch of rows.csv has six steps.
FINISHED = {
    "text": f"+experiment=text {_ROWS} data.inputs=[질문] data.target=large model.width=8 trainer.epochs=2",
    "chatbot": f"+experiment=chatbot {_ROWS} data.inputs=[질문] data.target=answer model.width=8 "
    "model.units=16 optimizer.learning_rate=0.03 trainer.epochs=12",
    "price": f"+experiment=regression {_NUMBERS} data.target=price model.hidden=[8] trainer.epochs=2",
    # The next three were trained under rules that later versions correct for new runs.
    "binary": f"{_BINARY} trainer.epochs=2",
    "rescaled": "+experiment=digits device=cpu trainer.jit=false data.limit=100 trainer.log_every=3 "
    "model._target_=shop.rescaling_net trainer.epochs=2",
    "replicas": f"+experiment=table {_NUMBERS} data.target=grade model.hidden=[8] model.dropout=0 "
    "optimizer=sgd optimizer.learning_rate=0.5 optimizer.global_clipnorm=0.05 device.cpu_replicas=2 "
    "trainer.epochs=1",
    # Its diagnosis has a finding.
    "slow": f"+experiment=table {_NUMBERS} data.target=grade data.test_path=new.csv model.hidden=[8] "
    "hooks=[shop.wait] trainer.epochs=2",
}
# Killed at step 12, so its newest checkpoint is that of step 10, in the middle of the second epoch.
KILLED = f"+experiment=table {_NUMBERS} data.target=grade model._target_=shop.net {_HOOKED} "
KILLED += "data.batch_transform=shop.jitter optimizer.learning_rate=0.02 run_name=killed"
# Killed with one trial finished, one started and one waiting.
SWEEP = f"-m {_BINARY} {_HOOKED} search.parallel=1 optimizer.learning_rate=0.01,0.02,0.03 name=rates"
SWEEP_NAME = "rates-sweep-1"


def unpack(name=ARCHIVE):
    """Into the working folder."""
    with tarfile.open(HERE / f"{name}.tar.xz") as archive:
        archive.extractall(filter="data")


def recorded(name):
    return json.loads((HERE / f"{name}-0.1.0.json").read_text("utf-8"))


def output_of(cli, *arguments):
    done = cli(*arguments)
    assert done.returncode == 0, done.stderr
    return done.stdout


def json_of(cli, *arguments):
    return json.loads(output_of(cli, *arguments, "--json"))


def client():
    return MlflowClient(f"sqlite:///{Path('mlflow.db').resolve()}")


def all_runs():
    return client().search_runs([found.experiment_id for found in client().search_experiments()])


def run_named(name):
    (run,) = (run for run in all_runs() if run.info.run_name == name)
    return run


def curves(run):
    """Every curve that does not measure the machine, as [step, value] pairs."""
    return {
        name: sorted(
            [point.step, point.value] for point in client().get_metric_history(run.info.run_id, name)
        )
        for name in run.data.metrics
        if name.startswith(("train/", "val/", "test/"))
    }
