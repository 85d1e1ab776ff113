"""The `HMM` class, and its inference methods."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self, Unpack

import numpy as np
from numpy.typing import ArrayLike, NDArray

from kakure.cluster.dispatch import (
    concatenate_frames,
    concatenate_paths,
    concatenate_sequence_results,
    concatenate_step_results,
    sum_results,
    support_dask,
)
from kakure.core import validation
from kakure.core.display import render_html, render_text
from kakure.core.errors import InputError, format_value
from kakure.core.pickling import Fields, Picklable
from kakure.core.types import Array, DataFrame, Floats, Name, Observations, PathName
from kakure.data import naming
from kakure.data.grouping import join_column_names
from kakure.data.inputs import (
    InputOptions,
    validate_missing_values,
)
from kakure.data.sequences import ColumnSchema, sum_scores
from kakure.data.time_step import TimeStep, validate_time_step
from kakure.emissions import Emissions
from kakure.inference import alternatives, decoding, likelihood, smoothing
from kakure.inference.explanation import Explanation, check_xi_table_size
from kakure.inference.model_parts import ModelParts, get_parts
from kakure.inference.paths import Enumeration, Path, check_path_count
from kakure.io.arrays import compute_into_output, require_separate_output
from kakure.io.serialization import model_file
from kakure.model import description, queries
from kakure.model import learned_zeros as zeros
from kakure.online.forecasting import Forecast, ForecastOptions, split_forecast_options
from kakure.online.streaming import Stream
from kakure.transitions import Chain, Logit, TransitionModel
from kakure.transitions.construction import build_chain, has_sparse_transitions
from kakure.transitions.edges import TransitionMatrix
from kakure.transitions.stationary import compute_limiting_distribution

type Lengths = ArrayLike | None


class HMM(Picklable):
    """A hidden Markov model. It is immutable: fitting returns a new one.

    Parameters
    ----------
    start : array_like of shape (states,)
        P(first state).
    transitions : array_like, SciPy sparse array or Logit
        P(next state | state), of shape (states, states), with a row for each from-state. For a
        second order, P(next state | previous state, state), of shape (states + 1, states, states),
        whose last matrix is for a sequence's first transition. A `Logit` depends on covariates.
    emissions : Emissions
        A `Categorical`, a `Gaussian` or another family.
    states : iterable of str or number, optional
        The states' names. By default 0, 1, 2, ...
    end : array_like of shape (states,), optional
        P(the sequence ends | state). Each row of `transitions` plus its `end` sums to 1.
    columns : iterable of str, optional
        The columns of a frame that hold the features.
    by : str or list of str, optional
        The column or columns of a frame that identify its sequences.
    time : str, optional
        The column of a frame that orders each sequence's rows.
    label_column : str, optional
        The column that the states were learned from. Decoding never reads it.
    time_step : number or str, optional
        The interval between two steps: a number, a duration such as "1 day", or "rows" if each row
        is one step. By default it is inferred from the times of each call.
    missing_values : iterable, optional
        Codes such as -999 that stand for a missing value.
    learned_zeros : mapping of str to array_like, optional
        By parameter name, the indices of the zeros that were estimated, and that a further fit may
        change. Every other zero is structural.
    requires_transitions : bool
        Whether every call must pass the option `transitions`.

    Notes
    -----
    In every method, `x` is one sequence (an array, list, string or Series) or many: a list of
    sequences, one array with their `lengths`, or a frame. Results with a row for each step are in
    the order of the input's rows. The methods take these `options`:

    - `by`, `time`: Override the model's. None means no such column. Without `time`, a pandas
      index of times orders the rows.
    - `time_step`, `missing_values`: Override the model's. A row that is absent from the grid of
      `time_step` is a missing step.
    - `start`: "stationary", or probabilities of shape (states,) or (sequences, states), to
      override the model's.
    - `labels`: The known states, laid out as `x` is, or the name of a column. Each is a state's
      name, a set of names or None. Only paths that agree with them count.
    - `unseen`: "missing" treats symbols that the model does not know as missing values.
    - `covariates`, `transition_covariates`: For the emissions, and for the transition into each
      step: an array or frame with a row for each step, or names of columns of `x`. By default,
      the columns that the model names.
    - `transitions`: The matrix for the transition into each step, of shape (steps, from, to), to
      override the model's.
    """

    def __init__(
        self,
        start: ArrayLike,
        transitions: ArrayLike | Logit,
        emissions: Emissions,
        states: Iterable[Name] | None = None,
        end: ArrayLike | None = None,
        *,
        columns: Iterable[str] | None = None,
        by: str | Sequence[str] | None = None,
        time: str | None = None,
        label_column: str | None = None,
        time_step: TimeStep | None = None,
        missing_values: Iterable[Name] | None = None,
        learned_zeros: Mapping[str, ArrayLike] | None = None,
        requires_transitions: bool = False,
    ) -> None:
        chain, names = build_chain(start, transitions, end, states)
        n = len(names)
        if not isinstance(emissions, Emissions):
            raise InputError(
                "expected kk.Categorical(probabilities), kk.Gaussian(means, variances) "
                f"or kk.Poisson(rates), got {format_value(emissions)}.",
                argument="emissions",
            )
        if emissions.n_states != n:
            raise InputError(
                f"has {emissions.n_states} states, but transitions has {n}.", argument="emissions"
            )
        if columns is not None:
            column_list = [columns] if isinstance(columns, str) else columns
            column_names = validation.validate_names(
                "columns", column_list, emissions.n_features, "features"
            )
            columns = tuple(map(str, column_names))
        roles = {"by": by, "time": time, "label_column": label_column}
        by, time, label_column = (join_column_names(*role) for role in roles.items())
        schema = ColumnSchema(
            columns,
            by,
            time,
            label_column,
            time_step=validate_time_step(time_step),
            missing_values=validate_missing_values(missing_values),
            requires_transitions=validation.validate_bool(
                "requires_transitions", requires_transitions
            ),
        )
        is_sparse = has_sparse_transitions(transitions)
        parts = ModelParts(chain, emissions, names, is_sparse=is_sparse).with_schema(schema)
        self._parts = parts._replace(
            learned_zeros=zeros.validate_learned_zeros(learned_zeros, chain, parts.emissions)
        )

    def __copy__(self) -> Self:
        model = object.__new__(type(self))
        vars(model).update(vars(self))
        return model

    def __reduce__(self) -> tuple[object, ...]:
        user_attributes = {name: value for name, value in vars(self).items() if name != "_parts"}
        return *super().__reduce__(), user_attributes or None

    def _to_fields(self) -> Fields:
        return self._parts.arguments

    @classmethod
    def _from_fields(cls, fields: Fields) -> Self:
        model = object.__new__(cls)
        HMM.__init__(model, **fields)  # A subclass may have other arguments.
        return model

    @property
    def start(self) -> Floats:
        return self._parts.chain.start

    @property
    def transitions(self) -> TransitionMatrix:
        """The (from, to) matrix. It is a SciPy sparse array if the model was built from one."""
        return self._parts.transitions

    @property
    def logit(self) -> Logit | None:
        """How the transitions depend on covariates. `transitions` is the matrix at its origin."""
        return self._parts.logit

    @property
    def transition_model(self) -> TransitionModel | None:
        """The transition model and its `parameters`, or None if the transitions are constant."""
        return self._parts.chain.export_model(self._parts.is_sparse)

    def transitions_at(self, covariates: Any) -> Floats:
        """Compute the transition matrix for each row of covariates.

        Parameters
        ----------
        covariates : frame or array_like of shape (rows, covariates)
            Values of the `Logit`'s covariates.

        Returns
        -------
        ndarray of shape (rows, from, to)
            The transition matrices. A second order has the axes of `transitions` after the rows.
        """
        return queries.compute_transition_matrices(self._parts, covariates)

    @property
    def end(self) -> Floats | None:
        return self._parts.chain.end

    @property
    def emissions(self) -> Emissions:
        return self._parts.emissions

    @property
    def states(self) -> tuple[Name, ...]:
        return self._parts.states

    @property
    def n_states(self) -> int:
        """The number of hidden states."""
        return len(self._parts.states)

    @property
    def order(self) -> int:
        """The number of earlier states that a transition depends on."""
        return self._parts.chain.order

    @property
    def columns(self) -> tuple[str, ...] | None:
        return self._parts.schema.columns

    @property
    def by(self) -> str | None:
        return self._parts.schema.by

    @property
    def time(self) -> str | None:
        return self._parts.schema.time

    @property
    def label_column(self) -> str | None:
        return self._parts.schema.label_column

    @property
    def time_step(self) -> TimeStep | None:
        return self._parts.schema.time_step

    @property
    def missing_values(self) -> tuple[Name, ...] | None:
        return self._parts.schema.missing_values

    @property
    def learned_zeros(self) -> Mapping[str, NDArray[np.intp]]:
        return self._parts.learned_zeros

    @property
    def requires_transitions(self) -> bool:
        return self._parts.schema.requires_transitions

    @property
    def default_columns(self) -> tuple[str, ...] | None:
        """The columns to read if a table has them: `columns`, or the states' score columns."""
        return self._parts.default_columns

    @property
    def durations(self) -> Floats:
        """Each state's mean dwell time in steps. With a `Logit`, at its origin."""
        return self._parts.chain.durations

    @property
    def stationary(self) -> Floats:
        """The stationary distribution, of shape (states,). With a `Logit`, at its origin.

        If the chain has several, this is the one that it converges to from `start`.
        """
        return compute_limiting_distribution(self._parts.chain)

    def renamed(self, names: Iterable[Name] | Mapping[Name, Name]) -> HMM:
        """Copy the model with new state names.

        Parameters
        ----------
        names : iterable or mapping
            A name for each state, or {old: new} for some of them.

        Returns
        -------
        HMM
            The renamed copy.
        """
        parts = self._parts._replace(states=naming.rename_states(self.states, names))
        return build_model(parts.with_schema(parts.schema), type(self))

    def reordered(self, order: Iterable[Name]) -> HMM:
        """Copy the model with its states in another order.

        Parameters
        ----------
        order : iterable
            The states' names or indices, in the new order.

        Returns
        -------
        HMM
            The reordered copy. States keep their names, but 0, 1, 2, ... are renumbered.
        """
        indices, states = naming.reorder_states(self._parts.states, order)
        parts, schema = get_parts(permute_states(self, indices)), self._parts.schema
        if self._parts.emissions.has_state_features and (columns := self.columns):
            schema = schema._replace(columns=tuple(columns[i] for i in indices))
        return build_model(parts._replace(states=states).with_schema(schema), type(self))

    @support_dask(sum_results)
    def log_likelihood(
        self, x: Observations, lengths: Lengths = None, **options: Unpack[InputOptions]
    ) -> float:
        """Compute the total log-likelihood.

        Parameters
        ----------
        x, lengths, **options
            See `HMM`.

        Returns
        -------
        float
            log P(x), summed over the sequences. It is -inf if one is impossible.
        """
        scores, _ = self._parts.run_query(likelihood.compute_log_likelihoods, x, lengths, options)
        return sum_scores(scores)

    @support_dask(concatenate_sequence_results)
    def log_likelihoods(
        self, x: Observations, lengths: Lengths = None, **options: Unpack[InputOptions]
    ) -> Floats:
        """Compute the log-likelihood of each sequence.

        Parameters
        ----------
        x, lengths, **options
            See `HMM`.

        Returns
        -------
        ndarray of shape (sequences,)
            log P(sequence), in order of the sequences' first rows.
        """
        return self._parts.run_query(likelihood.compute_log_likelihoods, x, lengths, options)[0]

    @support_dask(concatenate_step_results)
    def filter(
        self, x: Observations, lengths: Lengths = None, **options: Unpack[InputOptions]
    ) -> Floats:
        """Compute the filtered state probabilities.

        Parameters
        ----------
        x, lengths, **options
            See `HMM`.

        Returns
        -------
        ndarray of shape (steps, states)
            P(state at t | observations up to t).
        """
        problem = self._parts.build_problem(x, lengths, options)
        return problem.data.to_row_order(likelihood.compute_filtered_probabilities(problem))

    @support_dask(concatenate_step_results)
    def predictive_log_likelihoods(
        self, x: Observations, lengths: Lengths = None, **options: Unpack[InputOptions]
    ) -> Floats:
        """Score each observation given the earlier ones. A low value indicates an anomaly.

        Parameters
        ----------
        x, lengths, **options
            See `HMM`.

        Returns
        -------
        ndarray of shape (steps,)
            log P(observation at t | earlier observations). They sum to `log_likelihood`, apart from
            the `end` probability after the last step.
        """
        problem = self._parts.build_problem(x, lengths, options)
        return problem.data.to_row_order(likelihood.compute_predictive_log_likelihoods(problem))

    def stream(self, lag: int = 0, *, start: str | ArrayLike | None = None) -> Stream:
        """Create an online filter, for observations as they arrive.

        Parameters
        ----------
        lag : int
            The number of steps before the latest one to smooth.
        start : "stationary" or array_like of shape (states,), optional
            Overrides the model's `start`.

        Returns
        -------
        Stream
            A stream with no observations yet.
        """
        return Stream(self._parts, lag, start)

    def resume(self, path: PathName) -> Stream:
        """Restore a stream of this model.

        Parameters
        ----------
        path : str or path-like
            A file that `Stream.save` wrote.

        Returns
        -------
        Stream
            The stream in its saved state.
        """
        return Stream._from_file(self._parts, path)

    def forecast(
        self, x: Observations, steps: int, seed: int = 0, **options: Unpack[ForecastOptions]
    ) -> Forecast:
        """Forecast the states and observations after one sequence.

        Parameters
        ----------
        x : sequence
            The past observations.
        steps : int
            The number of steps to forecast.
        seed : int
            The seed for results that need simulation.
        **options
            See `HMM`. The future steps' covariates are `future_covariates` and
            `future_transition_covariates`, and their matrices are `future_transitions`.

        Returns
        -------
        Forecast
            The predictive distributions.
        """
        validation.validate_integer("steps", steps, 1)
        stream, (input_options, future_options) = (
            Stream(self._parts),
            split_forecast_options(options),
        )
        stream._filter_chunk(x, input_options, return_probabilities=False)
        return stream.forecast(steps, seed, **future_options)

    @support_dask(concatenate_step_results)
    def posteriors(
        self,
        x: Observations,
        lengths: Lengths = None,
        *,
        out: Floats | PathName | None = None,
        **options: Unpack[InputOptions],
    ) -> Floats:
        """Compute the smoothed state probabilities.

        Parameters
        ----------
        x, lengths, **options
            See `HMM`.
        out : ndarray, memory map or path of a .npy file, optional
            Receives the posteriors as they are computed.

        Returns
        -------
        ndarray of shape (steps, states)
            P(state at t | the entire sequence).
        """
        if out is None:
            gamma, data = self._parts.run_query(smoothing.compute_posteriors, x, lengths, options)
            return data.to_row_order(gamma)
        problem = self._parts.build_problem(x, lengths, options)
        data = problem.data
        require_separate_output(out, x)
        shape = int(data.row_lengths.sum()), self.n_states
        result: Floats = compute_into_output(
            out,
            shape,
            lambda buffer: data.to_row_order(smoothing.compute_posteriors(problem, buffer)),
        )
        return result

    @support_dask(sum_results)
    def expected_transitions(
        self, x: Observations, lengths: Lengths = None, **options: Unpack[InputOptions]
    ) -> TransitionMatrix:
        """Compute the expected transition counts.

        Parameters
        ----------
        x, lengths, **options
            See `HMM`.

        Returns
        -------
        ndarray or SciPy sparse array
            The counts summed over the sequences, with the shape of `transitions`.
        """
        problem = self._parts.build_problem(x, lengths, options)
        return problem.chain.to_matrix(
            smoothing.compute_expected_statistics(problem, is_for_update=False).counts,
            self._parts.is_sparse,
        )

    @support_dask(concatenate_paths)
    def viterbi(
        self, x: Observations, lengths: Lengths = None, **options: Unpack[InputOptions]
    ) -> Path:
        """Find the most likely path. Ties go to the lowest state, from the last step backward.

        Parameters
        ----------
        x, lengths, **options
            See `HMM`.

        Returns
        -------
        Path
            The path and its joint log probability.
        """
        path, data = self._parts.run_query(decoding.run_viterbi, x, lengths, options)
        return queries.build_path(self._parts, *path, data)

    def best_paths(
        self, x: Observations, n: int, lengths: Lengths = None, **options: Unpack[InputOptions]
    ) -> list[Path]:
        """Find the n most likely paths. Each runs through all the sequences, as in `viterbi`.

        Parameters
        ----------
        x, lengths, **options
            See `HMM`.
        n : int
            The number of paths.

        Returns
        -------
        list of Path
            The paths, best first. There are fewer than n if fewer are possible.
        """
        n = validation.validate_integer("n", n, 1)
        problem = self._parts.build_problem(x, lengths, options)
        return queries.find_best_paths(self._parts, problem, n)

    def sample_paths(
        self,
        x: Observations,
        n: int,
        seed: int | np.random.Generator = 0,
        lengths: Lengths = None,
        **options: Unpack[InputOptions],
    ) -> NDArray[np.int64]:
        """Sample paths from P(path | observations).

        Parameters
        ----------
        x, lengths, **options
            See `HMM`.
        n : int
            The number of paths.
        seed : int or numpy.random.Generator
            The source of randomness.

        Returns
        -------
        ndarray of shape (n, steps)
            State indices.
        """
        n, rng = validation.validate_integer("n", n, 1), validation.create_generator(seed, "paths")
        problem = self._parts.build_problem(x, lengths, options)
        return np.ascontiguousarray(
            problem.data.to_row_order(alternatives.sample_paths(problem, n, rng).T).T
        )

    @support_dask(concatenate_paths)
    def posterior_decode(
        self,
        x: Observations,
        lengths: Lengths = None,
        *,
        legal: bool = False,
        **options: Unpack[InputOptions],
    ) -> Path:
        """Find the most likely state at each step. Together they may form an impossible path.

        Parameters
        ----------
        x, lengths, **options
            See `HMM`.
        legal : bool
            If true, maximize the expected number of correct states over the possible paths only.

        Returns
        -------
        Path
            The path and its joint log probability.
        """
        problem = self._parts.build_problem(x, lengths, options)
        states = decoding.find_posterior_path(problem, legal)
        return queries.build_path(
            self._parts,
            states,
            likelihood.compute_joint_log_probability(problem, states),
            problem.data,
        )

    @support_dask(concatenate_frames)
    def annotate(
        self, x: DataFrame | Mapping[str, ArrayLike], **options: Unpack[InputOptions]
    ) -> Any:
        """Add the decoded states and their posteriors to a frame.

        Parameters
        ----------
        x : frame
            The observations.
        **options
            See `HMM`.

        Returns
        -------
        frame
            `x` with its index, a column `state` for the Viterbi path, and a column `p_name` for
            each state's posterior.
        """
        return queries.annotate_frame(self._parts, x, options)

    def exhaustive_search(self, x: Observations, **options: Unpack[InputOptions]) -> Enumeration:
        """Score every path through one sequence, up to 2^20 of them, to check the recursions.

        Parameters
        ----------
        x, **options
            See `HMM`.

        Returns
        -------
        Enumeration
            The paths and their scores. Steps are in time order, even if a frame's rows are not.
        """
        problem = self._parts.build_problem(x, None, options)
        check_path_count(self.n_states, problem.data.n_steps)
        return Enumeration.from_trellis(
            queries.build_trellis(self._parts, problem), self._parts.states
        )

    def explain(self, x: Observations, **options: Unpack[InputOptions]) -> Explanation:
        """Compute the alpha, beta, gamma, xi, delta and psi tables of one short sequence.

        Parameters
        ----------
        x, **options
            See `HMM`.

        Returns
        -------
        Explanation
            The tables, with steps in time order.
        """
        problem = self._parts.build_problem(x, None, options)
        check_xi_table_size(self.n_states, problem.data.n_steps)
        observations = [problem.emissions.format_observation(row) for row in problem.data.values]
        return Explanation(
            queries.build_trellis(self._parts, problem), self._parts.states, observations
        )

    def sample(
        self, n: int, seed: int | np.random.Generator = 0, **options: Unpack[InputOptions]
    ) -> tuple[Array, NDArray[np.int64]]:
        """Sample one sequence. An autoregression's initial lags are at its origin.

        Parameters
        ----------
        n : int
            The number of steps. The sequence is shorter if it reaches `end`.
        seed : int or numpy.random.Generator
            The source of randomness.
        **options
            `start`, `transitions`, `covariates` and `transition_covariates`, as in `HMM`. A model
            with covariates needs n rows of them.

        Returns
        -------
        observations : ndarray of shape (steps,) or (steps, features)
            The emitted values.
        states : ndarray of shape (steps,)
            State indices.
        """
        return queries.sample_sequence(self._parts, n, seed, options)

    def save(self, path: PathName) -> None:
        """Write the model as JSON, which `kk.load` reads back exactly.

        Parameters
        ----------
        path : str or path-like
            The file to write.
        """
        model_file.write_model(path, self._parts)

    def __repr__(self) -> str:
        return f"HMM({self.n_states} states, {self._parts.emissions.family})"

    def __str__(self) -> str:
        return render_text(description.describe_model(self._parts))

    def _repr_html_(self) -> str:
        return render_html(description.describe_model(self._parts))


def build_model(parts: ModelParts, model_type: type[HMM] = HMM) -> HMM:
    """Return a model of components that are already validated."""
    model = object.__new__(model_type)
    model._parts = parts
    return model


def replace_parameters(
    model: HMM, chain: Chain, emissions: Emissions, learned_zeros: zeros.LearnedZeros | None = None
) -> HMM:
    """Return a copy of `model` with other parameters, and other `learned_zeros` if given."""
    return build_model(model._parts.with_parameters(chain, emissions, learned_zeros), type(model))


def replace_schema(model: HMM, schema: ColumnSchema) -> HMM:
    """Return a copy of `model` that reads frames by `schema`."""
    return build_model(model._parts.with_schema(schema), type(model))


def permute_states(model: HMM, order: NDArray[np.intp]) -> HMM:
    """Return the model with the parameters of state order[i] under the name of state i."""
    chain = model._parts.chain
    return replace_parameters(
        model,
        chain.reorder_states(order),
        model.emissions.reorder_states(order),
        zeros.reorder_learned_zeros(model.learned_zeros, chain, order),
    )


def load(path: PathName) -> HMM:
    """Read a model file, written by `HMM.save` or by hand.

    Parameters
    ----------
    path : str or path-like
        The JSON file.

    Returns
    -------
    HMM
        The model.
    """
    return model_file.read_model(path, HMM)
