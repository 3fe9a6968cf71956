"""Quick checksums, which tell whether a script has the same data, model and state as when it ran before."""

import json
import zlib
from typing import Any

import numpy as np

from orchestrator.analysis.graph import nodes_of

_CHUNK_BYTES = 8 << 20


def array_digest(array: np.ndarray, digest: int = 0, most_bytes: int | None = None) -> int:
    """Add `array` to `digest`. An array of over `most_bytes` counts by an even sample of that size."""
    digest = zlib.crc32(f"{array.dtype}{array.shape}".encode(), digest)
    if most_bytes and array.nbytes > most_bytes:
        array = array.flat[:: (array.nbytes // most_bytes) | 1]
    array = np.atleast_1d(array)
    rows = max(1, _CHUNK_BYTES // max(1, array[:1].nbytes))
    for start in range(0, len(array), rows):
        part = array[start : start + rows]
        if part.dtype.kind == "O":
            digest = zlib.crc32(repr(part.tolist()).encode(), digest)
        else:
            digest = zlib.crc32(np.ascontiguousarray(part).view(np.uint8).data, digest)
    return digest


def digest_of(values: Any, most_bytes: int | None = None) -> int:
    """Return a digest of JSON values with arrays among them."""
    text = json.dumps(values, default=lambda array: array_digest(np.asarray(array), 0, most_bytes))
    return zlib.crc32(text.encode())


def graph_digest(function: Any) -> int:
    """Return a digest of a traced function's operations and numeric constants, but not of their names."""
    described = []
    for node in nodes_of(function):
        content = node.op.encode()
        if node.op == "Const" and not node.attr["value"].tensor.string_val:
            content = node.attr["value"].tensor.SerializeToString()
        described.append(zlib.crc32(content))
    return digest_of(sorted(described))


def attributes_digest(function: Any) -> int:
    """Return a digest of the numbers and switches that configure a traced function's operations.

    A LeakyReLU's slope and a pooling's strides are such attributes, and no constants.
    """
    described = []
    for node in nodes_of(function):
        for name, value in node.attr.items():
            is_plain = value.WhichOneof("value") in ("f", "i", "b") or value.list.i or value.list.f
            if (is_plain or name == "padding") and not name.startswith(("_", "seed")):
                described.append(zlib.crc32(f"{node.op}.{name}".encode() + value.SerializeToString()))
    return digest_of(sorted(described))
