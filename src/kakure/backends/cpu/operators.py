"""A chain's transitions, packed for the kernels."""

import math
from typing import cast

import numpy as np

from kakure.core.types import Floats
from kakure.kernels.memory import allocate_aligned
from kakure.kernels.recursions.transition_operator import (
    MAX_REMAINDER_STATES,
    TILE_SIZE,
    PackedOperator,
    StateParallel,
    TimeParallel,
)
from kakure.kernels.runtime.calls import Constant
from kakure.kernels.simd.vector import LANE_COUNT, LogSumExp, MaxPlus, Semiring, SumProduct
from kakure.transitions import Chain
from kakure.transitions.graph import Graph, Tiles

MIN_REMAINDER_STATES = 64  # With fewer, finding negligible terms costs more than it saves.
_ROUNDING_ERROR = 2.0**-56


def get_tiles(graph: Graph, is_time_parallel: bool, reverse: bool = False) -> Tiles:
    return graph.get_tiles(TILE_SIZE if is_time_parallel else LANE_COUNT, reverse)


def pack_operator(
    semiring: Semiring, is_time_parallel: bool, tiles: Tiles, weights: Floats, n_states: int = 0
) -> PackedOperator:
    layout = TimeParallel if is_time_parallel else StateParallel
    # A complete graph of one tile has every state as a source, in order.
    is_small = is_time_parallel and len(tiles.starts) == 2 and len(tiles.sources) == n_states
    size = Constant(n_states if is_small and semiring is not LogSumExp else 0)
    return semiring(0), layout(0), tiles.starts, tiles.sources, weights, (), size


def get_constant_operator(
    chain: Chain,
    semiring: Semiring,
    is_time_parallel: bool,
    reverse: bool = False,
    may_split: bool = True,
) -> PackedOperator:
    """Return the matrix of `chain.probabilities`, or its transpose."""
    may_split = may_split and MIN_REMAINDER_STATES <= chain.n_states <= MAX_REMAINDER_STATES
    key = semiring, is_time_parallel, reverse, may_split
    if (operator := chain.backend_cache.get(key)) is None:
        values = chain.probabilities if semiring is SumProduct else chain.log_probabilities
        tiles = get_tiles(chain.graph, is_time_parallel, reverse)
        weights = allocate_aligned(tiles.edge_indices.shape)
        values.take(tiles.edge_indices, out=weights, mode="clip")  # "raise" would copy `out`.
        operator = pack_operator(semiring, is_time_parallel, tiles, weights, chain.n_states)
        if may_split and len(tiles.sources) == chain.n_states * (len(tiles.starts) - 1):
            operator = (
                _split_operator(chain, semiring, is_time_parallel, tiles, weights) or operator
            )
        chain.backend_cache[key] = operator
    return cast(PackedOperator, operator)


def _split_operator(
    chain: Chain, semiring: Semiring, is_time_parallel: bool, tiles: Tiles, weights: Floats
) -> PackedOperator | None:
    """Move the entries with only small weights to a `Remainder`, if that is likely to be faster."""
    n, is_linear = chain.n_states, semiring is SumProduct
    # A maximum ignores any smaller term, and a sum only one that is below its rounding error.
    margin, cutoff = (1 - 1e-9, 1e-7) if semiring is MaxPlus else (_ROUNDING_ERROR / n, 1e-20)
    entry_maxima = np.maximum.reduce(list(weights.T))
    entry_maxima = entry_maxima if is_linear else np.exp(entry_maxima)
    is_large = entry_maxima > cutoff
    if 2 * np.count_nonzero(is_large) > len(is_large):
        if is_time_parallel or chain.underflow_threshold is not None:
            return None
        is_large[:] = False  # Few sources may still be significant at each step.
    entry_maxima[is_large] = 0
    # `exp` can round a tiny weight down.
    tile_maxima = np.maximum(entry_maxima.reshape(-1, n).max(axis=1), 1e-300)
    tile_bounds = tile_maxima / (margin if semiring is MaxPlus else _ROUNDING_ERROR)
    source_bound = margin * chain.min_probability / tile_maxima.max()
    source_bound = source_bound if source_bound > 1e-290 else 0.0
    if not is_linear:
        tile_bounds = np.log(tile_bounds)
        source_bound = math.log(source_bound) if source_bound else -math.inf
    starts = np.append(0, is_large.reshape(-1, n).sum(axis=1).cumsum()).astype(np.uint32)
    large_tiles = Tiles(starts, tiles.sources[is_large], tiles.edge_indices)
    large_weights = allocate_aligned((int(starts[-1]), weights.shape[1]))
    large_weights[:] = weights[is_large]
    weights[is_large] = 0 if is_linear else -np.inf
    operator = pack_operator(semiring, is_time_parallel, large_tiles, large_weights)
    return *operator[:5], (weights, tile_bounds, float(source_bound)), operator[6]
