"""Word hashes and open-addressing hash tables.

Model files store these hashes, so the hash function must never change.
"""

import numpy as np
from numpy.typing import NDArray

from kakure.core.types import Integers
from kakure.kernels.compiler import gil_kernel, inline_kernel, kernel

type Key = int | np.int64
type CodePoints = NDArray[np.uint32]
"""Unicode code points."""
type PackedWords = tuple[CodePoints, Integers]
"""(text, separators), where word i lies between separators[i] and separators[i + 1]."""

HASH_MULTIPLIER = 0x5851F42D4C957F2D


@inline_kernel
def hash_integer(key: Key, value: Key) -> Key:
    """Return the hash `key` updated with one integer."""
    # The product is unsigned, because signed overflow is undefined in LLVM.
    return np.int64((np.uint64(key) ^ np.uint64(value)) * np.uint64(HASH_MULTIPLIER))


@inline_kernel
def hash_text(key: Key, text: CodePoints) -> Key:
    """Return the hash `key` updated with each code point of `text`."""
    for code_point in text:
        key = hash_integer(key, code_point)
    return key


@inline_kernel
def _find_slot(table: Integers, key: Key) -> int | np.int64:
    """Return the slot for `key` in a table of (key, value) rows. Value 0 marks an empty slot."""
    slot = (hash_integer(key, 0) >> 32) & (len(table) - 1)
    while table[slot, 1] and table[slot, 0] != key:
        slot = (slot + 1) & (len(table) - 1)
    return slot


@inline_kernel
def get_value(table: Integers, key: Key) -> int:
    """Return the value of `key`, or 0 if it is absent."""
    return int(table[_find_slot(table, key), 1])


@gil_kernel
def insert_keys(keys: Integers, values: Integers, table: Integers) -> None:
    """Insert into a zeroed `table`, whose length must be a power of two above len(keys)."""
    for i in range(len(keys)):
        slot = _find_slot(table, keys[i])
        table[slot, 0], table[slot, 1] = keys[i], values[i]


@gil_kernel
def look_up_keys(table: Integers, keys: Integers) -> None:
    """Replace each key with its value, or with 0 if it is absent."""
    for i in range(len(keys)):
        keys[i] = get_value(table, keys[i])


@inline_kernel
def get_word_slice(separators: Integers, i: int) -> slice:
    return slice(separators[i] + 1, separators[i + 1])


@inline_kernel
def _is_equal_text(word: CodePoints, other: CodePoints) -> bool:
    is_equal = len(word) == len(other)
    for k in range(len(word) if is_equal else 0):
        is_equal &= word[k] == other[k]
    return is_equal


@gil_kernel
def hash_words(words: PackedWords, keys: Integers) -> None:
    """Write the hash of each word to `keys`."""
    text, separators = words
    for i in range(len(keys)):
        keys[i] = hash_text(HASH_MULTIPLIER, text[get_word_slice(separators, i)])


@gil_kernel
def verify_word_matches(words: PackedWords, known_words: PackedWords, word_ids: Integers) -> None:
    """Set word_ids[i] to 0 unless word i equals known word word_ids[i] - 1.

    This rejects hash collisions.
    """
    (text, separators), (known_text, known_separators) = words, known_words
    for i in range(len(word_ids)):
        word = text[get_word_slice(separators, i)]
        known_word = known_text[get_word_slice(known_separators, max(word_ids[i] - 1, 0))]
        word_ids[i] *= _is_equal_text(word, known_word)


@kernel
def factorize_rows(
    rows: CodePoints, table: Integers, first_indices: Integers, codes: Integers
) -> int:
    """Assign equal `codes` to equal `rows`, and return the number of unique rows.

    `first_indices` receives the first occurrence of each. `table` must be zero on input, and its
    length a power of two above len(rows).
    """
    n_unique, mask = 0, len(table) - 1
    for i in range(len(rows)):
        slot = (hash_integer(hash_text(HASH_MULTIPLIER, rows[i]), 0) >> 32) & mask
        while table[slot] and not _is_equal_text(rows[i], rows[first_indices[table[slot] - 1]]):
            slot = (slot + 1) & mask
        if not table[slot]:
            first_indices[n_unique], n_unique = i, n_unique + 1
            table[slot] = n_unique
        codes[i] = table[slot] - 1
    return n_unique
