"""The structure of the model that `fit` builds: its topology, fixed values and covariates."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike

from kakure.core import validation
from kakure.core.errors import InputError, format_value
from kakure.core.types import Floats, Mask
from kakure.data.covariates import Design
from kakure.data.sequences import Sequences
from kakure.emissions import Emissions
from kakure.fitting.entries import broadcast_argument
from kakure.parameters.domains import SIMPLEX
from kakure.transitions import Chain, Logit
from kakure.transitions.edges import is_sparse
from kakure.transitions.per_step import average_matrices, build_per_step_chain, validate_matrices

TOPOLOGIES = "full", "left-to-right", "banded"


def build_allowed_transitions(
    topology: str | ArrayLike | None, band: int | None, n_states: int, end: bool
) -> Mask:
    """Return a (from, to) mask whose last row is the start, and whose last column is the end."""
    table = np.ones((n_states + 1,) * 2, bool)
    table[:-1, -1], table[-1, -1] = validation.validate_bool("end", end), False
    transitions, topology = table[:-1, :-1], "full" if topology is None else topology
    if (
        isinstance(topology, str)
        and validation.validate_choice("topology", topology, TOPOLOGIES) != "full"
    ):
        bandwidth = validation.validate_integer("band", 1 if band is None else band, 1)
        offsets = np.arange(n_states) - np.arange(n_states)[:, None]
        transitions &= abs(offsets) <= bandwidth
        if topology == "left-to-right":
            transitions &= offsets >= 0
            table[-1, 1:] = False
    elif band is not None:
        raise InputError(
            'a band requires the topology "left-to-right" or "banded".', argument="band"
        )
    elif not isinstance(topology, str):
        dense = topology.toarray() if is_sparse(topology) else topology
        if (matrix := broadcast_argument("topology", dense, transitions.shape)).shape != np.shape(
            dense
        ):
            raise InputError(
                f"expected a name, or a matrix of shape {transitions.shape}.", argument="topology"
            )
        transitions &= matrix > 0
        if not (has_transition := table[:-1].any(axis=1)).all():
            raise InputError(
                f"state {has_transition.argmin()} has no allowed transition.", argument="topology"
            )
    return table


def apply_fixed_values(
    allowed: Mask, emissions: Emissions, fixed: object
) -> tuple[Chain, Emissions, dict[str, Mask]]:
    """Return a valid model with the `allowed` transitions and `fixed` values, and their masks."""
    fixed = {} if fixed is None else fixed
    if not isinstance(fixed, Mapping):
        raise InputError(
            'with no model to take values from, expected a dict such as {"means": [0, None]}, '
            f"got {format_value(fixed)}.",
            argument="fixed",
            hint="kk.baum_welch can fix the values of an existing model.",
        )
    has_end = bool(allowed[:-1, -1].any())
    table, parameters, masks = np.where(allowed, np.nan, 0), emissions.parameters, {}
    views = {"start": table[-1, :-1], "transitions": table[:-1, :-1]}
    views |= {"end": table[:-1, -1]} if has_end else {}
    for name, raw_values in fixed.items():
        validation.validate_choice("fixed", name, [*views, *parameters])
        entries = np.asarray(raw_values, dtype=object).ravel()
        if entries.size and isinstance(entries[0], bool):
            raise InputError(
                "expected values, and None where an entry is free.", argument=f"fixed: {name}"
            )
        values = broadcast_argument(f"fixed: {name}", raw_values, (views | parameters)[name].shape)
        masks[name] = ~np.isnan(values)
        if name in views:
            validation.validate_entries(
                f"fixed: {name}", values, ~(values < 0), "it cannot be negative"
            )
            np.copyto(views[name], values, where=masks[name])
        elif emissions.domains[name] is SIMPLEX:
            parameters[name] = _complete_distributions(name, values)
        else:
            parameters[name] = np.where(masks[name], values, parameters[name])
    table[-1:], table[:-1] = (
        _complete_distributions("start", table[-1:]),
        _complete_distributions("transitions", table[:-1]),
    )
    if masks.keys() & parameters.keys():
        for name in masks.keys() & parameters.keys():
            validation.validate_entries(
                f"fixed: {name}",
                parameters[name],
                np.isfinite(parameters[name]),
                "it must be finite",
            )
            emissions.domains[name].validate_values(f"fixed: {name}", parameters[name])
        emissions = emissions.with_parameters(**parameters)
        type(emissions)(**emissions.arguments)  # The constructor checks what the domains cannot.
    return Chain.from_dense(table, has_end), emissions, masks


def _complete_distributions(name: str, rows: Floats) -> Floats:
    """Replace the NaNs in each row by equal fractions of its remaining probability."""
    is_free = np.isnan(rows)
    remaining = 1 - np.nansum(rows, axis=-1, keepdims=True)
    fractions = remaining.clip(0) / np.maximum(is_free.sum(axis=-1, keepdims=True), 1)
    return validation.validate_distributions(f"fixed: {name}", np.where(is_free, fractions, rows))


def add_transition_inputs(chain: Chain, data: Sequences, matrices: ArrayLike | None) -> Chain:
    """Return the chain with zero slopes on any covariates, or with the mean of `matrices`."""
    n, name = chain.n_states, "transition_covariates"
    if name in data.covariates:
        design = Design.from_data(name, data.covariates[name], data)
        return chain.with_model(Logit.from_design(chain.to_matrix(chain.probabilities), design))
    if matrices is None:
        return chain
    inputs = validate_matrices(matrices, n, data)
    return average_matrices(build_per_step_chain(chain), inputs, data.offsets)
