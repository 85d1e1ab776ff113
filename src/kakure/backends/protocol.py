"""The interface between the inference queries and their implementations."""

from abc import abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from kakure.core.errors import ImpossibleSequenceError, InputError
from kakure.core.logarithms import compute_log
from kakure.core.types import Array, Floats, Integers, Mask
from kakure.data.missing_lags import MissingLags
from kakure.data.sequences import Sequences
from kakure.emissions import Emissions
from kakure.kernels.runtime.program import CallBuilder
from kakure.parameters.statistics import Statistics
from kakure.transitions import Chain
from kakure.transitions.matrix_powers import bind_matrix_powers
from kakure.transitions.modified import WeightedModel, build_modified_inputs

MAX_CELLS = 2**29
TIE_TOLERANCE = 1e-11
"""Paths whose log probabilities are this close are tied, as rounding cannot rank them."""


class Problem(NamedTuple):
    """A model's components, and the encoded data to run them on."""

    chain: Chain
    emissions: Emissions
    data: Sequences

    def bind_gap_transitions(self, uses_max_plus: bool = False) -> Problem:
        """Return the problem with a chain that applies `transition_powers` and `missing_lags`."""
        chain, emissions, data = problem = self
        if data.transition_powers is not None:
            chain, data = bind_matrix_powers(chain, data, uses_max_plus)
            problem = Problem(chain, emissions, data)
        if data.missing_lags is None or chain.model.has_pair_factors:
            return problem
        _, log_factors = emissions.compute_missing_lag_densities(data.missing_lags)
        return problem.weight_transitions(np.asarray(data.missing_lag_index)[:, 0], log_factors)

    def weight_transitions(self, indices: NDArray[np.int64], log_factors: Floats) -> Problem:
        """Multiply the matrix into step t by exp(log_factors[indices[t]]), unless that is -1."""
        inputs = build_modified_inputs(self.chain, self.data, indices)
        data = self.data.with_values(self.data.values)
        data.transition_inputs = inputs
        return Problem(WeightedModel(self.chain, log_factors).build_chain(), self.emissions, data)

    def constrain_to_path(self, path: Integers) -> Problem:
        """Return the problem in which only `path`, of model states, is possible."""
        return self._replace(data=self.data.constrain_to_path(path, self.chain.n_model_states))

    def build_impossible_error(self, step: int) -> ImpossibleSequenceError:
        """Return the error for a sequence whose forward probabilities are all 0 at `step`."""
        is_last = self.chain.has_end and step + 1 in self.data.offsets
        reason = "no state that can be reached here can emit this observation"
        reason += "" if self.data.state_mask is None else " and match its label"
        reason += " and then end" if is_last else ""
        message = f"the model gives this sequence probability 0: {reason}."
        return self.data.locate_error(ImpossibleSequenceError(message, step))


class SupportError(Exception):
    """A value is outside the `unchecked_support` of the data."""


class FilterResult(NamedTuple):
    """One row per step. Rows after an impossible step are undefined."""

    alphas: Floats  # (steps, expanded states), normalized.
    is_log_space: bool
    scores: Floats  # Predictive log-likelihoods.

    @property
    def probabilities(self) -> Floats:
        return np.exp(self.alphas) if self.is_log_space else self.alphas

    def get_log_filtered(self, n_steps: int) -> Floats:
        """Return the log filtered distributions of the last `n_steps`."""
        return (
            self.alphas[-n_steps:].copy()
            if self.is_log_space
            else compute_log(self.alphas[-n_steps:])
        )


@dataclass
class ExpectedStatistics[S: Statistics = Statistics]:
    """The result of an E-step. The statistics of disjoint data can be added."""

    log_likelihood: float
    counts: Floats  # For each edge of the chain.
    emissions: S | None  # Those of the accumulator.
    transitions: Statistics | None = None  # Those of the transition model.
    approximate_fields: frozenset[str] = frozenset()
    """Which of "counts" and "emissions" only match the gradient, so an update may overshoot."""

    def __iadd__(self, other: Self) -> Self:
        self.log_likelihood += other.log_likelihood
        self.counts += other.counts
        self.approximate_fields |= other.approximate_fields
        if self.emissions is not None and other.emissions is not None:
            self.emissions = self.emissions.__iadd__(other.emissions)
        if self.transitions is not None and other.transitions is not None:
            self.transitions += other.transitions
        return self


class Accumulator[S: Statistics](Protocol):
    """Sums statistics of the observations under their posteriors, as `Emissions` do.

    Each method adds to `statistics`, which is None at first, and returns the sum.
    """

    def accumulate_step_statistics(
        self, statistics: S | None, encoded: Array, gamma: Floats, /
    ) -> S:
        """Add (steps, features) `encoded` steps with (steps, model states) posteriors."""

    def add_statistics_calls(self, builder: CallBuilder, x: Floats, gamma: Floats, /) -> S:
        """Return the sum over the blocks of the CPU back end, as `Emissions` describes."""

    def accumulate_missing_lag_statistics(
        self, statistics: S, missing_lags: MissingLags, counts: Floats, /
    ) -> S:
        """Add the steps of `missing_lags`, given (rows, from, to) posteriors."""


class StepFilter(Protocol):
    """The forward recursion of a constant chain for one observation at a time."""

    def run_step(
        self, log_filtered: Floats, emissions: Emissions, observation: Floats
    ) -> tuple[Floats, Floats, float]:
        """Return the next `log_filtered`, the log densities and the predictive log-likelihood."""


class UpdateResult(Protocol):
    """An E-step, and the M-step that follows it."""

    log_likelihood: float
    vectors: Floats
    """(2, size): the parameters before and after the update, as `CompiledEM` orders them."""

    @property
    def is_regular(self) -> bool:
        """Whether no state can be degenerate."""

    @property
    def counts(self) -> Floats: ...

    def read_statistics(self) -> ExpectedStatistics: ...


class CompiledEM(Protocol):
    """EM updates on a vector of the edge probabilities, followed by each emission parameter."""

    def run_update(
        self, vector: Floats, previous: UpdateResult | None = None
    ) -> UpdateResult | None:
        """Return None if the parameters need a case that only `compute_statistics` handles.

        `previous` is the result for nearby parameters, whose choice of method is reused.
        """

    def run_forward_pass(self, previous: UpdateResult) -> UpdateResult | None:
        """Return the parameters and the log-likelihood after `previous`, with its statistics."""


class Backend(Protocol):
    """An implementation of the recursions. Subclass it, and implement the abstract methods.

    The other methods have defaults in terms of those, and exist so that they can be made faster.
    Except in `compute_log_densities`, the caller has applied `Problem.bind_gap_transitions`.
    A method that returns posteriors or paths raises `Problem.build_impossible_error` for the first
    impossible sequence. Totals over the sequences are weighted by `data.weights`.
    """

    checks_support: bool = False
    """Whether the likelihood, posteriors and Viterbi raise `SupportError` for unchecked data."""

    @abstractmethod
    def compute_log_densities(self, problem: Problem) -> Floats:
        """Return (steps, model states) log densities, including labels and start weights."""

    @abstractmethod
    def compute_log_likelihoods(self, problem: Problem) -> Floats:
        """Return each sequence's log-likelihood, which is -inf if it is impossible."""

    @abstractmethod
    def run_filter(self, problem: Problem, requires_log_space: bool = False) -> FilterResult:
        """Run the forward pass without end probabilities, so that no state underflows."""

    @abstractmethod
    def compute_posteriors(
        self, problem: Problem, destination: Floats | None = None
    ) -> tuple[float, Floats]:
        """Return the log-likelihood and (steps, model states) posteriors.

        The posteriors may be written to `destination` if it has their shape.
        """

    @abstractmethod
    def compute_statistics[S: Statistics](
        self, problem: Problem, accumulator: Accumulator[S] | None
    ) -> ExpectedStatistics[S]:
        """Return the sums over the steps. `accumulator` gets no weight at missing-lag steps."""

    @abstractmethod
    def run_viterbi(self, problem: Problem) -> tuple[Integers, float]:
        """Return the most likely path of model states, and its joint log probability.

        Within `TIE_TOLERANCE`, the lowest state wins, from the last step backward.
        """

    @abstractmethod
    def find_k_best_paths(self, problem: Problem, n: int) -> list[tuple[Integers, float]]:
        """Return up to n possible paths through all the sequences as in `run_viterbi`, in order."""

    @abstractmethod
    def sample_paths(self, problem: Problem, n: int, rng: np.random.Generator) -> Integers:
        """Sample (n, steps) paths of model states from the posterior."""

    def compute_filtered_probabilities(self, problem: Problem) -> Floats:
        """Return P(model state at t | observations up to t)."""
        result = self.run_filter(problem)
        if not (is_possible := result.scores > -np.inf).all():
            raise problem.build_impossible_error(int(is_possible.argmin()))
        return problem.chain.sum_to_model_states(result.probabilities)

    def compute_step_scores(self, problem: Problem) -> Floats:
        """Return log P(observation | earlier ones), which is -inf from an impossible step on."""
        scores = self.run_filter(problem).scores
        propagate_impossible_steps(scores, problem.data.offsets, range(problem.data.n_sequences))
        return scores

    def find_most_likely_states(self, problem: Problem) -> Integers:
        """Return the model state with the highest posterior at each step."""
        return np.asarray(self.compute_posteriors(problem)[1].argmax(axis=1))

    def sum_path_densities(self, problem: Problem, path: Integers) -> float:
        """Return the weighted sum of the log densities along `path`."""
        data = problem.data
        densities = self.compute_log_densities(problem)[np.arange(data.n_steps), path]
        if (weights := data.step_weights) is not None:
            densities = np.where(weights[:, 0] > 0, densities, 0) * weights[:, 0]
        return float(densities.sum())

    def accumulate_path[S: Statistics](
        self, problem: Problem, path: Integers, accumulator: Accumulator[S]
    ) -> S:
        """Return the statistics of the observations, given that `path` has their states."""
        gamma, weights = np.eye(problem.chain.n_model_states)[path], problem.data.step_weights
        gamma = gamma if weights is None else gamma * weights
        return accumulator.accumulate_step_statistics(None, problem.data.values, gamma)

    def create_step_filter(self, chain: Chain, n_features: int) -> StepFilter | None:
        """Return a low-overhead filter for a constant chain, or None to use `run_filter`."""
        return None

    def create_compiled_em(
        self, problem: Problem, free_edges: Mask, resolutions: Floats
    ) -> CompiledEM | None:
        """Return updates without Python for emissions with a `compiled_update`, if supported."""
        return None

    def estimate_step_cost_ns(self, chain: Chain, emissions: Emissions) -> float:
        """Return the approximate time per step of a long forward pass, to budget a search."""
        return 1e4


def propagate_impossible_steps(scores: Floats, offsets: Integers, sequences: Iterable[int]) -> None:
    """In each of these `sequences`, set the scores to -inf from the first that is -inf."""
    for s in sequences:
        sequence_scores = scores[offsets[s] : offsets[s + 1]]
        sequence_scores[np.logical_or.accumulate(sequence_scores == -np.inf)] = -np.inf


def check_cell_count(argument: str, count: int, noun: str, n_steps: int) -> None:
    """Raise `InputError` if `count` values at each step exceed `MAX_CELLS`."""
    if count * n_steps > MAX_CELLS:
        raise InputError(
            f"{count:,} {noun} at each of {n_steps:,} steps are more than the limit of "
            f"{MAX_CELLS:,} in all.",
            argument=argument,
        )
