"""Generate the gzip Parquet sentence pairs that `prepare_speed` reads."""

from concurrent.futures import ProcessPoolExecutor
from functools import cache
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

WORD_TYPES = 500_000
WORDS_PER_SENTENCE = 12
ROWS_PER_FILE = 1_000_000
ROWS_PER_GROUP = 100_000
# Further files repeat these, so 70 million rows hold no sentence more than seven times.
DISTINCT_FILES = 10


@cache
def word_types() -> pa.Array:
    """Return distinct words, the commonest first: nine in ten are Hangul, and the rest are Latin."""
    random = np.random.default_rng(0)
    common = [code for code in map(chr, range(0xAC00, 0xD7A4)) if len(code.encode("euc_kr")) == 2]
    syllables = random.permutation(common)
    letters = np.array(list("abcdefghijklmnopqrstuvwxyz"))
    words: dict[str, None] = {}
    while len(words) < WORD_TYPES:
        hangul = syllables[zipf(random, len(syllables), 5 * WORD_TYPES)].reshape(-1, 5).tolist()
        latin = random.choice(letters, (WORD_TYPES, 10)).tolist()
        lengths = random.choice([1, 2, 3, 4, 5], WORD_TYPES, p=[0.1, 0.3, 0.3, 0.2, 0.1])
        for index, length in enumerate(lengths):
            characters = hangul[index][:length]
            if index % 10 == 9:
                characters = latin[index][: 2 * length]
            words["".join(characters)] = None
    return pa.array(list(words)[:WORD_TYPES])


def zipf(random: np.random.Generator, types: int, count: int) -> np.ndarray:
    shares = np.cumsum(1 / np.arange(1, types + 1))
    return np.searchsorted(shares, random.random(count) * shares[-1])


def sentences(random: np.random.Generator, count: int) -> pa.Array:
    # With six words or more, chance repeats no sentence.
    lengths = 6 + random.poisson(WORDS_PER_SENTENCE - 6, count)
    words = word_types().take(zipf(random, WORD_TYPES, lengths.sum()))
    return pc.binary_join(pa.ListArray.from_arrays(np.r_[0, lengths.cumsum()], words), " ")


def write_file(path: Path, seed: int, rows: int) -> None:
    random = np.random.default_rng([1, seed])
    schema = pa.schema({"question": pa.string(), "answer": pa.string(), "label": pa.int64()})
    unfinished = path.with_name(f".{path.name}")
    with pq.ParquetWriter(unfinished, schema, compression="gzip", compression_level=1) as writer:
        for start in range(0, rows, ROWS_PER_GROUP):
            count = min(ROWS_PER_GROUP, rows - start)
            labels = (random.random(count) < 1 / 7).astype(np.int64)
            questions = sentences(random, count)
            answers = sentences(random, count)
            writer.write_table(pa.table([questions, answers, labels], schema=schema))
    unfinished.replace(path)


def generate(folder: Path, rows: int) -> list[Path]:
    """Return the files that hold `rows` rows, and write those that are missing."""
    folder.mkdir(parents=True, exist_ok=True)
    counts = [min(ROWS_PER_FILE, rows - start) for start in range(0, rows, ROWS_PER_FILE)]
    paths = [folder / f"part-{index:03}-{count}.parquet" for index, count in enumerate(counts)]
    missing = [index for index, path in enumerate(paths) if not path.exists()]
    repeats = [index for index in missing if index >= DISTINCT_FILES and counts[index] == ROWS_PER_FILE]
    with ProcessPoolExecutor() as pool:
        written = [pool.submit(write_file, paths[at], at, counts[at]) for at in missing if at not in repeats]
        for future in written:
            future.result()
    for index in repeats:
        paths[index].hardlink_to(paths[index % DISTINCT_FILES])
    return paths
