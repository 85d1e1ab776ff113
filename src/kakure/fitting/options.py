"""Validation of the fit options, and construction of the objective from them."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal, cast

from numpy.typing import ArrayLike

from kakure.core import validation
from kakure.core.errors import InputError, format_value, format_values
from kakure.core.types import Floats, PathName
from kakure.data.inputs import InputOptions
from kakure.data.sequences import PartitionedSequences, Sequences
from kakure.emissions import EmissionConstraints, Emissions
from kakure.emissions.constraints import PriorStatistics
from kakure.fitting import constraints
from kakure.fitting.checkpoint import Checkpoint
from kakure.fitting.entries import validate_nonnegative
from kakure.fitting.objective import Objective
from kakure.fitting.parameter_names import resolve_names, resolve_priors
from kakure.fitting.priors import Prior, build_prior_statistics
from kakure.model import learned_zeros
from kakure.model.learned_zeros import LearnedZeros
from kakure.transitions import Chain, ChainConstraints

_START_MODES, _METHODS = ("free", "stationary"), ("baum-welch", "viterbi")


class FitOptions(InputOptions, total=False):
    """The options that `fit` and `baum_welch` share. docs/fitting.md describes them."""

    pseudocounts: float | Mapping[str, ArrayLike] | None
    priors: Mapping[str, Prior] | None
    weights: ArrayLike | None
    min_duration: ArrayLike | None
    method: Literal["baum-welch", "viterbi"]
    checkpoint: PathName | None
    device: Literal["cpu"]


def get_input_options(options: FitOptions) -> InputOptions:
    """Return the options for reading `x`. A string `start` is a constraint, so it is omitted."""
    input_options = {k: v for k, v in options.items() if k in InputOptions.__optional_keys__}
    if isinstance(input_options.get("start"), str):
        del input_options["start"]
    return cast(InputOptions, input_options)


def is_start_stationary(options: FitOptions) -> bool:
    start = options.get("start")
    return (
        isinstance(start, str)
        and validation.validate_choice("start", start, _START_MODES) == "stationary"
    )


def build_objective(
    chain: Chain,
    emissions: Emissions,
    data: PartitionedSequences,
    fixed: object,
    options: FitOptions,
    zeros: LearnedZeros = learned_zeros.NO_LEARNED_ZEROS,
) -> tuple[Objective, Chain]:
    """Return the objective, and the chain projected onto its constraints.

    Zeros that are not listed in `zeros` are structural.
    """
    if not (options or zeros or chain.is_time_varying) and type(fixed) is tuple and not fixed:
        return _build_unconstrained_objective(chain, emissions, data), chain
    initial_chain, is_stationary = chain, is_start_stationary(options)
    has_fixed_start = not isinstance(options.get("start"), str | None)
    if zeros:
        zeros = {n: indices for n, indices in zeros.items() if n != "start" or not has_fixed_start}
        chain, emissions = learned_zeros.build_template(zeros, chain, emissions)
    method = validation.validate_choice("method", options.get("method", "baum-welch"), _METHODS)
    if (device := options.get("device", "cpu")) != "cpu":
        raise InputError(
            f'kakure runs only on "cpu", got {format_value(device)}.', argument="device"
        )
    if chain.is_time_varying and (is_stationary or options.get("min_duration") is not None):
        raise InputError(
            "time-varying transitions take no stationary start or min_duration=.", argument="start"
        )
    fixed = resolve_names(fixed, emissions, as_values=False)
    free_edges, free_coefficients, fixed_emissions = constraints.build_free_masks(
        fixed, chain, emissions
    )
    if is_stationary:
        constraints.validate_stationary_start(chain, free_edges)
    if is_stationary or has_fixed_start:
        free_edges[chain.graph.start_edges] = False
    edge_pseudocounts, priors = build_prior_statistics(
        resolve_names(options.get("pseudocounts"), emissions, as_values=False),
        resolve_priors(options.get("priors"), emissions),
        chain,
        emissions,
    )
    min_self_transitions = constraints.compute_min_self_transitions(
        options.get("min_duration"), chain, free_edges
    )
    transition_constraints = ChainConstraints(
        free_edges,
        edge_pseudocounts if edge_pseudocounts is None else edge_pseudocounts * free_edges,
        min_self_transitions,
        is_stationary,
        free_coefficients,
    )
    emission_constraints = EmissionConstraints(
        Sequences(data.sample_values, data.offsets), fixed_emissions, priors
    )
    if is_stationary or min_self_transitions is not None:
        initial_chain = transition_constraints.normalize_weights(chain, chain.probabilities.copy())
    n_emission_parameters = emissions.count_parameters(emission_constraints)
    n_parameters = transition_constraints.count_parameters(chain) + n_emission_parameters
    objective = Objective(
        data,
        transition_constraints,
        emission_constraints,
        (chain, emissions),
        n_parameters,
        n_emission_parameters > 0,
        method == "viterbi",
    )
    if (path := options.get("checkpoint")) is not None:
        objective = replace(
            objective,
            checkpoint=Checkpoint(path, data, method, objective.learns_emissions, chain.has_end),
        )
    return objective, initial_chain


def _build_unconstrained_objective(
    chain: Chain, emissions: Emissions, data: PartitionedSequences
) -> Objective:
    """Return `build_objective` for no options, whose checks would dominate a short fit."""
    observations = Sequences(data.sample_values, data.offsets)

    def describe_model() -> tuple[ChainConstraints, dict[str, PriorStatistics], int, int]:
        edges = ChainConstraints(chain.probabilities > 0)
        _, priors = build_prior_statistics(None, None, chain, emissions)
        count = emissions.count_parameters(EmissionConstraints(observations))
        return edges, priors, edges.count_parameters(chain), count

    edges, priors, n_edge, n_emission = chain.get_cached(Objective, emissions, describe_model)
    emission_constraints = EmissionConstraints(observations, {}, priors)
    return Objective(
        data, edges, emission_constraints, (chain, emissions), n_edge + n_emission, n_emission > 0
    )


def attach_sequence_weights(data: Sequences, weights: Any) -> Sequences:
    """Return `data` with `weights`: a (sequences,) array, or a mapping by sequence name."""
    if weights is None:
        return data
    names = data.schema and data.schema.sequence_names
    if names and hasattr(weights, "keys"):  # A dict or a Series.
        if absent := [name for name in names if name not in weights]:
            raise InputError(f"there is no weight for {format_values(absent)}.", argument="weights")
        weights = [weights[name] for name in names]
    return replace(data, weights=validate_sequence_weights(weights, data.n_sequences))


def validate_sequence_weights(weights: ArrayLike | None, n_sequences: int) -> Floats | None:
    if weights is None:
        return None
    array = validate_nonnegative(
        "weights", validation.validate_array("weights", weights, {1: "(sequences,)"})
    )
    if len(array) != n_sequences:
        raise InputError(f"got {len(array):,} for {n_sequences:,} sequences.", argument="weights")
    if not array.any():
        raise InputError("the weights are all 0.", argument="weights")
    return array
