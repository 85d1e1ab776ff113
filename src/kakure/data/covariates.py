"""Build the design matrix of a regression from numeric and categorical covariates."""

from collections.abc import Iterable, Mapping
from numbers import Number
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from kakure.core import validation
from kakure.core.errors import InputError, RowError, format_value, format_values
from kakure.core.types import Array, Floats, Mask, Name
from kakure.core.validation import MAX_MAGNITUDE
from kakure.data.sequences import Sequences
from kakure.data.values import factorize_column, get_symbols, is_missing

MAX_TERMS = 200
_COLLINEARITY_TOLERANCE = 1e-13  # A term with a smaller 1 - R² is collinear.

type CovariateColumns = Mapping[str, Array]


class Design:
    """The terms of a regression: one per numeric covariate, and dummies for categorical ones.

    The first category is the reference level. Terms are centered on `origin`, so that a large
    offset loses no precision.
    """

    def __init__(
        self,
        n_terms: int,
        covariates: Iterable[str] | None,
        categories: Iterable[Iterable[Name] | None] | None,
        origin: ArrayLike | None,
        n_lagged: int = 0,
    ) -> None:
        """Validate the arguments. `n_terms` includes the `n_lagged` lag terms, which come last."""
        if n_terms < n_lagged:
            raise InputError(
                f"the lags need {n_lagged} terms, but there are {n_terms}.", argument="slopes"
            )
        covariate_names = [covariates] if isinstance(covariates, str) else covariates
        all_levels = _validate_list("categories", categories) if categories is not None else None
        n = n_terms - n_lagged if all_levels is None else len(all_levels)
        self.names = tuple(
            map(
                str,
                validation.validate_names(
                    "covariates",
                    covariate_names or build_default_covariate_names(n),
                    n,
                    "covariates",
                ),
            )
        )
        self.categories = tuple(
            None
            if levels is None
            else validation.validate_names(
                "categories", levels, len(_validate_list("categories", levels)), ""
            )
            for levels in all_levels or [None] * n
        )
        if len(self.term_names) + n_lagged != n_terms:
            raise InputError(
                f"the covariates make {len(self.term_names) + n_lagged} terms, not {n_terms}.",
                argument="slopes",
            )
        self.origin = validation.validate_array(
            "origin", np.zeros(n_terms) if origin is None else origin, {1: "(terms,)"}
        )
        is_within_limit = abs(self.origin) <= validation.MAX_MAGNITUDE
        validation.validate_entries(
            "origin", self.origin, is_within_limit, f"the limit is ±{validation.MAX_MAGNITUDE:g}"
        )
        if len(self.origin) != n_terms:
            raise InputError(
                f"got {len(self.origin)} entries for {n_terms} terms.", argument="origin"
            )
        self.scales = np.ones(n_terms)
        """Each term's standard deviation, which only a fit sets."""

    @classmethod
    def from_data(
        cls,
        argument: str,
        columns: CovariateColumns,
        data: Sequences,
        lagged: Mapping[str, Floats] | None = None,
    ) -> Self:
        """Return a design with the data's categories, and the median of each term as the origin."""
        lagged, categories = lagged or {}, list(map(_find_categories, columns.values()))
        sizes = [1 if levels is None else len(levels) - 1 for levels in categories]
        for name, size in zip(columns, sizes, strict=True):
            if size < 1:
                raise InputError(
                    f"{format_value(name)} has fewer than two different values.", argument=argument
                )
        n = sum(sizes) + len(lagged)
        if n > MAX_TERMS:
            raise InputError(
                f"the number of terms, {n:,}, is more than the limit of {MAX_TERMS}.",
                argument=argument,
            )
        design = cls(n, list(columns), categories, None, len(lagged))
        matrix = np.column_stack([design.build_matrix(argument, columns, data), *lagged.values()])
        matrix = matrix[np.isfinite(matrix).all(axis=1)] if lagged else matrix
        if argument == "transition_covariates":
            matrix = np.delete(matrix, data.offsets[:-1], axis=0)
        if len(matrix) <= n:
            raise InputError(
                f"{len(matrix)} usable steps are too few for {n} terms.", argument=argument
            )
        design.origin = np.median(matrix[:: 1 + len(matrix) // 10_000], axis=0)
        design.scales = _compute_scales(argument, matrix - matrix[0], [*design.term_names, *lagged])
        return design

    @property
    def term_names(self) -> list[str]:
        pairs = zip(self.names, self.categories, strict=True)
        return [
            term
            for name, levels in pairs
            for term in ([name] if levels is None else [f"{name}={c}" for c in levels[1:]])
        ]

    @property
    def arguments(self) -> dict[str, Any]:
        """The constructor arguments of a regression that describe this design."""
        has_categories = any(levels is not None for levels in self.categories)
        name_argument = {"covariates": self.names} if self.names else {}
        return (
            name_argument
            | ({"categories": self.categories} if has_categories else {})
            | {"origin": self.origin}
        )

    def build_matrix(self, argument: str, columns: CovariateColumns, data: Sequences) -> Floats:
        """Return the centered (steps, terms) design matrix, without the lag terms."""
        if self.names and not columns:
            raise InputError(f"the model needs {format_values(self.names)}.", argument=argument)
        matrix, term_offset = np.empty((data.n_steps, len(self.term_names))), 0
        for name, levels in zip(self.names, self.categories, strict=True):
            terms, is_invalid = _encode_terms(columns[name], levels)
            term_slice = slice(term_offset, term_offset := term_offset + terms.shape[1])
            if is_invalid.any():
                _fill_unused_terms(
                    argument, columns[name], terms, is_invalid, self.origin, term_slice, data
                )
            if is_invalid.any():
                step = int(is_invalid.argmax())
                (value,), _ = factorize_column(columns[name][step : step + 1])
                expected = (
                    "a finite number" if levels is None else f"one of {format_values(levels)}"
                )
                reason = (
                    "is missing"
                    if is_missing(value)
                    else f"is {format_value(value)}, not {expected}"
                )
                raise RowError(
                    f"{format_value(name)} {reason}.",
                    data.get_row_index(step),
                    argument=argument,
                    location=data.get_location(step),
                )
            np.subtract(terms, self.origin[term_slice], out=matrix[:, term_slice])
        return matrix


def _fill_unused_terms(
    argument: str,
    column: Array,
    terms: Floats,
    is_invalid: Mask,
    origin: Floats,
    term_slice: slice,
    data: Sequences,
) -> None:
    """Fill the `terms` of missing covariates that no observation needs, and clear `is_invalid`.

    A step with no observation repeats the previous step's terms, or else has the origin's.
    """
    start_steps, previous = data.offsets[:-1], data.previous_terms
    is_filled = np.zeros(len(is_invalid), bool)
    if data.is_unobserved is not None:
        steps = np.flatnonzero(is_invalid & data.is_unobserved)
        items, codes = factorize_column(column[steps] if len(steps) else column[:1])
        is_filled[steps] = np.array(list(map(is_missing, items)))[codes[: len(steps)]]
    if argument == "transition_covariates" and previous is None:
        is_filled[start_steps] = is_invalid[
            start_steps
        ]  # No transition leads into a sequence's first step.
    is_invalid &= ~is_filled
    initial = origin[term_slice] + (
        previous[argument][term_slice] if previous and argument in previous else 0
    )
    terms[start_steps[is_filled[start_steps]]] = initial
    is_filled[start_steps] = False
    terms[:] = terms[np.maximum.accumulate(np.where(is_filled, 0, np.arange(len(terms))))]


def build_default_covariate_names(n: int) -> list[str]:
    return [f"z{i}" for i in range(n)]


def _validate_list(name: str, values: object) -> list[Any]:
    if not isinstance(values, list | tuple | np.ndarray):
        raise InputError(f"expected a list, got {format_value(values)}.", argument=name)
    return list(values)


def _is_numeric(column: Array) -> bool:
    return column.dtype.kind in "biuf" and not get_symbols(column)


def _find_categories(column: Array) -> list[Name] | None:
    """Return the sorted categories of a text or dictionary-encoded column, or else None."""
    if _is_numeric(column) or column.dtype.kind in "mM":
        return None
    observed = [item for item in factorize_column(column)[0] if not is_missing(item)]
    is_categorical = get_symbols(column) or all(isinstance(item, str) for item in observed)
    return (
        validation.sort_names(validation.normalize_names("covariates", observed))
        if is_categorical
        else None
    )


def _encode_terms(column: Array, levels: tuple[Name, ...] | None) -> tuple[Floats, Mask]:
    """Return a column's (steps, terms) values, and the mask of steps with no valid value."""
    if levels is None and _is_numeric(column):
        numbers = np.ma.filled(column.astype(np.float64), np.nan)
    else:
        items, codes = factorize_column(column.astype(str) if column.dtype.kind in "mM" else column)
        if levels is not None:
            index = {category: i for i, category in enumerate(levels)}
            indices = np.array([-1 if is_missing(item) else index.get(item, -1) for item in items])[
                codes
            ]
            return (indices[:, None] == np.arange(1, len(levels))).astype(np.float64), indices < 0
        numbers = np.array([i if isinstance(i, Number) else np.nan for i in items], float)[codes]
    return numbers[:, None], ~(abs(numbers) <= MAX_MAGNITUDE)


def _compute_scales(argument: str, matrix: Floats, terms: list[str]) -> Floats:
    """Return each term's standard deviation, or raise for a constant or collinear term."""
    sizes = abs(matrix).max(axis=0)
    for term in np.array(terms)[sizes == 0]:
        raise InputError(
            f"{format_value(term)} is constant, so its slope is not identifiable.",
            argument=argument,
        )
    scaled = (matrix - matrix.mean(axis=0)) / sizes
    gram = np.einsum("ta,tb->ab", scaled, scaled) / len(scaled)
    deviations = np.sqrt(gram.diagonal())
    gram = gram / np.outer(deviations, deviations)
    for i in range(1, len(terms)):
        coefficients = np.linalg.solve(gram[:i, :i], gram[:i, i])
        if 1 - coefficients @ gram[:i, i] < _COLLINEARITY_TOLERANCE:
            others = format_values(
                term for term, s in zip(terms, coefficients, strict=False) if abs(s) > 1e-4
            )
            raise InputError(
                f"{format_value(terms[i])} is collinear with {others}.",
                argument=argument,
                hint="Use fewer covariates.",
            )
    return np.asarray(sizes * deviations)
