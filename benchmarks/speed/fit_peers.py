"""The models of `fit.py` in PyTorch and JAX, as their users would write them, for `fit.py --peers`.

    python -m venv peers && peers/bin/pip install torch jax optax numpy

For each line of input it trains for that many steps, and prints the seconds a step and the last loss.
Like `fit`, the peers have their arrays in memory, pad text to one length, and log nothing.
"""

import itertools
import json
import sys
import time

import numpy as np


def torch_model(settings: dict, shape: tuple, classes: int):
    import torch
    from torch import nn

    drop = settings["dropout"]

    class Seq2Seq(nn.Module):
        def __init__(self, width: int, units: int) -> None:
            super().__init__()
            self.table = nn.Parameter(torch.randn(classes, width) * width**-0.5)
            self.bias = nn.Parameter(torch.zeros(classes))
            self.scale = width**0.5
            self.encoder = nn.GRU(width, units, batch_first=True)
            self.decoder = nn.GRU(width, units, batch_first=True)
            self.readout = nn.Linear(units, width)
            self.dropout = nn.Dropout(drop)

        def embed(self, tokens):
            return self.dropout(nn.functional.embedding(tokens, self.table) * self.scale)

        def forward(self, source, given):
            memory, _ = self.encoder(self.embed(source))
            summary = memory[torch.arange(len(source)), (source != 0).sum(1) - 1]
            outputs, _ = self.decoder(self.embed(given), summary[None])
            return self.readout(self.dropout(outputs)) @ self.table.T + self.bias

    if "units" in settings:
        return Seq2Seq(settings["width"], settings["units"])
    layers = []
    filters = settings.get("filters", [])
    for before, after in itertools.pairwise([shape[-1], *filters]):
        layers += [nn.Conv2d(before, after, 3, padding=1), nn.MaxPool2d(2), nn.ReLU()]
    layers.append(nn.Flatten())
    if filters:
        layers.append(nn.Dropout(drop))
    widths = [_flat_width(shape, filters), *settings["hidden"]]
    for before, after in itertools.pairwise(widths):
        layers += [nn.Linear(before, after), nn.ReLU()]
        if drop:
            layers.append(nn.Dropout(drop))
    return nn.Sequential(*layers, nn.Linear(widths[-1], classes)).to(memory_format=torch.channels_last)


def torch_trainer(settings: dict, shape: tuple, classes: int, rate: float, compiles: bool):
    import torch

    torch.manual_seed(0)
    torch.set_flush_denormal(True)  # as TensorFlow and XLA do
    model = torch_model(settings, shape, classes)
    optimizer = torch.optim.Adam(model.parameters(), rate, eps=1e-7, fused=True)

    def loss_of(inputs, targets, weights):
        if inputs[0].ndim == 4:
            inputs = [inputs[0].permute(0, 3, 1, 2)]
        logits = model(*inputs)
        losses = torch.nn.functional.cross_entropy(logits.flatten(0, -2), targets.flatten(), reduction="none")
        return (losses * weights.flatten()).sum() / weights.sum()

    if compiles:
        loss_of = torch.compile(loss_of)

    def as_tensor(array: np.ndarray):
        if array.dtype.kind != "f":
            array = array.astype(np.int64)
        return torch.from_numpy(array)

    def train(arrays: list[np.ndarray]) -> float:
        tensors = [as_tensor(array) for array in arrays]
        for *inputs, targets, weights in zip(*tensors, strict=True):
            optimizer.zero_grad()
            loss = loss_of(inputs, targets, weights)
            loss.backward()
            optimizer.step()
        return loss.item()

    return train


def jax_model(settings: dict, shape: tuple, classes: int):
    """Return the starting weights, and the function `logits(weights, key, *inputs)`."""
    import jax
    import jax.numpy as jnp

    random = np.random.default_rng(0)
    drop = settings["dropout"]

    def layer(*sizes: int) -> tuple:
        limit = (6 / (np.prod(sizes[:-2]) * sum(sizes[-2:]))) ** 0.5
        return jnp.float32(random.uniform(-limit, limit, sizes)), jnp.zeros(sizes[-1])

    def dropout(values, key, place: int):
        if not drop:
            return values
        kept = jax.random.bernoulli(jax.random.fold_in(key, place), 1 - drop, values.shape)
        return values * kept / (1 - drop)

    def gru(weights, inputs, state):
        (kernel, bias), (recurrent, recurrent_bias) = weights

        def advance(state, projected):
            given = jnp.split(projected, 3, 1)
            held = jnp.split(state @ recurrent + recurrent_bias, 3, 1)
            update, reset = (jax.nn.sigmoid(given[gate] + held[gate]) for gate in (0, 1))
            state = update * state + (1 - update) * jnp.tanh(given[2] + reset * held[2])
            return state, state

        return jax.lax.scan(advance, state, inputs.swapaxes(0, 1) @ kernel + bias)[1].swapaxes(0, 1)

    def seq2seq(weights, key, source, given):
        table, bias, encoder, decoder, (readout, readout_bias) = weights
        embedded = [dropout(table[ids] * width**0.5, key, at) for at, ids in enumerate((source, given))]
        memory = gru(encoder, embedded[0], jnp.zeros((len(source), units)))
        outputs = gru(decoder, embedded[1], memory[jnp.arange(len(source)), (source != 0).sum(1) - 1])
        return (dropout(outputs, key, 2) @ readout + readout_bias) @ table.T + bias

    def classifier(weights, key, values):
        for kernel, bias in weights[: len(filters)]:
            values = jax.lax.conv_general_dilated(
                values, kernel, (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC")
            )
            rows, high, wide, deep = values.shape
            values = jax.nn.relu((values + bias).reshape(rows, high // 2, 2, wide // 2, 2, deep).max((2, 4)))
        values = values.reshape(len(values), -1)
        if filters:
            values = dropout(values, key, len(weights))
        for place, (kernel, bias) in enumerate(weights[len(filters) : -1]):
            values = dropout(jax.nn.relu(values @ kernel + bias), key, place)
        return values @ weights[-1][0] + weights[-1][1]

    if "units" in settings:
        width = settings["width"]
        units = settings["units"]
        table = jnp.float32(random.normal(0, width**-0.5, (classes, width)))
        grus = [(layer(width, 3 * units), layer(units, 3 * units)) for _ in range(2)]
        return (table, jnp.zeros(classes), *grus, layer(units, width)), seq2seq
    filters = settings.get("filters", [])
    widths = [_flat_width(shape, filters), *settings["hidden"], classes]
    convolutions = [layer(3, 3, *pair) for pair in itertools.pairwise([shape[-1], *filters])]
    return convolutions + [layer(*pair) for pair in itertools.pairwise(widths)], classifier


def jax_trainer(settings: dict, shape: tuple, classes: int, rate: float, scans: bool):
    import jax
    import optax

    weights, logits_of = jax_model(settings, shape, classes)
    optimizer = optax.adam(rate, eps=1e-7)
    state = weights, optimizer.init(weights), jax.random.key(0)

    def loss_of(weights, key, *batch):
        *inputs, targets, shares = batch
        losses = optax.softmax_cross_entropy_with_integer_labels(logits_of(weights, key, *inputs), targets)
        return (losses * shares).sum() / shares.sum()

    def step(state, batch):
        weights, moments, key = state
        key, now = jax.random.split(key)
        loss, gradients = jax.value_and_grad(loss_of)(weights, now, *batch)
        updates, moments = optimizer.update(gradients, moments)
        return (optax.apply_updates(weights, updates), moments, key), loss

    one_step = jax.jit(step, donate_argnums=0)
    all_steps = jax.jit(lambda state, arrays: jax.lax.scan(step, state, arrays), donate_argnums=0)

    def train(arrays: list[np.ndarray]) -> float:
        nonlocal state
        if scans:
            state, losses = all_steps(state, arrays)
            return float(losses[-1])
        for batch in zip(*arrays, strict=True):
            state, loss = one_step(state, batch)
        return float(loss)

    return train


def _flat_width(shape: tuple, filters: list[int]) -> int:
    return (shape[0] >> len(filters)) * (shape[1] >> len(filters)) * (filters or shape)[-1]


PEERS = {
    "PyTorch, eager": (torch_trainer, False),
    "PyTorch, torch.compile": (torch_trainer, True),
    "JAX, jit with scan": (jax_trainer, True),
    "JAX, jit of one step": (jax_trainer, False),
}

if __name__ == "__main__":
    make, option = PEERS[sys.argv[1]]
    with np.load(sys.argv[2]) as file:
        work = json.loads(str(file["work"]))
        rows = [file[name] for name in file.files if name != "work"]
    train = make(work["model"], rows[0].shape[1:], work["classes"], work["rate"], option)
    position = 0
    for line in sys.stdin:
        taken = np.arange(position, position + int(line) * work["batch_size"]) % len(rows[0])
        position += len(taken)
        batches = [each[taken.reshape(int(line), -1)] for each in rows]
        started = time.perf_counter()
        loss = train(batches)
        print((time.perf_counter() - started) / int(line), loss, flush=True)
