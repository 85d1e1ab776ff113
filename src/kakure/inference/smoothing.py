"""Forward-backward: posteriors, and the expected counts that Baum-Welch needs."""

from kakure.backends.protocol import Accumulator, ExpectedStatistics, Problem
from kakure.backends.selection import get_backend
from kakure.core.types import Floats, Integers
from kakure.parameters.statistics import Statistics


def compute_posteriors(problem: Problem, destination: Floats | None = None) -> Floats:
    """Return P(state at t | sequence) as (steps, states), in `destination` if its shape fits."""
    return get_backend().compute_posteriors(problem.bind_gap_transitions(), destination)[1]


def compute_likelihood_and_posteriors(problem: Problem) -> tuple[float, Floats]:
    """Return the log-likelihood and the result of `compute_posteriors`, from the same passes."""
    return get_backend().compute_posteriors(problem.bind_gap_transitions())


def compute_expected_statistics[S: Statistics = Statistics](
    problem: Problem, accumulator: Accumulator[S] | None = None, is_for_update: bool = True
) -> ExpectedStatistics[S]:
    """Run the E-step, with the statistics of the observations unless `accumulator` is None.

    `is_for_update` is as in `TransitionModel.reduce_statistics`.
    """
    chain, _, data = problem = problem.bind_gap_transitions()
    total = get_backend().compute_statistics(problem, accumulator)
    if not chain.is_time_varying:
        return total
    reduced = chain.model.reduce_statistics(total.counts, total.transitions, is_for_update)
    total.counts, total.transitions = reduced.counts, reduced.statistics
    if reduced.are_counts_approximate:
        total.approximate_fields |= {"counts"}
    if accumulator and reduced.pair_counts is not None and data.missing_lags is not None:
        assert total.emissions is not None
        total.emissions = accumulator.accumulate_missing_lag_statistics(
            total.emissions, data.missing_lags, reduced.pair_counts
        )
        total.approximate_fields |= {"emissions"}
    return total


def compute_path_statistics[S: Statistics = Statistics](
    problem: Problem, path: Integers, score: float, accumulator: Accumulator[S] | None = None
) -> ExpectedStatistics[S]:
    """Return the statistics for a known `path`, whose joint log probability is `score`."""
    chain, _, data = problem
    if chain.is_time_varying or data.has_long_gaps_or_missing_lags:
        return compute_expected_statistics(problem.constrain_to_path(path), accumulator)
    emissions = get_backend().accumulate_path(problem, path, accumulator) if accumulator else None
    counts = chain.count_transitions(path, data.offsets, data.weights)
    return ExpectedStatistics(score, counts, emissions)
