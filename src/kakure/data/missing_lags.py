"""The steps of an autoregression that have a missing value or a missing lag."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from kakure.core.types import Array, Floats, Integers, Mask

_BURN_IN = 1024  # Prediction steps from the origin that approximate the unobserved past.
_MAX_SKIPPED = 2**16


@dataclass(eq=False)
class MissingLags:
    """One row for each such step, in the layout of the Kalman filter kernel."""

    steps: NDArray[np.intp]
    values: Floats
    is_first: Mask
    n_skipped: Integers
    is_scored: Mask
    """Whether the step has an observed value and a missing lag, so that the filter scores it."""
    is_diffuse: Mask
    """(rows, features): the scored values that have fewer than `lags` earlier observations."""
    cache: tuple[object, Any] = field(default=(None, None), repr=False)
    """The emissions that were filtered last, and the result. Every block of a pass reuses it."""

    @classmethod
    def from_steps(
        cls,
        encoded: Floats,
        is_missing: Mask,
        is_conditioned: Mask,
        offsets: Integers,
        transition_powers: Integers | None,
        lags: int,
        n_previous_observations: Integers | int,
    ) -> Self:
        """Select the rows from (steps, terms + features) values, including the conditioned steps.

        For a stream, `n_previous_observations` counts each feature's earlier observed values.
        """
        indices, lengths = np.arange(len(encoded)), np.diff(offsets)
        start_steps, has_missing = offsets[:-1].repeat(lengths), is_missing.any(axis=1)
        last_missing = np.maximum.accumulate(np.where(has_missing, indices, -1))
        has_missing_lag = np.append(-1, last_missing[:-1]) >= np.maximum(
            start_steps, indices - lags
        )
        is_initial = indices - start_steps < lags
        has_initial_missing = np.logical_or.reduceat(has_missing & is_initial, offsets[:-1])
        steps = np.flatnonzero(
            has_missing | has_missing_lag | (is_initial & has_initial_missing.repeat(lengths))
        )
        is_sequence_start = steps == start_steps[steps]
        n_skipped = (
            0
            if transition_powers is None
            else np.minimum(transition_powers[steps] - 1, _MAX_SKIPPED)
        )
        is_observed = ~is_missing[steps]
        is_scored = (has_missing_lag & ~is_conditioned)[steps] & is_observed.any(axis=1)
        is_diffuse = np.zeros(is_observed.shape, bool)
        if has_initial_missing.any():
            n_before = (~is_missing).cumsum(axis=0) - ~is_missing
            is_early = (
                n_before[steps] - n_before[start_steps[steps]] + n_previous_observations < lags
            )
            is_diffuse = is_early & is_observed & is_scored[:, None]
        return cls(
            steps,
            encoded[steps],
            is_sequence_start | ~(has_missing_lag | is_initial)[steps],
            np.where(is_sequence_start, _BURN_IN, n_skipped),
            is_scored,
            is_diffuse,
        )

    @property
    def arrays(self) -> tuple[Array, ...]:
        return (
            self.steps,
            self.values,
            self.is_first,
            self.n_skipped,
            self.is_scored,
            self.is_diffuse,
        )

    @cached_property
    def is_modelled(self) -> Mask:
        """(rows, features): the values that are scored by their prediction."""
        return np.asarray(self.is_scored[:, None] & ~self.is_diffuse & ~np.isnan(self.observations))

    @property
    def observations(self) -> Floats:
        return self.values[:, -self.is_diffuse.shape[1] :]

    def take_steps(self, steps: NDArray[np.intp]) -> Self | None:
        """Return the rows of these steps.

        After an omitted row the filter restarts, and the step is scored by its filled lags.
        """
        rows = self.steps.searchsorted(steps).clip(max=len(self.steps) - 1)
        new_steps = np.flatnonzero(self.steps[rows] == steps)
        if not len(rows := rows[new_steps]):
            return None
        is_first = self.is_first[rows] | (np.diff(rows, prepend=-2) != 1)
        is_scored = self.is_scored[rows] & ~is_first
        return type(self)(
            new_steps,
            self.values[rows],
            is_first,
            self.n_skipped[rows],
            is_scored,
            self.is_diffuse[rows] & is_scored[:, None],
        )

    def drop_initial_steps(self, n_steps: int) -> Self:
        """Return the rows without the first steps, which the filter has already processed."""
        first = self.steps.searchsorted(n_steps)
        arrays: list[Any] = [array[first:] for array in self.arrays]
        return type(self)(arrays[0] - n_steps, *arrays[1:])

    @classmethod
    def concatenate(cls, parts: Sequence[Self | None], sizes: Sequence[int]) -> Self | None:
        """Join the rows of consecutive data sets that have `sizes` steps."""
        start_steps = np.cumsum([0, *sizes[:-1]])
        arrays = [
            (part.steps + first, *part.arrays[1:])
            for part, first in zip(parts, start_steps, strict=True)
            if part
        ]
        joined: list[Any] = list(map(np.concatenate, zip(*arrays, strict=True)))
        return cls(*joined) if arrays else None

    def build_row_index(self, n_steps: int) -> Integers:
        """Return (n_steps, 1) indices of the scored rows, with -1 for every other step."""
        index = np.full((n_steps, 1), -1)
        index[self.steps[self.is_scored], 0] = np.flatnonzero(self.is_scored)
        return index
