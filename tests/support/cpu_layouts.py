"""Plan configurations that send small inputs through the code paths of large ones."""

from contextlib import contextmanager
from dataclasses import replace

from kakure.backends.cpu.backend import CpuBackend
from kakure.backends.cpu.plan import PlanConfig, SimdLayout
from kakure.backends.selection import use_backend
from kakure.kernels.simd.vector import SumProduct

STATE_PARALLEL = PlanConfig(SimdLayout.STATE_PARALLEL)
_ONE_BLOCK = PlanConfig(SimdLayout.TIME_PARALLEL, min_chunk_length=2)
_MANY_BLOCKS = replace(
    _ONE_BLOCK,
    max_single_block_floats=0,
    min_shard_cost_ns=100,
    min_mixing_times=1,
    max_shards=4,
    target_block_floats=1,
)
_RECOMPUTED = replace(_MANY_BLOCKS, max_cached_floats=0)
LAYOUT_CONFIGS = frozendict(
    {
        "default": PlanConfig(),
        "time-parallel": _MANY_BLOCKS,
        "time-parallel, one block": _ONE_BLOCK,
        "time-parallel, speculative": replace(
            _MANY_BLOCKS, min_block_length=1, min_speculative_floats=0
        ),
        "time-parallel, recomputed": _RECOMPUTED,
        "state-parallel, recomputed": replace(
            _RECOMPUTED, layout=SimdLayout.STATE_PARALLEL, min_block_length=2
        ),
    }
)


@contextmanager
def use_cpu_backend(config, forces_log_space=False):
    """Select the CPU back end, and yield a list of the (plan, semiring) of each attempt.

    On exit, assert that the attempts had the requested layout and semiring.
    """
    attempts = []
    backend = CpuBackend(
        config, forces_log_space=forces_log_space, on_attempt=lambda *run: attempts.append(run)
    )
    with use_backend(backend):
        yield attempts
    is_time_parallel = [plan.is_time_parallel for plan, _ in attempts]
    if config.layout is SimdLayout.TIME_PARALLEL:
        assert all(is_time_parallel[:1])  # A later attempt may be a fallback.
    if config.layout is SimdLayout.STATE_PARALLEL:
        assert not any(is_time_parallel)
    if config.max_cached_floats == 0:
        assert not any(plan.n_cached_blocks for plan, _ in attempts)
    if forces_log_space:
        assert attempts
        assert SumProduct not in [semiring for _, semiring in attempts]
