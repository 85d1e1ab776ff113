"""Track which zeros of a model were estimated, as opposed to structural.

EM only approaches 0, so an estimate below `_ZERO_TOLERANCE` counts as a zero, as does a probability
that close to 1. Each parameter name maps to an (entries, axes) array of indices.
"""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from kakure.core import validation
from kakure.core.errors import InputError, format_value
from kakure.core.validation import freeze_array
from kakure.emissions import Emissions
from kakure.transitions import Chain

type Indices = NDArray[np.intp]
type LearnedZeros = Mapping[str, Indices]

NO_LEARNED_ZEROS: LearnedZeros = frozendict()
_ZERO_TOLERANCE = 1e-8


def validate_learned_zeros(value: object, chain: Chain, emissions: Emissions) -> LearnedZeros:
    """Validate a user's indices, and drop those whose entry is no longer 0."""
    if value is None:
        return NO_LEARNED_ZEROS
    if not isinstance(value, Mapping):
        raise InputError(
            f"expected indices by parameter name, got {format_value(value)}.",
            argument="learned_zeros",
        )
    layouts, parameters, zeros = chain.parameter_layouts, emissions.parameters, {}
    for name, entries in value.items():
        validation.validate_choice("learned_zeros", name, [*layouts, *parameters])
        argument, shape = f"learned_zeros: {name}", (layouts | parameters)[name].shape
        numbers = validation.validate_array(argument, entries, {2: f"(entries, {len(shape)})"})
        if numbers.shape[1] != len(shape):
            raise InputError(f"expected {len(shape)} indices for each entry.", argument=argument)
        is_index = (numbers >= 0) & (numbers < shape) & (numbers % 1 == 0)
        validation.validate_entries(
            argument, numbers, is_index, f"it must be an index into shape {shape}"
        )
        indices = numbers.astype(np.intp)
        if name in layouts:
            distances = chain.probabilities[chain.find_edges(name, indices)]
        else:
            values = parameters[name][*indices.T]
            distances = emissions.domains[name].compute_boundary_distances(values)
        zeros[name] = indices[distances < _ZERO_TOLERANCE]
    return _freeze_indices(zeros)


def _freeze_indices(zeros: LearnedZeros) -> LearnedZeros:
    return frozendict(
        {name: freeze_array(indices) for name, indices in zeros.items() if len(indices)}
    )


def find_learned_zeros(
    structure: tuple[Chain, Emissions], chain: Chain, emissions: Emissions
) -> LearnedZeros:
    """Return the zeros of the fitted parameters that `structure` does not have."""
    is_learned = (chain.probabilities < _ZERO_TOLERANCE) & (structure[0].probabilities > 0)
    zeros = chain.locate_edges(is_learned) if np.count_nonzero(is_learned) else {}
    for name, domain in emissions.domains.items():
        if domain.has_boundary:
            is_learned = (
                domain.compute_boundary_distances(emissions.parameters[name]) < _ZERO_TOLERANCE
            )
            if np.count_nonzero(is_learned):
                is_learned &= domain.get_interior_mask(structure[1].parameters[name])
                zeros[name] = np.array(is_learned.nonzero()).T
    return _freeze_indices(zeros) if zeros else NO_LEARNED_ZEROS


def add_edges(zeros: LearnedZeros, chain: Chain) -> Chain:
    """Return the chain with an edge for each learned zero, which a loaded model has dropped."""
    return chain.with_edges(zeros["transitions"]) if "transitions" in zeros else chain


def build_template(
    zeros: LearnedZeros, chain: Chain, emissions: Emissions
) -> tuple[Chain, Emissions]:
    """Return nearly the same parameters, with only their structural zeros."""
    probabilities, parameters = chain.probabilities.copy(), emissions.parameters
    layouts = chain.parameter_layouts
    for name, indices in zeros.items():
        if name in layouts:
            edges = chain.find_edges(name, indices)
            probabilities[edges] = probabilities[edges].clip(1e-300)
        else:
            values = parameters[name] = parameters[name].copy()
            values[*indices.T] = values[*indices.T].clip(1e-300, 1 - 1e-16)
    return chain.with_probabilities(probabilities), emissions.with_parameters(**parameters)


def reorder_learned_zeros(
    zeros: LearnedZeros, chain: Chain, order: NDArray[np.intp]
) -> LearnedZeros:
    """Return the indices for a model whose state i is order[i]."""
    new_index, reordered = np.append(order.argsort(), len(order)), {}
    for name, indices in zeros.items():
        n_axes = indices.shape[1] if name in chain.parameter_layouts else 1
        reordered[name] = np.hstack([new_index[indices[:, :n_axes]], indices[:, n_axes:]])
    return _freeze_indices(reordered)
