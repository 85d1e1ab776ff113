"""Filter one sequence online, in constant memory."""

from collections import deque
from typing import Any, Self, Unpack

import numpy as np
from numpy.typing import ArrayLike

from kakure.backends.protocol import Problem, StepFilter, check_cell_count
from kakure.backends.selection import get_backend
from kakure.core import validation
from kakure.core.errors import ImpossibleSequenceError, InputError, Location, format_value
from kakure.core.logarithms import logsumexp
from kakure.core.pickling import FieldRecord, Fields, Picklable
from kakure.core.types import Array, Floats, Observations, PathName
from kakure.data.inputs import InputOptions, get_time_step, read_sequences
from kakure.data.sequences import Sequences, compute_offsets
from kakure.data.time_grid import insert_absent_steps
from kakure.emissions.regression.lag_filter import split_pair_densities
from kakure.inference import binding, incremental, likelihood, smoothing
from kakure.inference.model_parts import ModelParts, get_parts
from kakure.io.serialization import stream_file
from kakure.io.serialization.stream_file import MAX_LAG, StreamState, WindowStep
from kakure.online.forecasting import Forecast, FutureOptions
from kakure.online.history import RegressionHistory, count_absent_since
from kakure.online.observation import (
    add_row_time,
    get_single_row,
    wrap_single_observation,
    wrap_single_observation_options,
)
from kakure.transitions.per_step import build_per_step_chain

_MAX_BATCH_FLOATS = 2**20


class Stream(Picklable):
    """An online filter for one sequence, created by `HMM.stream`.

    The results equal those of `HMM.filter`, however the observations are split among updates.
    """

    def __init__(
        self, model: ModelParts, lag: int = 0, start: str | ArrayLike | None = None
    ) -> None:
        lag, emissions = validation.validate_integer("lag", lag, 0, MAX_LAG), model.emissions
        check_cell_count("lag", model.chain.n_states, "states", lag)
        past = np.full((emissions.lags, emissions.n_features), np.nan)
        probabilities = None
        if start is not None:
            one_step = Sequences(np.empty(1), compute_offsets(None, 1))
            probabilities = binding.validate_start(start, model.chain, model.states, one_step)[0]
        self._set_state(model, StreamState(lag, 0, 0.0, None, None, [], past, probabilities))

    @classmethod
    def _from_file(cls, model: ModelParts, path: PathName) -> Self:
        return cls._from_state(model, stream_file.read_stream(path, model))

    @classmethod
    def _from_state(cls, model: ModelParts, state: StreamState) -> Self:
        stream = object.__new__(cls)
        stream._set_state(model, state)
        return stream

    def __copy__(self) -> Self:
        return self._from_state(self._model, self._get_state())

    def _to_fields(self) -> Fields:
        return {"model": FieldRecord("HMM", self._model.arguments), **self._get_state().to_fields()}

    @classmethod
    def _from_fields(cls, fields: Fields) -> Self:
        return cls._from_state(get_parts(fields["model"]), StreamState.from_fields(fields))

    def _get_state(self) -> StreamState:
        totals = (
            self._n_steps,
            self._log_likelihood,
            self._predictive_log_likelihood,
            self._sequence_name,
        )
        past, *filtered = self._history
        optional_fields: tuple[Any, ...] = self._start, self._times, *filtered
        return StreamState(self._lag, *totals, list(self._window), past, *optional_fields)

    def _set_state(self, model: ModelParts, state: StreamState) -> None:
        (
            self._lag,
            self._n_steps,
            self._log_likelihood,
            self._predictive_log_likelihood,
            self._sequence_name,
        ) = state[:5]
        self._model, self._chain, self._emissions = model, model.chain, model.emissions
        self._window = deque(state.window, self._lag + 1)
        self._start, self._times = state.start, state.times
        self._history = RegressionHistory(
            state.past_observations, state.covariate_terms, state.lag_state, state.n_observed
        )
        self._columns = model.default_columns
        needs_options = (
            self._chain.is_time_varying
            or model.schema.requires_transitions
            or model.schema.missing_values
        )
        has_fast_path = not (needs_options or self._emissions.n_inputs)
        self._step_filter = (
            get_backend().create_step_filter(self._chain, self._emissions.n_features)
            if has_fast_path
            else None
        )

    @property
    def lag(self) -> int:
        """The number of steps before the latest one that `smoothed` covers."""
        return self._lag

    @property
    def n_steps(self) -> int:
        """The number of steps so far, including those that are missing or absent."""
        return self._n_steps

    @property
    def belief(self) -> Floats:
        """The (states,) filtered distribution of the latest step; the start before any update."""
        if not self._window:
            return (
                self._chain.start if self._start is None else validation.freeze_array(self._start)
            )
        return self._chain.sum_to_model_states(np.exp(self._window[-1].log_filtered))

    @property
    def log_likelihood(self) -> float:
        """The log-likelihood of the observations so far, without the probability of an `end`."""
        return self._log_likelihood

    @property
    def final_log_likelihood(self) -> float:
        """The log-likelihood if the sequence ends here. It differs only with an `end`."""
        if not self._chain.has_end:
            return self._log_likelihood
        log_filtered = self._window[-1].log_filtered if self._window else -np.inf
        return self._log_likelihood + float(
            logsumexp(log_filtered + self._chain.log_boundary_weights[1])
        )

    @property
    def predictive_log_likelihood(self) -> float | None:
        """log P(latest observation | earlier observations), or None before any update."""
        return self._predictive_log_likelihood

    @property
    def smoothed(self) -> Floats:
        """The (steps, states) posteriors of the last `lag` + 1 steps, oldest first."""
        chain, steps, transition_inputs = self._chain, list(self._window), None
        if len(steps) < 2:
            return self.belief[None][: len(steps)]
        first_step, *later_steps = steps
        if any(step.transition_inputs is not None for step in later_steps):
            constant_inputs = chain.to_matrix(chain.probabilities).ravel()
            transition_inputs = np.array(
                [
                    constant_inputs if step.transition_inputs is None else step.transition_inputs
                    for step in later_steps
                ]
            )
            chain = chain if chain.is_time_varying else build_per_step_chain(chain)
        densities = np.array([step.log_densities for step in later_steps])
        factors = None
        if any(step.log_factors is not None for step in later_steps):
            zeros = np.zeros((chain.n_model_states, chain.n_model_states))
            factors = np.array(
                [zeros if s.log_factors is None else s.log_factors for s in later_steps]
            )
        problem = incremental.build_resumed_problem(
            chain, first_step.log_filtered, densities, transition_inputs, log_factors=factors
        )
        return chain.sum_to_model_states(smoothing.compute_posteriors(problem))

    def update(self, x: Observations | None, **options: Unpack[InputOptions]) -> Floats:
        """Filter one observation or a chunk of them. An error leaves the stream unchanged.

        Parameters
        ----------
        x : scalar, array_like, dict or data frame
            One observation is a value, a row of features, or a dict of a frame's row. A string is
            one symbol, unless all the model's symbols are single characters.
        **options
            The options of `HMM`, for these steps.

        Returns
        -------
        ndarray of shape (states,) or (steps, states)
            The filtered distribution of one observation, or of each step of a chunk.
        """
        single = wrap_single_observation(x, self._emissions, self._columns)
        row = get_single_row(x) if single is None else single
        has_default_options = not options or (
            len(options) == 1 and options.get("unseen") == "missing"
        )
        if self._step_filter and self._window and has_default_options and type(row) is np.ndarray:
            probabilities = self._filter_step(self._step_filter, row, skips_unknown=bool(options))
            return probabilities[None] if single is None else probabilities
        if single is None:
            assert x is not None  # None is a single missing observation.
            return self._filter_chunk(x, options)
        options = wrap_single_observation_options(options, single, self._model.schema)
        if isinstance(single, dict) and self._model.schema.time is None and "time" not in options:
            single, options = add_row_time(x, single, options)
        return np.asarray(self._filter_chunk(single, options)[0])

    def forecast(self, steps: int, seed: int = 0, **future: Unpack[FutureOptions]) -> Forecast:
        """Forecast from the latest step, as `HMM.forecast` does. The stream is unchanged.

        Parameters
        ----------
        steps : int
            The number of steps ahead.
        seed : int, default 0
            The seed of the results that need simulation.
        **future
            `future_covariates`, `future_transition_covariates` and `future_transitions`, with a
            row for each step.

        Returns
        -------
        Forecast
        """
        log_filtered = self._window[-1].log_filtered if self._window else None
        model = self._model
        if self._start is not None:
            model = model.with_parameters(self._chain.with_start(self._start), self._emissions)
        return Forecast(model, log_filtered, self._history, steps, seed, future)

    def save(self, path: PathName) -> None:
        """Write the state of the stream as JSON, for `HMM.resume`.

        Parameters
        ----------
        path : str or path-like
            The file to write.
        """
        stream_file.write_stream(path, self._get_state(), self._model)

    def __repr__(self) -> str:
        return f"Stream({self._n_steps:,} steps, log-likelihood {self._log_likelihood:.6g})"

    def _filter_step(self, step_filter: StepFilter, row: Array, skips_unknown: bool) -> Floats:
        """Filter one (1, features) row on the fast path."""
        emissions, encoded = self._emissions.bind_observations(row, skips_unknown)
        log_filtered, densities, score = step_filter.run_step(
            self._window[-1].log_filtered, emissions, encoded
        )
        if not score > -np.inf:
            raise self._build_impossible_error(0, 0)
        self._window.append(WindowStep(log_filtered, densities, None))
        self._n_steps += 1
        self._log_likelihood += score
        self._predictive_log_likelihood = score
        self._times = None
        return self._chain.sum_to_model_states(np.exp(log_filtered))

    def _filter_chunk(
        self, x: Observations, options: InputOptions, return_probabilities: bool = True
    ) -> Floats:
        """Filter a chunk, and return its (steps, states) probabilities if requested."""
        (chain, emissions, data), times = self._read_chunk(x, options)
        data, missing_lag_densities, history = self._history.bind_inputs(
            emissions, data, self._n_steps
        )
        name = self._validate_sequence_name(data)
        n_steps, batch_size = data.n_steps, max(1, _MAX_BATCH_FLOATS // chain.n_states)
        out = np.empty((n_steps * return_probabilities, chain.n_model_states))
        scores = np.empty(n_steps)
        window, start = self._window.copy(), 0
        may_underflow = chain.get_underflow_threshold(data) is not None
        # The last step runs separately in log space: the next transition matrix is unknown, so a
        # state whose probability underflows here may matter later.
        for stop in sorted({*range(batch_size, n_steps, batch_size), n_steps - 1, n_steps} - {0}):
            batch = (
                data
                if n_steps == 1
                else data.take_subsequences(np.arange(start, stop), np.array([stop - start]))
            )
            densities = likelihood.compute_log_densities(Problem(chain, emissions, batch))
            log_filtered, factors = window[-1].log_filtered if window else None, None
            if missing_lag_densities is not None:
                maxima, factors = split_pair_densities(missing_lag_densities[start:stop])
                densities += np.tile(maxima, chain.n_states // chain.n_model_states)
            problem = incremental.build_resumed_problem(
                chain,
                log_filtered,
                densities,
                batch.transition_inputs,
                batch.transition_powers,
                factors,
            )
            result = incremental.run_resumed_filter(
                problem, stop - start, requires_log_space=may_underflow or stop == n_steps
            )
            if not (is_possible := result.scores > -np.inf).all():
                step = start + int(is_possible.argmin())
                raise self._build_impossible_error(step, data.get_row_index(step))
            if return_probabilities:
                out[start:stop] = chain.sum_to_model_states(result.probabilities)
            window_log_filtered = result.get_log_filtered(self._lag + 1)
            for t, log_filtered in enumerate(window_log_filtered, -len(window_log_filtered)):
                transition_inputs = (
                    None if batch.transition_inputs is None else batch.transition_inputs[t].copy()
                )
                step_factors = None if factors is None else factors[t].copy()
                window.append(
                    WindowStep(
                        log_filtered.copy(), densities[t].copy(), transition_inputs, step_factors
                    )
                )
            scores[start:stop], start = result.scores, stop
        self._window, self._history, self._times, self._sequence_name = window, history, times, name
        self._n_steps += (
            n_steps if data.transition_powers is None else int(data.transition_powers.sum())
        )
        self._log_likelihood += float(scores.sum())
        self._predictive_log_likelihood = float(likelihood.merge_absent_scores(scores, data)[-1])
        return data.to_row_order(out) if return_probabilities else out

    def _read_chunk(self, x: Observations, options: InputOptions) -> tuple[Problem, Array | None]:
        """Return a chunk's problem, without the emissions' terms, and the times to keep."""
        validation.validate_keywords(options, InputOptions)
        model, window = self._model, self._window
        if window and options.get("start") is not None:
            raise InputError(
                f"the stream has processed {self._n_steps:,} steps already.", argument="start"
            )
        if not window and self._start is not None:
            options = {"start": self._start} | options
        raw, labels = read_sequences(x, None, self._emissions.n_features, model.schema, options)
        if raw.n_sequences > 1:
            raise InputError(f"expected one sequence, got {raw.n_sequences:,}.", argument="x")
        self._validate_sequence_name(raw)
        n_absent, times = count_absent_since(
            self._times, raw, *get_time_step(model.schema, options)
        )
        if n_absent is not None:
            n_states = self._chain.n_states
            raw, labels = insert_absent_steps(raw, labels, n_absent, n_states, self._lag + 1)
        chain, emissions, data = model.encode_sequences(raw, labels, options)
        if window:
            terms = {
                "covariates": self._history.terms,
                "transition_covariates": window[-1].transition_inputs,
            }
            data.previous_terms = {
                argument: row for argument, row in terms.items() if row is not None
            }
        chain, data = binding.bind_transition_inputs(chain, data, options)
        if window:
            data.transition_inputs = incremental.build_resumed_transition_inputs(
                chain, data, options.get("transitions")
            )
        return Problem(chain, emissions, data), times

    def _validate_sequence_name(self, data: Sequences) -> str | None:
        """Return the stream's value of `by` after `data`, or raise if `data` would change it."""
        name = (
            _format_sequence_name(data.schema.sequence_names[0])
            if data.schema and data.schema.sequence_names
            else self._sequence_name
        )
        if self._sequence_name not in (None, name):
            raise InputError(
                f"this stream follows {format_value(self._sequence_name)}, and these rows are "
                f"of {format_value(name)}.",
                argument="by",
                hint="Make a stream for each sequence.",
            )
        return name

    def _build_impossible_error(self, step: int, row: int) -> ImpossibleSequenceError:
        reason = "the model gives it probability 0: no state that can be reached here can emit it."
        location = Location(position=self._n_steps + step, position_unit="stream step")
        return ImpossibleSequenceError(reason, row, location=location)


def _format_sequence_name(name: object) -> str:
    """Return a sequence's name as text, with 1.0 as 1: a missing value makes a column float."""
    parts = name if isinstance(name, tuple) else [name]
    return ", ".join(str(int(p) if isinstance(p, float) and p.is_integer() else p) for p in parts)
