"""Block calls for a full-covariance Gaussian, which Gaussian regressions use too."""

from functools import partial

import numpy as np

from kakure.core.types import Floats
from kakure.emissions.families import conditioning
from kakure.emissions.numeric import Moments
from kakure.emissions.parametric import pad_count
from kakure.kernels.emissions.densities import compute_full_gaussian_densities
from kakure.kernels.emissions.statistics import accumulate_scatter_matrices
from kakure.kernels.runtime.program import IMMEDIATE, CallBuilder

_SCATTER_BATCH_ROWS = 25


def add_joint_density_calls(
    builder: CallBuilder, x: Floats, means: Floats, precision_factors: Floats,
    log_normalizers: Floats, out: Floats,
) -> None:  # fmt: skip
    """Fill the block `out` with log densities, marginalizing missing features."""
    scratch, has_missing = builder.allocate_scratch(*x.shape[1:]), builder.allocate_scratch(1)
    tables = means, precision_factors, log_normalizers
    builder.add_call(compute_full_gaussian_densities, x, *tables, scratch, out, has_missing)
    builder.add_callback(
        conditioning.compute_marginal_log_densities, x, *tables, out, condition=has_missing
    )


def _add_complete_moment_calls(
    builder: CallBuilder, x: Floats, gamma: Floats, n_states: int
) -> tuple[Moments, Floats]:
    width = pad_count(x.shape[1])
    moments, has_missing = Moments.add_block_calls(builder, x, gamma, n_states, width)
    scratch = builder.allocate_scratch(width, _SCATTER_BATCH_ROWS, x.shape[2])
    builder.add_call(accumulate_scatter_matrices, x, gamma, moments.means, scratch, moments.scatter)
    return moments, has_missing


def _impute_moments(
    n_inputs: int, x: Floats, gamma: Floats, means: Floats, precision_factors: Floats, *out: Floats
) -> None:
    """Overwrite the arrays `out` of a block's moments with their expected values."""
    if n_inputs:  # A regression's step without a response has no weight, and may lack inputs.
        is_missing_step = np.isnan(x[:, n_inputs:]).all(axis=1, keepdims=True)
        x, gamma = np.where(is_missing_step, 0, x), np.where(is_missing_step, 0, gamma)
    incomplete = None
    if np.isnan(x).any():
        incomplete, x, gamma = conditioning.split_incomplete_steps(
            x, gamma, means, precision_factors
        )
    moments = _add_complete_moment_calls(IMMEDIATE, x, gamma, len(means))[0].add_to(incomplete)
    for array, values in zip(out, vars(moments).values(), strict=True):
        array[:] = values


def add_joint_moment_calls(
    builder: CallBuilder, x: Floats, gamma: Floats, means: Floats, precision_factors: Floats,
    n_inputs: int = 0,
) -> Moments:  # fmt: skip
    """Return moments with the scatter's lower triangle. The model imputes missing values."""
    moments, has_missing = _add_complete_moment_calls(builder, x, gamma, means.shape[0])
    builder.add_callback(
        partial(_impute_moments, n_inputs), x, gamma, means, precision_factors,
        *vars(moments).values(), condition=has_missing,
    )  # fmt: skip
    return moments.add_total_calls(builder)
