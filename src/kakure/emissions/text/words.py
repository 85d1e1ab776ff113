"""A categorical family for words, which also scores words that are not in its vocabulary."""

from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property
from itertools import count
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from kakure.core import validation
from kakure.core.errors import InputError
from kakure.core.types import Array, Floats, Integers, Name
from kakure.data.sequences import MixedTypeTable, Sequences
from kakure.emissions.families import Categorical
from kakure.emissions.text import word_features
from kakure.emissions.text.lexicon import Lexicon, build_index_table
from kakure.kernels.emissions import densities, transforms
from kakure.kernels.recursions import tables
from kakure.kernels.runtime.program import CallBuilder
from kakure.parameters.statistics import WeightedSums

_MAX_RARE_WORD_COUNT = 10  # Words with at most this count are the training data for unknown words.


def _select_pseudocount(counts: Floats, state_probabilities: Floats) -> float:
    """Return the pseudocount of the feature model that maximizes the leave-one-out likelihood."""
    words, states = counts.nonzero()
    pair_counts, word_counts = counts[words, states], counts.sum(axis=1)[words]
    candidates = np.array([0.5, 0.7, 1, 1.4, 2, 3, 4, 6])[:, None]
    predicted = ((pair_counts - 1).clip(0) + candidates * state_probabilities[words, states]) / (
        (word_counts - 1).clip(0) + candidates
    )
    return float(candidates[(pair_counts * np.log(predicted)).sum(axis=1).round(9).argmax(), 0])


class _FeatureIndex:
    """The vocabulary and feature keys of `Words`, which updates do not change."""

    def __init__(self, symbols: tuple[Name, ...], classes: Integers, features: Integers) -> None:
        self.symbols, self.classes, self.features = symbols, classes, features

    @cached_property
    def _tables(self) -> tuple[Integers, Integers]:
        known_word_table = word_features.build_known_word_table(
            list(map(str, self.symbols)), self.classes
        )
        return known_word_table, build_index_table(self.features)

    def predict_state_probabilities(self, words: Iterable[object], weights: Floats) -> Floats:
        known_word_table, index_table = self._tables
        return word_features.predict_state_probabilities(
            word_features.compute_feature_keys(list(map(str, words)), known_word_table),
            index_table,
            weights,
        )


class Words(Categorical):
    """A categorical family that also scores unknown words from their orthographic features.

    `kk.fit` builds one from labelled text. An unknown word has density
    unseen[state] * P(state | features), where the second factor is a logistic model.

    Parameters
    ----------
    probabilities : array_like
        Emission probabilities of the known words, of shape (states, symbols).
    symbols : iterable
        The known words.
    classes : array_like
        The most frequent state of each known word, or -1, of shape (symbols,).
    features : array_like
        Hashes of shape (features,). Each identifies a feature, such as a suffix, or the entry in
        `classes` of a known word with a similar spelling.
    weights : array_like
        Coefficients of the logistic model, of shape (states, features).
    unseen : array_like
        The factor of each state in the density of an unknown word, of shape (states,).
    """

    family = "words"
    _alphabet_class = Lexicon

    def __init__(
        self,
        probabilities: ArrayLike,
        symbols: Iterable[Any],
        classes: ArrayLike,
        features: ArrayLike,
        weights: ArrayLike,
        unseen: ArrayLike,
    ) -> None:
        super().__init__(probabilities, symbols)
        word_classes = validation.validate_array("classes", classes, {1: "(symbols,)"})
        coefficients = validation.validate_array("weights", weights, {2: "(states, features)"})
        self._unseen = validation.validate_array("unseen", unseen, {1: "(states,)"})
        validation.validate_entries(
            "unseen", self._unseen, self._unseen >= 0, "it cannot be negative"
        )
        validation.validate_entries(
            "weights", coefficients, abs(coefficients) < 1e6, "the limit is a million"
        )
        validation.validate_entries(
            "classes", word_classes, abs(word_classes) < 1e9, "the limit is a billion"
        )
        sizes = {
            "classes": len(word_classes),
            "weights": len(coefficients),
            "unseen": len(self._unseen),
        }
        for name, size in sizes.items():
            if size != (expected := len(self.symbols) if name == "classes" else self.n_states):
                raise InputError(f"expected {expected:,} rows, got {size:,}.", argument=name)
        keys = validation.validate_array("features", features, {1: "(features,)"})
        validation.validate_entries(
            "features",
            keys,
            (abs(keys) <= 2**52) & (keys % 1 == 0),
            "it must be an integer within ±2^52",
        )
        if len(keys) != coefficients.shape[1]:
            raise InputError(
                f"got {len(keys):,}, but weights has {coefficients.shape[1]:,} columns.",
                argument="features",
            )
        self._feature_index = _FeatureIndex(
            self.symbols, word_classes.astype(np.int64), keys.astype(np.int64)
        )
        self._weights = np.ascontiguousarray(np.vstack([np.zeros(self.n_states), coefficients.T]))
        # Row 0 is for known words, and row i is for the unknown word i - 1.
        self._unknown_log_densities = np.zeros((1, self.n_states))

    @classmethod
    def from_counts(cls, symbols: tuple[Name, ...], counts: Floats) -> tuple[Self, Floats]:
        """Return emissions from (symbols, states) `counts`, and the pseudocounts they include."""
        totals = counts.sum(axis=1)
        classes = np.where(totals > 0, counts.argmax(axis=1), -1)
        unit_count = totals[totals > 0].min(initial=1)  # Weighted counts may be fractional.
        is_rare = totals <= _MAX_RARE_WORD_COUNT * unit_count
        targets = counts * (is_rare / np.maximum(totals, 1e-300))[:, None]
        words = list(map(str, symbols))
        keys = word_features.compute_feature_keys(
            words, word_features.build_known_word_table(words, classes)
        )
        feature_keys, weights = word_features.fit_feature_weights(keys, targets)
        state_probabilities = word_features.predict_state_probabilities(
            keys, build_index_table(feature_keys), weights
        )
        state_probabilities = 0.998 * state_probabilities + 0.002 / counts.shape[1]
        pseudocount = _select_pseudocount(counts / unit_count, state_probabilities)
        pseudocounts = np.ascontiguousarray(unit_count * pseudocount * state_probabilities.T)
        smoothed = counts.T + pseudocounts
        state_totals = smoothed.sum(axis=1)
        unseen = max(int(np.count_nonzero(totals <= unit_count)), 1) / state_totals
        emissions = cls(
            smoothed / state_totals[:, None], symbols, classes, feature_keys, weights[1:].T, unseen
        )
        return emissions, pseudocounts

    @classmethod
    def create_placeholder(cls, data: Sequences, n_states: int) -> Self:
        raise InputError(
            '"words" requires labelled text.', argument="family", hint='Choose "categorical".'
        )

    @property
    def settings(self) -> dict[str, Any]:
        return super().settings | {
            "classes": self._feature_index.classes,
            "features": self._feature_index.features,
            "weights": self._weights[1:].T,
            "unseen": self._unseen,
        }

    def reorder_states(self, order: NDArray[np.intp]) -> Self:
        result = self._shallow_copy()
        result._weights, result._unseen = self._weights.take(order, axis=1), self._unseen[order]
        result._unknown_log_densities = self._unknown_log_densities.take(order, axis=1)
        return result.with_parameters(probabilities=self.probabilities[order])

    def _add_split_codes(self, builder: CallBuilder, x: Floats) -> tuple[Floats, Floats]:
        """Return `x` with the code of a missing value for each unknown word, and the excess."""
        blocks = builder.allocate_block(x, 1), builder.allocate_block(x, 1)
        builder.add_call(transforms.split_at_limit, x, len(self.symbols), *blocks)
        return blocks

    @property
    def compiled_update(self) -> None:
        return None

    def get_plain_support(self, dtype: np.dtype) -> None:
        return None

    @property
    def log_density_table(self) -> None:
        return None

    def add_density_calls(self, builder: CallBuilder, x: Floats, out: Floats) -> None:
        known_codes, unknown_indices = self._add_split_codes(builder, x)
        super().add_density_calls(builder, known_codes, out)
        builder.add_call(
            densities.add_table_rows, unknown_indices, self._unknown_log_densities, out
        )

    def add_statistics_calls(self, builder: CallBuilder, x: Floats, gamma: Floats) -> WeightedSums:
        return super().add_statistics_calls(builder, self._add_split_codes(builder, x)[0], gamma)

    def bind_observations(
        self, values: Array | MixedTypeTable, skip_unseen: bool
    ) -> tuple[Self, Array]:
        """Return emissions that give each unknown word a code above that of a missing value."""
        if skip_unseen:
            return super().bind_observations(values, skip_unseen)
        unknown_codes: dict[object, int] = defaultdict(count(len(self.symbols) + 1).__next__)
        codes = self._alphabet.encode(values[:, :], unknown_codes.__getitem__)
        if not unknown_codes:
            return self, codes
        state_probabilities = self._feature_index.predict_state_probabilities(
            unknown_codes, self._weights
        )
        bound = self._shallow_copy()
        logs = tables.compute_logs(self._unseen * (state_probabilities + 1e-9))
        bound._unknown_log_densities = np.concatenate([self._unknown_log_densities[:1], logs])
        return bound, codes

    def format_observation(self, encoded: Array) -> str:
        return "(unseen)" if encoded[0] > len(self.symbols) else super().format_observation(encoded)
