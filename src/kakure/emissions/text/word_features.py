"""A logistic model of a word's state from its orthographic features, fitted to rare words."""

import unicodedata
from collections.abc import Sequence

import numpy as np

from kakure.core.types import Floats, Integers
from kakure.emissions.text.lexicon import (
    build_hash_table,
    build_index_table,
    compute_word_hashes,
    look_up_values,
    pack_words,
)
from kakure.kernels.optimization import logistic
from kakure.kernels.text import word_features

_N_EPOCHS = 3
_LEARNING_RATE = 0.3
_WEIGHT_DECAY = 0.002
_ADAGRAD_INITIAL_SUM = 1.0
_MIN_FEATURE_COUNT = 5  # A feature is kept only if this many training words have it.


class _CharacterClasses(dict[int, str]):
    """A table for `str.translate` that maps each character, in any script, to its class."""

    def __missing__(self, code: int) -> str:
        character = chr(code)
        category = unicodedata.category(character)
        if category == "Lo":  # A caseless letter maps to the initial of its script's name.
            shape = unicodedata.name(character, "?")[0]
        else:
            shape_by_category = {"Lu": "X", "Lt": "X", "Nd": "9", "So": "☺", "Sc": "$"}
            shape = shape_by_category.get(category, "x" if category[0] in "LM" else character)
        self[code] = shape
        return shape


_CHARACTER_CLASSES = _CharacterClasses()


def build_known_word_table(words: Sequence[str], classes: Integers) -> Integers:
    """Return a hash table from words to 1 + their class. Negative `classes` are omitted."""
    return build_hash_table(
        compute_word_hashes(pack_words(words))[classes >= 0], classes[classes >= 0] + 1
    )


def compute_feature_keys(words: Sequence[str], known_word_table: Integers) -> Integers:
    """Return the (words, feature types) hashes of the features of `words`."""
    case_variants = pack_words([*words, *map(str.lower, words), *map(str.title, words)])
    shapes, _ = pack_words(["\0".join(words).translate(_CHARACTER_CLASSES)])
    keys = np.empty((len(words), word_features.N_FEATURE_TYPES), np.int64)
    word_features.compute_word_features(case_variants, shapes, known_word_table, keys)
    return keys


def predict_state_probabilities(keys: Integers, index_table: Integers, weights: Floats) -> Floats:
    """Return (words, states) P(state | features). Row 0 of `weights` is 0, for unknown features."""
    result = np.empty((len(keys), weights.shape[1]))
    logistic.predict_probabilities(look_up_values(keys, index_table), weights, result)
    return result


def fit_feature_weights(keys: Integers, targets: Floats) -> tuple[Integers, Floats]:
    """Return the keys of the frequent features, and their weights after a first row of 0."""
    examples = np.flatnonzero(targets.sum(axis=1) > 0)
    distinct_keys, counts = np.unique(keys[examples, 1:], return_counts=True)
    selected_keys = np.append(
        keys[0, 0], distinct_keys[counts >= _MIN_FEATURE_COUNT]
    )  # The first feature is the intercept.
    weights = np.zeros((len(selected_keys) + 1, targets.shape[1]))
    weights[1] = np.log((targets.sum(axis=0) + 0.1) / (targets.sum() + 1))
    squared_gradients = np.full(weights.shape, _ADAGRAD_INITIAL_SUM)
    errors = np.empty(targets.shape[1])
    rng = np.random.default_rng(0)
    feature_indices = look_up_values(keys, build_index_table(selected_keys))
    order = np.concatenate([rng.permutation(examples) for _ in range(_N_EPOCHS)])
    logistic.run_adagrad_epoch(
        order,
        feature_indices,
        targets,
        _LEARNING_RATE,
        _WEIGHT_DECAY,
        weights,
        squared_gradients,
        errors,
    )
    return selected_keys, weights.round(
        2
    )  # More digits are noise, and would enlarge the model file.
