"""Pseudo-residuals: the normal quantile of each observation in its one-step forecast."""

from collections.abc import Callable
from dataclasses import replace
from typing import Unpack

import numpy as np
from numpy.typing import ArrayLike, NDArray
lazy from scipy.special import ndtri

from kakure.backends.protocol import Problem
from kakure.core import validation
from kakure.core.threads import map_parallel
from kakure.core.types import Array, Floats, Observations
from kakure.data.inputs import InputOptions
from kakure.data.sequences import StateMask
from kakure.emissions import Binomial, Emissions, NegativeBinomial, Poisson
from kakure.fitting import Fit
from kakure.inference import likelihood
from kakure.model.hmm import HMM
from kakure.reporting.view import ReportContext

_BATCH_FLOATS = 2**18
_MAX_TABLE_FLOATS = 2**23
_MIN_TAIL_PROBABILITY = 2.0**-53  # The spacing of float64 values just below 1.


def residuals(
    model: HMM | Fit,
    x: Observations,
    lengths: ArrayLike | None = None,
    *,
    seed: int | np.random.Generator = 0,
    **options: Unpack[InputOptions],
) -> Floats:
    """Compute pseudo-residuals: the normal quantiles of P(X <= x | previous steps).

    If the model is correct, the residuals of a feature are independent and standard normal.

    Parameters
    ----------
    model : HMM or Fit
        The model. Its family must have a `cdf`.
    x, lengths, **options
        The observations and their options, as for the methods of `HMM`.
    seed : int or numpy.random.Generator
        For a discrete value, the probability is drawn uniformly from P(X < x) to P(X <= x).

    Returns
    -------
    ndarray of shape (n_steps,) or (n_steps, n_features)
        The residuals in the order of the input rows, with NaN for missing values.
    """
    rng = validation.create_generator(seed, "residuals")
    context = ReportContext(model, x, lengths, options)
    values = context.data.to_row_order(
        compute_residuals(context.problem, np.arange(context.data.n_steps), rng)
    )
    return values[:, 0] if values.shape[1] == 1 else values


def compute_residuals(
    problem: Problem, steps: NDArray[np.intp], rng: np.random.Generator
) -> Floats:
    """Return the residuals at `steps`, of shape (len(steps), n_features), given all past data."""
    chain, emissions, data = problem
    emissions.cdf(data.values[:1])  # Raise early if the family has no CDF.
    filtered = likelihood.compute_filtered_probabilities(_expand_to_first_order(problem))
    missing_lag_cdf = None
    if data.missing_lags is not None and (autoregression := emissions.autoregression):
        missing_lag_cdf = autoregression.compute_missing_lag_cdf(data.missing_lags)
    result = rng.random((len(steps), emissions.n_features))
    floats_per_step = chain.n_states * max(
        emissions.n_features, chain.n_states * chain.is_time_varying
    )
    batch_size = 1 + _BATCH_FLOATS // floats_per_step
    compute_cdf = _tabulate_cdf(emissions, data.values, len(steps))

    def compute_batch(start: int) -> None:
        batch_steps, out = steps[start : start + batch_size], result[start : start + batch_size]
        weights = _predict_states(problem, filtered, batch_steps)
        values = data.values.take(batch_steps, axis=0)
        cdf = np.einsum("tk,tkd->td", weights, compute_cdf(values, False))
        if missing_lag_cdf is not None:
            rows = np.asarray(data.missing_lag_index)[batch_steps, 0]
            is_scored = rows >= 0
            pairs = _predict_pairs(problem, filtered, batch_steps[is_scored])
            cdf[is_scored] = np.einsum("jtk,jtkd->td", pairs, missing_lag_cdf[:, rows[is_scored]])
        if not emissions.is_continuous:
            strict_cdf = np.einsum("tk,tkd->td", weights, compute_cdf(values, True))
            cdf = strict_cdf + (cdf - strict_cdf) * out
        ndtri(cdf.clip(_MIN_TAIL_PROBABILITY, 1 - _MIN_TAIL_PROBABILITY), out=out)

    map_parallel(compute_batch, range(0, len(steps), batch_size))
    return result


def _tabulate_cdf(
    emissions: Emissions, encoded: Array, n_steps: int
) -> Callable[[Array, bool], Floats]:
    """Return `emissions.cdf`, or a table lookup if counts have far fewer values than `n_steps`."""
    if type(emissions) not in (Poisson, NegativeBinomial, Binomial):
        return emissions.cdf
    max_count = float(np.fmax.reduce(encoded, axis=None, initial=0))
    n_features, row_size = emissions.n_features, emissions.n_states * emissions.n_features
    if max_count > min(n_steps / 2, _MAX_TABLE_FLOATS / row_size):
        return emissions.cdf
    counts = np.append(np.arange(-1, max_count + 1), np.nan)
    table = emissions.cdf(counts[:, None].repeat(n_features, axis=1)).mT.reshape(
        -1, emissions.n_states
    )

    def look_up_cdf(values: Array, strict: bool) -> Floats:
        rows = np.where(np.isnan(values), len(counts) - 1, values + (0.0 if strict else 1.0))
        return table.take(rows.astype(np.intp) * n_features + np.arange(n_features), axis=0).mT

    return look_up_cdf


def _expand_to_first_order(problem: Problem) -> Problem:
    """Expose the state pairs of a second-order chain, since the next state depends on both."""
    chain, emissions, data = problem
    if not chain.is_expanded:
        return problem
    model_states = np.arange(chain.n_states) % chain.n_model_states

    def expand_mask(mask: StateMask | None) -> StateMask | None:
        return mask and mask._replace(
            log_table=np.ascontiguousarray(mask.log_table[:, model_states])
        )

    data = replace(
        data, state_mask=expand_mask(data.state_mask), start_weights=expand_mask(data.start_weights)
    )
    return Problem(chain.without_expansion, emissions.reorder_states(model_states), data)


def _predict_states(problem: Problem, filtered: Floats, steps: NDArray[np.intp]) -> Floats:
    """Return P(state at t | steps before t, the sequence continues to t) for t in `steps`."""
    chain, _, data = problem
    weights = _propagate(problem, filtered.take(steps - 1, axis=0), steps)
    weights[np.isin(steps, data.offsets)] = chain.without_expansion.start
    weights = chain.sum_to_model_states(weights)
    if (start_weights := data.start_weights) is not None:
        weights *= np.exp(start_weights.log_table)[start_weights.set_indices[steps, 0]]
    return np.asarray(weights / np.maximum(weights.sum(axis=1, keepdims=True), 1e-300))


def _predict_pairs(problem: Problem, filtered: Floats, steps: NDArray[np.intp]) -> Floats:
    """Return `_predict_states` jointly with the previous state: (previous state, step, state)."""
    chain, previous = problem.chain, filtered.take(steps - 1, axis=0)
    model_states = np.arange(chain.n_states) % chain.n_model_states
    joint = (
        _propagate(problem, previous * (model_states == state), steps)
        for state in range(chain.n_model_states)
    )
    pairs = np.array([chain.sum_to_model_states(weights) for weights in joint])
    return np.asarray(pairs / np.maximum(pairs.sum(axis=(0, 2), keepdims=True), 1e-300))


def _propagate(problem: Problem, previous: Floats, steps: NDArray[np.intp]) -> Floats:
    chain, _, data = problem
    if chain.is_time_varying and data.transition_inputs is not None and len(steps):
        return np.asarray(
            np.einsum("ti,tij->tj", previous, chain.compute_matrices(data.transition_inputs[steps]))
        )
    return np.asarray(previous @ chain.to_csr(chain.probabilities))
