"""Infer one time step for all the partitions of a Dask collection."""

from kakure.cluster.partitions import PartitionData, PartitionSet
from kakure.data.inputs import InputOptions, get_time_step, read_sequences
from kakure.data.time_step import TimeSpacing
from kakure.inference.model_parts import ModelParts


def resolve_time_step(
    partitions: PartitionSet, model: ModelParts, options: InputOptions
) -> InputOptions:
    """Return the options with a `time_step`, unless one is known or the data have no times."""
    if get_time_step(model.schema, options)[0] is not None:
        return options
    spacings = [spacing for spacing in partitions.map(_find_spacing, model, options) if spacing]
    return (
        options | {"time_step": TimeSpacing.from_partitions(spacings).infer_step()}
        if spacings
        else options
    )


def _find_spacing(x: PartitionData, model: ModelParts, options: InputOptions) -> TimeSpacing | None:
    data, _ = read_sequences(x, None, model.emissions.n_features, model.schema, options)
    times = data.schema and data.schema.times
    return None if times is None else TimeSpacing.from_times(times, data.offsets)
