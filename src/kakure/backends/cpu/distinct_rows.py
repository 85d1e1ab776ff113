"""E-steps for data with few distinct rows, such as binary marks or small counts.

Each row becomes a symbol. The family then computes densities and statistics once for each.
"""

from dataclasses import replace
from typing import Any, NamedTuple, cast

import numpy as np

from kakure.backends.protocol import Accumulator, ExpectedStatistics, Problem
from kakure.core.threads import map_parallel
from kakure.core.types import Array, Floats
from kakure.data.sequences import Sequences, to_kernel_array
from kakure.emissions import Densities, Emissions
from kakure.emissions.numeric import is_within_bounds
from kakure.kernels.emissions import densities, row_codes
from kakure.kernels.emissions.missing_values import is_in_support
from kakure.kernels.emissions.statistics import count_symbols
from kakure.kernels.runtime.program import CallBuilder
from kakure.parameters.statistics import Statistics, WeightedSums

MIN_STEPS = 2**15
_MIN_FEATURES = 4  # With fewer, the family's kernels cost little more than a table.
_MAX_CODES, _MAX_ROWS, _MIN_STEPS_PER_ROW = 2**20, 2**13, 32
_CHUNK_SIZE = 2**14


class _TableDensities(Densities):
    n_features = 1

    def __init__(self, table: Floats) -> None:
        self._table = table

    @property
    def log_density_table(self) -> Floats:
        return self._table

    def add_density_calls(self, builder: CallBuilder, x: Floats, out: Floats) -> None:
        builder.add_call(densities.compute_categorical_densities, x, self._table, out)

    def add_statistics_calls(self, builder: CallBuilder, x: Floats, gamma: Floats) -> WeightedSums:
        builder.add_call(
            count_symbols, x, gamma, counts := builder.allocate_sum(*self._table.shape)
        )
        return WeightedSums(counts)


class DistinctRows(NamedTuple):
    rows: Floats  # (distinct rows, features)
    indices: Array  # (steps, 1)

    def build_problem(self, problem: Problem) -> Problem:
        """Return the same problem with one symbol for each step."""
        chain, emissions, data = problem
        table = _TableDensities(emissions.compute_step_log_densities(self.rows))
        return Problem(chain, cast(Emissions, table), data.with_values(self.indices))

    def convert_statistics[S: Statistics](
        self, statistics: ExpectedStatistics[Any], accumulator: Accumulator[S] | None
    ) -> ExpectedStatistics[S]:
        """Convert the statistics of `build_problem` to those of the original."""
        if accumulator is None or (counts := statistics.emissions) is None:
            return statistics
        total = accumulator.accumulate_step_statistics(None, self.rows, counts.sums)
        return replace(statistics, emissions=total)


def find_distinct_rows(problem: Problem) -> DistinctRows | None:
    """Return the distinct rows if a table of them is faster. The data cache the result."""
    data = problem.data
    n_steps, n_features = data.values.shape
    if n_steps < MIN_STEPS or n_features < _MIN_FEATURES or data.missing_lags is not None:
        return None
    values, rows = data.backend_cache.get(DistinctRows, (None, None))
    if values is not data.values:
        data.backend_cache[DistinctRows] = data.values, (rows := _encode_rows(data))
    return cast(DistinctRows | None, rows)


def _encode_rows(data: Sequences) -> DistinctRows | None:
    """Read each row as the digits of a code. With a radix above 2, the last digit is NaN."""
    values, (n_steps, n_features) = data.values, data.values.shape
    radix = int(min(_MAX_CODES, 16 * n_steps) ** (1 / n_features) + 1e-9)
    max_digit, missing_digit = (radix - 2.0, radix - 1.0) if radix > 2 else (1.0, np.nan)
    if radix < 2 or not is_within_bounds(values[:64], 0.0, max_digit, True):
        return None
    codes, is_used = np.empty(n_steps, np.int32), np.zeros(radix**n_features, np.bool_)
    chunks = [slice(start, start + _CHUNK_SIZE) for start in range(0, n_steps, _CHUNK_SIZE)]
    powers = radix ** np.arange(n_features, dtype=np.float64)

    def encode_chunk(chunk: slice) -> bool:
        is_valid = is_in_support(values[chunk].ravel(), 0.0, max_digit, True, False)
        return is_valid and row_codes.compute_codes(
            values[chunk], powers, missing_digit, codes[chunk]
        )

    if not all(map_parallel(encode_chunk, chunks)):
        return None
    row_codes.mark_codes(codes, is_used)
    if len(used_codes := is_used.nonzero()[0]) > min(_MAX_ROWS, n_steps // _MIN_STEPS_PER_ROW):
        return None
    table = np.empty(len(is_used), np.int32)
    table[used_codes] = np.arange(len(used_codes))
    map_parallel(lambda chunk: row_codes.replace_codes(table, codes[chunk]), chunks)
    rows = used_codes[:, None] // powers % radix
    rows[rows == missing_digit] = np.nan
    return DistinctRows(rows, to_kernel_array(codes[:, None], np.int32))
