"""Learn to answer a text with a text.

A model needs either `call((source, tokens))`, which gives the next token's logits at each position, or:

    encode(source, training) -> state            tensors, in any nesting, with one entry for each row
    decode(tokens, state, training) -> (outputs, state)
    project(outputs) -> logits                   optional; it then sees real tokens only

Ids are int32 [rows, length], with 0 as padding at the end. `decode` gets whole answers in training, and one
token at a time when it replies.
"""

import inspect
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from orchestrator.config.checks import require_at_least
from orchestrator.data.fields import END, PAD, START, TARGET, UNKNOWN
from orchestrator.errors import UserError
from orchestrator.models.lookup import rows_at, scatters_are_quick
from orchestrator.tasks.base import Evaluation, Task, TaskSetup, kind_of_target
from orchestrator.tasks.inputs import evenly_spread, text_fields, trimmed
from orchestrator.tasks.model_graph import logits_of, sums_to_one, traced
from orchestrator.tasks.sums import Measures, Sum, Tensors

_MEASURED_ROWS = 100_000
Step = Callable[[tf.Tensor, Any], tuple[tf.Tensor, Any]]
_NEVER = -1e30


class Seq2Seq(Task):
    main_metric = "perplexity"
    suits_xla = False
    applies_weights = True

    def __init__(
        self,
        beam: int = 1,
        max_length: int | None = None,
        samples: int = 8,
        ignore_methods: list[str] | None = None,
    ) -> None:
        self.ignore_methods = ignore_methods or self.ignore_methods
        require_at_least("task.beam", beam, 1)
        require_at_least("task.max_length", max_length, 1)
        self.beam = beam
        self.max_length = max_length
        self.samples = samples

    def build(self, setup: TaskSetup) -> None:
        (self.source,) = text_fields(setup.fields, 1, "A seq2seq task")
        if kind_of_target(setup.fields) != "tokens":
            raise UserError(
                "A seq2seq task needs a target of text.\nSet data.target, with data.target_kind=text."
            )
        super().build(setup)
        self.adapter = _Seq2SeqAdapter(self.model)
        self._check_output(setup)
        train = setup.splits["train"]
        measured = evenly_spread(len(train), _MEASURED_ROWS)
        longest = self.max_length or int(train.lengths(TARGET, measured).max()) + 1
        self.predict_options = {"beam": self.beam, "max_length": longest}
        shown = setup.splits.get("validation", train)
        self.shown = shown.take(evenly_spread(len(shown), self.samples or 1))
        self.decode_text = setup.preprocessor.decode_text
        self.reply: Callable | None = None

    def measure(self, batch: Tensors, seed: tf.Tensor, training: bool) -> Measures:
        answer = trimmed(batch[TARGET])
        given = tf.pad(answer, [[0, 0], [1, 0]], constant_values=START)
        wanted = tf.pad(answer, [[0, 0], [0, 1]])
        # The label at each position is the next token, or END after the last.
        real = tf.where(given != PAD)
        labels = tf.gather_nd(tf.where(wanted == PAD, END, wanted), real)
        state = self.adapter.encode(self._source(batch), training)
        outputs, _ = self.adapter.decode(given, state, training)
        logits = self._logits(outputs, lambda values: rows_at(values, real))
        losses = _cross_entropy(logits, labels)
        loss = cross_entropy = Sum.of(losses)
        weights = self.sample_weights(batch)
        if weights is not None:
            loss = Sum.of(losses * tf.gather(weights, real[:, 0]))
        if training:
            return {"loss": loss}
        # Perplexity has neither the rows' weights nor the model's own penalties, which are added to `loss`.
        return {"loss": loss, "cross_entropy": cross_entropy}

    def scores(self, means: Tensors, rows: Tensors) -> Tensors:
        return {"loss": means["loss"], "perplexity": tf.exp(means["cross_entropy"])}

    def predict(self, batch: Tensors, beam: Any = 1, max_length: Any = 1) -> Tensors:
        def step(tokens: tf.Tensor, state: Any) -> tuple[tf.Tensor, Any]:
            outputs, state = self.adapter.decode(tokens, state, False)
            return self._logits(outputs, lambda values: values[:, -1]), state

        source = self._source(batch)
        state = self.adapter.encode(source, False)
        tokens, score = beam_search(step, state, tf.shape(source)[0], beam, max_length)
        return {"tokens": tokens, "log_probability": score}

    def after_evaluation(self, evaluation: Evaluation) -> None:
        if not self.samples:
            return
        questions = {self.source: tf.constant(self.shown[self.source])}
        self.reply = self.reply or traced(lambda: self.predict(questions, **self.predict_options))
        replies = self.reply()["tokens"].numpy()
        columns = map(self.decode_text, (self.shown[self.source], replies, self.shown[TARGET]))
        lines = (
            "question: {}\nreply:    {}\nanswer:   {}\n".format(*row) for row in zip(*columns, strict=True)
        )
        evaluation.log_text("replies", "\n".join(lines))

    def _source(self, batch: Tensors) -> tf.Tensor:
        """Return the questions.

        An empty one becomes one unknown token, so that there is always something to attend to.
        """
        source = trimmed(batch[self.source])
        return tf.where((source == PAD) & (tf.range(tf.shape(source)[1]) == 0), UNKNOWN, source)

    def _logits(self, outputs: tf.Tensor, select: Callable[[tf.Tensor], tf.Tensor]) -> tf.Tensor:
        if hasattr(self.model, "project"):
            return logits_of(self.model.project(select(outputs)), self.is_distribution)
        return select(logits_of(outputs, self.is_distribution))

    def _check_output(self, setup: TaskSetup) -> None:
        source = self._source(setup.example)
        starts = tf.fill([len(source), 2], START)
        result = self.adapter.decode(starts, self.adapter.encode(source, False), False)
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise UserError("The model's decode must return two things: its outputs and its new state.")
        output = getattr(self.model, "project", tf.identity)(result[0][:, -1])
        size = setup.fields[TARGET].sizes[0]
        if result[0].shape[:2] != starts.shape or output.shape[1:] != (size,):
            raise UserError(
                f"The model must give logits of shape [rows, length, {size}], one for each token.\n"
                "An argument named vocabulary_size receives that number. Or try model=gru."
            )
        self.is_distribution = sums_to_one(output)


class _Seq2SeqAdapter:
    """A model's `encode` and `decode`. One with only `call` reads its whole reply again for each token."""

    def __init__(self, model: keras.Model) -> None:
        self.model = model
        self.keeps_state = hasattr(model, "encode")
        if self.keeps_state != hasattr(model, "decode"):
            raise UserError(f"{type(model).__name__} must define both encode and decode, or neither.")

    def encode(self, source: tf.Tensor, training: bool) -> Any:
        if self.keeps_state:
            return _call(self.model.encode, source, training=training)
        return source, tf.zeros([tf.shape(source)[0], 0], tf.int32)

    def decode(self, tokens: tf.Tensor, state: Any, training: bool) -> Any:
        if self.keeps_state:
            return _call(self.model.decode, tokens, state, training=training)
        source, earlier = state
        so_far = tf.concat([earlier, tokens], axis=1)
        outputs = self.model((source, so_far), training=training)
        return outputs[:, tf.shape(earlier)[1] :], (source, so_far)


@tf.custom_gradient
def _cross_entropy(logits: tf.Tensor, labels: tf.Tensor) -> tuple[tf.Tensor, Callable]:
    """Return each row's loss.

    TensorFlow's own sparse kernel is not vectorised, and takes twice as long on a CPU.
    """
    places = tf.stack([tf.range(tf.shape(labels)[0]), labels], axis=1)
    below_top = tf.reduce_max(logits, axis=1) - tf.gather_nd(logits, places)
    # Once nothing else needs the logits, the softmax and then the gradient can reuse their memory.
    with tf.control_dependencies([below_top]):
        probabilities = tf.nn.softmax(logits)
    # The label's own probability may round to zero. The top one cannot.
    losses = below_top - tf.math.log(tf.reduce_max(probabilities, axis=1))

    def gradient(upstream: tf.Tensor) -> tuple[tf.Tensor, None]:
        with tf.control_dependencies([losses]):
            if scatters_are_quick():
                return tf.tensor_scatter_nd_sub(probabilities * upstream[:, None], places, upstream), None
            wanted = tf.one_hot(labels, tf.shape(probabilities)[1], dtype=probabilities.dtype)
            return (probabilities - wanted) * upstream[:, None], None

    return losses, gradient


def _call(method: Callable, *arguments: Any, training: bool) -> Any:
    if "training" in inspect.signature(method).parameters:
        return method(*arguments, training=training)
    return method(*arguments)


def beam_search(
    step: Step, state: Any, rows: tf.Tensor, beam: tf.Tensor | int, longest: tf.Tensor | int
) -> tuple[tf.Tensor, tf.Tensor]:
    """Return each row's reply, padded and without END, and its log-probability.

    A beam of one is greedy decoding.

    `step(tokens [n, 1], state)` gives the next logits [n, vocabulary] and the next state. The final beam
    is ranked by mean log-probability per token, because the total would always favour the shortest reply.
    """
    first_slots = tf.range(rows) * beam
    # An axis that starts empty is a cache, and grows.
    shapes = tf.nest.map_structure(
        lambda part: tf.TensorShape([None, *(size or None for size in part.shape[1:])]), state
    )

    def pick(structure: Any, slots: tf.Tensor) -> Any:
        return tf.nest.map_structure(lambda part: tf.gather(part, slots), structure)

    def advance(tokens: tf.Tensor, scores: tf.Tensor, ended: tf.Tensor, state: Any) -> tuple:
        logits, new_state = step(tokens[:, -1:], state)
        size = tf.shape(logits)[1]
        ids = tf.range(size)
        is_word = (ids != PAD) & (ids != UNKNOWN) & (ids != START)
        gains = tf.where(is_word, tf.nn.log_softmax(logits), _NEVER)
        gains = tf.where(ended[:, None], tf.where(ids == PAD, 0.0, _NEVER), gains)
        scores, choices = tf.math.top_k(tf.reshape(scores[:, None] + gains, [rows, beam * size]), beam)
        parents = tf.reshape(first_slots[:, None] + choices // size, [-1])
        chosen = tf.reshape(choices % size, [-1])
        tokens = tf.concat([tf.gather(tokens, parents), chosen[:, None]], axis=1)
        parts = map(tf.ensure_shape, tf.nest.flatten(pick(new_state, parents)), tf.nest.flatten(shapes))
        ended = (chosen == END) | (chosen == PAD)
        return tokens, tf.reshape(scores, [-1]), ended, tf.nest.pack_sequence_as(state, list(parts))

    slots = tf.range(rows * beam)
    tokens, scores, _, _ = tf.while_loop(
        lambda tokens, _scores, ended, _state: (tf.shape(tokens)[1] <= longest) & ~tf.reduce_all(ended),
        advance,
        (
            tf.fill([rows * beam, 1], START),
            tf.where(slots % beam == 0, 0.0, _NEVER),  # a row's copies start alike, so only one counts
            tf.zeros_like(slots, tf.bool),
            pick(state, slots // beam),
        ),
        (tf.TensorShape([None, None]), tf.TensorShape([None]), tf.TensorShape([None]), shapes),
    )
    tokens = tokens[:, 1:]
    per_token = scores / tf.reduce_sum(tf.cast(tokens != PAD, tf.float32), axis=1)
    best = first_slots + tf.argmax(tf.reshape(per_token, [rows, beam]), axis=1, output_type=tf.int32)
    return tf.gather(tf.where(tokens == END, PAD, tokens), best), tf.gather(scores, best)
