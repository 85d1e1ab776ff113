"""Encoded sequences that remain on the workers."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import reduce
from operator import iadd

import numpy as np
from numpy.typing import NDArray
lazy import pandas as pd

from kakure.cluster.partitions import Futures, Partition, PartitionData, PartitionSet
from kakure.cluster.time_step import resolve_time_step
from kakure.core.errors import InputError
from kakure.core.types import Array, Floats, Integers
from kakure.data.frames import FrameAdapter
from kakure.data.grouping import join_column_names
from kakure.data.inputs import InputOptions, read_sequences
from kakure.data.sequences import (
    ColumnSchema,
    PartitionedSequences,
    Sequences,
    compute_offsets,
    to_kernel_array,
)
from kakure.data.values import factorize_column
from kakure.emissions import Words
from kakure.inference.model_parts import ModelParts

_SAMPLE_STEP_COUNT = 256  # Per partition, for variance floors and placeholder models.


@dataclass
class DistributedSequences(PartitionedSequences):
    """Encoded sequences on the workers. `offsets` and `weights` cover all the partitions."""

    offsets: Integers
    weights: Floats | None
    schema: ColumnSchema | None
    partitions: PartitionSet
    futures: Futures
    """Each partition's `Sequences`."""
    _sample_values: Array

    @classmethod
    def from_partitions(
        cls,
        partitions: PartitionSet,
        model: ModelParts,
        options: InputOptions,
        weights: Floats | None,
    ) -> DistributedSequences:
        if isinstance(model.emissions, Words):
            raise InputError(
                "a tagger can decode on Dask, but is fitted on one machine.", argument="x"
            )
        options = resolve_time_step(partitions, model, options)
        first_sequences = np.cumsum([0, *map(len, partitions.lengths)]).tolist()
        encoded_futures = partitions.submit(_encode_partition, model, options)
        # Absent rows are steps too, so only the encoded partitions know their lengths.
        partition_lengths, schemas = zip(
            *partitions.map(_get_lengths_and_schema, items=encoded_futures), strict=True
        )
        lengths = np.concatenate(partition_lengths)
        offsets = compute_offsets(lengths, int(lengths.sum()))
        futures = [
            partitions.client.submit(
                _set_offset_and_weights,
                future,
                int(offsets[first]),
                None if weights is None else weights[first:stop],
            )
            for future, first, stop in zip(
                encoded_futures, first_sequences, first_sequences[1:], strict=False
            )
        ]
        values = np.concatenate(partitions.map(_sample_encoded_rows, items=futures))
        sample_values = to_kernel_array(values, values.dtype)
        return cls(offsets, weights, schemas[0], partitions, futures, sample_values)

    @property
    def n_steps(self) -> int:
        return int(self.offsets[-1])

    @property
    def sample_values(self) -> Array:
        return self._sample_values

    def map_reduce[*Arguments, Result](
        self, function: Callable[[Sequences, *Arguments], Result], *arguments: *Arguments
    ) -> Result:
        return reduce(iadd, self.partitions.map(function, *arguments, items=self.futures))

    def run_on_worker[Result](
        self, steps: NDArray[np.intp], lengths: Integers, function: Callable[[Sequences], Result]
    ) -> Result:
        """Return function(subsequences) for ascending `steps`, computed on one worker."""
        client = self.partitions.client
        stops = self.offsets[np.cumsum(list(map(len, self.partitions.lengths)))]
        partition_steps = np.split(steps, np.searchsorted(steps, stops[:-1]))
        step_futures = [
            client.submit(_take_steps, future, indices)
            for future, indices in zip(self.futures, partition_steps, strict=True)
            if len(indices)
        ]
        sample = client.submit(_concatenate_steps, step_futures, lengths)
        result: Result = client.submit(function, sample, pure=False).result()
        return result


def sample_partitions(
    partitions: PartitionSet, n_features: int | None, schema: ColumnSchema, options: InputOptions
) -> Sequences:
    """Return a small unencoded sample that contains every symbol and category."""
    # The sample is not in time order, so the first partition decides which columns are observed.
    columns_future = partitions.client.submit(
        _get_columns, partitions.futures[0], n_features, schema, options
    )
    schema = schema._replace(columns=columns_future.result())
    parts = partitions.map(_sample_raw_rows, n_features, schema, options)
    if not hasattr(parts[0], "columns"):
        return read_sequences(
            [rows for part in parts for rows in part], None, n_features, schema, options
        )[0]
    by, time = (
        join_column_names("by", options.get("by")),
        join_column_names("time", options.get("time")),
    )
    key_columns = *FrameAdapter(parts[0]).get_key_columns(by), time
    sample = read_sequences(
        pd.concat(parts).drop(columns=[c for c in parts[0] if str(c) in key_columns]),
        None,
        n_features,
        schema,
        options | {"by": None, "time": None},
    )[0]
    sample.schema = sample.schema and sample.schema._replace(by=by, time=time)
    return sample


def _get_columns(
    partition: Partition, n_features: int | None, schema: ColumnSchema, options: InputOptions
) -> tuple[str, ...] | None:
    partition_schema = read_sequences(partition.x, None, n_features, schema, options)[0].schema
    return partition_schema and partition_schema.columns


def _sample_raw_rows(
    x: pd.DataFrame, n_features: int | None, schema: ColumnSchema, options: InputOptions
) -> pd.DataFrame:
    """Return a sample of a partition: a frame, or a list of one array if `x` holds arrays."""
    data = read_sequences(x, None, n_features, schema, options)[0]
    if isinstance(x, list) and FrameAdapter.from_frame(x[0]):
        x = pd.DataFrame(FrameAdapter.from_frames(x, None).native)
    table = data.feature_table
    columns = [table[:, i : i + 1][:, 0] for i in range(table.shape[1])]
    columns += [column for covariates in data.covariates.values() for column in covariates.values()]
    first_indices = [_find_representative_steps(column) for column in columns]
    # Repeat the rows, so that symbols are not mistaken for identifiers.
    steps = np.tile(
        np.unique(
            np.concatenate(
                [np.arange(0, data.n_steps, 1 + data.n_steps // _SAMPLE_STEP_COUNT), *first_indices]
            )
        ),
        2,
    )
    if not hasattr(x, "columns"):
        return [data.values[steps]]
    rows = data.schema and data.schema.row_indices
    return x.iloc[steps if rows is None else rows[steps]]


def _find_representative_steps(column: Array) -> NDArray[np.intp]:
    """Return each value's first index; for non-integers, the extremes and one fraction."""
    if column.dtype.kind == "f" and (is_fraction := column > np.floor(column)).any():
        return np.array([np.nanargmin(column), np.nanargmax(column), is_fraction.argmax()])
    codes = factorize_column(column)[1]
    if codes.max() > max(_SAMPLE_STEP_COUNT, 0.9 * len(codes)) and column.dtype.kind in "OUT":
        raise InputError(
            "a column's values are nearly all distinct strings.",
            argument="x",
            hint="Exclude that column.",
        )
    return np.unique(codes, return_index=True)[1]


def _encode_partition(x: PartitionData, model: ModelParts, options: InputOptions) -> Sequences:
    return model.build_problem(x, None, options).data


def _get_lengths_and_schema(data: Sequences) -> tuple[Integers, ColumnSchema | None]:
    return data.lengths, data.schema and data.schema.drop_data()


def _set_offset_and_weights(data: Sequences, step_offset: int, weights: Floats | None) -> Sequences:
    return replace(data, step_offset=step_offset, weights=weights, covariates={})


def _sample_encoded_rows(data: Sequences) -> Array:
    """Return evenly spaced steps, plus each feature's closest pair, which sets its floor."""
    steps = [np.arange(0, data.n_steps, 1 + data.n_steps // _SAMPLE_STEP_COUNT)]
    for column in data.values.T:
        levels = np.unique(column)
        if len(differences := np.diff(levels[~np.isnan(levels)])):
            closest = np.where(
                differences >= 1e-6 * np.median(differences), differences, np.inf
            ).argmin()
            steps.append(np.array([(column == v).argmax() for v in levels[closest : closest + 2]]))
    return np.asarray(data.values[np.concatenate(steps)])


def _concatenate_steps(parts: list[Sequences], lengths: Integers) -> Sequences:
    """Return the steps of all the `parts`, split into sequences of these `lengths`."""
    data = Sequences.concatenate(parts)
    return data.take_subsequences(np.arange(data.n_steps), lengths)


def _take_steps(data: Sequences, steps: NDArray[np.intp]) -> Sequences:
    local_steps = steps - data.step_offset
    return data.take_subsequences(local_steps, np.ones(len(local_steps), np.int64))
