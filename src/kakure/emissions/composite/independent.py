"""Emissions whose columns have different families and are independent given the state."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from kakure.core.errors import InputError, ObservationError, format_value
from kakure.core.types import Array, Floats, Integers, Mask
from kakure.data.sequences import MixedTypeTable, Sequences, to_kernel_array
from kakure.emissions.base import Emissions
from kakure.emissions.constraints import EmissionConstraints
from kakure.emissions.inputs import NO_INPUTS, DerivedParameter, InputLayout
from kakure.kernels.runtime.program import CallBuilder
from kakure.kernels.simd.blocks import add_values, take_columns
from kakure.parameters.statistics import CompositeStatistics


class Independent(Emissions[CompositeStatistics]):
    """A product of families, each of which models its own consecutive columns.

    In a model with `columns`, the "means" of the part that begins at column "step" are the
    parameter "step.means". Without columns, those of part 1 are "1.means".

    Parameters
    ----------
    parts : list of Emissions
        The families in column order, all with the same number of states. A regression among them
        reads its own covariates by name.
    """

    family = "independent"

    def __init__(self, parts: Iterable[Emissions]) -> None:
        part_list = list(parts) if isinstance(parts, list | tuple) else []
        if not part_list or not all(isinstance(part, Emissions) for part in part_list):
            raise InputError(
                f"expected a list of emissions, got {format_value(parts)}.", argument="parts"
            )
        for i, part in enumerate(part_list):
            if part.n_states != part_list[0].n_states:
                raise InputError(
                    f"part {i} has {part.n_states} states, but part 0 has {part_list[0].n_states}.",
                    argument="parts",
                )
        self._set_parts(tuple(part_list))
        self.__setstate__(tuple(map(str, range(len(part_list)))))

    def _set_parts(self, parts: tuple[Emissions, ...]) -> None:
        """Store `parts`, and the columns of an encoded step that each one reads."""
        self.parts = parts
        self.column_slices = _build_slices(part.n_features for part in parts)
        """The features of each part."""
        self._n_features = self.column_slices[-1].stop
        self._input_slices = _build_slices(part.n_inputs for part in parts)
        self.n_inputs, self.lags = self._input_slices[-1].stop, max(part.lags for part in parts)
        self.inputs.merge_categories()  # Raises if the parts disagree on a covariate.

    def __reduce__(self) -> tuple[object, ...]:
        return *super().__reduce__(), self.prefixes

    def __setstate__(self, prefixes: tuple[str, ...]) -> None:
        self.prefixes = prefixes
        """The prefix of each part's parameter names."""
        self.domains = self._merge_with_prefixes(part.domains for part in self.parts)
        self.prior_parameter_names = self._merge_with_prefixes(
            dict.fromkeys(part.prior_parameter_names) for part in self.parts
        )

    def name_parts(self, columns: Sequence[str] | None) -> Self:
        prefixes = tuple(
            columns[column_slice.start] if columns else str(i)
            for i, column_slice in enumerate(self.column_slices)
        )
        if prefixes == self.prefixes:
            return self
        result = self._shallow_copy()
        result.__setstate__(prefixes)
        return result

    def _merge_with_prefixes[T](self, mappings: Iterable[Mapping[str, T]]) -> dict[str, T]:
        """Merge one mapping for each part, with that part's prefix before each key."""
        pairs = zip(self.prefixes, mappings, strict=True)
        return {f"{prefix}.{name}": v for prefix, items in pairs for name, v in items.items()}

    def split_name(self, name: str) -> tuple[int, str]:
        """Return the index of the part that has a parameter, and the part's own name for it."""
        locations = (
            {key: (i, key) for key in (*part.domains, *part.derived_parameters)}
            for i, part in enumerate(self.parts)
        )
        return self._merge_with_prefixes(locations)[name]

    def _with_parts(self, parts: Iterable[Emissions]) -> Self:
        result = self._shallow_copy()
        result.parts = tuple(parts)
        return result

    def _zip_columns(self) -> Iterator[tuple[Emissions, slice]]:
        return zip(self.parts, self.column_slices, strict=True)

    def _split_features(self, encoded: Array) -> Iterator[tuple[Emissions, Array]]:
        """Yield each part and its features, from steps that may omit the inputs."""
        features = encoded[..., -self._n_features :]
        return ((part, features[..., columns]) for part, columns in self._zip_columns())

    def split_encoded(self, encoded: Array) -> Iterator[tuple[Emissions, Array]]:
        """Yield each part and a copy of its inputs and features, which are on axis 1."""
        for part, columns, inputs in zip(
            self.parts, self.column_slices, self._input_slices, strict=True
        ):
            features = encoded[:, self.n_inputs + columns.start : self.n_inputs + columns.stop]
            if part.n_inputs:
                yield part, np.concatenate([encoded[:, inputs], features], axis=1)
            else:
                yield part, features.copy()

    def _split_history(self, history: Floats | None) -> Iterator[Floats | None]:
        """Yield the lags of each part from the (lags, features) `history`."""
        for part, columns in self._zip_columns():
            yield None if history is None else history[len(history) - part.lags :, columns]

    def _zip_constraints(
        self, constraints: EmissionConstraints
    ) -> Iterator[tuple[Emissions, EmissionConstraints]]:
        n_features = self._n_features
        for prefix, part, columns in zip(
            self.prefixes, self.parts, self.column_slices, strict=True
        ):
            # The features are the last columns, whether or not the data have the inputs.
            features = slice(columns.start - n_features, columns.stop - n_features or None)
            yield part, constraints.select_part(f"{prefix}.", features, part.domains)

    def _set_parameters(self, **parameters: Floats) -> None:
        self.parts = tuple(
            part.with_parameters(
                **{name: parameters[f"{prefix}.{name}"] for name in part.parameters}
            )
            for prefix, part in zip(self.prefixes, self.parts, strict=True)
        )

    def reorder_states(self, order: NDArray[np.intp]) -> Self:
        return self._with_parts(part.reorder_states(order) for part in self.parts)

    @property
    def parameters(self) -> dict[str, Floats]:
        return self._merge_with_prefixes(part.parameters for part in self.parts)

    @property
    def arguments(self) -> dict[str, Any]:
        return {"parts": list(self.parts)}

    @property
    def parameter_scales(self) -> dict[str, Floats]:
        return self._merge_with_prefixes(part.parameter_scales for part in self.parts)

    @property
    def tie_indices(self) -> dict[str, NDArray[np.intp]]:
        return self._merge_with_prefixes(part.tie_indices for part in self.parts)

    @property
    def derived_parameters(self) -> dict[str, DerivedParameter]:
        return {
            f"{prefix}.{name}": derived._replace(
                base_name=f"{prefix}.{derived.base_name}",
                slopes_name=f"{prefix}.{derived.slopes_name}",
            )
            for prefix, part in zip(self.prefixes, self.parts, strict=True)
            for name, derived in part.derived_parameters.items()
        }

    @property
    def inputs(self) -> InputLayout:
        if not self.n_inputs:
            return NO_INPUTS
        groups = (
            group.shift_features(columns.start)
            for part, columns in self._zip_columns()
            for group in part.inputs.groups
        )
        return InputLayout(tuple(groups))

    @property
    def missing_observation(self) -> Floats:
        return np.concatenate([part.missing_observation for part in self.parts])

    def with_zero_origin(self, names: Collection[str]) -> Self:
        return self._with_parts(
            part.with_zero_origin(
                [name for name in part.derived_parameters if f"{prefix}.{name}" in names]
            )
            for prefix, part in zip(self.prefixes, self.parts, strict=True)
        )

    def map_families(
        self, function: Callable[[Emissions, slice], Emissions], first_feature: int = 0
    ) -> Emissions:
        result = self._shallow_copy()
        result._set_parts(
            tuple(
                part.map_families(function, first_feature + columns.start)
                for part, columns in self._zip_columns()
            )
        )
        result.__setstate__(self.prefixes)
        return result

    @property
    def n_states(self) -> int:
        return self.parts[0].n_states

    @property
    def n_features(self) -> int:
        return int(self._n_features)

    @property
    def step_cost_ns(self) -> float:
        return sum(part.step_cost_ns + 0.1 * self.n_states for part in self.parts)

    @property
    def state_sort_keys(self) -> Floats:
        return self.parts[0].state_sort_keys

    @property
    def expected(self) -> Floats:
        return np.hstack([part.expected for part in self.parts])

    def expected_under(self, weights: Floats) -> Floats:
        return np.concatenate([part.expected_under(weights) for part in self.parts], axis=-1)

    def compute_predictive_means(self, weights: Floats, inputs: Floats) -> Floats:
        pairs = zip(self.parts, self._input_slices, strict=True)
        return np.hstack(
            [part.compute_predictive_means(weights, inputs[:, columns]) for part, columns in pairs]
        )

    @property
    def is_continuous(self) -> bool:
        return all(part.is_continuous for part in self.parts)

    def cdf(self, encoded: Array, strict: bool = False) -> Floats:
        return np.dstack([part.cdf(steps, strict) for part, steps in self.split_encoded(encoded)])

    @classmethod
    def create_placeholder(cls, data: Sequences, n_states: int) -> Self:
        raise InputError(
            'name a family for each column, as in {"step": "gamma"}.', argument="family"
        )

    def encode(self, values: Array) -> Array:
        return self.bind_observations(values, skip_unseen=False)[1]

    def bind_observations(
        self, values: Array | MixedTypeTable, skip_unseen: bool
    ) -> tuple[Self, Array]:
        if values.shape[1] != self.n_features:
            raise InputError(
                f"its shape is {values.shape}, but the model expects (steps, {self.n_features}).",
                argument="x",
            )
        parts, encoded = [], np.empty(values.shape)
        for part, columns in self._zip_columns():
            try:
                bound_part, encoded[:, columns] = part.bind_observations(
                    values[:, columns], skip_unseen
                )
            except ObservationError as error:
                error.feature = columns.start + (error.feature or 0)
                raise
            parts.append(bound_part)
        return self._with_parts(parts), to_kernel_array(encoded, np.float64)

    def format_observation(self, encoded: Array) -> str:
        return ", ".join(
            part.format_observation(values) for part, values in self._split_features(encoded)
        )

    def get_missing_mask(self, encoded: Array) -> Mask:
        return np.hstack(
            [part.get_missing_mask(values) for part, values in self._split_features(encoded)]
        )

    def count_missing(self, encoded: Array) -> int:
        return sum(part.count_missing(values) for part, values in self._split_features(encoded))

    def compute_clustering_features(self, encoded: Array, rng: np.random.Generator) -> Floats:
        pairs = self.split_encoded(encoded)
        return np.hstack([part.compute_clustering_features(steps, rng) for part, steps in pairs])

    def add_density_calls(self, builder: CallBuilder, x: Floats, out: Floats) -> None:
        part_densities = builder.allocate_block(x, out.shape[1])
        for index, (part, block) in enumerate(self._add_part_blocks(builder, x)):
            part.add_density_calls(builder, block, part_densities if index else out)
            if index:
                builder.add_call(add_values, out, part_densities)

    def add_statistics_calls(
        self, builder: CallBuilder, x: Floats, gamma: Floats
    ) -> CompositeStatistics:
        pairs = self._add_part_blocks(builder, x)
        return CompositeStatistics(
            tuple(part.add_statistics_calls(builder, block, gamma) for part, block in pairs)
        )

    def _add_part_blocks(
        self, builder: CallBuilder, x: Floats
    ) -> Iterator[tuple[Emissions, Floats]]:
        """Yield `split_encoded` of a block."""
        for part, columns in self.split_encoded(np.arange(x.shape[1])[None]):
            block = builder.allocate_block(x, columns.shape[1])
            builder.add_call(take_columns, x, columns[0], True, block)
            yield part, block

    def update_parameters(
        self,
        statistics: CompositeStatistics,
        constraints: EmissionConstraints,
        step_size: float = 1.0,
    ) -> Self:
        pairs = zip(statistics.parts, self._zip_constraints(constraints), strict=True)
        return self._with_parts(
            part.update_parameters(part_statistics, part_constraints, step_size)
            for part_statistics, (part, part_constraints) in pairs
        )

    def initialize_parameters(
        self, x: Floats, gamma: Floats, constraints: EmissionConstraints, rng: np.random.Generator
    ) -> Self:
        pairs = zip(self._zip_constraints(constraints), self.split_encoded(x), strict=True)
        return self._with_parts(
            part.initialize_parameters(block, gamma, part_constraints, rng)
            for (part, part_constraints), (_, block) in pairs
        )

    def compute_log_prior(self, constraints: EmissionConstraints) -> float:
        return sum(
            part.compute_log_prior(part_constraints)
            for part, part_constraints in self._zip_constraints(constraints)
            if part_constraints.priors
        )

    def find_degenerate_states(self, constraints: EmissionConstraints, occupancy: Floats) -> Mask:
        masks = [
            part.find_degenerate_states(part_constraints, occupancy)
            for part, part_constraints in self._zip_constraints(constraints)
        ]
        return np.asarray(np.any(masks, axis=0))

    def find_separated_states(
        self, statistics: CompositeStatistics, constraints: EmissionConstraints
    ) -> Mask:
        pairs = zip(statistics.parts, self._zip_constraints(constraints), strict=True)
        masks = [
            part.find_separated_states(part_statistics, part_constraints)
            for part_statistics, (part, part_constraints) in pairs
        ]
        return np.asarray(np.any(masks, axis=0))

    def build_free_masks(self, constraints: EmissionConstraints) -> dict[str, Mask]:
        return self._merge_with_prefixes(
            part.build_free_masks(part_constraints)
            for part, part_constraints in self._zip_constraints(constraints)
        )

    def count_parameters(self, constraints: EmissionConstraints) -> int:
        return sum(
            part.count_parameters(part_constraints)
            for part, part_constraints in self._zip_constraints(constraints)
        )

    def sample(self, states: Integers, rng: np.random.Generator) -> Array:
        return self.sample_given_terms(states, np.zeros((len(states), self.inputs.n_terms)), rng)

    def sample_given_terms(
        self,
        states: Integers,
        terms: Floats,
        rng: np.random.Generator,
        history: Floats | None = None,
    ) -> Array:
        term_slices = _build_slices(part.inputs.n_terms for part in self.parts)
        triples = zip(self.parts, term_slices, self._split_history(history), strict=True)
        samples = [
            part.sample_given_terms(states, terms[:, columns], rng, lags).reshape(len(states), -1)
            for part, columns, lags in triples
        ]
        has_text = any(array.dtype.kind not in "biuf" for array in samples)
        return np.hstack(samples, dtype=object if has_text else None)

    def _resample_observations(
        self,
        encoded: Array,
        states: Integers,
        rng: np.random.Generator,
        history: Floats | None = None,
    ) -> Array:
        pairs = zip(self.split_encoded(encoded), self._split_history(history), strict=True)
        return np.hstack(
            [part._resample_observations(steps, states, rng, lags) for (part, steps), lags in pairs]
        )

    def __repr__(self) -> str:
        return f"Independent({list(self.parts)})"


def _build_slices(sizes: Iterable[int]) -> list[slice]:
    """Return consecutive slices of these `sizes`."""
    return [slice(*bounds) for bounds in pairwise([0, *accumulate(sizes)])]
