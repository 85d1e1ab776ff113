"""How the steps are divided among threads, SIMD lanes and blocks.

The sequences are concatenated. The time-parallel layout splits the steps into equal chunks, one per
lane of each shard, regardless of sequence boundaries. In the state-parallel layout, each shard is
one chunk of complete sequences. A plan depends on the model and the data, never on the thread
count.
"""

import math
from dataclasses import dataclass
from enum import Enum, auto
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from kakure.backends.protocol import Problem
from kakure.core.types import Array, Integers
from kakure.data.sequences import Sequences
from kakure.emissions import Densities
from kakure.kernels.runtime.program import Program
from kakure.kernels.runtime.worker import PLAN
from kakure.kernels.simd.vector import LANE_COUNT
from kakure.transitions import Chain

_BACKWARD_COST_FACTOR = 3  # Both passes and a reduction, relative to the forward pass.
_MERGE_COST_NS = 20  # For each entry of a shard's totals, with a margin.
_POLL_INTERVAL_NS = 1e7
_MAX_CHECKPOINT_FLOATS = 2**22
_MIN_SHARED_SHARDS = 16  # More shards than this must each have ten times the minimum cost.


class SimdLayout(Enum):
    TIME_PARALLEL = auto()
    STATE_PARALLEL = auto()


@dataclass(frozen=True, eq=False)
class PlanConfig:
    """The limits that select a plan. They change no result beyond rounding."""

    layout: SimdLayout | None = None  # The layout to try first. None chooses the faster one.
    max_shards: int = 128
    min_chunk_length: int = 24
    min_mixing_times: float = 10  # In each chunk, if there are more than two shards.
    min_block_length: int = 24
    min_blocks_per_chunk: int = 16  # Boundaries are corrected one block at a time.
    # Sizes of one array over the states.
    target_block_floats: int = 2**13
    max_single_block_floats: int = 2**14  # Applies if one block then holds all the data.
    max_ring_floats: int = 2**19  # For a thread's speculative window.
    min_speculative_floats: int = 2**18  # Less data stay in the CPU cache anyway.
    max_cached_floats: int = 2**23  # Over all the cached blocks.
    callback_size_factor: int = 8  # Larger blocks amortize calls into Python.
    # Approximate costs.
    min_shard_cost_ns: float = 600_000
    min_time_parallel_gain_ns: float = 2000


class Plan(NamedTuple):
    is_time_parallel: bool
    shard_offsets: Integers
    """Each shard's first step, and the number of steps."""
    block_length: int
    n_blocks: int  # In the longest shard.
    n_cached_blocks: int  # The most that a shard keeps for the backward pass.
    is_speculative: bool  # Whether to run the backward pass early instead, if the chain mixes.
    n_shards: int
    stage_options: tuple[bool, bool]  # The arguments of `Program.pack_stages`.
    arrays: tuple[Array, ...]  # The plan as `run_sweep` reads it.


class StepCosts(NamedTuple):
    """Nanoseconds for one step of the forward pass, in each layout."""

    time_parallel: float
    state_parallel: float
    recursion: float  # The part of `time_parallel` that is not for the densities.

    @classmethod
    def from_model(cls, chain: Chain, emissions: Densities) -> StepCosts:
        return chain.get_cached(cls, emissions, lambda: cls._estimate_costs(chain, emissions))

    @classmethod
    def _estimate_costs(cls, chain: Chain, emissions: Densities) -> StepCosts:
        n_states, n_transitions = chain.n_states, chain.graph.n_transitions
        common_cost = 0.5 * n_states + 1.5 * emissions.step_cost_ns
        common_cost += 2.0 * chain.graph.n_columns if chain.is_time_varying else 0
        recursion = 0.8 + 0.3 * n_states + 0.045 * n_transitions
        state_parallel = 25 + common_cost + 0.8 * n_states + 0.08 * n_transitions
        return cls(common_cost + recursion, state_parallel, recursion)


def prefers_time_parallel(problem: Problem, config: PlanConfig) -> bool:
    """Return whether that layout is faster, assuming that the chain mixes quickly."""
    if config.layout is not None:
        return config.layout is SimdLayout.TIME_PARALLEL
    chain, emissions, data = problem
    if (n_steps := len(data.values)) < config.min_chunk_length * LANE_COUNT:
        return False
    costs = StepCosts.from_model(chain, emissions)
    if n_steps * (costs.state_parallel - costs.time_parallel) < config.min_time_parallel_gain_ns:
        return False
    # A sparse chain needs many steps just to reach one state from another.
    is_sparse = 16 * chain.graph.n_transitions < chain.n_states**2
    return not is_sparse or n_steps >= min(
        4 * LANE_COUNT * chain.n_states, 8 * int(data.lengths.max())
    )


def _estimate_mixing_rows(chain: Chain, data: Sequences) -> int:
    """Return a rough guess of the steps after which a chunk forgets its input message."""
    exit_probability = chain.min_exit_probability
    n_rows = 15 - 25 * math.log10(exit_probability) if exit_probability > 1e-12 else 2000
    # Rounding to a power of two keeps the plan constant during most of a fit.
    return 1 << round(math.log2(min(n_rows, 1 + data.n_steps / data.n_sequences)))


def has_split_sequences(problem: Problem, config: PlanConfig) -> bool:
    """Return whether a sequence would span several chunks of a time-parallel plan."""
    workload = _describe_workload(problem, True, False, 0)
    n_chunks = LANE_COUNT * _count_time_parallel_shards(workload, config)
    return bool(problem.data.lengths.max() * n_chunks > 3 * workload.n_steps)


def build_plan(
    problem: Problem, is_time_parallel: bool, program: Program, config: PlanConfig
) -> Plan:
    chain, _, data = problem
    n_steps = len(data.values)
    is_short = n_steps < config.min_chunk_length * LANE_COUNT and chain.n_states <= 128
    if is_short and not (is_time_parallel or config.layout):
        return _build_short_plan(n_steps)
    workload = _describe_workload(
        problem, program.has_backward, program.has_callbacks, program.total_size
    )
    if is_time_parallel:
        return _build_time_parallel_plan(workload, config)
    return _build_state_parallel_plan(workload, data.offsets, config)


def _describe_workload(
    problem: Problem, has_backward: bool, has_callbacks: bool, total_size: int
) -> _Workload:
    chain, emissions, data = problem
    (n_steps, n_features), costs = data.values.shape, StepCosts.from_model(chain, emissions)
    width = max(chain.graph.n_columns if chain.is_time_varying else chain.n_states, n_features)
    mixing_rows = _estimate_mixing_rows(chain, data) if n_steps > 1024 else 32
    return _Workload(n_steps, width, costs, has_backward, has_callbacks, total_size, mixing_rows)


class _Workload(NamedTuple):
    n_steps: int
    width: int  # The number of floats per step in a block's widest array.
    costs: StepCosts
    has_backward: bool
    has_callbacks: bool
    total_size: int
    mixing_rows: int

    def get_size_factor(self, config: PlanConfig) -> int:
        return config.callback_size_factor if self.has_callbacks else 1

    @property
    def cost_factor(self) -> int:
        return _BACKWARD_COST_FACTOR if self.has_backward else 1


@lru_cache(PlanConfig.min_chunk_length * LANE_COUNT)
def _build_short_plan(n_steps: int) -> Plan:
    return _pack_plan(np.array([0, n_steps]), 0, n_steps, 0.0)


def _count_affordable_shards(cost: float, total_size: int, config: PlanConfig) -> float:
    """Return the number of shards whose fixed costs are small beside a sweep's `cost`."""
    count = cost / (config.min_shard_cost_ns + _MERGE_COST_NS * total_size)
    count = min(count, max(_MIN_SHARED_SHARDS, count / 10), config.max_shards)
    return max(count, min(2, 8 * cost / config.min_shard_cost_ns))


def _count_time_parallel_shards(workload: _Workload, config: PlanConfig) -> int:
    n_steps, n_shards = workload.n_steps, 1
    cost = n_steps * workload.costs.time_parallel * workload.cost_factor
    max_count = _count_affordable_shards(cost, workload.total_size, config)
    # Each chunk boundary costs some recomputed steps, so further shards need long chunks.
    while 2 * n_shards <= max_count and n_steps >= 2 * n_shards * LANE_COUNT * max(
        config.min_chunk_length, (n_shards > 1) * config.min_mixing_times * workload.mixing_rows
    ):
        n_shards *= 2
    return n_shards


@lru_cache(64)
def _build_time_parallel_plan(workload: _Workload, config: PlanConfig) -> Plan:
    n_steps, width, costs = workload[:3]
    step_cost, factor = costs.time_parallel * workload.cost_factor, workload.get_size_factor(config)
    n_shards = _count_time_parallel_shards(workload, config)
    # The length is odd, so that lanes use different cache sets.
    chunk_length = -(-n_steps // (n_shards * LANE_COUNT)) | 1
    shard_offsets = np.append(np.arange(0, n_steps, chunk_length * LANE_COUNT), n_steps)
    n_shards = len(shard_offsets) - 1
    if n_shards == 1 and n_steps * width <= config.max_single_block_floats * factor:
        # A correction round repeats only the recursion, not the densities.
        max_rounds = costs.state_parallel / costs.recursion
        return _pack_plan(
            shard_offsets, chunk_length, chunk_length, n_steps * step_cost, max_rounds
        )
    row_floats = LANE_COUNT * width
    length = min(
        factor * config.target_block_floats // row_floats,
        chunk_length * min(factor, 4) // config.min_blocks_per_chunk,
    )
    # Checkpoints take a fraction 1 / length of the memory of all the forward probabilities.
    min_length = config.min_block_length // (1 if workload.has_backward else 2)
    length = max(length, min_length, 1, n_steps * width // _MAX_CHECKPOINT_FLOATS)
    n_blocks = max(1, chunk_length // length)
    length = -(-chunk_length // n_blocks)
    block_floats = length * row_floats
    n_cached_blocks = min(n_blocks, config.max_cached_floats // (n_shards * block_floats))
    # Beside many multiplications for each state, memory traffic costs less than speculation.
    is_compute_bound = costs.recursion > 2.5 * width and n_cached_blocks == n_blocks
    n_ring_blocks = 1
    if workload.has_backward and n_steps * width >= config.min_speculative_floats:
        max_blocks = min(n_blocks, config.max_ring_floats // block_floats)
        is_slow = workload.mixing_rows > max(256, max_blocks * length // 4)
        n_ring_blocks = (
            1 if is_compute_bound or is_slow else 1 << max(1, max_blocks.bit_length() - 1)
        )
    max_rounds = costs.state_parallel / costs.time_parallel * (1.5 if n_shards > 1 else 1)
    return _pack_plan(
        shard_offsets, chunk_length, length, n_steps * step_cost, max_rounds, n_cached_blocks,
        n_ring_blocks,
    )  # fmt: skip


def _build_state_parallel_plan(workload: _Workload, offsets: Integers, config: PlanConfig) -> Plan:
    n_steps, width, costs = workload[:3]
    cost = n_steps * costs.state_parallel * workload.cost_factor
    n_shards = int(
        min(len(offsets) - 1, _count_affordable_shards(cost, workload.total_size, config))
    )
    shard_offsets = offsets[:: len(offsets) - 1].copy()
    if n_shards > 1:
        even_offsets = np.linspace(0, n_steps, n_shards + 1)
        shard_offsets = np.unique(offsets[np.searchsorted(offsets, even_offsets)])
    block_floats = workload.get_size_factor(config) * config.target_block_floats
    # A reduction needs many rows, but Ctrl-C waits for a block.
    min_rows = min(config.min_block_length, 1 + int(_POLL_INTERVAL_NS / costs.state_parallel) // 16)
    length = LANE_COUNT * max(min_rows, block_floats // LANE_COUNT // max(LANE_COUNT, width))
    max_length = int((shard_offsets[1:] - shard_offsets[:-1]).max())
    length = min(max(length, n_steps * width // _MAX_CHECKPOINT_FLOATS), max_length)
    n_blocks, block_floats = -(-max_length // length), length * max(LANE_COUNT, width)
    n_cached = config.max_cached_floats // ((len(shard_offsets) - 1) * block_floats)
    # Caching a small fraction of the blocks does not justify the memory.
    n_cached = min(n_cached, n_blocks) * (2 * n_cached >= n_blocks)
    return _pack_plan(shard_offsets, 0, length, cost, 0.0, n_cached)


def _pack_plan(
    shard_offsets: Integers, stride: int, block_length: int, cost: float, max_rounds: float = 0.0,
    n_cached_blocks: int = 0, n_ring_blocks: int = 1,
) -> Plan:  # fmt: skip
    """Return a plan, which is state-parallel if `stride` between chunks is 0.

    With more than `max_rounds` of corrections, another method is faster.
    """
    offsets = shard_offsets.tolist()
    block_counts = [-(-(stride or b - a) // block_length) for a, b in pairwise(offsets)]
    checkpoint_offsets = np.array([0, *accumulate(count + 1 for count in block_counts)])
    n_shards, chunk_count = len(block_counts), LANE_COUNT if stride else 1
    poll_interval = int(_POLL_INTERVAL_NS * sum(block_counts) / (cost + 1))
    sizes = n_shards, chunk_count, stride, offsets[-1], block_length, n_cached_blocks, n_ring_blocks
    return Plan(
        stride > 0, shard_offsets, block_length, max(block_counts), n_cached_blocks,
        n_ring_blocks > 1, n_shards, (n_shards > 1, cost > _POLL_INTERVAL_NS / 10),
        (np.array((*sizes, poll_interval, max_rounds), PLAN), shard_offsets, checkpoint_offsets),
    )  # fmt: skip
