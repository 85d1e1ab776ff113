"""Combine a model's components with input data into a `Problem`."""

from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from kakure.backends.protocol import Problem
from kakure.core import validation
from kakure.core.errors import InputError, ObservationError
from kakure.core.logarithms import compute_log
from kakure.core.types import Floats, Name
from kakure.data.inputs import InputOptions
from kakure.data.naming import align_labelled
from kakure.data.sequences import Sequences, StateMask, to_kernel_array
from kakure.emissions import Emissions
from kakure.transitions import Chain
from kakure.transitions.per_step import build_per_step_chain, validate_matrices
from kakure.transitions.stationary import compute_limiting_distribution

_UNSEEN_CHOICES = "error", "missing"


def encode_observations(
    emissions: Emissions, raw: Sequences, options: InputOptions
) -> tuple[Emissions, Sequences]:
    """Return the emissions to use, and the data with observations encoded for the kernels."""
    is_unknown_missing = (
        "unseen" in options
        and validation.validate_choice("unseen", options["unseen"], _UNSEEN_CHOICES) != "error"
    )
    try:
        emissions, values = emissions.bind_observations(raw.feature_table, is_unknown_missing)
    except ObservationError as error:
        raise raw.locate_error(error) from None
    data = raw.with_values(values)
    if data.covariates:
        has_missing = emissions.count_missing(values) > 0
        data.is_unobserved = emissions.get_missing_mask(values).all(axis=1) if has_missing else None
    return emissions, data


def build_problem(
    chain: Chain, emissions: Emissions, data: Sequences, options: InputOptions
) -> Problem:
    """Return the problem for encoded data, with its covariates bound."""
    data = emissions.bind_inputs(data)
    if chain.is_time_varying or options or data.covariates:
        chain, data = bind_transition_inputs(chain, data, options)
    return Problem(chain, emissions, data)


def validate_start(
    start: str | ArrayLike, chain: Chain, states: tuple[Name, ...], data: Sequences
) -> Floats:
    """Return the option `start` as (1, states) or (sequences, states) probabilities."""
    if isinstance(start, str):
        validation.validate_choice("start", start, ["stationary"])
        if chain.has_end:
            raise InputError("a chain that ends has no stationary distribution.", argument="start")
        return compute_limiting_distribution(chain)[None]
    names = (
        tuple(data.schema.sequence_names) if data.schema and data.schema.sequence_names else None
    )
    labels = (names, states) if getattr(start, "ndim", 1) == 2 else (states,)
    shapes = {1: "(states,)", 2: "(sequences, states)"}
    array = validation.validate_array("start", align_labelled(start, *labels), shapes)
    if array.shape not in ((len(states),), (data.n_sequences, len(states))):
        expected = f"({len(states)},) or ({data.n_sequences}, {len(states)})"
        raise InputError(f"expected shape {expected}, got {array.shape}.", argument="start")
    return validation.validate_distributions("start", array).reshape(-1, len(states))


def apply_start(
    start: str | ArrayLike, chain: Chain, states: tuple[Name, ...], data: Sequences
) -> tuple[Chain, Sequences]:
    """Return the chain and the data for the option `start`."""
    rows = validate_start(start, chain, states, data)
    if len(rows) == 1:
        return chain.with_start(rows[0]), data
    # The chain starts from the mean, and each sequence's first step is weighted by its own ratio.
    mean, set_indices = rows.mean(axis=0), np.zeros((data.n_steps, 1))
    set_indices[data.offsets[:-1], 0] = np.arange(1, len(rows) + 1)
    table = np.pad(compute_log(rows / np.where(mean > 0, mean, 1)), ((1, 0), (0, 0)))
    weights = StateMask(to_kernel_array(set_indices, np.int64), table)
    return chain.with_start(mean), replace(data, start_weights=weights)


def bind_transition_inputs(
    chain: Chain, data: Sequences, options: InputOptions
) -> tuple[Chain, Sequences]:
    """Return the chain to use, and the data with that chain's `transition_inputs`."""
    name = "transition_covariates"
    if (matrices := options.get("transitions")) is not None:
        chain = build_per_step_chain(chain)
        data = replace(data, transition_inputs=validate_matrices(matrices, chain.n_states, data))
    if design := chain.model.design:
        terms = design.build_matrix(name, data.covariates.get(name, {}), data)
        data = replace(data, transition_inputs=to_kernel_array(terms, np.float64))
    elif name in data.covariates:
        raise InputError("the model's transitions depend on none.", argument=name)
    return chain, data
