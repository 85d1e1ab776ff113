"""Programs that compute a block's densities, and run the recursions on it."""

import sys
from functools import partial

import numpy as np

from kakure.backends.cpu import operators
from kakure.backends.protocol import TIE_TOLERANCE, Problem
from kakure.core.types import Array, Floats
from kakure.data.sequences import Sequences
from kakure.emissions import Emissions
from kakure.kernels.emissions.densities import add_table_rows
from kakure.kernels.emissions.missing_values import check_support
from kakure.kernels.recursions import backtracking, forward_backward, posteriors, weights
from kakure.kernels.recursions.transition_operator import PackedOperator
from kakure.kernels.runtime import worker
from kakure.kernels.runtime.program import IMMEDIATE, BoundarySettings, CallBuilder, Program
from kakure.kernels.runtime.worker import BACKWARD, EMIT, FORWARD, LOAD, REDUCE, SCRATCH, SLOT
from kakure.kernels.simd import blocks
from kakure.kernels.simd.transpose import count_padded_columns, pad_rows
from kakure.kernels.simd.vector import LANE_COUNT, LogSumExp, MaxPlus, Semiring, SumProduct
from kakure.transitions import Chain
from kakure.transitions.compiled import fill_weight_block

type MessageDescription = tuple[tuple[int, int], tuple[int, int], BoundarySettings]

# The backward pass never amplifies an error in gamma, so tiny posteriors need not match.
_BOUNDARY_SETTINGS = frozendict(
    {
        SumProduct: BoundarySettings(True, 1.0, 1e-12, 0.0, 1e-11, 1e-30),
        LogSumExp: BoundarySettings(True, 0.0, 1e-15, 1e-12, 1e-13, 1e-11),
        MaxPlus: BoundarySettings(True, 0.0, 1e-15, 1e-12, 1e-11, 1e-30),
    }
)
_INTEGER = np.dtype(np.int64)
_NO_STEP_SCORES = np.empty((0, 1, LANE_COUNT))
_MIN_STEPS_PER_TABLE_ROW = 4


class DensityProgram(Program):
    """Loads blocks of observations. Its first inputs are the data's values and offsets.

    Blocks have shape (row, column, lane).
    """

    def __init__(
        self,
        problem: Problem,
        forward_shape: tuple[int, int] = (0, 0),
        backward_shape: tuple[int, int] = (0, 0),
        boundary_settings: BoundarySettings | None = None,
    ) -> None:
        super().__init__(forward_shape, backward_shape, boundary_settings or BoundarySettings())
        self.chain, self.emissions, self.data = problem
        self._values, self._offsets = map(self.add_input, (self.data.values, self.data.offsets))

    def allocate_rows(self, n_columns: int, region: int = SCRATCH) -> Floats:
        """Return a placeholder for a block."""
        return self.allocate_field(region, (0, n_columns, LANE_COUNT), row_factor=1)

    def add_gather(self, values: Array, region: int = SCRATCH, step_offset: int = 0) -> Floats:
        """Return the block of (steps, columns) `values`."""
        block = self.allocate_rows(values.shape[1], region=region)
        self.add_call(blocks.gather_block, values, self.cursor, step_offset, block)
        return block

    def add_observations(self, region: int = SCRATCH) -> None:
        self.x = self.add_gather(self._values, region)
        if support := self.data.unchecked_support:
            self.add_call(check_support, self.x, *support)

    def add_log_densities(self, out: Floats) -> None:
        """Fill `out` with the log densities of `x`, including labels and start weights."""
        data = self.data
        self.emissions.add_density_calls(self, self.x, out)
        if data.missing_lags is not None:
            table, _ = self.emissions.compute_missing_lag_densities(data.missing_lags)
            self.add_callback(_copy_table_rows, self.add_missing_lag_indices(), table, out)
        for mask in data.state_mask, data.start_weights:
            if mask is not None:
                table = np.ascontiguousarray(mask.log_table)
                self.add_call(add_table_rows, self.add_gather(mask.set_indices), table, out)

    def add_missing_lag_indices(self) -> Floats:
        """Return a block of each step's row in `data.missing_lags`, or -1."""
        return self.add_gather(np.asarray(self.data.missing_lag_index))


def _copy_table_rows(indices: Floats, table: Floats, out: Floats) -> None:
    rows, lanes = (indices[:, 0] >= 0).nonzero()
    out[rows, : table.shape[1], lanes] = table[indices[rows, 0, lanes].astype(np.intp)]


class RecursionProgram(DensityProgram):
    """Runs the recursions. The forward message is a prediction, the backward a gamma or a state.

    `alpha` and the other arrays of the recursions are blocks only if the layout is time-parallel.
    """

    # The input sizes for which this is the same program, so that results ignore earlier calls.
    _min_steps, _max_steps = 0, sys.maxsize

    def __init__(
        self,
        problem: Problem,
        semiring: Semiring,
        is_time_parallel: bool,
        underflow_threshold: float | None,
        n_paths: int = 0,
    ) -> None:
        """Prepare for a backward pass of gamma, or of the states of `n_paths` paths."""
        n = problem.chain.n_states
        self.semiring, self.is_time_parallel = semiring, is_time_parallel
        self.is_sum_product = semiring is SumProduct
        self.width = n if is_time_parallel else -(-n // LANE_COUNT)
        n_forward_rows = 1 if underflow_threshold is None else 3
        super().__init__(problem, *self.describe_messages(n_forward_rows, n_paths))
        self.log_boundary_weights = self.chain.log_boundary_weights
        self.underflow_thresholds: Floats | tuple[()] = (
            () if underflow_threshold is None else np.array([underflow_threshold])
        )
        self.table_builder: CallBuilder = IMMEDIATE
        """Computes the tables that depend only on the parameters."""

    def describe_messages(self, n_forward_rows: int, n_paths: int) -> MessageDescription:
        backward_shape = (n_paths, 1) if n_paths else (1, self.width)
        return (n_forward_rows, self.width), backward_shape, _BOUNDARY_SETTINGS[self.semiring]

    def release_problem(self) -> None:
        """Drop the references to the data and the chain, so that the chain can cache this."""
        del self.data, self.chain

    def is_valid_for(self, emissions: Emissions, data: Sequences) -> bool:
        return emissions is self.emissions and self._min_steps <= len(data.values) < self._max_steps

    def ignore_end_probabilities(self) -> None:
        """Treat the sequences as unfinished, so that any state may be the last."""
        if self.chain.has_end:
            end = np.zeros(self.chain.n_states)
            self.log_boundary_weights = np.stack([self.log_boundary_weights[0], end])

    def _allocate_states(self, region: int = SCRATCH, n_extra_steps: int = 0) -> Floats:
        shape = n_extra_steps, self._padded_width, LANE_COUNT
        return self.allocate_field(region, shape, length_factor=1)

    def add_forward_pass(
        self,
        *,
        normalizes: bool = False,
        stores_step_scores: bool = False,
        stores_predictions: bool = False,
        stores_observations: bool = False,
    ) -> None:
        """Fill `alpha` and store the scores. Later calls run once each block's alpha is final."""
        self.add_emission_weights(stores_predictions, stores_observations)
        if stores_predictions:
            self.predicted = self._allocate_states(SLOT, 1)
        else:
            self.predicted = self.allocate_scratch(1, self.width, LANE_COUNT)
        self.step_scores = self.allocate_rows(1) if stores_step_scores else _NO_STEP_SCORES
        operator, scores, self.stage = self.get_operator(), self.allocate_rows(1), FORWARD
        self.add_call(
            forward_backward.run_forward, operator, self.underflow_thresholds, normalizes,
            self.cursor, self.position_flags, self.weights, self.shifts, self.forward_message,
            self.alpha, self.predicted, scores, self.step_scores,
        )  # fmt: skip
        self.stage, out = EMIT, self.allocate_field(worker.INPUT + worker.SCORES, (0,))
        self.add_call(forward_backward.store_scores, self._segments, scores, self.carries, out)

    def add_emission_weights(self, stores_predictions: bool, stores_observations: bool) -> None:
        """Fill `position_flags`, `weights` and `shifts`, and a time-varying chain's `matrices`."""
        n, n_model_states = self.chain.n_states, self.chain.n_model_states
        # A padding column keeps rows out of the same cache set during column-wise sums.
        self._n_columns = n + (stores_predictions and n % 16 == 0)
        self._padded_width = self._n_columns if self.is_time_parallel else self.width
        self.add_observations(SLOT if stores_observations else SCRATCH)
        self.position_flags, self.shifts = self.allocate_rows(1, region=SLOT), self.allocate_rows(1)
        self._segments = self.allocate_field(SCRATCH, (1, 3), row_factor=LANE_COUNT, dtype=_INTEGER)
        self.add_call(
            blocks.mark_positions, self._offsets, self.cursor, self.position_flags, self._segments
        )
        self.alpha = self._allocate_states(SLOT)
        if self.is_time_parallel and self._n_columns == n:
            shape, offset = (0, n, LANE_COUNT), worker.REUSED_OFFSET
            self.weights = self.allocate_field(SLOT, shape, row_factor=1, offset=offset)
        else:
            self.weights = self.allocate_rows(n)
        if (table := self._get_density_table()) is not None:
            self._add_table_weights(table)
        else:
            densities = self.weights if n == n_model_states else self.allocate_rows(n_model_states)
            self.add_log_densities(densities)
            self.add_call(
                weights.compute_weights, densities, self.position_flags, self.log_boundary_weights,
                self.is_sum_product, self.weights, self.shifts,
            )  # fmt: skip
        if not self.is_time_parallel:
            block, self.weights = self.weights, self._allocate_states()
            zero = 0.0 if self.is_sum_product else -np.inf
            self.add_call(blocks.convert_to_state_parallel, block, zero, self.weights)
        if self.chain.is_time_varying:
            inputs = np.asarray(self.data.transition_inputs)
            self.transition_inputs = self.add_gather(inputs, SLOT, step_offset=1)
            self.matrices = self.allocate_rows(self.chain.graph.n_columns + 1, region=SLOT)
            """The weights out of each step, followed by a zero."""
            fill = partial(_fill_matrices, self.chain, not self.is_sum_product)
            self.add_callback(fill, self.transition_inputs, self.matrices)

    def _get_density_table(self) -> Floats | None:
        table, data = self.emissions.log_density_table, self.data
        is_plain = data.state_mask is None and data.start_weights is None
        if table is None or not is_plain or self.chain.is_expanded:
            return None
        if data.n_steps >= (min_steps := _MIN_STEPS_PER_TABLE_ROW * table.shape[0]):
            self._min_steps = min_steps
            return table
        self._max_steps = min_steps
        return None

    def _add_table_weights(self, log_table: Floats) -> None:
        builder, tables, self.stage = self.table_builder, list[Floats](), worker.SETUP
        for logs, is_shifted in (log_table, True), (self.log_boundary_weights, False):
            n_rows, n_columns = logs.shape[0], count_padded_columns(logs.shape[1])
            tables += (
                builder.allocate_table(n_rows + n_rows % 2, n_columns),
                builder.allocate_table(n_rows + 1),
            )
            arguments = logs, is_shifted, self.is_sum_product, *tables[-2:]
            builder.add_call(weights.compute_weight_table, *arguments)
        self.stage = LOAD
        self.add_call(
            weights.look_up_weights, self.x, log_table, *tables[:2], self.position_flags,
            self.log_boundary_weights, tables[2], self.is_sum_product, self.weights, self.shifts,
        )  # fmt: skip

    def get_constant_operator(
        self, is_time_parallel: bool, reverse: bool = False, may_split: bool = True
    ) -> PackedOperator:
        arguments = self.semiring, is_time_parallel, reverse, may_split
        return operators.get_constant_operator(self.chain, *arguments)

    def get_operator(self, reverse: bool = False) -> PackedOperator:
        """Return the transitions. If they vary, the current stage packs the block's weights."""
        if not self.chain.is_time_varying:
            return self.get_constant_operator(self.is_time_parallel, reverse)
        tiles = operators.get_tiles(self.chain.graph, self.is_time_parallel, reverse)
        columns = self.chain.graph.edge_columns[tiles.edge_indices].ravel()
        if self.is_time_parallel:
            packed = self.allocate_rows(len(columns))
        else:
            shape = 0, len(tiles.sources), LANE_COUNT
            packed = self.allocate_field(SCRATCH, shape, length_factor=1)
        self.add_call(blocks.take_columns, self.matrices, columns, self.is_time_parallel, packed)
        return operators.pack_operator(self.semiring, self.is_time_parallel, tiles, packed)

    def add_backward_pass(self) -> None:
        """Fill `ratio` and `gamma`. Later calls reduce each block."""
        self.stage = BACKWARD
        self.ratio, self.gamma = self._allocate_states(), self._allocate_states()
        self.add_call(
            forward_backward.run_backward, self.get_operator(reverse=True), self.cursor,
            self.position_flags, self.alpha, self.predicted, self.backward_message, self.ratio,
            self.gamma,
        )  # fmt: skip
        self.stage = REDUCE
        self.gamma = self.add_probabilities(self.gamma)

    def add_backtracking(self) -> Floats:
        """Return the block of the best path's states. Later calls reduce each block."""
        chain, path, self.stage = self.chain, self.allocate_rows(1), BACKWARD
        arrays = TIE_TOLERANCE, self.cursor, self.position_flags, self.alpha, self.backward_message
        if self.is_time_parallel and chain.prefers_dense:
            scratch = self.allocate_scratch(1, chain.n_states, LANE_COUNT)
            table, size = pad_rows(chain.log_transitions_transposed), self.get_operator()[-1]
            self.add_call(backtracking.backtrack_dense, table, *arrays, path, scratch, size)
        else:
            starts, sources, log_weights = chain.incoming_edges
            if chain.is_time_varying:
                graph, log_weights = chain.graph, self.allocate_rows(len(sources))
                columns = graph.edge_columns[graph.get_tiles(1).edge_indices[:, 0]]
                self.add_call(blocks.take_columns, self.matrices, columns, True, log_weights)
            self.add_call(
                backtracking.backtrack_sparse, starts, sources, log_weights, *arrays, path
            )
        self.stage = REDUCE
        return path

    def add_block(self, array: Floats) -> Floats:
        """Return an array of the recursions as a block."""
        if self.is_time_parallel:
            return array
        block = self.allocate_rows(self._n_columns)
        self.add_call(blocks.convert_to_lanes, array, block)
        return block

    def add_probabilities(self, array: Floats) -> Floats:
        """Return an array of the recursions as a block of probabilities."""
        block = self.add_block(array)
        if self.is_sum_product:
            return block
        self.add_call(
            posteriors.exponentiate_block, block, out := self.allocate_rows(self._n_columns)
        )
        return out

    def add_model_state_sums(self, probabilities: Floats) -> Floats:
        """Return a block of probabilities, summed over the expanded states of each model state."""
        if not self.chain.is_expanded:
            return probabilities
        out = self.allocate_rows(self.chain.n_model_states)
        self.add_call(posteriors.sum_expanded_states, probabilities, self.chain.n_states, out)
        return out

    def add_scatter(self, block: Floats, out: Array) -> None:
        self.add_call(blocks.scatter_block, block, self.cursor, out)


def _fill_matrices(chain: Chain, is_log_space: bool, inputs: Floats, matrices: Floats) -> None:
    fill_weight_block(chain, inputs, is_log_space, matrices)
    matrices[:, -1] = -np.inf if is_log_space else 0
