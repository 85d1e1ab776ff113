"""Categorical emissions, for symbols from a finite alphabet."""

from collections.abc import Collection, Iterable
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from kakure.core import validation
from kakure.core.types import Array, Floats, Integers, Mask, Name
from kakure.data.naming import align_labelled
from kakure.data.sequences import MixedTypeTable, Sequences
from kakure.emissions.alphabet import Alphabet, find_distinct_symbols
from kakure.emissions.base import CompiledUpdate, Emissions, UpdateArguments
from kakure.emissions.constraints import EmissionConstraints
from kakure.emissions.estimates import compute_gamma_log_prior, estimate_probabilities
from kakure.emissions.numeric import Support, is_kernel_dtype
from kakure.kernels.emissions import densities
from kakure.kernels.emissions.statistics import count_symbols
from kakure.kernels.recursions import paths, tables
from kakure.kernels.runtime.program import IMMEDIATE, CallBuilder
from kakure.parameters.domains import SIMPLEX
from kakure.parameters.statistics import WeightedSums

_EMBEDDING_SIZE = 12  # Larger alphabets are randomly projected to this many features.


class Categorical(Emissions[WeightedSums], CompiledUpdate[WeightedSums]):
    """Categorical emissions. None, NaN and masked observations are missing values.

    Parameters
    ----------
    probabilities : array_like of shape (states, symbols)
        P(symbol | state). Each row sums to 1.
    symbols : iterable, optional
        The symbol of each column of `probabilities`. The default is 0, 1, 2, ...
    """

    family = "categorical"
    domains = frozendict({"probabilities": SIMPLEX})
    prior_parameter_names = ("probabilities",)
    _alphabet_class = Alphabet

    def __init__(self, probabilities: ArrayLike, symbols: Iterable[Name] | None = None) -> None:
        if hasattr(probabilities, "reindex") and isinstance(symbols, Collection):
            probabilities = align_labelled(probabilities, None, tuple(symbols))
        array = validation.validate_array("probabilities", probabilities, {2: "(states, symbols)"})
        n_symbols = array.shape[1]
        names = (
            range(n_symbols)
            if symbols is None
            else validation.validate_names("symbols", symbols, n_symbols, "columns")
        )
        self._alphabet = self._alphabet_class(tuple(names))
        self._set_parameters(
            probabilities=validation.validate_distributions("probabilities", array)
        )

    def _set_parameters(self, **parameters: Floats) -> None:
        self._probabilities = validation.freeze_array(parameters["probabilities"])
        self._add_log_table(IMMEDIATE, np.ascontiguousarray(self._probabilities))

    def _add_log_table(self, builder: CallBuilder, probabilities: Floats) -> None:
        n_states, n_symbols = probabilities.shape
        self._log_table = builder.allocate_table(n_symbols + 1, n_states)  # The last is missing.
        builder.add_call(tables.compute_log_table, probabilities, self._log_table)

    @property
    def compiled_update(self) -> Self | None:
        return self

    def bind_parameters(self, builder: CallBuilder, arguments: UpdateArguments) -> Self:
        result = self._shallow_copy()
        result._add_log_table(builder, arguments.parameters["probabilities"])
        return result

    def add_update_calls(
        self, builder: CallBuilder, statistics: WeightedSums, out: UpdateArguments
    ) -> None:
        scratch, probabilities = (
            builder.allocate_scratch(self.n_states),
            out.parameters["probabilities"],
        )
        builder.add_call(tables.update_outcomes, statistics.sums, scratch, probabilities)

    @property
    def probabilities(self) -> Floats:
        return self._probabilities

    @property
    def symbols(self) -> tuple[Name, ...]:
        return self._alphabet.symbols

    @property
    def parameters(self) -> dict[str, Floats]:
        return {"probabilities": self.probabilities}

    @property
    def settings(self) -> dict[str, Any]:
        return {"symbols": self.symbols}

    @property
    def n_features(self) -> int:
        return 1

    @property
    def has_text_symbols(self) -> bool:
        return any(isinstance(symbol, str) for symbol in self.symbols)

    @property
    def characters(self) -> frozenset[str]:
        return self._alphabet.characters

    @property
    def symbol_values(self) -> Floats:
        """The symbols as floats if they are numeric, else their indices in the alphabet."""
        return np.array(
            range(len(self.symbols)) if self.has_text_symbols else self.symbols, dtype=float
        )

    @property
    def state_sort_keys(self) -> Floats:
        return np.asarray(self.probabilities @ self.symbol_values)

    @property
    def expected(self) -> Floats:
        return (
            np.full((self.n_states, 1), np.nan)
            if self.has_text_symbols
            else self.state_sort_keys[:, None]
        )

    def cdf(self, encoded: Array, strict: bool = False) -> Floats:
        """Order numeric symbols by value, and text symbols as in `symbols`."""
        order = self.symbol_values.argsort()
        cumulative = np.cumsum(np.pad(self.probabilities[:, order].T, ((1, 0), (0, 0))), axis=0)
        table = np.full((self._alphabet.missing_code + 1, self.n_states), np.nan)
        table[order] = np.minimum(cumulative[:-1] if strict else cumulative[1:], 1)
        codes = encoded[:, 0].astype(np.intp)
        # The codes of unknown words are clipped to the last row, which is NaN.
        return table.take(codes, axis=0, mode="clip")[:, :, None]

    @classmethod
    def create_placeholder(cls, data: Sequences, n_states: int) -> Self:
        symbols = validation.sort_names(find_distinct_symbols(data.feature_table[:, :]))
        return cls(np.full((n_states, len(symbols)), 1 / len(symbols)), symbols)

    def encode(self, values: Array) -> Array:
        return self._alphabet.encode(values)

    def get_plain_support(self, dtype: np.dtype) -> Support | None:
        is_plain = self._alphabet.is_range and dtype.kind == "i" and is_kernel_dtype(dtype)
        return Support(0.0, self._alphabet.missing_code - 1.0) if is_plain else None

    def bind_observations(
        self, values: Array | MixedTypeTable, skip_unseen: bool
    ) -> tuple[Self, Array]:
        if not skip_unseen:
            return self, self.encode(values[:, :])
        return self, self._alphabet.encode(values[:, :], lambda _: self._alphabet.missing_code)

    def format_observation(self, encoded: Array) -> str:
        return str((*self.symbols, "(missing)")[int(encoded[0])])

    @property
    def missing_observation(self) -> Floats:
        return np.array([self._alphabet.missing_code], np.float64)

    def get_missing_mask(self, encoded: Array) -> Mask:
        return np.asarray(encoded == self._alphabet.missing_code)

    def count_missing(self, encoded: Array) -> int:
        return int(np.count_nonzero(self.get_missing_mask(encoded)))

    def compute_clustering_features(self, encoded: Array, rng: np.random.Generator) -> Floats:
        n_symbols = self._alphabet.missing_code
        # A random projection approximately preserves distances between symbol frequencies.
        embeddings = (
            np.eye(n_symbols + 1, n_symbols)
            if n_symbols <= _EMBEDDING_SIZE
            else rng.standard_normal((n_symbols + 1, _EMBEDDING_SIZE))
        )
        embeddings[-1] = np.nan
        return np.asarray(embeddings[encoded[:, 0].astype(np.intp)])

    @property
    def log_density_table(self) -> Floats | None:
        return self._log_table

    def add_density_calls(self, builder: CallBuilder, x: Floats, out: Floats) -> None:
        builder.add_call(densities.compute_categorical_densities, x, self._log_table, out)

    def add_statistics_calls(self, builder: CallBuilder, x: Floats, gamma: Floats) -> WeightedSums:
        counts = builder.allocate_sum(*self._log_table.shape)
        builder.add_call(count_symbols, x, gamma, counts)
        return WeightedSums(counts)

    def update_parameters(
        self, statistics: WeightedSums, constraints: EmissionConstraints, step_size: float = 1.0
    ) -> Self:
        return self.with_parameters(
            probabilities=estimate_probabilities(
                statistics.sums[:-1], self._probabilities, constraints
            )
        )

    def compute_log_prior(self, constraints: EmissionConstraints) -> float:
        return compute_gamma_log_prior("probabilities", self._probabilities, constraints)

    def sample(self, states: Integers, rng: np.random.Generator) -> Array:
        codes = np.empty_like(states)
        row_offsets = len(self.symbols) * np.arange(self.n_states + 1)
        cumulative = paths.compute_row_cumsums(row_offsets, self.probabilities)
        paths.sample_columns(row_offsets, cumulative, states, rng.random(len(states)), codes)
        return self.decode_symbols(codes)

    def decode_symbols(self, codes: Integers) -> Array:
        """Return the symbols with these `codes`."""
        has_mixed_types = len(set(map(type, self.symbols))) > 1
        return np.array(self.symbols, dtype=object if has_mixed_types else None)[codes]
