"""Train each case on one device and on two, and write what came of it to the JSON file that is named.

This is a program, because TensorFlow can be given two logical CPUs only before it starts.
"""

import json
import sys
import traceback
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

from orchestrator.engine.sharding.optimizers import for_replicas
from orchestrator.tasks.gradients import descend, slice_of
from orchestrator.tasks.sums import Sum

STEPS = 4
EMA = {"use_ema": True, "ema_momentum": 0.5, "ema_overwrite_frequency": 2}
CLIPPED = {"global_clipnorm": 0.05}


def rows_loss(model, batch):
    errors = tf.cast(model(batch["x"]), tf.float32) - batch["y"]
    return tf.reduce_mean(tf.square(errors), axis=1)


def default_step(micro_batches=1, loss=lambda model, batch: Sum.of(rows_loss(model, batch))):
    def step(model, optimizer, batch):
        def measure(part, seed, training):
            return {"loss": loss(model, part)}

        descend(measure, [model], optimizer, batch, tf.zeros([2], tf.int32), micro_batches)

    return step


def keras_loss(model, batch):
    return keras.losses.MeanSquaredError()(batch["y"], model(batch["x"]))


def own_step(model, optimizer, batch):
    with tf.GradientTape() as tape:
        loss = optimizer.scale_loss(tf.nn.compute_average_loss(rows_loss(model, batch), global_batch_size=7))
    variables = model.trainable_variables
    optimizer.apply_gradients(zip(tape.gradient(loss, variables), variables, strict=True))


def case(name="SGD", step=None, half=False, wrapped_later=False, **options):
    return name, options, step or default_step(), half, wrapped_later


CASES = {
    "clipnorm": case(clipnorm=0.05),
    "global_clipnorm": case(**CLIPPED),
    "clipvalue": case(clipvalue=0.05),
    "weight_decay": case("AdamW", weight_decay=0.5),
    "ema": case(**EMA),
    "gradient_accumulation_steps": case(gradient_accumulation_steps=2),
    "gradient_accumulation_steps with the rest": case(
        "Adam", gradient_accumulation_steps=2, weight_decay=0.5, **CLIPPED, **EMA
    ),
    "loss_scale_factor": case(loss_scale_factor=64.0, **CLIPPED),
    "momentum": case(momentum=0.9, nesterov=True),
    "amsgrad": case("Adam", amsgrad=True),
    "centered": case("RMSprop", centered=True, momentum=0.5),
    "micro-batches": case(step=default_step(micro_batches=2), **CLIPPED),
    "a Keras loss in measure": case(step=default_step(loss=keras_loss)),
    "own step": case(step=own_step, **CLIPPED),
    "overflow": case(half=True, **CLIPPED),
    "overflow in micro-batches": case(step=default_step(micro_batches=2), half=True),
    "overflow while accumulating": case(half=True, gradient_accumulation_steps=2),
    "overflow in an own step": case(step=own_step, half=True, wrapped_later=True),
}


def batches(overflows):
    """Seven rows, so that the replicas' shares differ. The last row falls to the second replica."""
    rng = np.random.default_rng(0)
    x, y = (rng.normal(size=(STEPS, 7, width)).astype(np.float32) for width in (3, 2))
    if overflows:
        y[1, -1] = 1e6
    return [{"x": tf.constant(x[step]), "y": tf.constant(y[step])} for step in range(STEPS)]


def train(strategy, name, options, step, half, wrapped_later):
    """Each replica's copy of the weights, and of the optimizer's variables."""
    replicas = strategy.num_replicas_in_sync
    prepared = for_replicas if replicas > 1 else lambda optimizer: optimizer
    with strategy.scope():
        start = keras.initializers.RandomNormal(seed=0)
        model = keras.layers.Dense(2, kernel_initializer=start, dtype="mixed_float16" if half else None)
        model.build((None, 3))
        optimizer = getattr(keras.optimizers, name)(learning_rate=0.1, **options)
        if half:
            inner = prepared(optimizer) if wrapped_later else optimizer
            optimizer = keras.optimizers.LossScaleOptimizer(inner, initial_scale=128.0)
        optimizer = prepared(optimizer)
        optimizer.build(model.trainable_variables)

    @tf.function(autograph=False)
    def run(batch):
        parts = strategy.experimental_distribute_values_from_function(
            lambda context: slice_of(batch, context.replica_id_in_sync_group, replicas)
        )
        strategy.run(lambda part: step(model, optimizer, part), (parts,))

    for batch in batches(overflows=half):
        run(batch)
    copies = [strategy.experimental_local_results(each.value) for each in model.weights + optimizer.variables]
    return {
        "replicas": [
            np.concatenate([np.ravel(each) for each in own]).tolist() for own in zip(*copies, strict=True)
        ],
        "updates": int(optimizer.iterations.numpy()),
        "loss_scale": float(optimizer.dynamic_scale.numpy()) if half else None,
    }


def main():
    (cpu,) = tf.config.list_physical_devices("CPU")
    tf.config.set_visible_devices([], "GPU")
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    strategies = tf.distribute.get_strategy(), tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    results = {}
    for name, arguments in CASES.items():
        try:
            results[name] = [train(strategy, *arguments) for strategy in strategies]
        except Exception:  # one broken option should not hide the others
            results[name] = traceback.format_exc()
    Path(sys.argv[1]).write_text(json.dumps(results))


if __name__ == "__main__":
    main()
