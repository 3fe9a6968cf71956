"""A run of each built-in task and model. The layers are narrow, which changes no count."""

import contextlib
import json
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np

import orchestrator
from orchestrator.engine.callbacks.profiler import SlowdownWatch
from orchestrator.engine.loop import Loop
from orchestrator.engine.progress import Diverged
from orchestrator.engine.stepper import Stepper
from tests.gpu.copies import peers
from tests.gpu.copies.counting import BATCH_SIZE, Counts, count_engine
from tests.tiny_encoders import text_encoder

ROWS = 40 * BATCH_SIZE  # so that no counted step is at the end of an epoch
COMMON = (
    f"device=gpu resume=never trainer.batch_size={BATCH_SIZE} trainer.log_every=1000 trainer.patience=null "
    "data.validation_fraction=0 checkpoint.every_seconds=null trainer.postmortem_seconds=0"
)
TABLE = "data.path=rows.jsonl data.inputs=[size,shop] model.hidden=[8,8]"
TEXT = "data.path=rows.jsonl data.inputs=[question] model.width=8"
TWO_TEXTS = "data.path=rows.jsonl data.inputs=[question,answer] model.width=8"
CHATBOT = f"+experiment=chatbot {TEXT} data.target=answer model.units=8 task.samples=0"
# The overrides of each run, and its peer.
TASKS = {
    "table": (f"+experiment=table {TABLE} data.target=grade", peers.table),
    "table_ensemble": (f"+experiment=table model=table_ensemble {TABLE} data.target=grade", peers.table),
    "regression": (f"+experiment=regression {TABLE} data.target=price", peers.regression),
    "labels": (f"+experiment=table {TABLE} data.target=marks data.target_kind=labels", peers.labels),
    "array": (f"+experiment=table {TABLE} data.target=pair data.target_kind=array", peers.array),
    "several": (f"+experiment=table {TABLE} data.target=[grade,price]", peers.several),
    "images": ("+experiment=images data.path=images.npz model.filters=[8,8] model.hidden=[8]", peers.images),
    "mask": ("data.path=masks.npz data.target=label data.target_kind=mask model.filters=[8,8]", peers.mask),
    "text": (f"+experiment=text {TEXT} data.target=grade", peers.text),
    "tags": (f"+experiment=text {TEXT} data.target=marks data.target_kind=tags", peers.tags),
    "pairs": (f"+experiment=pairs {TWO_TEXTS} data.negatives=1", peers.pairs),
    "retrieval": (f"+experiment=pairs task=retrieval {TWO_TEXTS} data.negatives=0", peers.pairs),
    "similarity": (f"+experiment=similarity {TWO_TEXTS} data.target=price", peers.similarity),
    "gru": (f"{CHATBOT} model=gru", peers.gru),
    "lstm_attention": (f"{CHATBOT} model=lstm_attention", peers.lstm_attention),
    "transformer": (f"{CHATBOT} model=transformer model.heads=2", peers.transformer),
    "pretrained": (
        "+experiment=text model=pretrained model.preset=bert data.path=rows.jsonl data.inputs=[thing] "
        "data.target=grade",
        peers.text_transformer,
    ),
}


class Counted(BaseException):
    """Ends a run once its steps have been counted."""


def write_data(folder: Path) -> None:
    """Write the files that the runs read. All texts have two words, so that any batches can form a block."""
    generator = np.random.default_rng(0)
    with (folder / "rows.jsonl").open("w") as file:
        for size in generator.integers(100, size=ROWS).tolist():
            colour = ["red", "blue", "green"][size % 3]
            thing = ["cat", "sea"][size % 2]
            row = {
                "size": size,
                "shop": thing,
                "thing": f"a {thing}",
                "grade": colour,
                "price": 10.5 * size,
                "marks": [colour, thing],
                "pair": [size, -size],
                "question": f"{colour} {thing}",
                "answer": f"{thing} {colour}",
            }
            print(json.dumps(row), file=file)
    images = generator.integers(256, size=(ROWS, 8, 8), dtype=np.uint8)
    np.savez(folder / "images.npz", x=images, y=np.arange(ROWS) % 3)
    np.savez(folder / "masks.npz", x=images, y=images // 100)
    text_encoder(folder / "bert")


def count_peer(name: str, uses_xla: bool) -> Counts:
    _, make_peer = TASKS[name]
    return make_peer().count(uses_xla)


def count_ours(name: str, uses_xla: bool) -> dict[str, Counts]:
    """Count the steps of a real run's loop, with its input thread and its callbacks."""
    overrides, _ = TASKS[name]
    run_loop = Loop.run
    run_block = Stepper.run
    counts = {}

    def run_whatever_the_loss(stepper, steps, progress):
        """The stand-in leaves the results of cuDNN and XLA uncomputed, so they may not be finite."""
        with contextlib.suppress(Diverged):
            run_block(stepper, steps, replace(progress))
        progress.step += steps.block.count

    def count_and_end(loop, progress):
        # The sampler of Python's stacks can be started only once.
        callbacks = [each for each in loop.callbacks if not isinstance(each, SlowdownWatch)]
        saver = replace(loop.saver, requires_finite=False)

        def train(steps):
            progress.extend_to(progress.step + steps)
            run_loop(replace(loop, callbacks=callbacks, saver=saver), progress)

        assert loop.stepper.plan.xla == uses_xla
        counts.update(count_engine(train))
        raise Counted

    with (
        mock.patch.object(Loop, "run", count_and_end),
        mock.patch.object(Stepper, "run", run_whatever_the_loss),
    ):
        try:
            orchestrator.train(f"{overrides} {COMMON} trainer.jit={uses_xla}".split())
        except Counted:
            return counts
    raise AssertionError(f"{name} ended without training.")
