"""Word lookup with hash tables in arrays, which have fewer cache misses than a large dict."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from kakure.core.types import Integers
from kakure.emissions.alphabet import Alphabet
from kakure.kernels.text import hashing

_MIN_HASH_LOOKUP_COUNT = 1000  # Fewer words than this are looked up in the dict.


def pack_words(words: Sequence[str]) -> hashing.PackedWords:
    """Return the 0-terminated code points of `words`, and the terminators' indices after a -1."""
    text = np.frombuffer(("\0".join(words) + "\0").encode("utf-32-le", "surrogatepass"), "<u4")
    ends = np.flatnonzero(text == 0)
    if len(ends) > len(words):  # Some words contain the separator.
        ends = np.cumsum([len(word) + 1 for word in words]) - 1
    return text, np.concatenate([[-1], ends])


def compute_word_hashes(words: hashing.PackedWords) -> Integers:
    keys = np.empty(len(words[1]) - 1, np.int64)
    hashing.hash_words(words, keys)
    return keys


def build_hash_table(keys: Integers, values: Integers) -> Integers:
    table = np.zeros((2 << len(keys).bit_length(), 2), np.int64)
    hashing.insert_keys(keys, values, table)
    return table


def build_index_table(keys: Integers) -> Integers:
    """Return a hash table from each key to its 1-based index."""
    return build_hash_table(keys, np.arange(1, len(keys) + 1))


def look_up_values(keys: Integers, table: Integers) -> Integers:
    """Return each key's value in `table`, or 0 for a key that is absent."""
    values = keys.copy()
    hashing.look_up_keys(table, values.ravel())
    return values


class Lexicon(Alphabet):
    """An alphabet with fast lookup of many words."""

    @cached_property
    def _index(self) -> tuple[hashing.PackedWords, Integers] | None:
        """The packed words and their index table. None for non-text symbols or a hash collision."""
        if set(map(type, self.symbols)) != {str}:
            return None
        keys = compute_word_hashes(words := pack_words(list(map(str, self.symbols))))
        indices = look_up_values(keys, table := build_index_table(keys))
        return (words, table) if (indices == np.arange(1, len(keys) + 1)).all() else None

    def _look_up_known_codes(self, items: list[Any]) -> Integers:
        if len(items) < _MIN_HASH_LOOKUP_COUNT or self._index is None:
            return super()._look_up_known_codes(items)
        try:
            words = pack_words(items)
        except TypeError:
            return super()._look_up_known_codes(items)
        known_words, table = self._index
        indices = look_up_values(compute_word_hashes(words), table)
        hashing.verify_word_matches(words, known_words, indices)
        return indices - 1
