"""Constraints on a fit: fixed entries, a stationary start and minimum dwell times."""

from collections.abc import Iterable, Mapping

import numpy as np

from kakure.core import validation
from kakure.core.errors import InputError
from kakure.core.types import Floats, Mask
from kakure.emissions import Emissions
from kakure.fitting.entries import broadcast_argument, gather_edge_values
from kakure.transitions import Chain
from kakure.transitions.chain import join_arrays, prefix_names
from kakure.transitions.constraints import restrict_free_edges


def build_free_masks(
    fixed: object, chain: Chain, emissions: Emissions
) -> tuple[Mask, Mask, dict[str, Mask]]:
    """Return masks of the free edges, the free coefficients and the fixed emission entries."""
    masks = _parse_fixed_masks(fixed, chain, emissions)
    fixed_coefficients = [
        _broadcast_mask(name, masks.pop(name, False), values.shape)
        for name, values in prefix_names(chain.model.parameters).items()
    ]
    is_fixed_edge, fixed_emissions = _build_edge_and_emission_masks(masks, chain, emissions)
    free_edges = (chain.probabilities > 0) & ~is_fixed_edge
    if masks:  # A row's only free entry is determined by the row sum.
        n_free = np.add.reduceat(free_edges, chain.graph.row_offsets[:-1], dtype=np.intp)
        free_edges &= (n_free > 1)[chain.graph.sources]
    restrict_free_edges(chain, free_edges)
    identifiable = chain.model.build_free_masks(chain, is_fixed_edge).values()
    free = (
        mask & ~fixed_mask
        for mask, fixed_mask in zip(identifiable, fixed_coefficients, strict=True)
    )
    return free_edges, join_arrays(free).astype(bool), fixed_emissions


def _parse_fixed_masks(fixed: object, chain: Chain, emissions: Emissions) -> dict[str, object]:
    """Return a mask for each name in `fixed`, which is a name, an iterable or a dict of masks."""
    if isinstance(fixed, tuple) and not fixed:
        return {}
    coefficients = prefix_names(chain.model.parameters)
    valid_names = [*chain.parameter_layouts, *coefficients, "emissions", *emissions.parameters]
    if isinstance(fixed, Mapping):
        return {
            validation.validate_choice("fixed", name, valid_names): fixed[name] for name in fixed
        }
    names = fixed if isinstance(fixed, Iterable) and not isinstance(fixed, str) else [fixed]
    return {validation.validate_choice("fixed", name, valid_names): True for name in names}


def _build_edge_and_emission_masks(
    masks: dict[str, object], chain: Chain, emissions: Emissions
) -> tuple[Mask, dict[str, Mask]]:
    is_fixed_edge = np.zeros(chain.graph.n_edges, bool)
    fixed_emissions: dict[str, Mask] = {}
    for name, mask in masks.items():
        if layout := chain.parameter_layouts.get(name):
            values = gather_edge_values(f"fixed: {name}", mask, layout)
            is_fixed_edge[layout.edges] |= _validate_mask(f"fixed: {name}", values)
            continue
        for parameter_name in emissions.parameters if name == "emissions" else [name]:
            entries = _broadcast_mask(name, mask, emissions.parameters[parameter_name].shape)
            fixed_emissions[parameter_name] = entries | fixed_emissions.get(parameter_name, False)
    return is_fixed_edge, fixed_emissions


def _broadcast_mask(name: str, mask: object, shape: tuple[int, ...]) -> Mask:
    return _validate_mask(f"fixed: {name}", broadcast_argument(f"fixed: {name}", mask, shape))


def _validate_mask(name: str, values: Floats) -> Mask:
    if not ((values == 0) | (values == 1)).all():
        raise InputError(
            "expected True or False for each entry.", argument=name, hint="Values go in the model."
        )
    return np.asarray(values == 1)


def validate_stationary_start(chain: Chain, free_edges: Mask) -> None:
    """Raise unless the chain has a unique stationary distribution that can be its start."""
    if chain.order > 1:
        raise InputError('"stationary" requires a chain of first order.', argument="start")
    if chain.has_end:
        raise InputError(
            "a chain with end probabilities has no stationary distribution.", argument="start"
        )
    is_fixed = ~free_edges & (chain.probabilities > 0) & (chain.probabilities < 1)
    if chain.n_states > 1 and is_fixed[chain.graph.start_edges].any():
        raise InputError("the start cannot be both fixed and stationary.", argument="start")
    if not chain.graph.is_connected:
        raise InputError(
            '"stationary" needs every state to be reachable from every other.', argument="start"
        )


def compute_min_self_transitions(
    min_duration: object, chain: Chain, free_edges: Mask
) -> Floats | None:
    """Return each state's minimum self-transition probability, `1 - 1 / min_duration`."""
    if min_duration is None:
        return None
    if chain.order > 1:
        raise InputError(
            "a minimum dwell time requires a chain of first order.", argument="min_duration"
        )
    graph = chain.graph
    durations = broadcast_argument("min_duration", min_duration, (chain.n_states,))
    is_valid = (durations >= 1) & (durations <= 1e15)
    validation.validate_entries(
        "min_duration", durations, is_valid, "it must be from 1 to 1e15 steps"
    )
    minimum = 1 - 1 / durations
    free_mass = np.add.reduceat(chain.probabilities * free_edges, graph.row_offsets[:-1])[:-1]
    maximum = np.where(
        free_edges[graph.self_transition_edges],
        free_mass,
        chain.probabilities[graph.self_transition_edges],
    )
    if not (is_feasible := minimum <= maximum + 1e-15).all():
        state = int(is_feasible.argmin())
        raise InputError(
            f"entry [{state}] is {durations[state]:g}, which requires a self-transition "
            f"probability of at least {minimum[state]:.6g}, but fixed or forbidden transitions "
            f"limit it to {maximum[state]:.6g}.",
            argument="min_duration",
        )
    return minimum
