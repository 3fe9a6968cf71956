"""What is fuzzed. A case is a function of its target and its seed, and works in the current folder.

It returns if the input was used and the result is sound, and may raise `UserError`. Anything else is a fault.
"""

import json
import random
from functools import cache, partial
from pathlib import Path

import numpy as np
import pyarrow as pa
from PIL import Image

from orchestrator.config import overrides
from orchestrator.config.compose import compose, override_stored
from orchestrator.config.data import DataSettings
from orchestrator.config.schema import as_dict, schema_keys
from orchestrator.data.columns.date_text import FORMS, read_dates
from orchestrator.data.columns.number_text import read_numbers
from orchestrator.data.prepare import prepare
from orchestrator.data.presets.layouts import read_preset
from orchestrator.errors import UserError
from tests.data.preparing import everything, prepared, write
from tests.fuzz import files
from tests.fuzz.damage import damaged_bytes, damaged_text, damaged_value
from tests.tiny_encoders import image_encoder, text_encoder

_DATES = ("2024-03-14T15:04:05.5+09:00", "14.03.2024", "3/14/24 3:04 PM", "Thu, 14 Mar 2024", "20240314")
_DATES += ("2024년 3월 14일 오후 3:04", "Mar 2024", "14:31")
_NUMBERS = ("1,234.5", "1.234,5", "1 234", "$12", "12%", "(12)", "-1.5e3", "1,000원", "１２", ".5")
_VALUES = (
    "1",
    "0.5",
    "true",
    "null",
    "a",
    "[a,b]",
    "{a:1}",
    "'가 b'",
    "${seed}",
    "range(1,3)",
    "choice(a,b)",
)


def file_case(write_file, chance):
    settings = write_file(chance) | {"on_bad_row": chance.choice(("skip", "skip", "stop"))}
    dataset = prepared(**settings)
    used = sum(map(len, dataset.splits.values()))
    assert used and used + dataset.report.set_aside == dataset.report.rows_read
    for name, values in everything(dataset.splits["train"]).items():
        # Arrays are passed on as they are, with a warning.
        assert np.isfinite(values).all() or dataset.preprocessor.fields[name].kind == "array", name


def numbers(chance):
    cells = pa.array([damaged_text(chance, chance.choice(_NUMBERS)) for _ in range(chance.choice((1, 200)))])
    values = read_numbers(cells).values("point")
    assert len(values) == len(cells) and not np.isinf(values).any()
    for cell, value in zip(cells.to_pylist(), values, strict=True):
        assert np.isnan(value) or any(map(str.isdigit, cell)), cell


def dates(chance):
    cells = pa.array([damaged_text(chance, chance.choice(_DATES)) for _ in range(200)])
    seconds = read_dates(cells, chance.choice([None, *FORMS])).values(chance.random() < 0.5)
    assert len(seconds) == len(cells) and not (np.abs(seconds) > 10_000 * 366 * 86_400).any()


def override(chance):
    """Half are a right key with any value, and half are damaged anywhere."""
    key = chance.choice([*schema_keys(), "model.dropout", "optimizer.learning_rate", "task.metrics"])
    value = chance.choice(_VALUES)
    if chance.random() < 0.5:
        text = f"{key}={damaged_text(chance, value) if chance.random() < 0.6 else value}"
    else:
        text = damaged_text(chance, f"{chance.choice(('', '', '+', '~'))}{key}={value}")
    overrides.parse(text).is_sweep_override()
    overrides.as_typed(text)
    override_stored(json.loads(_stored_config()), [text])


def text_override(chance):
    """Whatever is typed for a key that holds text arrives as it was typed."""
    text = "a" + damaged_text(chance, "가 [b], 'c'=1.50", most_repeats=50)
    assert overrides.parse(f"run_name={text}", multirun=False).value() == text


def preset(chance):
    folder, has_images = Path("encoder"), chance.random() < 0.5
    (image_encoder if has_images else text_encoder)(folder)
    path = chance.choice(sorted(path for path in folder.rglob("*.*") if path.suffix != ".safetensors"))
    if path.suffix == ".json" and chance.random() < 0.8:
        more = {"resample": 2, "rescale_factor": 1 / 255} if path.name.startswith("preprocessor") else {}
        content = json.loads(path.read_bytes())
        write(path, json.dumps(damaged_value(chance, content | more if more else content)))
    else:
        write(path, damaged_bytes(chance, path.read_bytes()))
    write("rows.csv", "a,y\n" + "a.png,1\nb.png,0\n" * 3)
    for name in ("a.png", "b.png"):
        Image.new("RGB", (5, 9), "gray").save(name)
    settings = DataSettings(path="rows.csv", target="y", input_kind="image" if has_images else "text")
    found = read_preset(str(folder))
    everything(prepare(settings, preset=found, workers=1).splits["train"])
    if found.pixels:
        assert np.isfinite([found.pixels.scale, found.pixels.offset]).all()


@cache
def _stored_config():
    return json.dumps(as_dict(compose(["+experiment=digits"])))


TARGETS = {write_file.__name__: partial(file_case, write_file) for write_file in files.WRITERS}
TARGETS |= {case.__name__: case for case in (numbers, dates, override, text_override, preset)}


def run_case(target, seed):
    """Whether the input was used. Otherwise it was refused with a message."""
    try:
        TARGETS[target](random.Random(f"{target} {seed}"))
    except UserError as error:
        assert str(error).strip() and "Traceback" not in str(error)
        return False
    return True
