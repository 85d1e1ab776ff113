"""Validation of numeric observations, and their weighted moments."""

from dataclasses import dataclass
from decimal import Decimal
from numbers import Real
from typing import NamedTuple, Self

import numpy as np

from kakure.core.errors import InputError, ObservationError, format_value
from kakure.core.threads import map_parallel
from kakure.core.types import Array, Floats, Mask
from kakure.core.validation import MAX_MAGNITUDE
from kakure.data.sequences import Sequences, to_kernel_array
from kakure.data.values import decode_column, has_mask, is_missing
from kakure.kernels.emissions.missing_values import is_in_support
from kakure.kernels.emissions.statistics import compute_weighted_moments, merge_moments
from kakure.kernels.recursions.tables import MIN_EXPECTED_COUNT
from kakure.kernels.runtime.program import IMMEDIATE, CallBuilder
from kakure.parameters.statistics import Statistics

# Smaller arrays are widened to 64 bits, because the kernels are compiled again for each dtype.
MIN_COMPACT_DTYPE_SIZE = 2**22
_CHUNK_SIZE = 2**19
_FLOAT, _INTEGER = np.dtype(np.float64), np.dtype(np.int64)
_MAGNITUDE_ERROR_TEMPLATE = f"{{}} is beyond the limit of ±{MAX_MAGNITUDE:g}."


class Support(NamedTuple):
    """The valid observations of a family. In `error_template`, {} stands for an invalid value."""

    low: float = -MAX_MAGNITUDE
    high: float = MAX_MAGNITUDE
    is_integer: bool = False
    error_template: str = "{} is outside the family's support."
    zero_hint: str | None = None  # The remedy if the invalid value is 0.
    includes_zero: bool = False  # Whether 0 is valid even if it is outside the bounds.

    @classmethod
    def above_zero(cls, family: str, high: float = MAX_MAGNITUDE, rule: str = "above 0") -> Self:
        """Return a support of positive values. `rule` describes it in error messages."""
        template = f"{{}} is not {rule}, as a {family} value must be."
        hint = f'For data with zeros, choose "zero-inflated-{family}".'
        return cls(5e-324, high, False, template, hint)


REAL_SUPPORT = Support()
COUNT_SUPPORT = Support(
    0.0, MAX_MAGNITUDE, True, "{} is not a count, which is a non-negative integer."
)


def is_kernel_dtype(dtype: np.dtype) -> bool:
    """Return whether `dtype` is a native float64 or int64, without symbols in its metadata."""
    return dtype in (_FLOAT, _INTEGER) and not dtype.metadata


def require_columns(values: Array, n_features: int) -> None:
    """Raise `InputError` unless `values` has `n_features` columns."""
    if values.shape[1] != n_features:
        expected = f"(steps, {n_features})" if n_features > 1 else "(steps,) or (steps, 1)"
        raise InputError(
            f"its shape is {values.shape}, but the model expects {expected}.",
            argument="x",
            hint="For many sequences, pass a list of arrays, or lengths=.",
        )


def raise_if_invalid(
    values: Array, is_invalid: Mask, template: str, hint: str | None = None
) -> None:
    """Raise `ObservationError` for the first invalid entry of (steps, features) `values`."""
    if is_invalid.any():
        step, feature = map(int, np.unravel_index(is_invalid.argmax(), is_invalid.shape))
        reason = template.replace("{}", format_value(values[step, feature]), 1)
        raise ObservationError(reason, step, feature if values.shape[1] > 1 else None, hint=hint)


def require_observed(data: Sequences) -> None:
    """Raise `InputError` if a column has only missing values, as it has no initial estimate."""
    table, names = data.feature_table, data.schema and data.schema.columns
    n_features = table.shape[1]
    for d in range(n_features):
        if all(item is np.ma.masked or is_missing(item) for item in table[:, d : d + 1][:, 0]):
            suffix = f" of feature {d}" * (n_features > 1)
            suffix = (
                f" of column {format_value(names[d])}"
                if names and len(names) == n_features
                else suffix
            )
            raise InputError(f"every value{suffix} is missing.", argument="x")


def validate_numeric_observations(values: Array, n_features: int, support: Support) -> Array:
    """Return `values` as a kernel array, with NaN for each missing value."""
    require_columns(values, n_features)
    if values.dtype.metadata or values.dtype.kind not in "biuf" or has_mask(values):
        values = _convert_to_numbers(values)
    if values.dtype.kind == "b" and values.size >= MIN_COMPACT_DTYPE_SIZE:
        values = values.view(np.uint8)
    default_dtype = np.int64 if values.dtype.kind in "bi" else np.float64
    numbers = to_kernel_array(values, get_compact_dtype(values) or default_dtype)
    low, high, is_integer, template, zero_hint, includes_zero = support
    if not is_within_bounds(numbers, low, high, is_integer, includes_zero):
        is_invalid = (
            (numbers < low) | (numbers > high) | ((numbers > np.floor(numbers)) & is_integer)
        )
        is_invalid &= (numbers != 0) | (not includes_zero)
        first_invalid = float(numbers.flat[is_invalid.argmax()])
        if abs(first_invalid) > MAX_MAGNITUDE:
            template = _MAGNITUDE_ERROR_TEMPLATE
        raise_if_invalid(values, is_invalid, template, zero_hint if first_invalid == 0 else None)
    return numbers


def get_compact_dtype(values: Array) -> str | None:
    """Return the dtype of a large array that the kernels can read unconverted, or else None."""
    is_readable = values.dtype.kind in "iu" or values.dtype == np.float32
    return values.dtype.name if values.size >= MIN_COMPACT_DTYPE_SIZE and is_readable else None


def _convert_to_numbers(values: Array) -> Array:
    """Convert masked, dictionary-encoded or object `values` to numbers and NaN."""
    is_masked, values = np.ma.getmaskarray(values), np.asarray(np.ma.getdata(values))
    if values.dtype.kind in "biuf" and not values.dtype.metadata:
        return np.where(is_masked, np.nan, values)
    if values.dtype.kind in "mM":
        raise_if_invalid(values, ~is_masked, "{} is not a number.")
    items = decode_column(values)
    items[is_masked | np.asarray(np.frompyfunc(is_missing, 1, 1)(items), bool)] = np.nan
    is_number = np.frompyfunc(lambda item: isinstance(item, Real | Decimal), 1, 1)
    raise_if_invalid(items, ~is_number(items).astype(bool), "{} is not a number.")
    exceeds_limit = np.frompyfunc(
        lambda item: isinstance(item, int) and abs(item) > MAX_MAGNITUDE, 1, 1
    )
    raise_if_invalid(items, exceeds_limit(items).astype(bool), _MAGNITUDE_ERROR_TEMPLATE)
    return items


def is_within_bounds(
    values: Array, low: float, high: float, is_integer: bool = False, includes_zero: bool = False
) -> bool:
    """Return whether all `values` are in the support or missing, in one pass."""
    flat = values.ravel()
    if len(flat) <= _CHUNK_SIZE:
        return is_in_support(flat, low, high, is_integer, includes_zero)
    chunks = np.array_split(flat, 1 + len(flat) // _CHUNK_SIZE)
    return all(
        map_parallel(
            lambda chunk: is_in_support(chunk, low, high, is_integer, includes_zero), chunks
        )
    )


@dataclass
class Moments(Statistics):
    """Each state's total weight, weighted mean and scatter about that mean.

    Centering each block on its own mean avoids cancellation in data with a large offset.
    """

    weights: Floats  # (states, features)
    means: Floats  # (states, features)
    scatter: Floats  # (states, features, columns): none, the diagonal, or a lower triangle

    unweighted_fields = ("means",)

    @classmethod
    def from_block(cls, x: Floats, gamma: Floats, n_states: int, includes_scatter: bool) -> Self:
        """Return the moments of block `x` under `gamma`. The scatter is diagonal or empty."""
        return cls.add_block_calls(IMMEDIATE, x, gamma, n_states, int(includes_scatter))[0]

    @classmethod
    def add_block_calls(
        cls, builder: CallBuilder, x: Floats, gamma: Floats, n_states: int, n_columns: int
    ) -> tuple[Self, Floats]:
        """Return one block's moments, and a flag for missing values. Only a diagonal is filled."""
        shape = n_states, x.shape[1]
        weights, means = builder.allocate_scratch(*shape), builder.allocate_scratch(*shape)
        scatter, flag = builder.allocate_scratch(*shape, n_columns), builder.allocate_scratch(1)
        builder.add_call(compute_weighted_moments, x, gamma, weights, means, scatter, flag)
        return cls(weights, means, scatter), flag

    def add_total_calls(self, builder: CallBuilder) -> Self:
        """Return the total of the moments of every block."""
        arrays = self.weights, self.means, self.scatter
        return type(self)(*builder.add_reduction(merge_moments, *arrays))

    @classmethod
    def add_calls(
        cls, builder: CallBuilder, x: Floats, gamma: Floats, n_states: int, includes_scatter: bool
    ) -> Self:
        """Return the total of `from_block` for every block."""
        moments, _ = cls.add_block_calls(builder, x, gamma, n_states, int(includes_scatter))
        return moments.add_total_calls(builder)

    @property
    def variances(self) -> Floats:
        """The variances, if `scatter` is diagonal. They are 0 where the weight is 0."""
        return self.scatter[:, :, 0] / np.maximum(self.weights, MIN_EXPECTED_COUNT)

    def __iadd__(self, other: Self) -> Self:
        IMMEDIATE.add_call(merge_moments, *vars(self).values(), *vars(other).values())
        return self

    def count_min_observed(self, occupancy: Floats) -> Floats:
        """Ignore features with no observed value, and the moments of mixture components."""
        if len(self.weights) != len(occupancy):
            return occupancy
        counts = np.where(self.weights > 0.5, self.weights, occupancy[:, None])
        return np.asarray(np.minimum(counts.min(axis=1), occupancy))
