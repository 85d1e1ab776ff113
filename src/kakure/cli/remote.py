"""kakure fit --scheduler: read the files on Dask workers, and keep the data there."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
lazy import pandas as pd

from kakure import io
from kakure.cli.terminal import print_warning
from kakure.core.errors import InputError, Location, ObservationError
from kakure.core.types import Array
from kakure.data.values import get_symbols

SEQUENCE_ID_COLUMN = "(sequence)"
"""The column that identifies sequences if the files have no `by` column."""
_MIN_PARTITION_ROWS = 2**16


@dataclass
class RemoteDataset:
    """The part of the `io.Dataset` interface that `fit` uses."""

    columns: list[str]
    options: dict[str, Any]
    n_steps: int
    notes: list[str]
    x: Any = field(default=None)

    @contextmanager
    def locate_errors(self) -> Iterator[None]:
        try:
            yield
        except ObservationError as error:
            location = Location(file=f"among the files' rows, counting from 0, {error.location}")
            raise InputError(error.reason, location=location, hint=error.hint) from None


@contextmanager
def read_on_cluster(
    address: str, files: Sequence[str], arguments: dict[str, Any]
) -> Iterator[RemoteDataset]:
    """Yield the files as a Dask frame. Every worker must have them at the same absolute paths."""
    try:
        from dask.dataframe import from_delayed
        from distributed import Client
    except ImportError:
        raise InputError(
            "this option needs Dask.",
            argument="--scheduler",
            hint='Run: pip install "dask[dataframe,distributed]"',
        ) from None
    if "-" in files:
        raise InputError("the workers cannot read standard input.", argument="--scheduler")
    with Client(address) as client:
        paths = [str(Path(file).resolve()) for file in files]
        futures = [
            client.submit(_read_file, path, _ReadArguments(arguments), len(paths) > 1)
            for path in paths
        ]
        metadata: list[RemoteDataset] = client.gather(
            [client.submit(_get_metadata, future) for future in futures]
        )
        for file, dataset in zip(files, metadata, strict=True):
            if dataset.columns != metadata[0].columns:
                raise InputError(
                    f"its columns are not those of {files[0]}.",
                    location=Location(file=file),
                    hint="Name the columns with --column.",
                )
            for warning in dataset.notes:
                print_warning(warning)
        n_partitions = 2 * sum(client.nthreads().values()) or 1
        partition_rows = max(
            _MIN_PARTITION_ROWS, -(-sum(dataset.n_steps for dataset in metadata) // n_partitions)
        )
        partitions = [
            client.submit(_slice_rows, future, start, start + partition_rows)
            for future, dataset in zip(futures, metadata, strict=True)
            for start in range(0, dataset.n_steps, partition_rows)
        ]
        meta = client.submit(_slice_rows, futures[0], 0, 0).result()
        metadata[0].x = from_delayed(partitions, meta=meta, verify_meta=False)
        yield metadata[0]


@dataclass
class _ReadArguments:
    """Keyword arguments of `io.read`, wrapped so that Dask does not traverse them."""

    arguments: dict[str, Any]


def _read_file(
    path: str, read_arguments: _ReadArguments, has_multiple_files: bool
) -> RemoteDataset:
    def to_pandas_column(values: Array) -> Array | pd.Categorical:
        if (symbols := get_symbols(values)) is None:
            return values
        codes, categories = pd.factorize(np.fromiter(symbols, object, len(symbols)))
        return pd.Categorical.from_codes(codes.astype(np.int32)[values], categories)

    data = io.read(path, **read_arguments.arguments)
    frame = pd.DataFrame({name: to_pandas_column(values) for name, values in data.x.items()})
    by, lengths = data.options["by"] or SEQUENCE_ID_COLUMN, data.options.pop("lengths", None)
    if lengths is not None:
        frame[by] = pd.Categorical.from_codes(
            np.arange(len(lengths)).repeat(lengths), range(len(lengths))
        )
    if has_multiple_files:  # A sequence never spans two files.
        frame[by] = frame[by].cat.rename_categories(lambda name: f"{path}: {name}")
    return RemoteDataset(data.columns, data.options | {"by": by}, data.n_steps, data.notes, frame)


def _get_metadata(dataset: RemoteDataset) -> RemoteDataset:
    return RemoteDataset(dataset.columns, dataset.options, dataset.n_steps, dataset.notes)


def _slice_rows(dataset: RemoteDataset, start: int, stop: int) -> pd.DataFrame:
    return dataset.x.iloc[start:stop]
