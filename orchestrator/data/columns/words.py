"""Tokenises text a word at a time, and each distinct word only once.

A subword never spans a space, so a text's ids are its words' ids in a row. Most words were met before: they
are found in a hash table, with a few array operations for a whole chunk, and compared byte for byte.
Arrow's `dictionary_encode`, which forgets the words between chunks, prepared 140 thousand rows a CPU-second,
against 180 thousand with a memory of them.
"""

import itertools
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from orchestrator.data.cache.arrays import Ragged, offsets_of
from orchestrator.data.read.tables.arrays import text_bytes

KEY_BYTES = 16
FIRST_SLOTS = 2**16
MOST_SLOTS = 2**21
MOST_WORDS = 1_000_000
MOST_WORD_BYTES = 64_000_000
# Bytes up to the space, control characters too, end a word.
LAST_SEPARATOR = 32
# The arrays of this many words stay in the processor's cache from one operation to the next.
BLOCK_WORDS = 8192

# Only ever copied. NumPy copies these faster than a type of raw bytes.
_SIXTEEN_BYTES = np.dtype(np.complex128)
_KEY_MASKS = (np.tri(KEY_BYTES + 1, KEY_BYTES, -1, np.uint8) * np.uint8(255)).view(np.uint64)
_MIXERS = np.array([0x9E3779B97F4A7C15, 0xC2B2AE3D27D4EB4F], np.uint64)
_BYTES_WITHIN_VIEW = 12


@dataclass(frozen=True)
class _Spans:
    """Stretches of an array of bytes, which goes on for `KEY_BYTES` after the last of them."""

    data: np.ndarray
    starts: np.ndarray
    lengths: np.ndarray

    def __getitem__(self, chosen: slice | np.ndarray) -> "_Spans":
        return _Spans(self.data, self.starts[chosen], self.lengths[chosen])

    def keys(self) -> np.ndarray:
        """Return the first bytes of each, filled up with zeros, as two numbers."""
        windows = np.ndarray(len(self.data) - KEY_BYTES + 1, _SIXTEEN_BYTES, self.data, strides=(1,))
        keys = windows[self.starts].view(np.uint64).reshape(-1, 2)
        keys &= _KEY_MASKS.take(self.lengths, axis=0, mode="clip")
        return keys

    def views(self) -> np.ndarray:
        """Return Arrow's binary views: a length, then the bytes if they fit, or else four and their place."""
        views = np.column_stack([self.lengths.astype(np.int32), self.keys().view(np.int32)[:, :3]])
        long = self.lengths > _BYTES_WITHIN_VIEW
        views[long, 2] = 0
        views[long, 3] = self.starts[long]
        return views.view(_SIXTEEN_BYTES)[:, 0]

    def distinct(self) -> pa.DictionaryArray:
        # Each span, and each stretch between two of them, is one item of this array.
        bounds = np.column_stack([self.starts, self.starts + self.lengths]).ravel()
        buffers = [None, pa.py_buffer(bounds), pa.py_buffer(self.data)]
        items = pa.Array.from_buffers(pa.large_binary(), len(bounds) - 1, buffers)
        return items.take(np.arange(0, len(bounds), 2)).dictionary_encode()


class WordMemory:
    """The ids of the words met so far, in bounded memory.

    A slot of the table holds a word's key and the view of its ids, so that a word costs one miss of the
    processor's cache. Only words that the table lacks are looked for in the dict, which has them all.
    """

    _table: np.ndarray
    _id_bytes: np.ndarray

    def __init__(self, encode_words: Callable[[list[bytes]], Sequence[Sequence[int]]], dtype: str) -> None:
        self._encode_words = encode_words
        self._dtype = np.dtype(dtype)
        self._lock = threading.Lock()
        self._forget()

    def encode(self, text: pa.Array) -> Ragged:
        words, first_words = _split(text_bytes(text))
        with self._lock:
            if len(self._numbers) > MOST_WORDS or self._word_bytes > MOST_WORD_BYTES:
                self._forget()
            if len(self._numbers) > len(self._table) // 4 and len(self._table) < MOST_SLOTS:
                self._table = np.zeros((MOST_SLOTS, 4), np.uint64)
            buffers = [None, pa.py_buffer(self._look_up(words)), pa.py_buffer(self._id_bytes)]
            # The cast copies each word's ids behind the last one's, which NumPy has no operation for.
            views = pa.Array.from_buffers(pa.binary_view(), len(words.starts), buffers)
            ids = text_bytes(views.cast(pa.large_binary()))
        return Ragged(ids.values.view(self._dtype), ids.offsets[first_words] // self._dtype.itemsize)

    def _forget(self) -> None:
        self._numbers: dict[bytes, int] = {}
        self._word_bytes = 0
        # A free slot is all zeros, which is also right for the empty word between two spaces.
        self._table = np.zeros((FIRST_SLOTS, 4), np.uint64)
        self._views = np.zeros(1024, _SIXTEEN_BYTES)
        self._id_bytes = np.zeros(1024, np.uint8)
        self._id_bytes_used = 0

    def _look_up(self, words: _Spans) -> np.ndarray:
        """Return the view of each word's ids."""
        views = np.empty(len(words.starts), _SIXTEEN_BYTES)
        is_other = words.lengths > KEY_BYTES
        for start in range(0, len(views), BLOCK_WORDS):
            block = slice(start, start + BLOCK_WORDS)
            keys = words[block].keys()
            views[block], differs = self._probe(self._slots_of(keys), keys)
            is_other[block] |= differs
        missed = np.flatnonzero(is_other)
        views[missed] = self._look_up_again(words[missed])
        return views.view(np.uint8)

    def _look_up_again(self, words: _Spans) -> np.ndarray:
        """Look in each word's second slot, next to its first, and learn the words that are not there."""
        keys = words.keys()
        fits = words.lengths <= KEY_BYTES
        slots = self._slots_of(keys)
        views, differs = self._probe(slots ^ 1, keys)
        missed = np.flatnonzero(differs | ~fits)
        if len(missed):
            distinct = words[missed].distinct()
            views[missed] = self._learn(distinct.dictionary.to_pylist())[distinct.indices.to_numpy()]
            # A slot stays with its first word, which is likely the commoner one. 0 is the empty word's.
            slots = slots[missed]
            slots = np.where(self._table[slots, 0] == 0, slots, slots ^ 1)
            free = fits[missed] & (self._table[slots, 0] == 0) & (slots > 0)
            placed = missed[free]
            self._table[slots[free]] = np.hstack([keys[placed], views[placed, None].view(np.uint64)])
        return views

    def _slots_of(self, keys: np.ndarray) -> np.ndarray:
        slots = keys[:, 0] * _MIXERS[0]
        slots += keys[:, 1] * _MIXERS[1]
        slots >>= np.uint64(65 - len(self._table).bit_length())
        return slots.view(np.int64)

    def _probe(self, slots: np.ndarray, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the view in each slot, and whether that is of another word."""
        found = self._table.take(slots, axis=0)
        return found.view(_SIXTEEN_BYTES)[:, 1], (found[:, 0] != keys[:, 0]) | (found[:, 1] != keys[:, 1])

    def _learn(self, words: list[bytes]) -> np.ndarray:
        numbers = np.fromiter(map(self._numbers.get, words, itertools.repeat(-1)), np.int32, len(words))
        new = list(itertools.compress(words, (numbers < 0).tolist()))
        if new:
            known = len(self._numbers)
            count = known + len(new)
            self._views = _with_room(self._views, count)
            self._views[known:count] = self._keep_ids(self._encode_words(new)).views()
            self._numbers.update(zip(new, range(known, count), strict=True))
            self._word_bytes += sum(map(len, new))
            numbers[numbers < 0] = np.arange(known, count)
        return self._views[numbers]

    def _keep_ids(self, ids: Sequence[Sequence[int]]) -> _Spans:
        values = np.fromiter(itertools.chain.from_iterable(ids), self._dtype)
        bounds = self._id_bytes_used + offsets_of(np.fromiter(map(len, ids), np.int64)) * values.itemsize
        self._id_bytes = _with_room(self._id_bytes, bounds[-1] + KEY_BYTES)
        self._id_bytes[bounds[0] : bounds[-1]] = values.view(np.uint8)
        self._id_bytes_used = bounds[-1]
        return _Spans(self._id_bytes, bounds[:-1], np.diff(bounds))


def _split(texts: Ragged) -> tuple[_Spans, np.ndarray]:
    """Return all words, and the index of each text's first word, with their count at the end."""
    size = len(texts.values)
    # Pad the mask with True: `np.flatnonzero` is twice as fast above 10% density.
    added = size // 16
    is_start = np.empty(1 + size + added, bool)
    is_start[0] = is_start[1 + size :] = True
    np.less_equal(texts.values, LAST_SEPARATOR, out=is_start[1 : 1 + size])
    follows_letter = ~is_start[texts.offsets]
    is_start[texts.offsets] = True
    bounds = np.flatnonzero(is_start)[: -added or None]
    firsts = bounds.searchsorted(texts.offsets)
    # A separator stands before the next word, unless that starts the next text.
    lengths = np.diff(bounds)
    lengths -= 1
    lengths[firsts[follows_letter] - 1] += 1
    return _Spans(np.concatenate([texts.values, np.zeros(KEY_BYTES, np.uint8)]), bounds[:-1], lengths), firsts


def _with_room(array: np.ndarray, length: int) -> np.ndarray:
    if len(array) >= length:
        return array
    larger = np.zeros(2 * length, array.dtype)
    larger[: len(array)] = array
    return larger
