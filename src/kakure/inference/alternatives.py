"""Alternatives to the Viterbi path: the k best paths, and posterior samples."""

import numpy as np

from kakure.backends.protocol import Problem, check_cell_count
from kakure.backends.selection import get_backend
from kakure.core.types import Integers


def sample_paths(problem: Problem, n: int, rng: np.random.Generator) -> Integers:
    """Sample (n, steps) paths from the posterior by forward filtering, backward sampling."""
    check_cell_count("n", n, "paths", problem.data.n_steps)
    return get_backend().sample_paths(problem.bind_gap_transitions(), n, rng)


def find_k_best_paths(problem: Problem, n: int) -> list[tuple[Integers, float]]:
    """Return up to n most likely possible paths, with their joint log probabilities."""
    chain, _, data = problem
    n = min(n, chain.n_model_states ** min(data.n_steps, 64))
    # A short path still has a fixed overhead.
    check_cell_count("n", n, "paths", max(data.n_steps, 512))
    return get_backend().find_k_best_paths(problem.bind_gap_transitions(uses_max_plus=True), n)
