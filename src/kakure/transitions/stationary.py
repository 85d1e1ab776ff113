"""Stationary and limiting distributions of a chain."""

import numpy as np
lazy from scipy import sparse
lazy from scipy.sparse.linalg import splu

from kakure.core.errors import InputError
from kakure.core.types import Floats, Integers
from kakure.transitions.chain import Chain

_MAX_DIRECT_SOLVE_STATES = 1000  # With more, LU factors may fill in, so iteration is tried first.
_MAX_POWER_ITERATIONS = 2000


def compute_limiting_distribution(chain: Chain) -> Floats:
    """Return the stationary distribution or, of several, the one reached from `chain.start`.

    The cost is roughly linear in the number of edges.
    """
    if chain.has_end:
        raise InputError("a chain that ends has no stationary distribution.", argument="model")
    graph, n = chain.graph, chain.n_states
    sources, targets = graph.transition_pairs
    probabilities = chain.probabilities[graph.transition_edges]
    is_exit = (sources != targets) & (probabilities > 0)
    sources, targets, probabilities = sources[is_exit], targets[is_exit], probabilities[is_exit]
    # The embedded jump chain avoids the cancellation in 1 - A[i, i].
    exit_probabilities = np.bincount(sources, probabilities, n)
    incoming = sparse.csr_array(
        (probabilities / exit_probabilities[sources], (targets, sources)), (n, n)
    )
    classes = sparse.csgraph.connected_components(incoming, connection="strong")[1]
    is_transient = np.isin(classes, classes[sources[classes[sources] != classes[targets]]])
    transient, recurrent = np.flatnonzero(is_transient), np.flatnonzero(~is_transient)
    entry_probabilities, classes = chain.probabilities[graph.start_edges], classes[recurrent]
    if len(transient):
        system = sparse.eye_array(len(transient)) - incoming[transient][:, transient]
        entry_probabilities = entry_probabilities + incoming[:, transient] @ _solve_sparse_system(
            system, entry_probabilities[transient]
        )
    exit_probabilities = np.where(exit_probabilities > 0, exit_probabilities, 1)[recurrent]
    times = _compute_visit_counts(incoming[recurrent][:, recurrent], classes) * (
        exit_probabilities.min() / exit_probabilities
    )
    stationary = np.zeros(n)
    stationary[recurrent] = times / np.bincount(classes, times)[classes]
    stationary[recurrent] *= np.bincount(classes, entry_probabilities[recurrent])[classes]
    return np.asarray(stationary.reshape(-1, chain.n_model_states).sum(axis=0) / stationary.sum())


def compute_stationary_distribution(transitions: Floats) -> Floats:
    """Return the stationary distribution of a dense, irreducible matrix, by one linear solve.

    A fit needs it at every update, where the sparse setup would cost more than the E-step.
    """
    uniform = np.full(len(transitions), 1 / len(transitions))
    stationary = np.maximum(np.linalg.solve(_deflate_matrix(transitions, uniform).T, uniform), 0)
    return np.asarray(stationary / stationary.sum())


def compute_stationary_vjp(transitions: Floats, stationary: Floats, gradient: Floats) -> Floats:
    """Return v such that the derivative by transitions[i, j] is stationary[i] * v[j].

    `gradient` is the derivative with respect to `stationary`. With p = stationary, this follows
    from dp = p dA (I - A + 1 p)^-1.
    """
    return np.asarray(np.linalg.solve(_deflate_matrix(transitions, stationary), gradient))


def _deflate_matrix(transitions: Floats, row: Floats) -> Floats:
    """Return I - A + 1 row, which is invertible if the stationary distribution is unique."""
    matrix = -transitions
    np.fill_diagonal(matrix, 0)
    # Summing the exits avoids the cancellation in 1 - A[i, i], and 1e-15 prevents singularity.
    np.fill_diagonal(matrix, 1e-15 - matrix.sum(axis=1))
    return matrix + row


def _compute_visit_counts(incoming: sparse.csr_array, classes: Integers) -> Floats:
    """Return a solution of visits = incoming @ visits that is positive in each closed class."""
    n = len(classes)
    visits = np.ones(n)
    for _ in range(_MAX_POWER_ITERATIONS if n > _MAX_DIRECT_SOLVE_STATES else 0):
        next_visits = incoming @ visits
        if (abs(next_visits - visits) <= 1e-14 * visits).all():
            return visits
        visits = (visits + next_visits) / 2  # Averaging makes a periodic chain converge.
    # One equation of each class is redundant, so it can also fix the class's sum.
    _, first_states, class_indices = np.unique(classes, return_index=True, return_inverse=True)
    sums = sparse.csr_array((np.ones(n), (first_states[class_indices], np.arange(n))), (n, n))
    return _solve_sparse_system(
        sparse.eye_array(n) - incoming + sums,
        np.where(np.isin(np.arange(n), first_states), 1.0, 0.0),
    )


def _solve_sparse_system(system: sparse.sparray, right_side: Floats) -> Floats:
    # After transposing, a class's sum is a dense column, which the LU ordering puts last.
    return np.asarray(splu(system.T.tocsc()).solve(right_side, "T").clip(0))
