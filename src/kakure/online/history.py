"""The times and lags that a stream keeps, to read each chunk as part of one sequence."""

from typing import NamedTuple, Self

import numpy as np

from kakure.core.errors import ObservationError, RowError, format_value
from kakure.core.types import Array, Floats, Integers
from kakure.data import time_grid
from kakure.data.sequences import Sequences, compute_offsets, to_kernel_array
from kakure.data.time_step import TimeStep
from kakure.emissions import Emissions
from kakure.emissions.inputs import LagState

_MAX_STORED_TIMES = 64


def count_absent_since(
    previous: Array | None, chunk: Sequences, step: TimeStep | None, is_explicit: bool
) -> tuple[Integers | None, Array | None]:
    """Return the number of absent steps before each row, and the times to keep."""
    schema = chunk.schema
    if schema is None or (times := schema.times) is None:
        return None, None
    if previous is not None:
        kinds = {
            array.dtype.kind if array.dtype.kind in "mM" else "" for array in (previous, times)
        }
        # As in batch inference, only an index may repeat a time.
        if len(kinds) > 1 or times[0] < previous[-1] or (schema.time and times[0] == previous[-1]):
            current_text, previous_text = (
                str(t) if t.dtype.kind in "mM" else format_value(t)
                for t in (times[0], previous[-1])
            )
            reason = (
                f"{current_text} is not later than {previous_text}, "
                "the time of the stream's last row."
            )
            raise RowError(
                reason, chunk.get_row_index(0), argument="time", location=chunk.get_location(0)
            )
        times = np.concatenate([previous, times])
    resolved = time_grid.resolve_time_step(
        times, compute_offsets(None, len(times)), step, is_explicit
    )
    n_absent = time_grid.count_absent_steps(chunk, times[-chunk.n_steps - 1 :], resolved)
    return n_absent, times[-1 if resolved == step else -_MAX_STORED_TIMES :].copy()


class RegressionHistory(NamedTuple):
    """The state that a regression needs from the steps before a chunk."""

    past_observations: Floats  # (lags, features), oldest first.
    terms: Floats | None
    lag_state: LagState | None
    n_observed: Integers | None  # By feature, up to `lags`.

    def bind_inputs(
        self, emissions: Emissions, chunk: Sequences, n_steps: int
    ) -> tuple[Sequences, Floats | None, Self]:
        """Return the chunk with its inputs, additional log densities, and the new history.

        `n_steps` is the number of steps before it. The added densities are (steps, previous state,
        state), for the steps with a missing lag, which the returned chunk has as missing.
        """
        if not emissions.n_inputs:
            return emissions.bind_inputs(chunk), None, self
        terms = emissions.inputs.build_terms(chunk)
        if not (lags := emissions.lags):
            return (
                emissions.prepend_inputs(terms, chunk),
                None,
                self._replace(terms=terms[-1].copy()),
            )
        n_past, y = min(lags, n_steps), np.vstack([self.past_observations, chunk.values])
        powers = (
            None
            if chunk.transition_powers is None
            else np.append(np.ones(n_past, np.int64), chunk.transition_powers)
        )
        extended = Sequences(
            y[lags - n_past :], compute_offsets(None, n_past + len(terms)), transition_powers=powers
        )
        n_in_past = np.count_nonzero(~np.isnan(self.past_observations), axis=0)
        n_before = (
            n_in_past + lags * (n_steps > lags) if self.n_observed is None else self.n_observed
        )
        padded_terms = np.vstack([terms[:1].repeat(n_past, axis=0), terms])
        try:
            extended = emissions.prepend_inputs(padded_terms, extended, n_before - n_in_past)
        except ObservationError as error:
            error.step -= n_past
            raise chunk.locate_error(error) from None
        n_observed = n_before + np.count_nonzero(~np.isnan(chunk.values), axis=0)
        history = type(self)(y[-lags:].copy(), terms[-1].copy(), None, n_observed.clip(max=lags))
        values, densities, missing_lags = extended.values, None, extended.missing_lags
        if missing_lags is not None and self.lag_state is not None:
            missing_lags, values, n_past = missing_lags.drop_initial_steps(lags), values[lags:], 0
        if missing_lags is not None and (autoregression := emissions.autoregression):
            filtered, values = (
                autoregression.filter_lags(missing_lags, self.lag_state),
                values.copy(),
            )
            values[missing_lags.steps[missing_lags.is_scored], emissions.n_inputs :] = np.nan
            densities = np.zeros((len(values), emissions.n_states, emissions.n_states))
            densities[missing_lags.steps] = filtered.log_densities
            densities = densities[n_past:]
            if extended.n_steps > lags and np.isnan(history.past_observations).any():
                history = history._replace(lag_state=filtered.final)
        return chunk.with_values(to_kernel_array(values[n_past:], np.float64)), densities, history
