"""Viterbi and posterior decoding."""

import numpy as np

from kakure.backends.protocol import Problem
from kakure.backends.selection import get_backend
from kakure.core.types import Integers
from kakure.data.sequences import Sequences, to_kernel_array
from kakure.emissions import LogLikelihoods
from kakure.inference.smoothing import compute_posteriors


def run_viterbi(problem: Problem) -> tuple[Integers, float]:
    """Return the most likely path, and its joint log probability."""
    return get_backend().run_viterbi(problem.bind_gap_transitions(uses_max_plus=True))


def find_posterior_path(problem: Problem, is_legal: bool) -> Integers:
    """Maximize the expected number of correct states, over possible paths if `is_legal`."""
    if not is_legal:
        return get_backend().find_most_likely_states(problem.bind_gap_transitions())
    gamma = compute_posteriors(problem)
    # Viterbi maximizes any sum: here, of posteriors, with every possible transition scoring 0.
    gamma[gamma == 0] = -np.inf
    rewards = LogLikelihoods(problem.chain.n_model_states)
    original = problem.data
    data = Sequences(
        to_kernel_array(gamma, np.float64),
        original.offsets,
        transition_inputs=original.transition_inputs,
        transition_powers=original.transition_powers,
    )
    return run_viterbi(Problem(problem.chain.build_support_chain(), rewards, data))[0]
