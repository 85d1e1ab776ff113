"""Run a method of `HMM` on each partition of a Dask collection, and combine the results."""

from collections.abc import Callable
from dataclasses import replace
from functools import reduce, wraps
from operator import add
from typing import Any, cast

import numpy as np
lazy import dask.dataframe

from kakure.cluster.partitions import Futures, PartitionSet, RowIndices, is_distributed
from kakure.cluster.time_step import resolve_time_step
from kakure.core.errors import InputError
from kakure.core.types import Array
from kakure.data.inputs import InputOptions
from kakure.inference.model_parts import PartsOwner, get_parts
from kakure.inference.paths import Path

type ResultCombiner = Callable[[PartitionSet, Futures], object]


def support_dask[Method: Callable[..., Any]](combine: ResultCombiner) -> Callable[[Method], Method]:
    """Let a method of `HMM` take a Dask collection. `combine` merges the partitions' results."""

    def decorate(method: Method) -> Method:
        @wraps(method)
        def dispatch_method(
            model: PartsOwner, x: object, *lengths: object, **options: object
        ) -> object:
            if type(x) is np.ndarray or not is_distributed(x):
                return method(model, x, *lengths, **options)
            if options.get("out") is not None:
                raise InputError(
                    "it is not supported on Dask.",
                    argument="out",
                    hint="Use annotate, whose results remain on the workers.",
                )
            lengths_argument = options.pop("lengths", lengths[0] if lengths else None)
            parts = get_parts(model)
            partitions = PartitionSet(
                x, lengths_argument, options.get("by", parts.schema.by), options
            )
            options = dict(resolve_time_step(partitions, parts, cast(InputOptions, options)))
            return combine(
                partitions, partitions.submit(_call_method, model, method.__name__, options)
            )

        return cast(Method, dispatch_method)

    return decorate


def _call_method(x: object, model: PartsOwner, name: str, options: dict[str, object]) -> object:
    return getattr(model, name)(x, **options)


def sum_results(partitions: PartitionSet, futures: Futures) -> object:
    return reduce(add, partitions.client.gather(futures))


def concatenate_sequence_results(partitions: PartitionSet, futures: Futures) -> Array:
    return np.concatenate(partitions.client.gather(futures))


def concatenate_step_results(partitions: PartitionSet, futures: Futures) -> Array:
    return _scatter_rows(partitions.client.gather(futures), partitions.get_row_indices())


def _scatter_rows(results: list[Array], rows: list[RowIndices]) -> Array:
    """Return the partitions' `results` as one array, in the order of the input's rows."""
    combined = np.empty((sum(map(len, rows)), *results[0].shape[1:]), results[0].dtype)
    for result, indices in zip(results, rows, strict=True):
        combined[slice(indices.start, indices.stop) if isinstance(indices, range) else indices] = (
            result
        )
    return combined


def concatenate_paths(partitions: PartitionSet, futures: Futures) -> Path:
    paths: list[Path] = partitions.client.gather(futures)
    rows, order = partitions.get_row_indices(), None
    if any(path.rows is not None for path in paths) or not all(isinstance(r, range) for r in rows):
        pairs = zip(paths, map(np.asarray, rows), strict=True)
        order = np.concatenate(
            [indices if path.rows is None else indices[path.rows] for path, indices in pairs]
        )
    return replace(
        paths[0],
        states=_scatter_rows([path.states for path in paths], rows),
        log_probability=sum(path.log_probability for path in paths),
        lengths=np.concatenate(partitions.lengths),
        rows=order,
    )


def concatenate_frames(partitions: PartitionSet, futures: Futures) -> dask.dataframe.DataFrame:
    """Return a Dask frame, so that the results remain on the workers."""
    meta = partitions.client.submit(lambda frame: frame.iloc[:0], futures[0]).result()
    return dask.dataframe.from_delayed(futures, meta=meta, verify_meta=False)
