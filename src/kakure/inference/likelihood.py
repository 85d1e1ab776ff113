"""Queries that need at most the forward pass."""

import numpy as np

from kakure.backends.protocol import Problem
from kakure.backends.selection import get_backend
from kakure.core.types import Floats, Integers
from kakure.data.sequences import Sequences


def compute_log_likelihoods(problem: Problem) -> Floats:
    """Return log P(sequence) for each sequence."""
    return get_backend().compute_log_likelihoods(problem.bind_gap_transitions())


def compute_predictive_log_likelihoods(problem: Problem) -> Floats:
    """Return log P(observation | earlier ones), which is -inf from an impossible step on."""
    scores = get_backend().compute_step_scores(problem.bind_gap_transitions())
    return merge_absent_scores(scores, problem.data)


def merge_absent_scores(scores: Floats, data: Sequences) -> Floats:
    """Add to each row's score those of the absent steps before it, which an `end` makes nonzero."""
    if (is_present := data.is_present) is not None:
        scores[is_present] = np.add.reduceat(scores, np.append(True, is_present[:-1]).nonzero()[0])
    return scores


def compute_filtered_probabilities(problem: Problem) -> Floats:
    """Return P(state at t | observations up to t), with shape (steps, states)."""
    return get_backend().compute_filtered_probabilities(problem.bind_gap_transitions())


def compute_log_densities(problem: Problem) -> Floats:
    """Return log P(observation | state), with shape (steps, expanded states)."""
    chain, densities = problem.chain, get_backend().compute_log_densities(problem)
    if not chain.is_expanded:
        return densities
    return np.tile(densities, chain.n_states // chain.n_model_states)


def compute_joint_log_probability(problem: Problem, path: Integers) -> float:
    """Return log P(path, observations), summed over the sequences."""
    chain, _, data = problem
    if chain.is_time_varying or data.has_long_gaps_or_missing_lags:
        return data.compute_weighted_sum(compute_log_likelihoods(problem.constrain_to_path(path)))
    densities = get_backend().sum_path_densities(problem, path)
    return chain.compute_path_log_probability(path, data.offsets, data.weights) + densities
