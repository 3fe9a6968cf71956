"""The models and data of `fit.py`. Each function may write its data into the working folder."""

import tarfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np


@dataclass(frozen=True)
class Workload:
    settings: list[str]
    turn_steps: int  # about a second
    command_steps: int
    steps_per_execution: int

    def overrides(self, steps: int) -> list[str]:
        return [*self.settings, "schedule=constant", "trainer.epochs=null", f"trainer.max_steps={steps}"]


def dense(data: Path, _fashion: Path) -> Workload:
    with tarfile.open(data / "cifar10-sample.tar.gz") as archive:
        archive.extractall(filter="data")
    settings = ["+experiment=cifar10_mlp", "data.path=cifar10-sample", "data.validation_fraction=0.104"]
    return Workload(settings, turn_steps=80, command_steps=1400, steps_per_execution=20)


def tiny(_data: Path, _fashion: Path) -> Workload:
    from sklearn.datasets import load_digits

    # Noisy copies, so that neither side is timed on epochs of 45 steps.
    digits = load_digits()
    noise = np.random.default_rng(0)
    images = np.tile(digits.images * 15, (40, 1, 1))
    images = np.clip(images + noise.normal(0, 90, images.shape), 0, 255).astype(np.uint8)
    np.savez("digits.npz", x_train=images[:64_000], y_train=np.tile(digits.target, 40)[:64_000])
    settings = ["+experiment=digits", "data.path=digits.npz", "model.dropout=0"]
    return Workload(settings, turn_steps=1600, command_steps=30_000, steps_per_execution=50)


def cnn(_data: Path, fashion: Path) -> Workload:
    settings = ["+experiment=fashion_mnist", f"data.path={fashion}", "data.validation_fraction=0.02"]
    return Workload(settings, turn_steps=30, command_steps=360, steps_per_execution=10)


def seq2seq(data: Path, _fashion: Path) -> Workload:
    settings = [
        "+experiment=chatbot",
        f"data.path={data / 'ChatbotData.csv'}",
        "data.inputs=[Q]",
        "data.target=A",
        "data.max_tokens=21",
        "data.vocabulary_size=8000",
        "task.samples=0",
        "schedule.warmup_steps=0",
    ]
    return Workload(settings, turn_steps=20, command_steps=160, steps_per_execution=10)


WORKLOADS: dict[str, Callable[[Path, Path], Workload]] = {
    make.__name__: make for make in (dense, tiny, cnn, seq2seq)
}
