"""Conversion of the final state of an optimizer or a search to a `Fit`."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from kakure.core import validation
from kakure.core.types import Floats
from kakure.data.sequences import Sequences
from kakure.emissions import Emissions
from kakure.fitting.optimizers.protocol import Optimizer
from kakure.fitting.result import Fit, Optimum
from kakure.fitting.search.driver import OptimumSearch
from kakure.model import learned_zeros
from kakure.model.hmm import HMM, permute_states, replace_parameters

_CHUNK_SIZE = 2**20
_MAX_REPORTED_OPTIMA = 5


def build_fit(optimizer: Optimizer, metadata: HMM) -> Fit:
    """Return the optimizer's result, with the state names and input schema of `metadata`."""
    objective, iterate = optimizer.objective, optimizer.iterate
    (chain, emissions), objective_value = iterate.parameters, iterate.objective_value
    # Ctrl-C may arrive between storing an iterate and appending its objective value.
    history = optimizer.history + [objective_value] * (optimizer.history[-1] != objective_value)
    counts = objective.data.map_reduce(_count_observations, emissions)
    n_missing, weight, step_count = counts.tolist()
    zeros = learned_zeros.find_learned_zeros(objective.template, chain, emissions)
    # Per-step matrices replaced the model's transitions, whose learned zeros are unchanged.
    if chain.model_chain is not chain and "transitions" in metadata.learned_zeros:
        unused = {"transitions": metadata.learned_zeros["transitions"]}
        zeros = frozendict({**zeros, **unused})
    model = replace_parameters(metadata, chain, emissions, zeros)
    is_homogeneous_first_order = chain.order == 1 and not chain.is_time_varying
    return Fit(
        model,
        objective.compute_log_likelihood(chain, emissions)
        if objective.uses_viterbi_training
        else iterate.log_likelihood,
        validation.freeze_array(np.array(history)),
        optimizer.stop_reason,
        objective.n_parameters,
        int(weight) if objective.data.weights is None else weight,
        objective.data.n_sequences,
        validation.freeze_array(iterate.occupancy),
        objective.find_collapsed_states(iterate),
        int(n_missing),
        objective.find_separated_states(iterate),
        objective.data.n_weighted_steps / objective.data.n_steps,
        objective,
        _length=int(step_count),
        _mean_chain=None
        if is_homogeneous_first_order
        else chain.build_mean_chain(iterate.statistics.counts),
    )


def build_search_fit(search: OptimumSearch, metadata: HMM) -> Fit:
    """Return the best fit and the other optima, with the names and schema of `metadata`."""
    local_optima = search.optima.select_diverse_optima(_MAX_REPORTED_OPTIMA)
    fits = [_build_sorted_fit(optimum.optimizer, metadata) for optimum in local_optima]
    optima = tuple(
        Optimum(
            fit.model,
            fit.log_likelihood,
            optimum.n_starts,
            optimum.is_degenerate,
            fit._mean_chain,
        )
        for fit, optimum in zip(fits, local_optima, strict=True)
    )
    return replace(fits[0], optima=optima, n_starts=search.n_starts)


def _build_sorted_fit(optimizer: Optimizer, metadata: HMM) -> Fit:
    """Return the fit with its states sorted by `state_sort_keys`, where they are exchangeable.

    Ties are broken by the parameters, so that the order does not depend on the seed.
    """
    objective, (chain, emissions) = optimizer.objective, optimizer.iterate.parameters
    tables = [values.reshape(len(values), -1) for values in emissions.parameters.values()]
    sort_keys, order = emissions.state_sort_keys, np.arange(chain.n_states)
    has_ties = len(np.unique(sort_keys)) < len(sort_keys)
    keys = np.column_stack([sort_keys, *tables * has_ties]).T[::-1]
    ranks, groups = np.lexsort(keys).argsort(), objective.find_exchangeable_states(chain)
    for group in groups:
        order[group] = sorted(group, key=ranks.__getitem__)
    if (
        all(len(group) == 1 for group in groups)
        and ranks[0] > ranks[-1]
        and objective.is_reversal_symmetric(chain)
    ):
        order = order[::-1]
    return _reorder_states(build_fit(optimizer, metadata), order)


def _reorder_states(fit: Fit, order: NDArray[np.intp]) -> Fit:
    """Return the fit with state `order[i]` at index i. The state names are not permuted."""
    if (order == np.arange(len(order))).all():
        return fit
    model, new_indices = fit.model, order.argsort().tolist()
    return replace(
        fit,
        model=permute_states(model, order),
        _mean_chain=fit._mean_chain and fit._mean_chain.reorder_states(order),
        occupancy=validation.freeze_array(fit.occupancy[order]),
        collapsed_states=tuple(sorted(new_indices[state] for state in fit.collapsed_states)),
        separated_states=tuple(sorted(new_indices[state] for state in fit.separated_states)),
    )


def _count_observations(data: Sequences, emissions: Emissions) -> Floats:
    """Return the number of missing values, the weight of the scored steps, and the step count.

    The step count includes missing and absent steps, but not those that lags condition on.
    """
    n_missing, weight, n_skipped = -data.n_conditioned, data.n_weighted_steps, 0
    for start in range(0, data.n_steps, _CHUNK_SIZE):
        values = data.values[start : start + _CHUNK_SIZE]
        if count := emissions.count_missing(values):
            steps = start + np.flatnonzero(emissions.get_missing_mask(values).all(axis=1))
            n_missing += count
            weight -= len(steps) if data.step_weights is None else data.step_weights[steps].sum()
    if data.transition_powers is not None:
        n_skipped = int(data.transition_powers.sum()) - data.n_steps
    lags = emissions.lags
    n_conditioned = np.minimum(data.lengths, lags).sum() if lags else 0
    n_missing += n_skipped * emissions.n_features
    return np.array([n_missing, weight, data.n_steps + n_skipped - n_conditioned], np.float64)
