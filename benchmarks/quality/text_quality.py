"""Measure how well the text experiments learn at their defaults, on public Korean data.

    python -m benchmarks text_quality FOLDER [perplexity recital pairs similarity] [--set key=value ...]

FOLDER holds ChatbotData.csv, sts-train.tsv and sts-dev.tsv. Runs go to a temporary store.
The exit status is 1 if a figure misses its target.
"""

import argparse
import csv
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import orchestrator
from benchmarks.arguments import add_names, resolved_path
from benchmarks.processes import scratch_folder
from orchestrator.config.compose import compose
from orchestrator.data.fields import END, PAD, TARGET, Rows
from orchestrator.data.prepare import prepare

VARIANTS = ("gru", "gru_attention", "lstm", "lstm_attention", "transformer")
RECITED_ROWS = 200
UNTRAINED = ["optimizer.learning_rate=0", "trainer.max_steps=1"]


@dataclass(frozen=True)
class Figure:
    name: str
    value: float
    target: str
    is_met: bool


def chatbot(folder: Path) -> list[str]:
    return [
        "+experiment=chatbot",
        f"data.path={folder / 'ChatbotData.csv'}",
        "data.inputs=[Q]",
        "data.target=A",
    ]


def perplexity(folder: Path, overrides: list[str]) -> Iterator[Figure]:
    dataset = prepare(compose([*chatbot(folder), *overrides]).data)
    size = dataset.preprocessor.fields[TARGET].sizes[0]
    train = _token_counts(dataset.splits["train"], size)
    validation = _token_counts(dataset.splits["validation"], size)
    # The smoothing is chosen on the validation rows, which favours the baseline.
    unigram = min(
        np.exp(-(validation * np.log((train + extra) / (train + extra).sum())).sum() / validation.sum())
        for extra in (0.01, 0.03, 0.1, 0.3, 1)
    )
    for variant in VARIANTS:
        score = _best_score([*chatbot(folder), f"model={variant}", *overrides])
        yield Figure(
            f"perplexity, {variant}", score, f"under half of a unigram's {unigram:.0f}", score < unigram / 2
        )


def recital(folder: Path, overrides: list[str]) -> Iterator[Figure]:
    with (folder / "ChatbotData.csv").open(encoding="utf-8", newline="") as file:
        rows = list(itertools.islice(csv.reader(file), 1 + RECITED_ROWS))
    with open("first_rows.csv", "w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(rows)
    questions, answers, _ = zip(*rows[1:], strict=True)
    for variant in VARIANTS:
        few = [
            "data.path=first_rows.csv",
            "data.validation_fraction=0",
            "trainer.epochs=50",
            "task.samples=0",
        ]
        result = orchestrator.train([*chatbot(folder), f"model={variant}", *few, *overrides])
        replies = orchestrator.load(result.id).predict(list(questions))["prediction"]
        share = np.mean([reply == answer.strip() for reply, answer in zip(replies, answers, strict=True)])
        yield Figure(f"answers repeated, {variant}", share, "0.90", share >= 0.9)


def pairs(folder: Path, overrides: list[str]) -> Iterator[Figure]:
    arguments = [
        "+experiment=pairs",
        f"data.path={folder / 'ChatbotData.csv'}",
        "data.inputs=[Q,A]",
        *overrides,
    ]
    score = _best_score(arguments)
    untrained = _best_score([*arguments, *UNTRAINED])
    yield Figure("recall at 1 of 100", score, f"0.35 (untrained {untrained:.2f})", score >= 0.35)


def similarity(folder: Path, overrides: list[str]) -> Iterator[Figure]:
    """Score on sts-dev.tsv as the test split, so that it plays no part in choosing the checkpoint."""
    files = [f"data.path={folder / 'sts-train.tsv'}", f"data.test_path={folder / 'sts-dev.tsv'}"]
    arguments = [
        "+experiment=similarity",
        *files,
        "data.inputs=[sentence1,sentence2]",
        "data.target=score",
        *overrides,
    ]
    score = orchestrator.train(arguments).metrics["test/spearman"]
    untrained = orchestrator.train([*arguments, *UNTRAINED]).metrics["test/spearman"]
    yield Figure("Spearman on sts-dev", score, f"0.70 (untrained {untrained:.2f})", score >= 0.7)


def _best_score(arguments: list[str]) -> float:
    score = orchestrator.train(arguments).best_score
    assert score is not None
    return score


def _token_counts(rows: Rows, size: int) -> np.ndarray:
    """Count the tokens that a model is scored on: each answer's own, and its END."""
    counts = np.bincount(rows.take(np.arange(len(rows)))[TARGET].ravel(), minlength=size).astype(float)
    counts[PAD] = 0
    counts[END] = len(rows)
    return counts


CHECKS: dict[str, Callable[[Path, list[str]], Iterator[Figure]]] = {
    check.__name__: check for check in (perplexity, recital, pairs, similarity)
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=resolved_path)
    add_names(parser, "checks", CHECKS)
    parser.add_argument("--set", nargs="+", default=[], dest="overrides")


def main(options: argparse.Namespace) -> int:
    status = 0
    with scratch_folder():
        for name in options.checks:
            for figure in CHECKS[name](options.folder, options.overrides):
                verdict = "met"
                if not figure.is_met:
                    verdict = "MISSED"
                    status = 1
                line = f"{figure.name:<34}{figure.value:>8.3f}  {verdict:<7} target: {figure.target}"
                print(line, flush=True)
    return status
