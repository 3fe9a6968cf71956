"""What the kill campaign trains. Each takes a few seconds, so that a kill costs little more than a start."""

import random
import shlex
from dataclasses import dataclass
from pathlib import Path

SCRIPT = """import keras
import numpy as np

keras.utils.set_random_seed(0)  # importing Keras draws random numbers, and a fork has done that already
numbers = np.random.default_rng(0)
x = numbers.normal(size=(400, 8)).astype("float32")
y = (x[:, :4].sum(axis=1) > 0).astype("float32")
layers = [keras.layers.Dense(16, "relu"), keras.layers.Dropout(0.2), keras.layers.Dense(1, "sigmoid")]
model = keras.Sequential([keras.Input((8,)), *layers])
model.compile(keras.optimizers.Adam(0.01), "binary_crossentropy")
plateau = keras.callbacks.ReduceLROnPlateau(patience=3)
model.fit(x, y, batch_size=16, epochs=40, validation_split=0.2, callbacks=[plateau], verbose=0)
"""
_PRICES = "+experiment=regression data.path=rows.csv data.inputs=[size,area] data.target=price"
_TEXTS = "data.path=rows.csv data.inputs=[text] data.target=label"
_SCORED = "trainer.log_every=5 trainer.epochs=null trainer.patience=null trainer.jit=false"


@dataclass(frozen=True)
class Workload:
    share: int  # of 500 kills
    arguments: str
    kills_a_run: int = 55
    is_python_call: bool = False  # through `orchestrator.train`, whose folds need no Ray
    has_workers: bool = False

    def words(self, more: list[str]) -> list[str]:
        words = shlex.split(self.arguments)
        if words[0] == "run":
            return ["run", *more, *words[1:]]
        return [*words, *more]


WORKLOADS = {
    "dense": Workload(
        200, f"{_PRICES} model.hidden=[64,64] schedule=plateau {_SCORED} trainer.max_steps=1500"
    ),
    "dense-xla": Workload(
        10,
        f"{_PRICES} {_SCORED} trainer.jit=true trainer.max_steps=400",
    ),
    # Large enough for the second kernel's gradient to be matrix products.
    "cnn": Workload(
        55,
        "+experiment=digits data.limit=400 model=cnn data.image_size=24 model.filters=[32,32] "
        f"model.hidden=[32] model.batch_norm=true {_SCORED} trainer.max_steps=400",
    ),
    "gru": Workload(
        18,
        "+experiment=chatbot data.path=rows.csv data.inputs=[text] data.target=reply model.width=16 "
        f"model.units=16 data.limit=200 trainer.batch_size=16 {_SCORED} trainer.max_steps=150",
    ),
    # Large enough for Adam to update only the used rows, and for the saver to hold one copy at most.
    "embedding": Workload(
        15,
        f"+experiment=text {_TEXTS} model._target_=wide.net ~model.width ~model.hidden ~model.dropout "
        f"{_SCORED} trainer.max_steps=48",
    ),
    "script": Workload(125, "run train.py"),
    "folds": Workload(
        55,
        f"{_PRICES} data.folds=3 model.hidden=[16] {_SCORED} trainer.max_steps=200",
        is_python_call=True,
    ),
    "pretrained": Workload(
        12,
        f"+experiment=text {_TEXTS} model=pretrained model.preset=bert {_SCORED} trainer.max_steps=200",
    ),
    "folds-on-ray": Workload(
        3, f"{_PRICES} data.folds=2 search.retries=99 {_SCORED} trainer.max_steps=200", 3, has_workers=True
    ),
    "pbt": Workload(
        7,
        f"-m {_PRICES} search=pbt search.trials=3 search.retries=99 search.parallel=1 model.hidden=[16] "
        f"'optimizer.learning_rate=tag(log,interval(1e-4,1e-1))' {_SCORED} trainer.max_steps=120 "
        "search.rounds=3 trainer.eval_every=20",
        7,
        has_workers=True,
    ),
}
_WIDE = """import keras


def net(outputs):
    table = keras.layers.Embedding(1 << 16, 256, mask_zero=True)
    return keras.Sequential([table, keras.layers.GlobalAveragePooling1D(), keras.layers.Dense(outputs)])
"""


def write_inputs(folder: Path) -> None:
    from tests.tiny_encoders import text_encoder

    numbers = random.Random(0)
    rows = ["size,area,price,text,reply,label"]
    for index in range(600):
        size = numbers.uniform(20, 200)
        mood = index % 2
        price = size * (1 + index % 3) + numbers.gauss(0, 9)
        text = f"{numbers.choice(['오늘', 'film', '점심'])} {numbers.randrange(999)} {['good', '별로'][mood]}"
        reply = f"{['다행', '아쉽네'][mood]} {index % 7}"
        rows.append(f"{size:.1f},{'가나다'[index % 3]},{price:.1f},{text},{reply},{mood ^ (index % 9 == 0)}")
    (folder / "rows.csv").write_text("\n".join(rows) + "\n", "utf-8")
    (folder / "train.py").write_text(SCRIPT)
    (folder / "wide.py").write_text(_WIDE)
    text_encoder(folder / "bert")
