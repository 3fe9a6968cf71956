"""Derive one seed from several values, the same in every process."""

import hashlib


def hashed(*parts: object, bits: int = 31) -> int:
    return int.from_bytes(hashlib.shake_128(repr(parts).encode()).digest(-(-bits // 8))) % (1 << bits)
