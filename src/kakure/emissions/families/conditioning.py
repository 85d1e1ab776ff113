"""Densities and moments of a full-covariance Gaussian at steps with missing features."""

from collections.abc import Iterator

import numpy as np

from kakure.core.types import Floats, Integers
from kakure.emissions.numeric import Moments
from kakure.kernels.emissions import conditioning, missing_values
from kakure.kernels.emissions.conditioning import ConditioningBuffers, GaussianParameters
from kakure.kernels.memory import allocate_aligned
from kakure.kernels.simd.blocks import convert_to_block
from kakure.kernels.simd.vector import LANE_COUNT


def compute_marginal_log_densities(
    x: Floats, means: Floats, precision_factors: Floats, log_normalizers: Floats, out: Floats
) -> None:
    """Overwrite the entries of block `out` for the steps that have missing features."""
    steps, buffers = _find_incomplete_steps(x), _allocate_buffers(x.shape[1])
    for states, parameters in _iterate_state_batches(means, precision_factors):
        conditioning.compute_marginal_densities(
            x,
            steps,
            parameters,
            _convert_to_lanes(log_normalizers[states, -1:]),
            states.start,
            buffers,
            out,
        )


def split_incomplete_steps(
    x: Floats, gamma: Floats, means: Floats, precision_factors: Floats
) -> tuple[Moments, Floats, Floats]:
    """Return the expected moments of the incomplete steps, and `x` and `gamma` for the others."""
    steps, n_features = _find_incomplete_steps(x), x.shape[1]
    rows, lanes = np.divmod(steps, LANE_COUNT)
    moments = Moments(
        np.zeros(means.shape), np.zeros(means.shape), np.zeros(precision_factors.shape)
    )
    for states, parameters in _iterate_state_batches(means, precision_factors):
        n_states = states.stop - states.start
        posteriors, weight, mean, scatter = (
            np.zeros((*shape, LANE_COUNT))
            for shape in ((len(steps),), (2,), (n_features,), (n_features, n_features))
        )
        posteriors[:, :n_states] = gamma[rows, states, lanes]
        conditioning.compute_expected_moments(
            x, steps, posteriors, parameters, _allocate_buffers(n_features), weight, mean, scatter
        )
        moments.weights[states] = weight[0, :n_states, None]
        moments.means[states] = mean.T[:n_states]
        moments.scatter[states, :, :n_features] = scatter.transpose(2, 0, 1)[:n_states]
    complete_gamma = gamma.copy()
    complete_gamma[rows, :, lanes] = 0
    return moments, np.where(np.isnan(x), 0.0, x), complete_gamma


def _find_incomplete_steps(x: Floats) -> Integers:
    """Return the flat indices of the incomplete steps, grouped by their missing-value pattern."""
    keys = np.zeros((len(x), LANE_COUNT))
    missing_values.hash_missing_patterns(x, keys)
    steps = np.flatnonzero(keys)
    return steps[keys.ravel()[steps].argsort()]


def _allocate_buffers(n_features: int) -> ConditioningBuffers:
    return (
        np.empty(n_features, np.int64),
        allocate_aligned((n_features, n_features, LANE_COUNT)),
        allocate_aligned((n_features, LANE_COUNT)),
        allocate_aligned((n_features, LANE_COUNT)),
    )


def _convert_to_lanes(parameter: Floats) -> Floats:
    """Return `parameter` with its first axis in the lanes. Padding lanes contain 1."""
    lanes = convert_to_block(parameter.reshape(len(parameter), -1), 1.0)
    return lanes.reshape(*parameter.shape[1:], LANE_COUNT)


def _iterate_state_batches(
    means: Floats, precision_factors: Floats
) -> Iterator[tuple[slice, GaussianParameters]]:
    """Yield each slice of up to `LANE_COUNT` states, and its parameters with one state per lane."""
    for start in range(0, len(means), LANE_COUNT):
        states = slice(start, min(start + LANE_COUNT, len(means)))
        half_precisions = np.einsum(
            "kdr,ker->kde", precision_factors[states], precision_factors[states]
        )
        yield (
            states,
            (
                _convert_to_lanes(means[states]),
                _convert_to_lanes(half_precisions),
                _convert_to_lanes(precision_factors[states]),
            ),
        )
