"""The contenders of `fit.py`. Each lives in a process of its own, where TensorFlow has its usual threads."""

import contextlib
import inspect
import io
import time
from unittest import mock

import numpy as np

from orchestrator.config.compose import compose
from orchestrator.config.user_code import import_object
from orchestrator.data.fields import END, START, TARGET
from orchestrator.data.prepare import prepare
from orchestrator.devices.quiet import import_tensorflow

PADDED_LENGTH = 22


class Fit:
    """`model.fit` on the same rows, model, optimizer, batch size and metrics, with its arrays ready in
    memory."""

    def __init__(
        self,
        overrides: list[str],
        jit: bool | str = "auto",
        steps_per_execution: int = 1,
        one_hot_loop: bool = False,
    ) -> None:
        import_tensorflow()
        import keras

        config = compose(overrides)
        with contextlib.redirect_stderr(io.StringIO()):
            dataset = prepare(config.data)
        target = dataset.preprocessor.fields[TARGET]
        self.is_text, self.classes = target.kind == "tokens", target.sizes[0]
        self.batch_size, self.one_hot_loop, self.position = config.trainer.batch_size, one_hot_loop, 0
        self.train, self.validation = (self._arrays(dataset.splits[name]) for name in ("train", "validation"))
        keras.utils.set_random_seed(0)
        model_type = import_object(config.model.pop("_target_"))
        offers = (
            {"vocabulary_size": self.classes}
            if self.is_text
            else {"outputs": self.classes, "input_shapes": self.train[0].shape[1:]}
        )
        named = inspect.signature(model_type.__init__ if self.is_text else model_type).parameters
        self.model = model_type(
            **config.model, **{name: value for name, value in offers.items() if name in named}
        )
        loss = (
            keras.losses.CategoricalCrossentropy
            if one_hot_loop
            else keras.losses.SparseCategoricalCrossentropy
        )
        self.model.compile(
            import_object(config.optimizer.pop("_target_"))(**config.optimizer),
            loss(
                from_logits=True,
                reduction="mean_with_sample_weight" if self.is_text else "sum_over_batch_size",
            ),
            metrics=None if self.is_text else ["accuracy"],
            jit_compile=jit,
            steps_per_execution=steps_per_execution,
        )

    def run(self, steps: int) -> float:
        """Train on the next rows, and return examples a second. The set-up that each call of `fit` does is
        left out."""
        import keras

        rows = np.arange(self.position, self.position + steps * self.batch_size) % len(self.train[1])
        self.position += len(rows)
        x, y, weights = keras.tree.map_structure(
            lambda values: None if values is None else values[rows], self.train
        )
        times = []
        timer = keras.callbacks.LambdaCallback(
            on_epoch_begin=lambda *_: times.append(time.perf_counter()),
            on_epoch_end=lambda *_: times.append(time.perf_counter()),
        )
        if self.one_hot_loop:
            times.append(time.perf_counter())
            for start in range(0, len(rows), self.batch_size):
                batch = slice(start, start + self.batch_size)
                self.model.train_on_batch((x[0][batch], x[1][batch]), self._one_hot(y[batch]), weights[batch])
            times.append(time.perf_counter())
        else:
            self.model.fit(x, y, self.batch_size, sample_weight=weights, verbose=0, callbacks=[timer])
        return len(rows) / (times[1] - times[0])

    def validation_loss(self) -> float:
        import tensorflow as tf

        x, y, weights = self.validation
        total = 0.0
        for start in range(0, len(y), 256):
            batch = slice(start, start + 256)
            logits = self.model(tf.nest.map_structure(lambda values: values[batch], x))  # noqa: B023
            losses = tf.nn.sparse_softmax_cross_entropy_with_logits(y[batch], logits).numpy()
            total += float((losses if weights is None else losses * weights[batch]).sum())
        return total / (len(y) if weights is None else float(weights.sum()))

    def _arrays(self, rows) -> tuple:
        order = np.random.default_rng(0).permutation(len(rows))
        if not self.is_text:
            batch = rows.take(order)
            return batch["image"] / np.float32(255), batch[TARGET], None
        batch = rows.take(order, {"text_0": PADDED_LENGTH, TARGET: PADDED_LENGTH - 1})
        given = np.pad(batch[TARGET], [(0, 0), (1, 0)], constant_values=START)
        wanted = np.pad(batch[TARGET], [(0, 0), (0, 1)])
        return (batch["text_0"], given), np.where(wanted == 0, END, wanted), (given != 0).astype(np.float32)

    def _one_hot(self, targets: np.ndarray) -> np.ndarray:
        rows = []
        for sentence in targets:
            vectors = []
            for token in sentence:
                vector = np.zeros(self.classes)
                vector[token] = 1
                vectors.append(vector)
            rows.append(vectors)
        return np.array(rows, np.float32)


def ours(overrides: list[str], is_bare: bool = False) -> dict[str, float]:
    """One whole run. Its speed counts all its time but start-up, compiling and evaluation.

    A bare run has no stack sampler and no saves or deliveries while it trains, to show what those cost.
    """
    import orchestrator
    from orchestrator.tracking.opening import open_store

    with contextlib.ExitStack() as stack:
        stack.enter_context(contextlib.redirect_stderr(io.StringIO()))
        if is_bare:
            stack.enter_context(mock.patch("orchestrator.tracking.mirror.SEND_EVERY_S", 1e6))
            stack.enter_context(mock.patch("orchestrator.training.loop._BEST_WRITTEN_WITHIN_S", 1e6))
            stack.enter_context(mock.patch("orchestrator.training.loop.Loop._log"))
            stack.enter_context(mock.patch("orchestrator.run.execution.RunWatch"))
        result = orchestrator.train(
            [*overrides, "resume=never", *["checkpoint.every_seconds=null"] * is_bare]
        )
    client = open_store().client
    seconds = sum(result.metrics[f"time/{phase}_s"] for phase in ("input", "compute", "saving", "other"))
    return {
        "speed": result.steps * compose(overrides).trainer.batch_size / seconds,
        "first_loss": min(
            client.get_metric_history(result.id, "val/loss"), key=lambda point: point.step
        ).value,
        "xla": client.get_run(result.id).data.tags["jit"] == "true",
    }


def matrix_product_rate() -> float:
    """The best floating-point operations a second on large square matrices."""
    tf = import_tensorflow()
    matrix, best = tf.random.uniform([2048, 2048]), float("inf")
    for _ in range(5):
        started = time.perf_counter()
        tf.matmul(matrix, matrix)[0, 0].numpy()
        best = min(best, time.perf_counter() - started)
    return 2 * 2048**3 / best


_fits: dict[str, Fit] = {}


def call_fit(name: str, method: str, *arguments):
    """The way in for a process pool. Each contender keeps its compiled model from round to round."""
    if method == "start":
        _fits[name] = Fit(*arguments)
        return None
    return getattr(_fits[name], method)(*arguments)
