"""A Dask bag or frame, repartitioned so that each partition holds complete sequences.

Every partition is the result of a task, never scattered data, so Dask can recompute it if its
worker fails.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import ArrayLike, NDArray
lazy import dask.dataframe
lazy import pandas as pd
lazy from distributed import Client, Future

from kakure.core import threads
from kakure.core.errors import InputError, Location, ObservationError
from kakure.core.types import Array, Integers
from kakure.data.frames import FrameAdapter
from kakure.data.grouping import join_column_names
from kakure.data.sequences import as_array

_PER_STEP_OPTIONS = "labels", "covariates", "transition_covariates", "transitions"


# Aliases are evaluated lazily, so that a field of these types does not import Dask or pandas.
type Futures = list[Future]
type PartitionData = pd.DataFrame | list[Array]
type RowIndices = NDArray[np.intp] | range


def is_distributed(x: object) -> bool:
    return hasattr(type(x), "map_partitions")


class Partition(NamedTuple):
    x: PartitionData
    first_sequence: int
    rows: RowIndices  # The indices of its rows in the complete input.


class PartitionSet:
    """The `futures` of all partitions, and the `lengths` of each partition's sequences."""

    def __init__(
        self,
        x: dask.dataframe.DataFrame,
        lengths: object,
        by: object,
        options: Mapping[str, object],
    ) -> None:
        if lengths is not None:
            raise InputError(
                "a Dask bag holds sequences, and a Dask frame takes by=.", argument="lengths"
            )
        for name in _PER_STEP_OPTIONS:
            value = options.get(name)
            names = value if isinstance(value, list | tuple) else [value]
            if value is not None and not all(isinstance(item, str) for item in names):
                raise InputError("with Dask, name columns of the frame.", argument=name)
        if np.ndim(cast(ArrayLike, options.get("start"))) > 1:
            raise InputError("with Dask, give one start for all the sequences.", argument="start")
        self.client = _get_client()
        parts = self.client.compute(x.to_delayed())
        self.lengths: list[Integers] = []
        self.futures: Futures = []
        if hasattr(x, "columns"):
            self._repartition(parts, join_column_names("by", by))
        elif hasattr(x, "dtype"):
            self._repartition([self.client.submit(_convert_series, part) for part in parts], None)
        else:
            self._index_sequences([self.client.submit(_convert_sequences, part) for part in parts])
        if not self.futures:
            raise InputError("there are no observations.", argument="x")
        n_threads = list(self.client.nthreads().values()) or [1]
        # Dask runs one partition per thread, so kakure's threads help only if partitions are few.
        self._n_threads = min(min(n_threads), max(1, sum(n_threads) // len(self.futures)))

    @property
    def n_sequences(self) -> int:
        return sum(map(len, self.lengths))

    def _index_sequences(self, parts: Futures) -> None:
        """Create a partition from each non-empty list of sequences."""
        start_row = 0
        for part, lengths in zip(parts, self._gather(_get_lengths, parts), strict=True):
            if len(lengths):
                rows = range(start_row, start_row := start_row + int(lengths.sum()))
                self.futures.append(self.client.submit(Partition, part, self.n_sequences, rows))
                self.lengths.append(lengths)

    def _repartition(self, parts: Futures, by: str | None) -> None:
        """Give each partition consecutive sequences, shuffling rows only if a sequence is split."""
        sizes_by_part: list[dict[object, int]] = self._gather(_count_sequence_rows, parts, by)
        sizes: dict[object, int] = {}
        first_parts: dict[object, int] = {}
        for i, part_sizes in enumerate(sizes_by_part):
            for key, size in part_sizes.items():
                sizes[key] = sizes.get(key, 0) + size
                first_parts.setdefault(key, i)
        start_rows = np.cumsum(
            [0, *(sum(part_sizes.values()) for part_sizes in sizes_by_part)]
        ).tolist()
        lengths = np.fromiter(sizes.values(), np.int64)
        bins = np.fromiter(first_parts.values(), np.int64)
        if len(bins) and np.bincount(bins, lengths).max() > 2 * max(np.diff(start_rows)):
            bins = (lengths.cumsum() - lengths) * len(parts) // lengths.sum()  # Interleaved rows.
        bin_by_key = dict(zip(sizes, bins.tolist(), strict=True))
        fragments_by_bin: dict[int, Futures] = {i: [] for i in bin_by_key.values()}
        for part, part_sizes, start_row in zip(parts, sizes_by_part, start_rows, strict=False):
            groups_by_bin: dict[int, list[int]] = {}
            for group, key in enumerate(part_sizes):
                groups_by_bin.setdefault(bin_by_key[key], []).append(group)
            for i, groups in groups_by_bin.items():
                selected = None if len(groups_by_bin) == 1 else np.array(groups)
                fragments_by_bin[i].append(
                    self.client.submit(_select_groups, part, start_row, by, selected)
                )
        for i, fragments in fragments_by_bin.items():
            self.futures.append(
                self.client.submit(_concatenate_fragments, self.n_sequences, *fragments)
            )
            self.lengths.append(lengths[bins == i])

    def _gather[Result](
        self, function: Callable[..., Result], parts: Futures, *arguments: object
    ) -> list[Result]:
        return list(
            self.client.gather([self.client.submit(function, p, *arguments) for p in parts])
        )

    def submit(
        self, function: Callable[..., object], *arguments: object, items: Sequence[Future] = ()
    ) -> Futures:
        """Return futures of function(item, *arguments), for `items` or else each partition's x."""
        call = _PartitionCall(function, arguments, self._n_threads)
        pairs = zip(self.futures, items, strict=True) if items else zip(self.futures, strict=True)
        return [self.client.submit(call, *pair, pure=False) for pair in pairs]

    def map[Result](
        self, function: Callable[..., Result], *arguments: object, items: Sequence[Future] = ()
    ) -> list[Result]:
        """Return the results of `submit`, in order."""
        return list(self.client.gather(self.submit(function, *arguments, items=items)))

    def get_row_indices(self) -> list[RowIndices]:
        """Return the indices of each partition's rows in the complete input."""
        return self._gather(getattr, self.futures, "rows")


class _PartitionCall:
    """A call whose arguments are hidden from Dask, which would search them for tasks and keys."""

    def __init__(
        self, function: Callable[..., object], arguments: tuple[object, ...], n_threads: int
    ):
        self._function, self._arguments, self._n_threads = function, arguments, n_threads

    def __call__(self, partition: Partition, *item: object) -> object:
        try:
            with threads.limit_threads(self._n_threads):
                return self._function(item[0] if item else partition.x, *self._arguments)
        except ObservationError as error:
            row, location = int(partition.rows[error.step]), error.location or Location()
            if location.row is not None:
                location = replace(location, row=row)
            elif location.sequence is not None:
                location = replace(location, sequence=partition.first_sequence + location.sequence)
            raise error.with_step(row, location) from None


def _get_client() -> Client:
    try:
        from distributed import get_client

        return get_client()
    except ImportError, ValueError:
        raise InputError(
            "a Dask collection needs a running dask.distributed Client.",
            argument="x",
            hint="Start one, or pass x.compute().",
        ) from None


def _convert_sequences(items: Sequence[object]) -> list[object]:
    arrays = [item if FrameAdapter.from_frame(item) else as_array(item) for item in items]
    if any(getattr(array, "ndim", 2) == 0 for array in arrays):
        raise InputError("each item of a Dask bag must be a complete sequence.", argument="x")
    return arrays


def _convert_series(series: pd.Series) -> pd.DataFrame:
    return series.to_frame()


def _get_lengths(sequences: list[Any]) -> Integers:
    sizes = (next(iter(s.values())) if isinstance(s, Mapping) else s for s in sequences)
    return np.array(list(map(len, sizes)), np.int64)


def _count_sequence_rows(frame: pd.DataFrame, by: str | None) -> dict[object, int]:
    """Return the number of rows of each sequence, in order of appearance."""
    if by is None or not len(frame):
        return {None: len(frame)} if len(frame) else {}
    names, lengths, _ = FrameAdapter(frame).group_rows(by, len(frame))
    return dict(zip(names, lengths.tolist(), strict=True))


def _select_groups(
    frame: pd.DataFrame, start_row: int, by: str, groups: Array | None
) -> tuple[pd.DataFrame, RowIndices]:
    """Return the rows of `groups`, which index the keys, and their indices in the input."""
    if groups is None:
        return frame, range(start_row, start_row + len(frame))
    _, lengths, order = FrameAdapter(frame).group_rows(by, len(frame))
    steps = np.flatnonzero(np.isin(np.arange(len(lengths)), groups).repeat(lengths))
    rows = steps if order is None else np.sort(order[steps])
    return frame.iloc[rows], start_row + rows


def _concatenate_fragments(
    first_sequence: int, *fragments: tuple[pd.DataFrame, RowIndices]
) -> Partition:
    frames, rows = zip(*fragments, strict=True)
    if len(fragments) == 1:
        return Partition(frames[0], first_sequence, rows[0])
    return Partition(pd.concat(frames), first_sequence, np.concatenate(rows))
