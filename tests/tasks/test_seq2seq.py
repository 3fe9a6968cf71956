from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import orchestrator
from orchestrator.data.fields import END, START
from orchestrator.errors import UserError
from tests.runs import assert_resumes_exactly, run_info
from tests.samples import OVERRIDES, PHRASES

CHATBOT = OVERRIDES["chatbot"]
WITH_OWN_MODEL = [text for text in CHATBOT if not text.startswith("model.")]
SEED = tf.constant([0, 0])
BATCH = {"text_0": [[7, 8, 9], [9, 0, 0], [0, 0, 0]], "target": [[5, 0, 0, 0], [6, 7, 8, 9], [0, 0, 0, 0]]}
MODELS = """
import keras

class OnlyCall(keras.Model):
    def __init__(self, vocabulary_size, activation=None):
        super().__init__()
        self.embedding = keras.layers.Embedding(vocabulary_size, 8)
        self.head = keras.layers.Dense(vocabulary_size)
        self.ending = getattr(keras.ops, activation or "convert_to_tensor")

    def call(self, inputs):
        source, tokens = inputs
        mixed = self.embedding(source[:, :1]) + keras.ops.cumsum(self.embedding(tokens), axis=1)
        return self.ending(self.head(mixed))

class TooNarrow(OnlyCall):
    def __init__(self):
        super().__init__(7)
        self.embedding = keras.layers.Embedding(1000, 8)

class Half(OnlyCall):
    def encode(self, source):
        return source
"""


def padded(batch, columns=0):
    return {name: tf.pad(rows, [[0, 0], [0, columns]]) for name, rows in batch.items()}


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["gru", "gru_attention", "lstm", "lstm_attention", "transformer"])
def test_a_variant_scores_and_replies_alike_whole_or_by_token_and_alone_or_in_a_batch(built, variant):
    task, _ = built([*CHATBOT, f"model={variant}"])
    together = task.predict(padded(BATCH, 3), 1, 3)
    for row, source in enumerate(BATCH["text_0"]):
        alone = {"text_0": tf.constant([[token for token in source if token] or [0]])}
        assert task.predict(alone, 1, 3)["log_probability"][0].numpy() == pytest.approx(
            together["log_probability"][row].numpy(), rel=1e-4
        )
    reply = together["tokens"][0].numpy().tolist()
    logits = task.model((tf.constant(BATCH["text_0"][:1]), tf.constant([[START, *reply[:-1]]])))[0]
    whole = tf.nn.log_softmax(logits).numpy()[range(3), reply].sum()
    assert together["log_probability"][0].numpy() == pytest.approx(whole, rel=1e-4)


def test_the_loss_and_its_gradients_are_those_of_the_padded_and_masked_form(built):
    task, _ = built([*CHATBOT, "model=gru_attention"])
    given = tf.constant([[START, 5, 0, 0, 0], [START, 6, 7, 8, 9], [START, 0, 0, 0, 0]])
    wanted = tf.constant([[5, END, 0, 0, 0], [6, 7, 8, 9, END], [END, 0, 0, 0, 0]])
    with tf.GradientTape(persistent=True) as tape:
        loss = task.measure(padded(BATCH, 2), SEED, False)["loss"]
        logits = task.model((tf.constant([[7, 8, 9], [9, 0, 0], [1, 0, 0]]), given))
        plain = tf.reduce_sum(tf.nn.sparse_softmax_cross_entropy_with_logits(wanted, logits)[wanted != 0])
    assert (float(loss.total), float(loss.weight)) == pytest.approx((float(plain), 8))
    variables = task.model.trainable_variables
    for ours, theirs in zip(
        tape.gradient(loss.total, variables), tape.gradient(plain, variables), strict=True
    ):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)


@pytest.mark.slow
def test_a_model_with_only_call_gets_decoding_also_when_it_ends_in_softmax(built):
    Path("own.py").write_text(MODELS, "utf-8")
    results = []
    for ending in ([], ["model.activation=softmax"]):
        task, batch = built([*WITH_OWN_MODEL, "model._target_=own.OnlyCall", *ending])
        reply = tf.function(task.predict)(batch, 2, 4)
        results.append(
            [
                float(tf.function(task.measure)(batch, SEED, False)["loss"].total),
                *reply["log_probability"].numpy(),
            ]
        )
    assert results[1] == pytest.approx(results[0], rel=1e-5)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["model._target_=own.TooNarrow"], "vocabulary_size"),
        (["model._target_=own.Half"], "both encode and decode"),
        (["model=mlp"], "model=gru"),
        (["data.inputs=[질문,shop]"], "one text column"),
        (["data.target_kind=class"], "target of text"),
        (["model=transformer", "model.heads=3"], "multiple of model.heads"),
    ],
)
def test_what_does_not_suit_the_task_is_refused(built, overrides, message):
    Path("own.py").write_text(MODELS, "utf-8")
    with pytest.raises(UserError, match=message):
        built([*WITH_OWN_MODEL, *overrides])


@pytest.mark.slow
def test_a_run_learns_and_logs_perplexity_speed_and_replies(samples):
    settings = [
        "optimizer.learning_rate=0.03",
        "trainer.epochs=25",
        "trainer.eval_every=75",
        "model.dropout=0",
    ]
    run = orchestrator.train([*CHATBOT, *settings, "task.samples=2", "task.beam=2", "task.max_length=30"])
    assert (
        run.metrics["val/perplexity"] == pytest.approx(np.exp(run.metrics["val/loss"]))
        and run.best_score < 1.3
    )
    assert run.metrics["throughput/tokens_per_s"] > 0
    artifacts = Path(run_info(run.id).artifact_uri.removeprefix("file://"))
    replies = (artifacts / f"replies/step-{run.steps:09d}.txt").read_text("utf-8")
    assert replies.count("reply:    a ") == 2
    model = orchestrator.load("last")
    assert model.check_options({}) == {"beam": 2, "max_length": 30}
    assert model.reply(PHRASES[0][0], max_length=1) == "a"


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["lstm_attention", "transformer"])
def test_mixed_precision_gives_about_the_same_loss_and_decodes(built, variant):
    def loss_and_reply():
        task, batch = built([*CHATBOT, f"model={variant}"])
        return float(task.measure(batch, SEED, False)["loss"].total), task.predict(batch, 2, 2)[
            "tokens"
        ].shape

    full = loss_and_reply()
    keras.config.set_dtype_policy("mixed_bfloat16")
    try:
        half = loss_and_reply()
    finally:
        keras.config.set_dtype_policy("float32")
    assert half == (pytest.approx(full[0], rel=0.02), full[1])
    assert half[0] != full[0]


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["gru", "transformer"])
def test_a_killed_chatbot_resumes_bit_for_bit(samples, variant):
    assert_resumes_exactly([*CHATBOT, f"model={variant}", "task.samples=0"])
