"""Orthographic features of words. Each feature is a key: a hash of its type and its value.

A word's shape is the sequence of its character classes. Model files store the keys, so the number
and meaning of each feature type must never change.

    0        bias (no value)
    1        shape, with repeats limited to 2 and truncated to 8 characters
    2        set of character classes
    3        first 2 and last character classes, and length up to 12
    4, 5     first character class, and suffix of length 1 or 2
    6, 7     suffix of length 1 or 2, and word class of the remaining stem
    8, 9     prefix of length 3 or 4
    10-13    suffix of length 2 to 5
    14       first character class, and prefix of length 2
    15, 16   word class of the lower-case or title-case form
    17, 18   word class of the form with the suffix -s or -ed
"""

from kakure.core.types import Integers
from kakure.kernels.compiler import gil_kernel, inline_kernel
from kakure.kernels.text.hashing import (
    HASH_MULTIPLIER,
    CodePoints,
    Key,
    PackedWords,
    get_value,
    get_word_slice,
    hash_integer,
    hash_text,
)

N_FEATURE_TYPES = 19
_LETTER_S, _LETTER_E, _LETTER_D = map(ord, "sed")


@inline_kernel
def _hash_short_shape(key: Key, shape: CodePoints) -> Key:
    """Hash the first eight character classes of `shape`, with consecutive repeats limited to 2."""
    n_remaining = 8
    for i in range(len(shape)):
        if n_remaining and not (i > 1 and shape[i] == shape[i - 1] == shape[i - 2]):
            key, n_remaining = hash_integer(key, shape[i]), n_remaining - 1
    return key


@inline_kernel
def _hash_character_classes(key: Key, shape: CodePoints) -> Key:
    """Hash the set of character classes in `shape`, ignoring order and multiplicity."""
    set_hash: Key = 0
    for i in range(len(shape)):
        previous_index = i - 1
        while previous_index >= 0 and shape[previous_index] != shape[i]:
            previous_index -= 1
        if previous_index < 0:
            set_hash ^= hash_integer(hash_integer(key, shape[i]), 0)
    return hash_integer(key, set_hash)


@gil_kernel
def compute_word_features(
    case_variants: PackedWords, shapes: CodePoints, word_classes: Integers, out: Integers
) -> None:
    """Write the feature keys of each word to `out` (words, N_FEATURE_TYPES).

    `case_variants` holds all words, then all in lower case, then all in title case. `shapes` holds
    the class of each character of the words. `word_classes` is a hash table from the `hash_words`
    key of a known word to its class.
    """
    (text, separators), n_words = case_variants, len(out)
    for i in range(n_words):
        word = text[get_word_slice(separators, i)]
        lower_word = text[get_word_slice(separators, n_words + i)]
        title_word = text[get_word_slice(separators, 2 * n_words + i)]
        shape = shapes[get_word_slice(separators, i)]
        word_hash = hash_text(HASH_MULTIPLIER, word)
        lower_hash = hash_text(HASH_MULTIPLIER, lower_word)
        title_hash = hash_text(HASH_MULTIPLIER, title_word)
        keys, initial_class = out[i], shape[0] if len(shape) else 0
        for feature_type in range(N_FEATURE_TYPES):
            keys[feature_type] = hash_integer(HASH_MULTIPLIER, feature_type)
        keys[1] = _hash_short_shape(keys[1], shape)
        keys[2] = _hash_character_classes(keys[2], shape)
        keys[3] = hash_integer(
            hash_text(hash_text(keys[3], shape[:2]), shape[-1:]), min(len(shape), 12)
        )
        for length in range(1, 3):
            keys[3 + length] = hash_text(
                hash_integer(keys[3 + length], initial_class), lower_word[-length:]
            )
            stem_class = get_value(word_classes, hash_text(HASH_MULTIPLIER, lower_word[:-length]))
            keys[5 + length] = hash_text(
                hash_integer(keys[5 + length], stem_class), lower_word[-length:]
            )
            keys[7 + length] = hash_text(keys[7 + length], lower_word[: length + 2])
        for length in range(2, 6):
            keys[8 + length] = hash_text(keys[8 + length], lower_word[-length:])
        keys[14] = hash_text(hash_integer(keys[14], initial_class), lower_word[:2])
        if lower_hash != word_hash:
            keys[15] = hash_integer(
                hash_text(keys[15], shape[:2]), get_value(word_classes, lower_hash)
            )
        keys[16] = hash_integer(
            hash_integer(keys[16], initial_class),
            get_value(word_classes, title_hash) if title_hash != word_hash else 0,
        )
        keys[17] = hash_integer(
            keys[17], get_value(word_classes, hash_integer(word_hash, _LETTER_S))
        )
        past_tense_class = get_value(
            word_classes, hash_integer(hash_integer(lower_hash, _LETTER_E), _LETTER_D)
        ) or get_value(word_classes, hash_integer(lower_hash, _LETTER_D))
        keys[18] = hash_integer(keys[18], past_tense_class)
        for feature_type in range(N_FEATURE_TYPES):
            keys[feature_type] >>= 11  # JSON numbers are exact only up to 53 bits.
