"""Tokenises text a word at a time, and each distinct word only once.

A subword never spans a space, so a text's ids are its words' ids in a row. Most words were met before: they
are found in a hash table, with a few array operations for a whole chunk, and compared byte for byte.
"""

import itertools
import threading
from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from orchestrator.data.store.arrays import Ragged, offsets_of
from orchestrator.data.tables.arrays import text_bytes

KEY_BYTES = 16
SLOT_BITS = 21
MOST_WORDS = 1_000_000
MOST_WORD_BYTES = 64_000_000
# Bytes up to the space, control characters too, end a word.
LAST_SEPARATOR = 32

_KEY = np.dtype((np.void, KEY_BYTES))
_KEY_MASKS = (np.tri(KEY_BYTES + 1, KEY_BYTES, -1, np.uint8) * np.uint8(255)).view(np.uint64)
_MIXERS = np.array([0x9E3779B97F4A7C15, 0xC2B2AE3D27D4EB4F], np.uint64)


def _gathered(rows: Ragged, numbers: np.ndarray) -> Ragged:
    """The rows at `numbers`, end to end. Each value's place is the last one's plus 1, or plus a jump."""
    starts, ends = rows.offsets.take(numbers), rows.offsets[1:].take(numbers)
    offsets = offsets_of(ends - starts)
    firsts = offsets[:-1]
    if not (filled := ends > starts).all():
        starts, ends, firsts = starts[filled], ends[filled], firsts[filled]
    starts[1:] -= ends[:-1] - 1
    steps = np.ones(offsets[-1], np.int64)
    steps[firsts] = starts
    return Ragged(rows.values.take(np.cumsum(steps, out=steps)), offsets)


class WordMemory:
    """The ids of the words met so far, in bounded memory. Word 0 is the empty one, between two spaces."""

    def __init__(self, encode_words: Callable[[list[bytes]], Sequence[Sequence[int]]], dtype: str) -> None:
        self._encode_words = encode_words
        self._dtype = np.dtype(dtype)
        self._lock = threading.Lock()
        self._forget()

    def encode(self, text: pa.Array) -> Ragged:
        nothing, space = pa.scalar("", text.type), pa.scalar(" ", text.type)
        spaced = text_bytes(pc.binary_join_element_wise(text, nothing, space))
        ends = np.flatnonzero(spaced.values <= LAST_SEPARATOR)
        with self._lock:
            if len(self._numbers) > MOST_WORDS or self._word_bytes > MOST_WORD_BYTES:
                self._forget()
            numbers = self._look_up(spaced.values, ends)
            ids = _gathered(Ragged(self._id_values, self._id_offsets), numbers)
        return Ragged(ids.values, ids.offsets[np.searchsorted(ends, spaced.offsets)])

    def _forget(self) -> None:
        self._numbers = {b"": 0}
        self._word_bytes = 0
        self._slots = np.zeros(1 << SLOT_BITS, np.int32)
        self._keys = np.zeros((1024, 2), np.uint64)
        self._id_values = np.zeros(1024, self._dtype)
        self._id_offsets = np.zeros(1025, np.int64)

    def _look_up(self, data: np.ndarray, ends: np.ndarray) -> np.ndarray:
        starts = np.zeros_like(ends)
        np.add(ends[:-1], 1, out=starts[1:])
        lengths = ends - starts
        padded = np.concatenate([data, np.zeros(KEY_BYTES, np.uint8)])
        windows = np.ndarray(len(data), _KEY, padded, strides=(1,))
        keys = windows[starts].view(np.uint64).reshape(-1, 2)
        keys &= _KEY_MASKS.take(lengths, axis=0, mode="clip")
        slots = keys[:, 0] * _MIXERS[0]
        slots ^= slots >> np.uint64(32)
        slots += keys[:, 1]
        slots *= _MIXERS[1]
        slots = (slots >> np.uint64(64 - SLOT_BITS)).view(np.int64)
        fits = lengths <= KEY_BYTES
        numbers, missed = self._probe(slots, keys, fits)
        # A word whose slot is taken has a second one next to it.
        slots = slots[missed]
        numbers[missed], again = self._probe(slots ^ 1, keys[missed], fits[missed])
        missed, slots = missed[again], slots[again]
        if len(missed):
            # Each missed word, and each stretch between two of them, is one item of this array.
            bounds = np.column_stack([starts[missed], ends[missed]]).ravel()
            buffers = [None, pa.py_buffer(bounds), pa.py_buffer(data)]
            items = pa.Array.from_buffers(pa.large_binary(), len(bounds) - 1, buffers)
            words = items.take(np.arange(0, len(bounds), 2)).dictionary_encode()
            numbers[missed] = self._learn(words.dictionary.to_pylist())[words.indices.to_numpy()]
            # A slot stays with its first word, which is likely the commoner one. 0 is the empty word's.
            slots = np.where(self._slots[slots] == 0, slots, slots ^ 1)
            free = fits[missed] & (self._slots[slots] == 0) & (slots > 0)
            self._keys[numbers[missed[free]]] = keys[missed[free]]
            self._slots[slots[free]] = numbers[missed[free]]
        return numbers

    def _probe(self, slots: np.ndarray, keys: np.ndarray, fits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The word in each slot, and where that is not the word looked for."""
        numbers = self._slots.take(slots).astype(np.intp)
        differs = self._keys.take(numbers, axis=0) != keys
        return numbers, np.flatnonzero((differs.view(np.uint16)[:, 0] != 0) | ~fits)

    def _learn(self, words: list[bytes]) -> np.ndarray:
        numbers = np.fromiter(map(self._numbers.get, words, itertools.repeat(-1)), np.int32, len(words))
        new = list(itertools.compress(words, (numbers < 0).tolist()))
        if new:
            known = len(self._numbers)
            count = known + len(new)
            ids = self._encode_words(new)
            offsets = self._id_offsets[known] + offsets_of(np.fromiter(map(len, ids), np.int64))
            self._keys = _with_room(self._keys, count)
            self._id_offsets = _with_room(self._id_offsets, count + 1)
            self._id_values = _with_room(self._id_values, offsets[-1])
            self._id_offsets[known : count + 1] = offsets
            values = np.fromiter(itertools.chain.from_iterable(ids), self._dtype)
            self._id_values[offsets[0] : offsets[-1]] = values
            self._numbers.update(zip(new, range(known, count), strict=True))
            self._word_bytes += sum(map(len, new))
            numbers[numbers < 0] = np.arange(known, count)
        return numbers


def _with_room(array: np.ndarray, length: int) -> np.ndarray:
    if len(array) >= length:
        return array
    larger = np.zeros((2 * length, *array.shape[1:]), array.dtype)
    larger[: len(array)] = array
    return larger
