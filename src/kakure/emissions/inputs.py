"""The per-step inputs of emissions: the terms of their covariates, and their lags.

An encoded step is a row of inputs followed by the observed features. Each regression in the
emissions has one `InputGroup`, and its columns are its covariate terms and then its lag terms:

    [group 0: covariate terms, lag terms | group 1: ... | features]

Both are relative to the origin of the group's design. "Terms" alone, as in `build_terms`, are the
covariate terms of all the groups, which are known before the observations are.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from kakure.core.errors import InputError, ObservationError, format_value
from kakure.core.types import Array, Floats, Integers, Mask, Name
from kakure.data.covariates import Design
from kakure.data.sequences import Sequences

_ARGUMENT = "covariates"


class DerivedParameter(NamedTuple):
    """A regression's intercepts: its linear predictors where every term is 0."""

    values: Floats
    base_name: str
    """The parameter that holds the values at the origin. It has the shape of `values`."""
    slopes_name: str
    term_names: list[str]
    """The name of each index of the last axis of the slopes."""
    invert_link: Callable[[Floats], Floats]
    """Converts intercepts, of the shape of `values`, to the base parameter at an origin of 0."""


class LagState(NamedTuple):
    """The distribution of the latest values in each state, newest first."""

    means: Floats  # (states, lags * features)
    covariances: Floats  # (states, lags * features, lags * features)


class FilteredLags(NamedTuple):
    log_densities: Floats  # (rows, previous state, state), with 0 for a row that is not scored.
    predictions: Floats  # (previous state, rows or 0, state, 2, features): means and variances.
    n_predicted: Integers  # (states, rows): the number of skipped steps that each filter predicted.
    final: LagState


class InputGroup(NamedTuple):
    """The inputs of one regression."""

    design: Design
    lags: int
    features: slice
    """The features that the regression models. Their previous values are its lags."""

    @property
    def n_columns(self) -> int:
        return len(self.design.origin)

    @property
    def n_terms(self) -> int:
        """The number of covariate terms."""
        return self.n_columns - self.lags * int(self.features.stop - self.features.start)

    @property
    def lag_origin(self) -> Floats:
        return self.design.origin[self.n_terms :]

    def shift_features(self, offset: int) -> InputGroup:
        """Return this group for emissions in which `offset` other features come first."""
        return self._replace(
            features=slice(self.features.start + offset, self.features.stop + offset)
        )


@dataclass(frozen=True)
class InputLayout:
    """The input groups of some emissions, in column order. A plain family has none."""

    groups: tuple[InputGroup, ...] = ()

    @property
    def n_terms(self) -> int:
        """The number of covariate terms of all the groups."""
        return sum(group.n_terms for group in self.groups)

    def merge_categories(self) -> dict[str, tuple[Name, ...] | None]:
        """Return the categories of each covariate of any group, or None for a numeric one."""
        merged: dict[str, tuple[Name, ...] | None] = {}
        for design, _, _ in self.groups:
            for name, categories in zip(design.names, design.categories, strict=True):
                previous = merged.setdefault(name, categories)
                if (previous is None) != (categories is None):
                    raise InputError(
                        f"{format_value(name)} is numeric in one part and categorical in another.",
                        argument=_ARGUMENT,
                    )
                if previous is not None and categories is not None:
                    merged[name] = tuple(dict.fromkeys(previous + categories))
        return merged

    @property
    def covariate_names(self) -> tuple[str, ...]:
        """The covariates that any group reads, in order of first use."""
        return tuple(self.merge_categories()) if self.groups else ()

    def _iterate_groups(self) -> Iterator[tuple[InputGroup, slice, slice]]:
        """Yield each group, its slice of the terms and its slice of the input columns."""
        term_start = column_start = 0
        for group in self.groups:
            terms = slice(term_start, term_start := term_start + group.n_terms)
            yield group, terms, slice(column_start, column_start := column_start + group.n_columns)

    def build_terms(self, data: Sequences) -> Floats:
        """Return the (steps, terms) matrix. Each group reads its covariates in `data` by name."""
        columns = data.covariates.get(_ARGUMENT, {})
        if not self.groups:
            if _ARGUMENT in data.covariates:
                raise InputError("the model's emissions depend on none.", argument=_ARGUMENT)
            return np.empty((data.n_steps, 0))
        if len(self.groups) == 1:
            return self.groups[0].design.build_matrix(_ARGUMENT, columns, data)
        matrices, previous = [], (data.previous_terms or {}).get(_ARGUMENT)
        for group, terms, _ in self._iterate_groups():
            if previous is not None:
                data = replace(data, previous_terms={_ARGUMENT: previous[terms]})
            matrices.append(group.design.build_matrix(_ARGUMENT, columns, data))
        return np.hstack(matrices)

    def select_terms(self, encoded: Array) -> Floats:
        """Return the (steps, terms) covariate terms of `encoded` steps."""
        matrices = (
            encoded[:, columns][:, : group.n_terms] for group, _, columns in self._iterate_groups()
        )
        return np.hstack([np.empty((len(encoded), 0)), *matrices])

    def pad_terms(self, terms: Floats) -> Floats:
        """Return (steps, inputs) from (steps, terms) `terms`, with every lag at its origin."""
        inputs = np.zeros((len(terms), sum(group.n_columns for group in self.groups)))
        for _, term_slice, columns in self._iterate_groups():
            inputs[:, columns][:, : term_slice.stop - term_slice.start] = terms[:, term_slice]
        return inputs

    def build_lag_mask(self, lags: int, n_features: int) -> Mask:
        """Return which of the (lags, features) previous values, oldest first, are inputs."""
        is_input = np.zeros((lags, n_features), bool)
        for group in self.groups:
            is_input[lags - group.lags :, group.features] = True
        return is_input

    def restore_history(self, encoded_step: Floats, history: Floats) -> None:
        """Write the lags of one encoded step into the (lags, features) `history`, oldest first."""
        for group, _, columns in self._iterate_groups():
            if group.lags:
                values = encoded_step[columns][group.n_terms :] + group.lag_origin
                history[-group.lags :, group.features] = values.reshape(group.lags, -1)[::-1]

    def build_inputs(
        self, terms: Floats, data: Sequences, is_missing: Mask, is_conditioned: Mask
    ) -> Floats:
        """Return the (steps, inputs) matrix, or raise if an observed value has a missing lag.

        `is_missing` is (steps, features). The `is_conditioned` steps need no lags.
        """
        matrices = []
        for group, term_slice, _ in self._iterate_groups():
            matrices.append(terms[:, term_slice])
            if not group.lags:
                continue
            is_scored = ~is_conditioned & ~is_missing[:, group.features].all(axis=1)
            _require_observed_lags(group, data, is_missing, is_scored)
            lag_matrix = build_lag_matrix(data.values[:, group.features], data.offsets, group.lags)
            matrices.append(np.where(is_scored[:, None], lag_matrix - group.lag_origin, 0))
        return np.hstack(matrices)


NO_INPUTS = InputLayout()


def _require_observed_lags(
    group: InputGroup, data: Sequences, is_missing: Mask, is_scored: Mask
) -> None:
    """Raise `ObservationError` for the first scored step with a missing or absent lag."""
    elapsed, has_missing = _compute_elapsed_steps(data), is_missing[:, group.features].any(axis=1)
    steps = np.arange(data.n_steps)
    first_lags = np.maximum(steps - group.lags, data.offsets[:-1].repeat(data.lengths))
    n_missing_before = has_missing.cumsum() - has_missing
    is_invalid = n_missing_before > n_missing_before[first_lags]
    is_invalid |= elapsed - elapsed[first_lags] != group.lags
    if (is_invalid := is_invalid & is_scored).any():
        error = ObservationError(
            "a lag of this value is missing, which is supported only if the emissions are one "
            "kk.Linear.",
            int(is_invalid.argmax()),
            group.features.start if is_missing.shape[1] > 1 else None,
            hint="Start a new sequence after each missing value.",
        )
        raise data.locate_error(error)


def _compute_elapsed_steps(data: Sequences) -> Integers:
    powers = data.transition_powers
    return np.arange(data.n_steps) if powers is None else powers.cumsum()


def find_conditioned_steps(data: Sequences, lags: int) -> Mask:
    """Return a mask of each sequence's first `lags` steps, on which the likelihood conditions."""
    elapsed = _compute_elapsed_steps(data)
    return np.asarray(elapsed - elapsed[data.offsets[:-1].repeat(data.lengths)] < lags)


def build_lag_matrix(values: Array, offsets: Integers, lags: int) -> Floats:
    """Return the (steps, lags * features) values before each step, or NaN before its sequence.

    A missing value is forward-filled. That affects only the initial estimates, because the Kalman
    filter scores the steps that have a missing lag.
    """
    n_steps, n = values.shape
    result = np.full((n_steps, lags, n), np.nan)
    positions = np.arange(n_steps) - offsets[:-1].repeat(np.diff(offsets))
    if lags and (is_missing := np.isnan(values)).any():
        sources = np.where(is_missing & (positions > 0)[:, None], 0, np.arange(n_steps)[:, None])
        values = np.take_along_axis(values, np.maximum.accumulate(sources), axis=0)
    for lag in range(1, min(lags, n_steps - 1) + 1):
        np.copyto(result[lag:, lag - 1], values[:-lag], where=positions[lag:, None] >= lag)
    return result.reshape(n_steps, -1)
