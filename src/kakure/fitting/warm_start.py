"""Fitting from an initial model."""

from collections.abc import Iterable, Mapping
from typing import Unpack

from numpy.typing import ArrayLike

from kakure.cluster import DistributedSequences, PartitionSet, is_distributed
from kakure.core import validation
from kakure.core.errors import ImpossibleSequenceError, InputError, format_value
from kakure.core.types import Observations
from kakure.data.inputs import InputOptions, update_schema
from kakure.data.sequences import PartitionedSequences, Sequences
from kakure.emissions import Emissions
from kakure.fitting.objective import Objective
from kakure.fitting.optimizers.boundary import move_off_boundary
from kakure.fitting.optimizers.em import EMOptimizer
from kakure.fitting.options import (
    FitOptions,
    attach_sequence_weights,
    build_objective,
    get_input_options,
    validate_sequence_weights,
)
from kakure.fitting.parameter_names import align_options, shift_origin
from kakure.fitting.reinitialization import reinitialize_degenerate_states
from kakure.fitting.result import Fit
from kakure.fitting.result_builder import build_fit
from kakure.fitting.search.multi_start import TRIAL_TOLERANCE
from kakure.inference.model_parts import get_parts
from kakure.model import learned_zeros
from kakure.model.hmm import HMM, replace_parameters, replace_schema
from kakure.transitions import Chain


def baum_welch(
    model: HMM,
    x: Observations,
    lengths: ArrayLike | None = None,
    *,
    max_iter: int = 1000,
    tol: float | None = 1e-6,
    fixed: str | Iterable[str] | Mapping[str, ArrayLike] = (),
    **options: Unpack[FitOptions],
) -> Fit:
    """Fit by the Baum-Welch algorithm, from an initial model.

    Ctrl-C returns the fit so far.

    Parameters
    ----------
    model : HMM
        The initial parameters. A structural zero remains 0. An entry in its `learned_zeros`
        changes if that increases the likelihood.
    x : array_like or data frame
        One sequence or several, as for `HMM`.
    lengths : array_like of shape (sequences,), optional
        The sequence lengths, if `x` is a concatenation of sequences.
    max_iter : int
        The maximum number of updates.
    tol : float or None
        Stop when an update improves the objective by at most this. With None, run exactly
        `max_iter` updates.
    fixed : str, list of str or dict
        The parameters to keep constant: "start", "transitions", "end", "emissions" or an emission
        parameter, such as "means" or "intercepts". A dict gives a mask of entries for each name.
    **options
        `pseudocounts`, `priors`, `weights`, `start`, `min_duration`, `method` and `checkpoint`,
        as for `fit`, and the input options of `HMM`.

    Returns
    -------
    Fit
        The fitted model, with its convergence history.
    """
    if not isinstance(model, HMM):
        if isinstance(model, Fit):
            raise InputError(
                "expected a kk.HMM, got a Fit.", argument="model", hint="Pass its .model."
            )
        raise InputError(
            f"expected a kk.HMM, got {format_value(model)}.",
            argument="model",
            hint="kk.fit needs no model.",
        )
    validation.validate_integer("max_iter", max_iter, 0)
    tol = None if tol is None else validation.validate_float("tol", tol, 0)
    validation.validate_keywords(options, FitOptions)
    input_options, weights = get_input_options(options), options.get("weights")
    if model.learned_zeros or fixed or options.get("priors"):
        emissions = shift_origin(model.emissions, fixed, options.get("priors"))
        model = replace_parameters(
            model, learned_zeros.add_edges(model.learned_zeros, get_parts(model).chain), emissions
        )
    if is_distributed(x):
        partitions = PartitionSet(x, lengths, input_options.get("by", model.by), input_options)
        data: PartitionedSequences = DistributedSequences.from_partitions(
            partitions,
            get_parts(model),
            input_options,
            validate_sequence_weights(weights, partitions.n_sequences),
        )
        sample = Sequences.from_observations(data.sample_values, None, None)
        chain, _ = get_parts(model).apply_chain_options(sample, input_options)
        emissions = model.emissions
    else:
        chain, emissions, local_data = get_parts(model).build_problem(x, lengths, input_options)
        data = attach_sequence_weights(local_data, weights)
    if input_options or data.schema:
        model = _copy_input_schema(model, data, input_options)
        emissions = emissions.name_parts(model.columns)
    if fixed or options:
        fixed, options = align_options(fixed, options, model.states, emissions, model.columns)
    objective, chain = build_objective(chain, emissions, data, fixed, options, model.learned_zeros)
    can_release = bool(model.learned_zeros and max_iter)
    optimizer = create_optimizer(objective, chain, emissions, can_release)
    try:
        if can_release:
            optimizer.try_boundary_release(max_iter, tol or 0.0)
        optimizer.run_iterations(max_iter, tol, is_final=True)
        # If the initial model was already optimal, it was fitted to the same data.
        is_new_data = (
            optimizer.history[-1] - optimizer.history[0] > TRIAL_TOLERANCE * objective.weight_scale
        )
        if can_release and is_new_data and not isinstance(data, DistributedSequences):
            while optimizer.is_converged and optimizer.resume_from(
                reinitialize_degenerate_states(objective, optimizer.iterate), max_iter
            ):
                optimizer.run_iterations(max_iter, tol, is_final=True)
    except KeyboardInterrupt:
        optimizer.stop_reason = "interrupted"
    return build_fit(optimizer, model)


def create_optimizer(
    objective: Objective, chain: Chain, emissions: Emissions, can_release: bool
) -> EMOptimizer:
    """Return an optimizer at these parameters, moved inward if learned zeros exclude the data."""
    try:
        return EMOptimizer(objective, chain, emissions)
    except ImpossibleSequenceError:
        if not can_release:
            raise
    return EMOptimizer(objective, *move_off_boundary(objective, (chain, emissions)))


def _copy_input_schema(model: HMM, data: PartitionedSequences, input_options: InputOptions) -> HMM:
    """Return the model with the columns and input options that `data` were read with."""
    schema = update_schema(get_parts(model).schema, data, input_options)
    columns = data.schema and data.schema.columns
    if schema.columns is None and columns and len(columns) == model.emissions.n_features > 1:
        schema = schema._replace(columns=columns)
    return replace_schema(model, schema)
