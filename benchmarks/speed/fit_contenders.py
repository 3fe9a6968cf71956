"""The contenders of `fit.py`. Each lives in a process of its own, where TensorFlow has its usual threads."""

import contextlib
import inspect
import io
import json
import os
import queue
import threading
import time
import timeit
from collections import Counter
from unittest import mock

import numpy as np

import orchestrator
from orchestrator.analysis.sampler import Sampler
from orchestrator.config.compose import compose
from orchestrator.config.user_code import import_object
from orchestrator.data.fields import END, START, TARGET
from orchestrator.data.prepare import prepare
from orchestrator.runtime.devices import cpu
from orchestrator.runtime.devices.quiet import import_tensorflow
from orchestrator.store.tracking.connection import open_store
from orchestrator.store.tracking.lookup import find_run

PADDED_LENGTH = 22


class Fit:
    """`model.fit` on our rows, model, optimizer, batch size and metrics, with its arrays in memory."""

    def __init__(
        self,
        overrides: list[str],
        jit: bool | str = "auto",
        steps_per_execution: int = 1,
        onednn: bool | None = None,
    ) -> None:
        if onednn is not None:
            os.environ["TF_ENABLE_ONEDNN_OPTS"] = str(int(onednn))
        with mock.patch.object(cpu, "vector_units", return_value=[]):  # so we choose nothing
            import_tensorflow()
        import keras

        config = compose(overrides)
        with contextlib.redirect_stderr(io.StringIO()):
            dataset = prepare(config.data)
        target = dataset.preprocessor.fields[TARGET]
        self.is_text = target.kind == "tokens"
        self.classes = target.sizes[0]
        self.batch_size = config.trainer.batch_size
        self.position = 0
        self.train = self._arrays(dataset.splits["train"])
        self.validation = self._arrays(dataset.splits["validation"])
        self._work = {
            "model": dict(config.model),
            "classes": self.classes,
            "rate": config.optimizer["learning_rate"],
            "batch_size": self.batch_size,
        }
        keras.utils.set_random_seed(0)
        model_type = import_object(config.model.pop("_target_"))
        if self.is_text:
            self.model = model_type(**config.model, vocabulary_size=self.classes)
            reduction = "mean_with_sample_weight"
            metrics = None
        else:
            offers = {"outputs": self.classes, "input_shapes": self.train[0].shape[1:]}
            named = offers.keys() & inspect.signature(model_type).parameters
            self.model = model_type(**config.model, **{name: offers[name] for name in named})
            reduction = "sum_over_batch_size"
            metrics = ["accuracy"]
        self.model.compile(
            import_object(config.optimizer.pop("_target_"))(**config.optimizer),
            keras.losses.SparseCategoricalCrossentropy(from_logits=True, reduction=reduction),
            metrics=metrics,
            jit_compile=jit,
            steps_per_execution=steps_per_execution,
        )

    def run(self, steps: int) -> float:
        """Train on the next rows, and return the seconds a step.

        The first execution is not timed, because each call of `fit` starts its pipeline anew.
        """
        import keras

        rows = np.arange(self.position, self.position + steps * self.batch_size) % len(self.train[1])
        self.position += len(rows)
        x, y, weights = self.train
        x, y = keras.tree.map_structure(lambda values: values[rows], (x, y))
        if weights is not None:
            weights = weights[rows]
        started_at: dict[int, float] = {}

        def mark(step: int, logs=None) -> None:
            started_at[step] = time.perf_counter()

        timer = keras.callbacks.LambdaCallback(on_train_batch_begin=mark, on_epoch_end=lambda *_: mark(steps))
        self.model.fit(x, y, self.batch_size, sample_weight=weights, verbose=0, callbacks=[timer])
        second = sorted(started_at)[1]
        return (started_at[steps] - started_at[second]) / (steps - second)

    def save_for_peers(self, path: str) -> None:
        x, y, weights = self.train
        if not self.is_text:
            x = [x]
            weights = np.ones(len(y), np.float32)
        np.savez(path, *x, y, weights, work=json.dumps(self._work))

    def validation_loss(self) -> float:
        import tensorflow as tf

        x, y, weights = self.validation
        if weights is None:
            weights = np.ones(len(y), np.float32)
        total = 0.0
        for start in range(0, len(y), 256):
            batch = slice(start, start + 256)
            logits = self.model(tf.nest.map_structure(lambda values: values[batch], x))  # noqa: B023
            losses = tf.nn.sparse_softmax_cross_entropy_with_logits(y[batch], logits).numpy()
            total += float((losses * weights[batch]).sum())
        return total / float(weights.sum())

    def _arrays(self, rows) -> tuple:
        order = np.random.default_rng(0).permutation(len(rows))
        if not self.is_text:
            batch = rows.take(order)
            return batch["image"] / np.float32(255), batch[TARGET], None
        batch = rows.take(order, {"text_0": PADDED_LENGTH, TARGET: PADDED_LENGTH - 1})
        given = np.pad(batch[TARGET], [(0, 0), (1, 0)], constant_values=START)
        wanted = np.pad(batch[TARGET], [(0, 0), (0, 1)])
        return (batch["text_0"], given), np.where(wanted == 0, END, wanted), (given != 0).astype(np.float32)


class Ours:
    """A real run, with tracking, checkpoints and diagnosis. It waits for its turn at each evaluation."""

    def __init__(self, overrides: list[str]) -> None:
        self._turns = queue.Queue()
        self._results = queue.Queue()
        self._thread = threading.Thread(target=self._train, args=(overrides,), daemon=True)

    def run(self, steps: int) -> float:
        """Return the seconds a step, from the end of one evaluation to the start of the next."""
        if self._thread.is_alive():
            self._turns.put(None)
        else:
            self._thread.start()
        result = self._results.get()
        if isinstance(result, BaseException):
            raise result
        seconds, self._loss = result
        return seconds / steps

    def validation_loss(self) -> float:
        return self._loss

    def finish(self) -> bool:
        """Let the run end, and return whether it chose XLA."""
        self._turns.put(None)
        self._thread.join()
        return find_run(open_store(), "last").tags["jit"] == "true"

    def _train(self, overrides: list[str]) -> None:
        import_tensorflow()
        from orchestrator.engine.callbacks.validation import Validation

        evaluate = Validation.on_due
        started = time.perf_counter()

        def evaluate_and_wait(validation: Validation, progress, logs) -> None:
            nonlocal started
            seconds = time.perf_counter() - started
            evaluate(validation, progress, logs)
            self._results.put((seconds, logs["val/loss"]))
            self._turns.get()
            started = time.perf_counter()

        try:
            with mock.patch.object(Validation, "on_due", evaluate_and_wait):
                _train(overrides)
        except BaseException as error:
            self._results.put(error)


def bookkeeping_shares(overrides: list[str]) -> dict[str, float]:
    """Return what a run spends beside its steps, as shares of their time.

    Two runs differ by more than that, so it is counted within one: all that the loop does between steps but
    evaluating, and the background threads' processor time as though it held the steps up.
    """
    import_tensorflow()
    from orchestrator.engine.loop import Loop

    run = Loop.run
    spent = Counter()

    def thread_seconds() -> Counter:
        seconds = Counter()
        for thread in threading.enumerate():
            seconds[thread.name] += time.clock_gettime(time.pthread_getcpuclockid(thread.ident))
        return seconds

    def clocks(loop: Loop) -> Counter:
        return Counter(loop.cadence.ledger.seconds()) + thread_seconds()

    def counted_run(loop: Loop, progress) -> None:
        spent.subtract(clocks(loop))
        run(loop, progress)
        spent.update(clocks(loop))

    leave = Sampler.__exit__

    def counted_exit(sampler: Sampler, *error) -> None:
        # Its thread lives only within the loop.
        spent["stack-sampler"] += thread_seconds()["stack-sampler"]
        leave(sampler, *error)

    with mock.patch.object(Loop, "run", counted_run), mock.patch.object(Sampler, "__exit__", counted_exit):
        _train(overrides)
    parts = {
        "logging and progress": spent["other"],
        "copying weights": spent["saving"],
        "writing checkpoints": spent["orchestrator-saver_0"],
        "MLflow": spent["orchestrator-mirror"],
        "stack sampler": spent["stack-sampler"],
    }
    assert all(parts.values()), f"A thread or a phase has another name now: {parts}"
    return {name: seconds / (spent["input"] + spent["compute"]) for name, seconds in parts.items()}


def _train(overrides: list[str]):
    with contextlib.redirect_stderr(io.StringIO()):
        return orchestrator.train([*overrides, "resume=never"])


def matrix_product_rate() -> float:
    """Return the best floating-point operations a second on large square matrices."""
    tf = import_tensorflow()
    matrix = tf.random.uniform([2048, 2048])
    best = float("inf")
    for _ in range(5):
        started = time.perf_counter()
        tf.matmul(matrix, matrix)[0, 0].numpy()
        best = min(best, time.perf_counter() - started)
    return 2 * 2048**3 / best


def memory_rate(size: int) -> float:
    """Return the best bytes a second that all cores move, adding one array of `size` bytes to another."""
    tf = import_tensorflow()
    total, term = (tf.Variable(tf.ones([size // 4])) for _ in range(2))

    @tf.function
    def add() -> None:
        for _ in tf.range(50):
            total.assign_add(term)

    add()
    return 50 * 3 * size / min(timeit.repeat(add, number=1, repeat=7))


_contenders: dict[str, Fit | Ours] = {}


def call(kind: type, overrides: list[str], settings: dict, method: str, *arguments):
    """Call a method of a contender in this process, which keeps its compiled model from turn to turn."""
    if repr(settings) not in _contenders:
        _contenders[repr(settings)] = kind(overrides, **settings)
    return getattr(_contenders[repr(settings)], method)(*arguments)
