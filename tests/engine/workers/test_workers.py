import signal
from pathlib import Path

import psutil
import pytest

from orchestrator.store.tracking import tags
from orchestrator.store.tracking.connection import open_store
from orchestrator.store.tracking.lookup import find_run, runs_tagged
from tests.runs import curves
from tests.runtime.cluster.nodes import two_nodes

pytestmark = pytest.mark.slow

TEXT = [
    "+experiment=text",
    "data.path=rows.csv",
    "data.validation_path=new.csv",
    "data.inputs=[text]",
    "data.target=label",
    "model._target_=mine.Net",
    "trainer.batch_size=10",
    "trainer.epochs=4",
    "trainer.patience=null",
    "trainer.log_every=2",
    "checkpoint.every_steps=5",
]
HARD = [
    *TEXT,
    "data.batch_transform=mine.blank_words",
    "hooks=[mine.hook]",
    "optimizer.global_clipnorm=0.5",
    "trainer.precision=mixed_float16",
    "trainer.shards=4",
]
SCRIPT = """
import random, keras, numpy as np
numbers = np.random.default_rng(0)
towns = np.array(["서울", "부산", "대구"] * 35, object)[:103, None]
x = {"size": numbers.normal(size=(103, 3)), "town": towns}
y = (x["size"].sum(axis=1) > 0).astype(int)
size, town = keras.Input((3,), name="size"), keras.Input((1,), dtype="string", name="town")
hot = keras.layers.StringLookup(vocabulary=["서울", "부산"], output_mode="multi_hot", dtype="float32")(town)
hidden = keras.layers.Dense(8)(keras.layers.Concatenate()([size, keras.ops.cast(hot, "float32")]))
hidden = keras.layers.Dropout(0.2)(keras.layers.BatchNormalization()(hidden))
model = keras.Model({"size": size, "town": town}, keras.layers.Dense(1, "sigmoid")(hidden))
model.compile(keras.optimizers.Adam(0.05), "binary_crossentropy", metrics=[keras.metrics.AUC(name="auc")])
slower = keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2)
for _ in range(2):
    history = model.fit(x, y, 16, epochs=2, validation_split=0.2, callbacks=[slower], verbose=0)
with open("ran.txt", "a") as file:
    print(history.history["val_auc"], random.random(), file=file)
"""


def last():
    return find_run(open_store(), "last")


def outcome(run):
    assert run.status == "FINISHED"
    assert tags.NOT_BIT_EXACT not in run.tags
    return run.tags[tags.WEIGHTS_SHA256], curves(run.id)


def test_any_number_of_workers_gives_the_same_bits_also_after_a_kill(command):
    command(*HARD)
    alone = outcome(last())
    assert len(alone[1]["train/loss"]) == 12

    listening = 'Path("listeners.txt").write_text(__import__("subprocess").getoutput("ss -Hltn"))'
    assert "on 4 workers" in command(*HARD, "device.workers=4", fault=listening)
    assert outcome(last()) == alone
    addresses = [line.split()[3] for line in Path("listeners.txt").read_text().splitlines()]
    assert sum("%lo:" in address for address in addresses) == 4
    assert all("%lo:" in address or "127.0.0.1" in address for address in addresses), addresses

    kill_command = "os.kill(os.getppid(), signal.SIGKILL); signal.pause()"
    command(*HARD, "device.workers=2", fault=kill_command, status=-signal.SIGKILL)
    killed = last()
    assert "Continuing" in command(*HARD)
    assert (last().id, outcome(last())) == (killed.id, alone)


def test_a_run_goes_on_by_itself_when_a_worker_or_the_chief_is_lost(command):
    command(*HARD)
    alone = outcome(last())
    # Each fault leaves the next one for the next start.
    chief = "Path('fault.txt').write_text('followers()[0].suspend()'); os.kill(os.getpid(), 9)"
    follower = f"Path('fault.txt').write_text({chief!r}); followers()[0].kill(); signal.pause()"
    output = command(*HARD, "device.workers=2", "resume=never", "checkpoint.every_steps=11", fault=follower)
    assert all(
        cause in output for cause in ("worker 1 died", "ended by signal 9", "worker 1 has not answered")
    )
    assert outcome(last()) == alone
    assert last().name == "text-2"


def test_ctrl_c_saves_and_without_shards_other_workers_are_not_bit_exact(command):
    plain = [*TEXT, "hooks=[mine.hook]"]
    output = command(*plain, "device.workers=2", fault="os.killpg(0, signal.SIGINT)", status=130)
    assert "Stopped text-1" in output
    assert last().status == "KILLED"
    assert "from step 12" in command("resume", "last", "device.workers=3")
    assert "replicas was 2 and is 3" in last().tags[tags.NOT_BIT_EXACT]


def test_a_run_on_two_nodes_goes_on_with_one_worker_when_a_node_is_lost(command, monkeypatch):
    command(*HARD)
    alone = outcome(last())
    with two_nodes(monkeypatch, command.prefix) as (address, raylet):
        on_cluster = [*HARD, f"ray.address={address}"]
        assert "has room for 2 workers" in command(*on_cluster, "device.workers=4", status=2)
        output = command(*on_cluster, "device.workers=2", fault=f"os.kill({raylet}, 9); signal.pause()")
        assert not psutil.pid_exists(raylet) or psutil.Process(raylet).status() == "zombie"
    assert "on 2 workers" in output
    assert "room for 1 of the 2 workers" in output
    assert "raylet" not in output
    assert outcome(last()) == alone


@pytest.mark.parametrize(
    ("settings", "line"),
    [
        (["data.batch_transform=mine.blank_words"], 'raise ValueError("no such word")'),
        (["data.batch_transform=mine.nine_on_followers", "task._target_=mine.Checked"], "assert_less"),
    ],
)
def test_an_error_on_another_worker_is_reported_once_with_its_line(command, settings, line):
    Path("bad-transform").touch()
    output = command(*TEXT, *settings, "device.workers=2", status=1)
    number = next(n for n, text in enumerate(Path("mine.py").read_text().splitlines(), 1) if line in text)
    assert output.count(f'mine.py", line {number},') == 1, output
    assert output.count("Training text-1") == 1
    assert last().status == "FAILED"


def test_a_script_runs_once_and_has_the_same_bits_on_two_workers(command):
    Path("train.py").write_text(SCRIPT, "utf-8")
    command("run", "seed=0", "trainer.shards=2", "train.py")
    alone = outcome(last())
    assert "on 2 workers" in command("run", "seed=0", "trainer.shards=2", "device.workers=2", "train.py")
    assert outcome(last()) == alone
    first, second = Path("ran.txt").read_text().splitlines()
    assert first == second


def test_a_sweep_has_trials_with_several_workers(command):
    command("-m", *TEXT, "trainer.shards=2", "device.workers=1,2")
    trials = runs_tagged(open_store(), {tags.PARENT: last().id})
    assert sorted("2 workers" in trial.tags[tags.DEVICE] for trial in trials) == [False, True]
    assert outcome(trials[0]) == outcome(trials[1])
