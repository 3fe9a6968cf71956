"""Small files of each format, damaged or of unusual types. Each function writes one, with settings."""

import datetime
import decimal
import gzip
import io
import json
import lzma
import pickle
import tarfile
import zipfile

import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from tests.data.preparing import csv_text, write
from tests.fuzz.damage import damaged_bytes, damaged_member, damaged_value, overwritten

ROWS = 12
RECORDS = [
    {"x": row * 1.5, "day": f"2024-03-{row + 13}", "note": f'말 "{row % 3}", so', "y": "ab"[row % 2]}
    for row in range(ROWS)
]
LINES = [list(RECORDS[0]), *(list(record.values()) for record in RECORDS)]
BY_COLUMN = {name: [record[name] for record in RECORDS] for name in RECORDS[0]}


def delimited(chance):
    text = chance.choice(("", "Title\n\n", "# said\n")) + csv_text(LINES, delimiter=chance.choice(",;\t| "))
    content = text.encode(chance.choice(("utf-8", "utf-8", "utf-8-sig", "cp949", "utf-16")))
    told = [
        {},
        {},
        {},
        {"quoted": False},
        {"comment": "#"},
        {"columns": list("abcy")},
        {"delimiter": "space"},
    ]
    told += [
        {"delimiter": chance.choice('"\\^]\0가-')},
        {"encoding": chance.choice(("cp949", "utf-16", "utf-7"))},
    ]
    return {"path": write("a.csv", damaged_bytes(chance, content)), "target": "y", **chance.choice(told)}


def json_lines(chance):
    records = [record | {"box": {"ids": [1, row]}} for row, record in enumerate(RECORDS)]
    content = _damaged_json(chance, records, lambda rows: "\n".join(map(json.dumps, _listed(rows))))
    return {"path": write("a.jsonl", content), "target": "y"}


def json_document(chance):
    forms = [RECORDS, BY_COLUMN, LINES, {"train": RECORDS, "test": RECORDS[:2]}, {"a": {"rows": RECORDS}}]
    forms += [{"columns": LINES[0], "data": LINES[1:]}, {str(at): row for at, row in enumerate(RECORDS)}]
    forms += [{name: dict(zip("abcdefghijkl", cells, strict=True)) for name, cells in BY_COLUMN.items()}]
    return {"path": write("a.json", _damaged_json(chance, chance.choice(forms), json.dumps)), "target": "y"}


def conversations(chance):
    turns = [{"role": "user", "content": "안녕"}, {"role": "assistant", "content": [{"text": "hello"}]}]
    content = _damaged_json(
        chance, [{"messages": turns}] * 3, lambda rows: "\n".join(map(json.dumps, _listed(rows)))
    )
    return {
        "path": write("a.jsonl", content),
        "inputs": ["question"],
        "target": "answer",
        "target_kind": "text",
    }


def arff(chance):
    header = (
        "% said\n@relation r\n@attribute x numeric\n@attribute 'a b' string\n@attribute y {a,'b'}\n@data\n"
    )
    rows = "".join(f"{row / 2},'it\\'s {row % 3}',a\n{{0 {row},2 b}}\n?,c,b\n" for row in range(4))
    return {"path": write("a.arff", damaged_bytes(chance, (header + rows).encode())), "target": "y"}


def libsvm(chance):
    rows = "".join(f"{row % 2} qid:1 1:{row / 2} {row + 2}:1e-3 # said\n" for row in range(ROWS))
    return {"path": write("a.svm", damaged_bytes(chance, rows.encode()))}


def conll(chance):
    plain = "-DOCSTART- O\n\n" + "서울 B-LOC\n에 O\n\nAnn B-PER\nLee I-PER\n\n" * 3
    rest = "\t_" * 6 + "\n"
    universal = f"# text = a\n1-2\tau\t_\t_{rest}1\tà\tà\tADP{rest}2\tle\tle\tDET{rest}\n" * 4
    content = damaged_bytes(chance, chance.choice((plain, universal)).encode())
    return {"path": write("a.conll", content), "target_kind": "tags"}


def lists_in_cells(chance):
    cell, settings = chance.choice(
        [
            ("['a', \"b\\n\"]", {"target_kind": "labels"}),
            ("a|b", {"target_kind": "labels"}),
            ("[0, 1, 1]", {"target_kind": "labels"}),
            ("['B-X', 'O']", {"target_kind": "tags", "inputs": ["words"]}),
            ("[1.5, 2e3]", {"target_kind": chance.choice(("number", "array"))}),
        ]
    )
    rows = [("words", "ids", "vector", "y"), *[("['새', 'b']", "[4, 17]", "[0.5 1]", cell)] * 4]
    text = csv_text([*rows, ("['c', 'd']", "[5]", "[2 3]", cell.replace("1", "0"))], delimiter="\t")
    return {"path": write("a.tsv", damaged_bytes(chance, text.encode())), "target": "y", **settings}


def workbook(chance):
    book, content = openpyxl.Workbook(), io.BytesIO()
    for line in LINES:
        book.active.append([*line, datetime.date(2024, 3, 14) if line is not LINES[0] else "when"])
    book.save(content)
    whole = damaged_member(chance, content.getvalue(), lambda _, data: data)
    data = (
        damaged_member(chance, whole, damaged_bytes) if chance.random() < 0.8 else overwritten(chance, whole)
    )
    return {"path": write("a.xlsx", data), "target": "y"}


def damaged_columns(chance):
    table = pa.table(BY_COLUMN | {"box": [{"ids": [1, 2]}] * ROWS})
    return {"path": write("a.data", overwritten(chance, _typed_file(chance, table))), "target": "y"}


def unusual_columns(chance):
    table = pa.table({"x": BY_COLUMN["x"], "y": BY_COLUMN["y"]})
    for name in chance.sample(["z", "y", "x", "", "z.a"], chance.choice((1, 1, 2))):
        cells = _unusual_cells(chance)
        kept = table if name not in table.column_names or chance.random() < 0.1 else table.drop_columns(name)
        table = kept.append_column(name, cells)
    kind = chance.choice(("class", "class", "number", "labels", "array", "text"))
    return {"path": write("a.data", _typed_file(chance, table)), "target": "y", "target_kind": kind}


def arrays(chance):
    kinds = ["f4", "f2", ">f8", "g", "u1", "i8", "u8", "?", "c8", "U3", "S3", "M8[s]", "m8[s]", "V2", "i2,f4"]
    shapes = [
        (ROWS,),
        (ROWS, 1),
        (ROWS, 3),
        (ROWS, 4, 4),
        (ROWS, 3, 5, 5),
        (ROWS, 0),
        (ROWS, 2, 0),
        (0, 3),
        (),
    ]

    def array():
        shape, kind = chance.choice(shapes), chance.choice(kinds)
        values = np.arange(int(np.prod(shape))).reshape(shape) % chance.choice((2, 7))
        return np.zeros(shape, kind) if kind == "V2" else values.astype(kind)

    x = array() if chance.random() < 0.5 else np.arange(3.0 * ROWS).reshape(ROWS, 3)
    y = array() if chance.random() < 0.3 else np.arange(ROWS) % 2
    damage = chance.choice((overwritten, damaged_bytes, *[lambda _, data: data] * 2))
    if chance.random() < 0.5:
        data = _saved(
            np.savez_compressed, **dict(zip(chance.choice(("xy", ("a", "label"))), (x, y), strict=True))
        )
        damaged = damaged_member(chance, data, damage)
        return {"path": write("a.npz", overwritten(chance, data) if chance.random() < 0.3 else damaged)}
    write("rows/y_train.npy", _saved(np.save, y))
    return {"path": write("rows/x_train.npy", damage(chance, _saved(np.save, x))).parent}


def idx(chance):
    images = bytes([0, 0, 8, 3]) + np.array([4, 2, 2], ">i4").tobytes() + bytes(range(100, 116))
    labels = bytes([0, 0, 8, 1, 0, 0, 0, 4, 0, 1, 0, 1])
    if chance.random() < 0.3:
        shape = chance.choices((0, 1, 4), k=chance.randint(1, 4))
        images = bytes([0, 0, 8, len(shape)]) + np.array(shape, ">i4").tobytes() + bytes(int(np.prod(shape)))
    elif chance.random() < 0.5:
        images = overwritten(chance, images)
    else:
        labels = overwritten(chance, labels)
    write("rows/train-labels-idx1-ubyte", labels)
    return {"path": write("rows/train-images-idx3-ubyte", images).parent}


def cifar(chance):
    batch = {"labels": [0, 1, 0, 1], "data": np.full((4, 3072), 99, np.uint8)}
    is_whole = chance.random() < 0.4
    data = pickle.dumps(damaged_value(chance, batch) if is_whole else batch, 4)
    # The pixels are left whole, as any value will do there.
    head, pixels, tail = data.partition(batch["data"].tobytes())
    return {"path": write("data_batch_1", data if is_whole else overwritten(chance, head) + pixels + tail)}


def archive(chance):
    members = {f"rows/{name}.csv": csv_text(LINES).encode() for name in ("train", "test")}
    if chance.random() < 0.4:
        members[chance.choice(("rows", "rows/train.csv/a", "x" * 300, "../a", "a\0b", ".", "", "/"))] = b"1"
    packed = io.BytesIO()
    if chance.random() < 0.5:
        with zipfile.ZipFile(packed, "w") as file:
            for name, content in members.items():
                file.writestr(zipfile.ZipInfo(name), content, chance.choice((0, 8, 12, 14)))
    else:
        with tarfile.open(fileobj=packed, mode="w") as file:
            for name, content in members.items():
                entry = tarfile.TarInfo(name)
                entry.size = len(content)
                file.addfile(entry, io.BytesIO(content))
    compressions = [
        bytes,
        bytes,
        lambda data: gzip.compress(data, mtime=0),
        lambda data: pa.compress(data, "zstd", True),
    ]
    data = chance.choice([*compressions, lambda data: lzma.compress(data, preset=0)])(packed.getvalue())
    return {"path": write("a.pack", data if len(members) > 2 else overwritten(chance, data)), "target": "y"}


def images(chance):
    for index in range(4):
        content, kind = io.BytesIO(), chance.choice(("png", "jpeg", "gif", "bmp", "tiff", "webp"))
        Image.new(chance.choice(("L", "RGB")), (6, 6), 99).save(content, kind)
        data = content.getvalue()
        write(f"rows/{'ab'[index % 2]}/{index}.{kind}", data if index else overwritten(chance, data))
    return {"path": "rows"}


def _listed(value):
    return value if isinstance(value, list) else [value]


def _damaged_json(chance, value, dump):
    if chance.random() < 0.4:
        return damaged_bytes(chance, dump(value).encode())
    for _ in range(chance.choice((1, 1, 3))):
        value = damaged_value(chance, value)
    return dump(value)


def _saved(save, *arrays, **named):
    content = io.BytesIO()
    save(content, *arrays, **named)
    return content.getvalue()


def _typed_file(chance, table):
    content = io.BytesIO()
    try:
        pq.write_table(table, content, compression="none")
    except pa.ArrowException:  # Parquet lacks some types
        content = io.BytesIO()
    if not content.tell() or chance.random() < 0.5:
        content = io.BytesIO()
        with chance.choice((pa.ipc.new_file, pa.ipc.new_stream))(content, table.schema) as writer:
            writer.write_table(table)
    return content.getvalue()


def _unusual_cells(chance):
    values, kind = chance.choice(
        [
            ([0, 2**64 - 1], pa.uint64()),
            ([np.float16(1), np.float16("inf")], pa.float16()),
            ([1e308, -1e308, float("nan"), 5e-324], pa.float64()),
            ([decimal.Decimal("1.50"), decimal.Decimal(10**30)], pa.decimal256(50, 2)),
            ([0, 2**62, -(2**62)], chance.choice((pa.timestamp("s"), pa.timestamp("ns", "+09:00")))),
            ([0, 2**62], pa.duration("s")),
            ([0, 86_400_000 * 10**8], pa.date64()),
            ([0, 3600], pa.time32("s")),
            ([b"\xff\0", b"ab"], chance.choice((pa.binary(), pa.binary(2), pa.binary_view()))),
            (["a", "", "b c"], chance.choice((pa.string_view(), pa.dictionary(pa.int8(), pa.string())))),
            ([1, 2], pa.dictionary(pa.int8(), pa.int64())),
            ([[("a", 1)], []], pa.map_(pa.string(), pa.int64())),
            ([{"a": 1}, {"a": None}], pa.struct({"a": pa.int64()})),
            ([{"bytes": b"a", "path": "a.png"}], None),
            ([[], []], pa.list_(pa.float32())),
            ([[1, 2], [3, 4]], pa.list_view(pa.int64())),
            ([True, False], pa.bool_()),
            ([None], pa.null()),
        ]
    )
    kind = kind or pa.array(values).type
    if chance.random() < 0.3:
        values, kind = [[value, chance.choice([value, None])] for value in values], pa.list_(kind)
    values = [*values, None] if chance.random() < 0.4 else values
    return pa.array([values[row % len(values)] for row in range(ROWS)], kind)


WRITERS = (
    *(delimited, json_lines, json_document, conversations, arff, libsvm, conll, lists_in_cells, workbook),
    *(damaged_columns, unusual_columns, arrays, idx, cifar, archive, images),
)
