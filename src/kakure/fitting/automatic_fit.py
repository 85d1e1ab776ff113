"""Fitting with automatic initialization."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Unpack

import numpy as np
from numpy.typing import ArrayLike

from kakure.cluster import DistributedSequences, PartitionSet, is_distributed
from kakure.cluster.sequences import sample_partitions
from kakure.core import validation
from kakure.core.errors import InputError, ObservationError, format_values
from kakure.core.types import Name, Observations
from kakure.data.inputs import fill_time_gaps, read_sequences, update_schema
from kakure.data.labels import StateLabels
from kakure.data.naming import align_labelled
from kakure.data.sequences import ColumnSchema, PartitionedSequences, Sequences
from kakure.emissions import Emissions
from kakure.emissions.registry import create_placeholder_emissions
from kakure.emissions.regression.construction import add_regressions
from kakure.emissions.regression.linear import MAX_LAGS
from kakure.fitting import structure
from kakure.fitting.optimizers.protocol import Optimizer
from kakure.fitting.options import (
    FitOptions,
    attach_sequence_weights,
    build_objective,
    get_input_options,
    is_start_stationary,
    validate_sequence_weights,
)
from kakure.fitting.parameter_names import align_options, resolve_names, shift_origin
from kakure.fitting.result import Fit
from kakure.fitting.result_builder import build_fit, build_search_fit
from kakure.fitting.search.driver import OptimumSearch
from kakure.fitting.state_order import order_states
from kakure.fitting.supervised.estimator import SupervisedEstimator
from kakure.fitting.supervised.second_order import SecondOrderEstimate, expand_template
from kakure.inference import binding
from kakure.inference.model_parts import ModelParts, get_parts
from kakure.model import learned_zeros
from kakure.model.hmm import HMM, build_model, replace_parameters, replace_schema
from kakure.transitions.expansions import MAX_SECOND_ORDER_STATES

MAX_STATES = 2000

type FamilySpec = str | type[Emissions] | Mapping[str, str | type[Emissions] | None]
"""One emission family for all columns, or a family for each column."""


def fit(
    x: Observations,
    n_states: int | None = None,
    family: FamilySpec | None = None,
    seed: int | np.random.Generator = 0,
    *,
    lengths: ArrayLike | None = None,
    columns: Iterable[str] | None = None,
    covariance: str | None = None,
    components: int | None = None,
    trials: ArrayLike | None = None,
    topology: str | ArrayLike | None = None,
    band: int | None = None,
    end: bool | None = None,
    fixed: Mapping[str, object] | None = None,
    order: int = 1,
    lags: int = 0,
    max_iter: int = 1000,
    progress: Callable[[float], None] | None = None,
    **options: Unpack[FitOptions],
) -> Fit:
    """Fit an HMM by a multi-start search, with no initial values.

    Ctrl-C returns the best fit so far. See docs/fitting.md.

    Parameters
    ----------
    x : array_like or data frame
        One sequence or several, as for `HMM`, whose input options also apply.
    n_states : int, optional
        The number of hidden states. By default, the number of distinct labels.
    family : str, type or dict, optional
        The emission family, or a dict with one for each column. The default is categorical for
        text and Gaussian for non-integer numbers. Integer data require a family.
    seed : int or Generator
        Seeds the initial models. The same seed gives the same fit.
    lengths : array_like of shape (sequences,), optional
        The sequence lengths, if `x` is a concatenation of sequences.
    columns : list of str, optional
        The columns of a frame to model. By default, all that have no other role and are not
        dates, identifiers or counters.
    covariance : str, optional
        "diagonal" (the default), "full", "spherical", "tied" or "tied-diagonal".
    components : int, optional
        The number of components in each state of a mixture.
    trials : array_like, optional
        The number of trials of a binomial.
    topology : str or array_like of shape (states, states), optional
        "full", "left-to-right", "banded", or a matrix that is true for allowed transitions. The
        default is full, without the transitions that labels rule out.
    band : int, optional
        The maximum `abs(i - j)` of a transition in a left-to-right or banded topology. Default 1.
    end : bool, optional
        Whether to fit end probabilities. By default, only for labelled sentences.
    fixed : dict, optional
        Fixed values by parameter name, with None for the free entries.
    order : int
        2 for transitions that depend on two states, which requires a label for every step.
    lags : int
        The number of previous observations that a Gaussian mean depends on.
    max_iter : int
        The maximum number of updates from each initial model.
    progress : callable, optional
        Called periodically with the completed fraction of the work.
    **options
        Any of the other parameters below.

    Other Parameters
    ----------------
    pseudocounts : float or dict
        A number to add to every count, or a dict of arrays by parameter name.
    priors : dict
        A `Prior` by parameter name, such as "means", "rates" or "intercepts".
    weights : array_like of shape (sequences,)
        The frequency weight of each sequence.
    start : str or array_like
        "stationary" to use the stationary distribution of the transitions as the start
        distribution, or fixed start probabilities.
    min_duration : float or array_like of shape (states,)
        The minimum mean dwell time, in steps.
    method : str
        "baum-welch" (the default), or "viterbi" to estimate from the most probable path only.
    checkpoint : path
        A file from which the same call can resume after its process was killed.
    device : str
        "cpu", the only supported device.

    Returns
    -------
    Fit
        The best model found, with its convergence history and the other optima.
    """
    validation.validate_keywords(options, FitOptions)
    validation.validate_integer("max_iter", max_iter, 0)
    validation.validate_integer("order", order, 1, 2)
    rng = validation.create_generator(seed)
    if (
        isinstance(family, Mapping)
        and isinstance(x, np.ndarray)
        and set[object](family) == set(range(len(family)))
    ):
        family = dict(sorted(family.items()))  # The keys are an array's column indices.
    schema = ColumnSchema(_resolve_columns(columns, family))
    n_features = 1 if family == "categorical" else None
    input_options = get_input_options(options)
    partitions = (
        PartitionSet(x, lengths, input_options.get("by"), input_options)
        if is_distributed(x)
        else None
    )
    if partitions is None:
        raw_data, labels = read_sequences(x, lengths, n_features, schema, input_options)
    elif input_options.get("labels") is None:
        raw_data, labels = sample_partitions(partitions, n_features, schema, input_options), None
    else:
        raise InputError("on Dask, only kk.baum_welch accepts labels.", argument="labels")
    if isinstance(family, Mapping) and schema.columns:
        family = {name: {str(k): v for k, v in family.items()}.get(name) for name in schema.columns}
    states = _resolve_state_names(n_states, labels, raw_data)
    if partitions is None:
        raw_data, labels = fill_time_gaps(raw_data, labels, schema, input_options, len(states))
    if labels and isinstance(topology, str):
        allowed = structure.build_allowed_transitions(topology, band, len(states), False)
        states = order_states(states, labels, raw_data, allowed)
    schema = update_schema(raw_data.schema or schema, raw_data, input_options)
    raw_data.state_mask = labels and labels.to_state_mask(states, raw_data)
    try:
        covariance = None if covariance == "diagonal" else covariance
        settings = {"covariance": covariance, "components": components, "trials": trials}
        placeholder = create_placeholder_emissions(family, raw_data, len(states), **settings)
    except ObservationError as error:
        raise raw_data.locate_error(error) from None
    placeholder, data = binding.encode_observations(
        placeholder.name_parts(schema.columns), raw_data, input_options
    )
    fixed, options = align_options(fixed, options, states, placeholder, schema.columns)
    placeholder = add_regressions(
        placeholder, data, validation.validate_integer("lags", lags, 0, MAX_LAGS)
    )
    placeholder = shift_origin(placeholder, fixed, options.get("priors"))
    data = data if partitions else attach_sequence_weights(data, options.get("weights"))
    supervised = labels and SupervisedEstimator(labels.to_path(states), states, data)
    if order > 1:
        _validate_second_order(supervised, states, fixed, options)
    if end is None:
        has_transition_inputs = (
            "transition_covariates" in data.covariates or schema.requires_transitions
        )
        end = bool(
            supervised
            and not has_transition_inputs
            and supervised.should_fit_end(placeholder)
            and not is_start_stationary(options)
        )
    allowed = structure.build_allowed_transitions(
        align_labelled(topology, states, states), band, len(states), end
    )
    topology_mask = allowed
    if supervised:
        allowed = supervised.restrict_transitions(allowed, topology is not None)
        placeholder, pseudocounts = supervised.build_smoothing(placeholder, end)
        if (user_pseudocounts := options.get("pseudocounts")) is None or isinstance(
            user_pseudocounts, Mapping
        ):
            options["pseudocounts"] = pseudocounts | resolve_names(
                user_pseudocounts or {}, placeholder, False
            )
    chain, placeholder, fixed_masks = structure.apply_fixed_values(
        allowed, placeholder, resolve_names(fixed, placeholder, as_values=True)
    )
    chain = structure.add_transition_inputs(chain, data, input_options.get("transitions"))
    metadata = build_model(ModelParts(chain, placeholder, states).with_schema(schema))
    chain, data = get_parts(metadata).apply_chain_options(data, input_options)
    chain, _, data = binding.build_problem(chain, placeholder, data, input_options)
    full_data: PartitionedSequences = data
    if partitions:
        weights = validate_sequence_weights(options.get("weights"), partitions.n_sequences)
        full_data = DistributedSequences.from_partitions(
            partitions, get_parts(metadata), input_options, weights
        )
        metadata = replace_schema(metadata, update_schema(schema, full_data, input_options))
    objective, chain = build_objective(chain, placeholder, full_data, fixed_masks, options)
    if supervised and supervised.is_complete:
        emissions = supervised.initialize_emissions(objective, (chain, placeholder), rng)
        optimizer = supervised.run_em(objective, (chain, emissions), max_iter)
        if order > 1:
            is_smoothed = options["pseudocounts"] != 0
            result = _fit_second_order(supervised, optimizer, metadata, max_iter, is_smoothed)
        else:
            result = build_fit(optimizer, metadata)
        model = supervised.record_learned_zeros(result.model, topology_mask, allowed)
        return replace(result, model=model, n_starts=0)
    search = OptimumSearch(objective, max_iter, progress or (lambda fraction: None))
    try:
        search.run_search((chain, placeholder), rng)
    except KeyboardInterrupt:
        if not search.recover_best_result():
            raise
        search.optima[0].optimizer.stop_reason = "interrupted"
    return build_search_fit(search, metadata)


def _fit_second_order(
    supervised: SupervisedEstimator,
    first_order: Optimizer,
    metadata: HMM,
    max_iter: int,
    is_smoothed: bool,
) -> Fit:
    """Return the second-order fit that backs off to the result of `first_order`."""
    objective, statistics = first_order.objective, first_order.iterate.statistics
    chain, emissions = first_order.iterate.parameters
    trigram_counts = supervised.count_ngrams(3)
    if chain.is_time_varying:
        pseudocounts = objective.transition_constraints.pseudocounts
        counts = statistics.counts + (0 if pseudocounts is None else pseudocounts)
        estimate = SecondOrderEstimate(trigram_counts, chain.build_mean_chain(counts), is_smoothed)
        objective, initial = estimate.build_logit_objective(objective)
        return build_fit(supervised.run_em(objective, (initial, emissions), max_iter), metadata)
    # The estimate has a closed form, and changes only the path's term of the log-likelihood.
    estimate = SecondOrderEstimate(trigram_counts, chain, is_smoothed)
    labelled_data = supervised.path, objective.data.offsets, objective.data.weights
    improvement = estimate.chain.compute_path_log_probability(*labelled_data)
    improvement -= chain.compute_path_log_probability(*labelled_data)
    template = expand_template(objective.template[0]), objective.template[1]
    zeros = learned_zeros.find_learned_zeros(template, estimate.chain, emissions)
    result = build_fit(first_order, metadata)
    return replace(
        result,
        model=replace_parameters(result.model, estimate.chain, emissions, zeros),
        _mean_chain=chain,
        log_likelihood=result.log_likelihood + improvement,
        history=result.history + improvement,
        n_parameters=result.n_parameters + estimate.n_added_parameters,
    )


def _validate_second_order(
    supervised: SupervisedEstimator | None,
    states: tuple[Name, ...],
    fixed: object,
    options: FitOptions,
) -> None:
    if not (supervised and supervised.is_complete):
        hint = 'Rows are absent from the time grid: to ignore that, set time_step to "rows".'
        raise InputError(
            "a second order is learned from labels, one for every step.",
            argument="order",
            hint=hint if supervised and supervised.has_absent_steps else None,
        )
    validation.validate_integer(
        "order: the number of states", len(states), 1, MAX_SECOND_ORDER_STATES
    )
    has_start = is_start_stationary(options) or "start" in get_input_options(options)
    has_other_options = any(
        options.get(name) is not None for name in ("min_duration", "transitions")
    )
    if fixed or has_start or has_other_options:
        raise InputError(
            "a second order takes no fixed=, min_duration=, start= or transitions=.",
            argument="order",
        )


def _resolve_columns(
    columns: Iterable[str] | None, family: FamilySpec | None
) -> tuple[str, ...] | None:
    """Return the names of the columns to model, from `columns` or the keys of `family`."""
    columns = [columns] if isinstance(columns, str) else columns
    if isinstance(family, Mapping):
        family_columns = tuple(map(str, family))
        if columns is not None and (
            unlisted_columns := set(family_columns) - set(map(str, columns))
        ):
            raise InputError(
                f"the dict names {format_values(unlisted_columns)}, which columns= leaves out.",
                argument="family",
            )
        columns = family_columns if columns is None else columns
    if columns is None:
        return None
    names = tuple(map(str, columns))
    return tuple(map(str, validation.validate_names("columns", names, len(names), "columns")))


def _resolve_state_names(
    n_states: int | None, labels: StateLabels | None, data: Sequences
) -> tuple[Name, ...]:
    """Return the sorted state names: the labels, and integers for any additional states."""
    names = labels.names if labels else []
    if labels and not names and n_states is None:
        raise InputError("no step has a label.", argument="labels")
    n = validation.validate_integer("n_states", n_states or len(names) or n_states, 1, MAX_STATES)
    if n < len(names):
        raise InputError(
            f"got {n}, but there are {len(names)} different labels.", argument="n_states"
        )
    if n > data.n_steps and not names:
        raise InputError(
            f"{n:,} is more than the {data.n_steps} observations.", argument="n_states"
        )
    unnamed = [i for i in range(n) if i not in set(names)][: n - len(names)]
    return tuple(validation.sort_names(names + unnamed))
