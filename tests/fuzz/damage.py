"""Seeded damage to text, bytes, JSON values and the members of zip files."""

import io
import json
import zipfile

WORDS = (
    *"\"'\\,;\t|: \n\r\0{}[]()#%?@=$-+.~*/",
    *('""', "\n\n", "\r\n", "::", "# ", "${", "null", "NaN", "-Infinity", "true", "1e999", "1e-999", "-0"),
    *("0", "-1", "99999999999999999999", "2147483648", "1,234", "0x1F", "1_0", "2024-02-30", "0000-00-00"),
    *(
        "²",
        "٣",
        "１",
        "가",
        "ㅋ",
        "\u1100\u1161",
        "\u0301",
        "İ",
        "\x85",
        "\u2028",
        "\ufeff",
        "\x1a",
        "\x1e",
        "🙂",
    ),
    *("\\ud800", "\\u0000", "\\N{x}", "qid:", "@data", "@attribute x ", "-DOCSTART-", "label", " (2)"),
)
VALUES = (
    *(None, True, False, 0, -1, 1, 2.5, 2**31, 2**64, 10**400, 1e300, float("nan"), float("inf")),
    *("", " ", "a", "0", "\0", "\ud800", "../x", "2024-01-01", "x" * 300),
    json.loads("[" * 100 + "]" * 100),
    *(
        [],
        {},
        [[]],
        [None, 1],
        [None],
        [0, 0, 0],
        [1, "a"],
        [[1], 2],
        [{}],
        {"": 1},
        {"a": {}},
        {"a": [{"b": None}]},
    ),
)
_BYTES = (b"\0", b"\xff", b"\x80", b"\xc3", b"\xed\xa0\x80", b"\0" * 4, b"\xff" * 4, b"\xff\xff\xff\x7f")


def damaged_text(chance, text, most_repeats=3000):
    return _damaged(chance, text, WORDS, most_repeats)


def damaged_bytes(chance, data):
    """For text in any encoding."""
    return _damaged(chance, data, (*(word.encode() for word in WORDS), *_BYTES), 3000)


def overwritten(chance, data):
    """For binary formats, in which a change of length is mostly found at once."""
    data = bytearray(data)
    for _ in range(chance.choice((1, 1, 2, 5))):
        # Headers and footers hold the sizes and the types.
        place = int(len(data) * chance.choice((chance.random(), chance.betavariate(0.4, 0.4)))) % len(data)
        new = chance.choice((chance.choice(_BYTES), chance.randbytes(1), bytes([data[place] ^ 1])))
        data[place : place + len(new)] = new
    return bytes(data[: chance.randrange(len(data))] if chance.random() < 0.05 else data)


def damaged_value(chance, value):
    """A JSON value with one part, at any depth, replaced, removed or added."""
    if not isinstance(value, dict | list) or not value or chance.random() < 0.08:
        return chance.choice(VALUES)
    changed = value.copy()
    key = chance.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if (draw := chance.random()) < 0.1:
        del changed[key]
    elif draw < 0.2 and isinstance(value, dict):
        changed[chance.choice((f"{key}.a", f" {key}", key.upper(), *WORDS))] = chance.choice(VALUES)
    else:
        changed[key] = damaged_value(chance, value[key])
    return changed


def damaged_member(chance, data, damage):
    """A zip file with right checksums, and with one of its larger members damaged."""
    packed = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(data)) as source, zipfile.ZipFile(packed, "w") as archive:
        chosen = chance.choice(
            [name for name in source.namelist() if "theme" not in name and "Props" not in name]
        )
        for name in source.namelist():
            archive.writestr(name, damage(chance, source.read(name)) if name == chosen else source.read(name))
    return packed.getvalue()


def _damaged(chance, data, words, most_repeats):
    for _ in range(chance.choice((1, 1, 2, 3, 8))):
        start = int(len(data) * chance.random() ** chance.choice((1, 3)))
        end = start + chance.choice((0, 0, 1, 1, 3, 10, 40))
        word, other = chance.choice(words), chance.randrange(len(data) + 1)
        before, after = data[:start], data[end:]
        data = chance.choices(
            (
                before + word + after,
                before + after,
                before + data[other : other + chance.randrange(40)] + after,
                before + word * chance.randrange(most_repeats) + after,
                data.replace(data[start : start + 1] or word, word),
                before,
            ),
            (10, 3, 3, 1, 1, 1),
        )[0][:100_000]
    return data
