"""Selection of a representative subsample of large data, for the multi-start search."""

import numpy as np
from numpy.typing import NDArray

from kakure.core.types import Floats
from kakure.data.sequences import PartitionedSequences, Sequences
from kakure.emissions import Emissions
from kakure.fitting.objective import Objective

_MIN_STEPS = 25_000
_MIN_STEPS_PER_PARAMETER, _STEPS_PER_PARAMETER = 30, 100
_MAX_POSTERIORS = 2**22  # The limit on steps * states. _MIN_STEPS takes precedence.
_N_STRATIFIED_WINDOWS, _N_OUTLYING_WINDOWS = 28, 12
_CHUNK_SIZE = 2**17


def select_subsample(
    objective: Objective,
    emissions: Emissions,
    keeps_entire_sequences: bool,
    rng: np.random.Generator,
) -> tuple[NDArray[np.intp], NDArray[np.int64]] | None:
    """Return the step indices and lengths of the sampled windows, or None to use all data.

    With `keeps_entire_sequences`, each window extends to the ends of its sequences.
    """
    data, offsets = objective.data, objective.data.offsets
    n_parameters = objective.n_parameters
    target_size = min(_STEPS_PER_PARAMETER * n_parameters, data.n_steps // 5)
    target_size = max(target_size, _MIN_STEPS_PER_PARAMETER * n_parameters, data.n_steps // 32)
    target_size = max(_MIN_STEPS, min(target_size, _MAX_POSTERIORS // emissions.n_states))
    if data.n_steps < 2.5 * target_size:
        return None
    window_size, spacing = (
        target_size // (_N_STRATIFIED_WINDOWS + _N_OUTLYING_WINDOWS),
        data.n_steps // _N_STRATIFIED_WINDOWS,
    )
    stratified = (
        spacing * np.arange(_N_STRATIFIED_WINDOWS)
        + rng.integers(spacing, size=_N_STRATIFIED_WINDOWS)
    ) // window_size
    summaries = _summarize_windows(data, emissions, window_size, int(rng.integers(2**32)))
    starts = window_size * np.array(_add_outlying_windows(summaries, stratified.tolist()))
    stops = np.minimum(starts + window_size, data.n_steps)
    if keeps_entire_sequences or data.lengths.max() <= window_size:
        starts = offsets[np.searchsorted(offsets, starts, side="right") - 1]
        stops = offsets[np.searchsorted(offsets, stops)]
    if 2 * (stops - starts).sum() > data.n_steps:
        return None
    steps = np.unique(np.concatenate(list(map(np.arange, starts, stops, strict=True))))
    sequences = np.searchsorted(offsets, steps, side="right") - 1
    if data.weights is not None and not data.weights[sequences].any():
        return None
    is_first = (np.diff(steps, prepend=-2) > 1) | (offsets[sequences] == steps)
    return steps, np.diff(is_first.nonzero()[0], append=len(steps))


def _summarize_windows(
    data: PartitionedSequences, emissions: Emissions, window_size: int, seed: int
) -> Floats:
    """Return each window's means and standard deviations, scaled to the range 0 to 1."""
    origin = np.nan_to_num(
        emissions.compute_clustering_features(data.sample_values[:1], np.random.default_rng(seed))[
            0
        ]
    )
    counts, *sums = data.map_reduce(
        _sum_powers, emissions, origin, window_size, -(-data.n_steps // window_size), seed
    )
    means, squares = sums / np.maximum(counts, 1)
    summaries = np.hstack([means, np.sqrt((squares - means**2).clip(0))])
    return np.asarray((summaries - summaries.min(axis=0)) / (np.ptp(summaries, axis=0) + 1e-300))


def _sum_powers(
    data: Sequences,
    emissions: Emissions,
    origin: Floats,
    window_size: int,
    n_windows: int,
    seed: int,
) -> Floats:
    """Return the (3, windows, dimensions) sums of the features to the powers 0, 1 and 2."""
    sums = np.zeros((3, n_windows, len(origin)))
    for t in range(0, data.n_steps, _CHUNK_SIZE):
        features = (
            emissions.compute_clustering_features(
                data.values[t : t + _CHUNK_SIZE], np.random.default_rng(seed)
            )
            - origin
        )
        first_window, window_offset = divmod(data.step_offset + t, window_size)
        window_starts, is_observed = (
            np.arange(-window_offset, len(features), window_size).clip(0),
            np.isfinite(features),
        )
        features = np.where(is_observed, features, 0)
        for power, terms in enumerate((is_observed, features, features * features)):
            sums[power, first_window : first_window + len(window_starts)] += np.add.reduceat(
                terms, window_starts, dtype=float
            )
    return sums


def _add_outlying_windows(summaries: Floats, selected: list[int]) -> list[int]:
    """Add windows by farthest-point sampling, as an outlying one may contain a rare state."""
    distances = np.full(len(summaries), np.inf)
    for i in range(len(selected) + _N_OUTLYING_WINDOWS):
        if i == len(selected):
            selected.append(int(distances.argmax()))
        distances = np.minimum(distances, ((summaries - summaries[selected[i]]) ** 2).sum(axis=1))
    return selected
