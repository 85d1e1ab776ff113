"""A model and its data, with the cached inference results that several plots use."""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from kakure.cluster import is_distributed
from kakure.core import validation
from kakure.core.errors import InputError, format_value
from kakure.core.types import Array, Floats, Name, Observations
from kakure.data.inputs import InputOptions, fill_time_gaps, read_sequences
from kakure.data.sequences import Sequences
from kakure.emissions import Categorical, Emissions
from kakure.emissions.composite.nesting import get_nested_families
from kakure.fitting import Fit
from kakure.inference import binding, decoding, smoothing
from kakure.inference.model_parts import get_parts
from kakure.inference.paths import Path
from kakure.model import description
from kakure.model.hmm import HMM


def get_model(model: HMM | Fit) -> HMM:
    if not isinstance(model, HMM | Fit):
        raise InputError(
            f"expected a kk.HMM or a kk.Fit, got {format_value(model)}.", argument="model"
        )
    return model.model if isinstance(model, Fit) else model


class Feature(NamedTuple):
    """One column of the observations."""

    column_index: int
    name: str
    values: Array
    """The encoded value at each step."""
    families: list[Emissions]
    """The nested families that model the column, from outermost to innermost."""

    @property
    def symbols(self) -> tuple[Name, ...] | None:
        family = self.families[-1]
        return family.symbols if isinstance(family, Categorical) else None

    def has_family(self, family_type: type) -> bool:
        return any(isinstance(family, family_type) for family in self.families)


class ReportContext:
    """Inference results for plots. Arrays are in sequence order, not in input row order."""

    def __init__(
        self, model: HMM | Fit, x: Observations, lengths: ArrayLike | None, options: InputOptions
    ) -> None:
        if is_distributed(x):
            raise InputError(
                "plots and residuals need the data in memory.",
                argument="x",
                hint="Compute a subset of the Dask collection first.",
            )
        self.model, self._x, self._lengths, self._options = get_model(model), x, lengths, options
        self.problem = get_parts(self.model).build_problem(x, lengths, options)
        self.data = self.problem.data

    @cached_property
    def path(self) -> Path:
        states, log_probability = decoding.run_viterbi(self.problem)
        return Path(states, log_probability, self.data.lengths, self.model.states)

    @cached_property
    def posteriors(self) -> Floats:
        return smoothing.compute_posteriors(self.problem)

    @cached_property
    def occupancy(self) -> Floats:
        return np.asarray(np.einsum("tk->k", self.posteriors))

    @cached_property
    def observations(self) -> Array:
        """The encoded values, without regression terms, including those that lags condition on."""
        emissions = self.problem.emissions
        if not emissions.n_inputs:
            return self.data.values
        n_features, options = emissions.n_features, self._options
        sequences, _ = read_sequences(
            self._x, self._lengths, n_features, get_parts(self.model).schema, options
        )
        sequences, _ = fill_time_gaps(
            sequences, None, get_parts(self.model).schema, options, self.problem.chain.n_states
        )
        return binding.encode_observations(emissions, sequences, options)[1].values

    @property
    def feature_names(self) -> list[str]:
        schema, n_features = self.data.schema, self.model.emissions.n_features
        if schema and schema.columns and len(schema.columns) == n_features:
            return list(schema.columns)
        is_unnamed = n_features == 1 and not self.model.columns
        return (
            ["observation"]
            if is_unnamed
            else list(description.get_feature_names(get_parts(self.model)))
        )

    def get_feature(self, feature: int | str) -> Feature:
        names = self.feature_names
        if isinstance(feature, str):
            feature = names.index(validation.validate_choice("feature", feature, names))
        index = validation.validate_integer("feature", feature, 0, len(names) - 1)
        families = get_nested_families(self.problem.emissions, index)
        return Feature(index, names[index], self.observations[:, index], families)

    @cached_property
    def time_axis(self) -> tuple[str, Array] | None:
        """The name and values of the time axis, or None unless times are strictly increasing."""
        schema, index = self.data.schema, getattr(self._x, "index", None)
        if schema and schema.time and schema.times is not None:
            name, times = schema.time, schema.times
        elif index is not None and not callable(index):
            index = index.to_timestamp() if hasattr(index, "to_timestamp") else index
            index = index.tz_localize(None) if getattr(index, "tz", None) else index
            times = np.asarray(index)
            name = str(index.name or ("time" if times.dtype.kind == "M" else "step"))
            if schema and schema.row_indices is not None:
                times = times[self.data.drop_absent_steps(schema.row_indices)]
        else:
            return None
        if not (times.dtype.kind in "iufM" and (times[1:] > times[:-1]).all()):
            return None
        return name, _interpolate_absent(times, self.data)

    @property
    def sequence_names(self) -> list[Any] | None:
        return self.data.schema.sequence_names if self.data.schema else None


def _interpolate_absent(times: Array, data: Sequences) -> Array:
    """Return a time for each step, given the `times` of the steps that have an input row."""
    if (is_present := data.is_present) is None:
        return times
    elapsed = (
        np.arange(data.n_steps)
        if data.transition_powers is None
        else data.transition_powers.cumsum()
    )
    offsets = np.interp(elapsed, elapsed[is_present], (times - times[0]).astype(np.float64))
    offsets = offsets if times.dtype.kind == "f" else np.rint(offsets).astype(np.int64)
    result: Array = times[0] + offsets.astype((times - times[0]).dtype)
    result[is_present] = times
    return result
