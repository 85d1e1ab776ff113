"""Operations on (row, column, lane) blocks outside the kernels."""

from collections.abc import Callable

import numpy as np

from kakure.core.types import Floats
from kakure.emissions.numeric import Moments
from kakure.kernels.memory import Shapes, acquire_workspace
from kakure.kernels.runtime.program import CallBuilder
from kakure.kernels.simd.vector import LANE_COUNT


def _get_block_shapes(n_rows: int, n_columns: int) -> Shapes:
    return [(n_rows, n_columns, LANE_COUNT)]


class ScratchBlock:
    """A context manager for a temporary block, in memory from the workspace pool."""

    def __init__(self, n_rows: int, n_columns: int) -> None:
        self._workspace = acquire_workspace()
        (self.block,) = self._workspace.get_arrays(_get_block_shapes, n_rows, n_columns)

    def __enter__(self) -> Floats:
        return self.block

    def __exit__(self, *_: object) -> None:
        self._workspace.release()


def add_transform(
    builder: CallBuilder,
    kernel: Callable[[Floats, Floats], None],
    x: Floats,
    columns_per_feature: int = 1,
) -> Floats:
    """Return a `transforms` kernel's result. It writes `columns_per_feature` for each feature."""
    block = builder.allocate_block(x, columns_per_feature * x.shape[1])
    builder.add_call(kernel, x, block)
    return block


def smooth_posteriors(x: Floats, gamma: Floats, n_states: int) -> Floats:
    """Return posteriors in which every state has enough weight for an initial estimate.

    A state with a total weight below 1.5 in any feature gets 1 more, divided evenly over the steps.
    """
    moments = Moments.from_block(x, gamma, n_states, includes_scatter=False)
    has_low_weight = moments.weights.min(axis=1) < 1.5
    if not has_low_weight.any():
        return gamma
    step_weights = gamma[:, :n_states].sum(axis=1, keepdims=True)  # 0 for padding.
    smoothing = has_low_weight[:, None] * step_weights / max(step_weights.sum(), 1e-300)
    return np.asarray(gamma[:, :n_states] + smoothing)
