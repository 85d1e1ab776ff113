"""Select and run the native fitting procedure for an estimator's settings."""

import logging
import math
from dataclasses import replace
from numbers import Real

import numpy as np

from kakure.core import validation
from kakure.core.errors import InputError, format_value
from kakure.core.types import Observations
from kakure.data.sequences import Sequences
from kakure.emissions.numeric import require_observed
from kakure.estimators.arguments import compute_pseudocounts, create_generator
from kakure.estimators.attributes import (
    ATTRIBUTE_NAMES,
    CHAIN_LETTERS,
    ParametersByLetter,
    get_native_names,
)
from kakure.estimators.monitor import (
    DEFAULT_TOL,
    ConvergenceMonitor,
    compute_last_gain,
    reset_monitor,
)
from kakure.estimators.settings import EstimatorSettings
from kakure.fitting.objective import Objective
from kakure.fitting.optimizers.boundary import release_boundary
from kakure.fitting.options import build_objective
from kakure.fitting.reinitialization import reinitialize_degenerate_states
from kakure.fitting.result import Fit
from kakure.fitting.result_builder import build_search_fit
from kakure.fitting.search.driver import OptimumSearch
from kakure.fitting.search.multi_start import TRIAL_TOLERANCE
from kakure.fitting.warm_start import create_optimizer
from kakure.inference.model_parts import get_parts
from kakure.model import learned_zeros
from kakure.model.hmm import HMM, Lengths, replace_parameters

_CHAIN_PRIORS = frozendict(startprob_prior="start", transmat_prior="transitions")
_logger = logging.getLogger("kakure")


class Trainer:
    """The state of one `fit` call. Parameters are identified by their letters."""

    def __init__(self, estimator: EstimatorSettings, x: Observations, lengths: Lengths) -> None:
        self._estimator, self._monitor = estimator, estimator.monitor_
        self._n_iter = _resolve_max_iter(estimator.n_iter, self._monitor)
        self._initial_values = _get_initial_values(estimator)
        letters = set(estimator._parameter_letters)
        self._uninitialized = letters - self._initial_values.keys()
        self._fixed = letters - _parse_letters("params", estimator.params)
        sequences = Sequences.from_observations(x, lengths, None)
        self._n_features = estimator._n_features
        if estimator._location_letter in self._initial_values:
            self._n_features = estimator.n_features
        else:
            require_observed(sequences)
            if self._n_features is None:
                self._n_features = estimator._infer_n_features(sequences)
        estimator._time_step = None
        self._template = self._build_model({})
        self._data = get_parts(self._template).build_problem(x, lengths).data
        estimator._time_step = self._data.schema and self._data.schema.time_step
        self._unassigned = self._uninitialized - _parse_letters(
            "init_params", estimator.init_params
        )
        self._unassigned |= {
            letter
            for letter, value in estimator._unassigned.items()
            if np.array_equal(value, self._initial_values.get(letter, ()))
        }
        estimator._check_training_data(self._data)

    def fit_estimator(self) -> None:
        estimator, location = self._estimator, self._estimator._location_letter
        reset_monitor(self._monitor)
        has_initial_locations = location in self._initial_values
        preset_letters = (
            self._uninitialized if has_initial_locations else self._uninitialized & self._fixed
        )
        initial_values = estimator._compute_initial_values(self._data, preset_letters)
        model = self._build_model(initial_values) if initial_values else self._template
        if has_initial_locations:
            self._run_em(model, self._n_iter)
            return
        objective = self._build_objective(model, self._fixed)
        if (
            location in self._fixed
            or self._initial_values.keys() - self._fixed
            or _clip_negative_pseudocounts(objective) is not objective
        ):
            self._run_em(self._complete_initial_model(model), self._n_iter)
        else:
            self._apply_search_result(self._run_search(model, objective, self._n_iter))

    def _build_model(self, values: ParametersByLetter) -> HMM:
        return self._estimator._build_model(values | self._initial_values, self._n_features)

    def _build_objective(self, model: HMM, fixed_letters: set[str]) -> Objective:
        estimator, chain, names = self._estimator, get_parts(model).chain, get_native_names(model)
        fixed = [names[letter] for letter in fixed_letters]
        objective, _ = build_objective(
            chain, model.emissions, self._data, fixed, {}, model.learned_zeros
        )
        if min_variance := estimator._get_min_variance():
            objective = replace(
                objective,
                emission_constraints=replace(
                    objective.emission_constraints, min_variance=min_variance
                ),
            )
        counts, layouts = np.zeros(chain.graph.n_edges), chain.parameter_layouts
        for name, native_name in _CHAIN_PRIORS.items():
            edges, shape, indices = layouts[native_name]
            counts[edges] = compute_pseudocounts(name, getattr(estimator, name), shape)[indices]
        if (counts := counts * objective.transition_constraints.free_mask).any():
            objective = replace(
                objective,
                transition_constraints=replace(
                    objective.transition_constraints, pseudocounts=counts
                ),
            )
        priors = {
            name: prior
            for name, prior in estimator._build_priors(model.emissions).items()
            if any(map(np.count_nonzero, prior))
        }
        if priors:  # Unlike the data, a prior can change a probability of 0.
            objective = replace(
                objective,
                emission_constraints=replace(objective.emission_constraints, priors=priors),
                learns_emissions=True,
            )
        return objective

    def _run_search(self, template: HMM, objective: Objective, max_iter: int) -> Fit:
        seed, n_steps = self._estimator.random_state, self._data.n_steps
        if template.n_states > n_steps:
            reason = f"{template.n_states:,} is more than the {n_steps:,} samples"
            raise InputError(f"{reason}.", argument="n_components")
        search = OptimumSearch(objective, max_iter, lambda fraction: None)
        search.run_search(
            (get_parts(template).chain, template.emissions),
            create_generator(0 if seed is None else seed),
        )
        return build_search_fit(search, template)

    def _complete_initial_model(self, template: HMM) -> HMM:
        """Combine the assigned initial values with emissions that the search finds for them."""
        location = self._estimator._location_letter
        fixed_letters = self._fixed - {location}
        # Fix an assigned chain only if it distinguishes the states. Otherwise it just constrains.
        fixed_with_chain = fixed_letters | (self._initial_values.keys() & set(CHAIN_LETTERS))
        if not self._build_objective(template, fixed_with_chain).is_symmetric(
            get_parts(template).chain
        ):
            fixed_letters = fixed_with_chain
        objective = _clip_negative_pseudocounts(self._build_objective(template, fixed_letters))
        fit = self._run_search(template, objective, 0 if location in self._fixed else self._n_iter)
        values = self._estimator._extract_parameters(fit.model)
        return self._build_model(
            {letter: values[letter] for letter in self._uninitialized - set(CHAIN_LETTERS)}
        )

    def _apply_search_result(self, fit: Fit) -> None:
        """Store the search's best fit. With a custom stopping rule, first continue it by EM."""
        monitor, log_prior = self._monitor, fit.history[-1] - fit.log_likelihood
        for objective_value in fit.history[:-1]:
            monitor.report(float(objective_value - log_prior))
        if self._has_custom_stopping_rule():
            self._run_em(fit.model, self._n_iter - (len(fit.history) - 1))
        else:
            monitor._verdict = fit.converged
            self._store_model(fit.model)

    def _has_custom_stopping_rule(self) -> bool:
        is_default = type(self._monitor) is ConvergenceMonitor and self._monitor.tol == DEFAULT_TOL
        return self._estimator.tol is not None or not is_default

    def _run_em(self, model: HMM, n_iter: int) -> None:
        """Run unaccelerated EM until the monitor reports convergence, or for `n_iter` updates."""
        monitor = self._monitor
        is_default_monitor = type(monitor) is ConvergenceMonitor
        # Under a prior the likelihood may decrease, which is a gain below any explicit `tol`.
        stops_on_decrease = is_default_monitor and self._has_custom_stopping_rule()
        chain = learned_zeros.add_edges(model.learned_zeros, get_parts(model).chain)
        model = replace_parameters(model, chain, model.emissions)
        objective = self._build_objective(model, self._fixed)
        can_release = bool(model.learned_zeros and n_iter)
        optimizer = create_optimizer(
            objective,
            chain,
            model.emissions.apply_bounds(objective.emission_constraints),
            can_release,
        )

        def release_learned_zeros() -> bool:
            iterate = release_boundary(objective, optimizer.iterate, DEFAULT_TOL)
            if (
                iterate is None
                and can_release
                and optimizer.iterate.objective_value > optimizer.history[0] + TRIAL_TOLERANCE
            ):
                iterate = reinitialize_degenerate_states(objective, optimizer.iterate)
            optimizer.iterate = iterate or optimizer.iterate
            return iterate is not None

        try:
            if can_release:
                release_learned_zeros()
            for n_updates in range(1, n_iter + 1):
                if not is_default_monitor:  # A custom monitor may read the attributes.
                    self._store_model(replace_parameters(model, *optimizer.iterate.parameters))
                monitor.report(optimizer.iterate.statistics.log_likelihood)
                is_last = monitor.converged and (
                    self._has_custom_stopping_rule() or not release_learned_zeros()
                )
                is_last = is_last or n_updates == n_iter
                is_last = is_last or (
                    stops_on_decrease and compute_last_gain(monitor) < monitor.tol
                )
                optimizer.run_iterations(n_updates, None, is_final=is_last)
                if is_last or optimizer.stop_reason == "fell":
                    break
        finally:  # Keep the current iterate after a KeyboardInterrupt.
            parameters = optimizer.iterate.parameters
            zeros = learned_zeros.find_learned_zeros(objective.template, *parameters)
            self._store_model(replace_parameters(model, *parameters, zeros))

    def _store_model(self, model: HMM) -> None:
        preserved_letters = self._fixed - self._uninitialized
        values = self._estimator._extract_parameters(model)
        self._estimator._assign_parameters(
            {letter: value for letter, value in values.items() if letter not in preserved_letters}
        )
        self._estimator._store_learned_zeros(model)
        self._estimator._unassigned = frozendict(
            {letter: values[letter].copy() for letter in self._unassigned}
        )


def _clip_negative_pseudocounts(objective: Objective) -> Objective:
    """Clip pseudocounts at 0. With negative ones, a search would maximize the number of zeros."""
    counts = objective.transition_constraints.pseudocounts
    priors = dict(objective.emission_constraints.priors)
    if counts is not None and counts.min() < 0:
        objective = replace(
            objective,
            transition_constraints=replace(
                objective.transition_constraints, pseudocounts=counts.clip(0)
            ),
        )
    for name in priors.keys() & {"probabilities", "weights"}:
        if priors[name].total.min() < 0:
            priors[name] = priors[name]._replace(total=priors[name].total.clip(0))
            objective = replace(
                objective,
                emission_constraints=replace(objective.emission_constraints, priors=priors),
            )
    return objective


def _parse_letters(name: str, letters: str) -> set[str]:
    try:
        return set(letters)
    except TypeError:
        raise InputError(
            f'expected letters, such as "st", got {format_value(letters)}.', argument=name
        ) from None


def _get_initial_values(estimator: EstimatorSettings) -> ParametersByLetter:
    """Return the assigned values that are not in `init_params`, and warn about the others."""
    assigned = estimator._get_assigned()
    reinitialized = _parse_letters("init_params", estimator.init_params)
    if discarded := [letter for letter in assigned if letter in reinitialized]:
        _logger.warning(
            "fit discards the present %s. To start from them, take %s out of init_params.",
            ", ".join(ATTRIBUTE_NAMES[letter] for letter in discarded),
            format_value("".join(discarded)),
        )
    return {letter: value for letter, value in assigned.items() if letter not in reinitialized}


def _resolve_max_iter(n_iter: int | None, monitor: ConvergenceMonitor) -> int:
    if not isinstance(monitor.tol, Real) or math.isnan(monitor.tol):
        raise InputError(f"expected a number, got {format_value(monitor.tol)}.", argument="tol")
    limits = [monitor.n_iter] if n_iter is None else [n_iter, monitor.n_iter]
    return min(validation.validate_integer("n_iter", limit, 0) for limit in limits)
