"""Conformance checks for an emission family."""

import copy
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np

from kakure.core import validation
from kakure.core.errors import InputError, format_value
from kakure.core.types import Array, Floats
from kakure.data.sequences import Sequences
from kakure.emissions import EmissionConstraints, Emissions
from kakure.emissions.base import NumericEmissions
from kakure.fitting import baum_welch
from kakure.model.hmm import HMM, load
from kakure.parameters.domains import ANGLE, COVARIANCE, SIMPLEX
from kakure.parameters.statistics import Statistics

_PERTURBATION = 0.3  # Of the initial parameters, in units of `parameter_scales`.


def check_family(
    emissions: Emissions,
    reference: Callable[[Array], Floats] | None = None,
    *,
    n_steps: int = 20_000,
    seed: int | np.random.Generator = 0,
) -> None:
    """Check a family's densities, missing values, statistics, serialization and estimates.

    Parameters
    ----------
    emissions : Emissions
        An instance with well-separated states. It must implement `sample`.
    reference : callable, optional
        Returns the true log densities of a sample, of shape (n_steps, n_states), such as SciPy's.
    n_steps : int
        The length of the sample from which the parameters must be recovered.
    seed : int or numpy.random.Generator
        The seed of that sample.

    Raises
    ------
    AssertionError
        If a check fails. The message names the check.
    """
    if not isinstance(emissions, Emissions):
        raise InputError(
            f"expected a family with its parameters, got {format_value(emissions)}.",
            argument="emissions",
        )
    rng, n_states = validation.create_generator(seed), emissions.n_states
    model = HMM(np.full(n_states, 1 / n_states), 0.9 * np.eye(n_states) + 0.1 / n_states, emissions)
    x, _ = model.sample(validation.validate_integer("n_steps", n_steps, 100), rng)
    if reference:
        actual = _compute_log_densities(emissions, x[:1000])
        _assert_condition(
            _is_close(actual, reference(x[:1000])), "its densities differ from the reference"
        )
    _check_missing_values(emissions, x)
    _check_additivity(emissions, x[:1000], rng)
    _check_serialization(model, x)
    missing_mask = np.repeat(rng.random(len(x)) < 0.1, emissions.n_features).reshape(x.shape)
    if not isinstance(emissions, NumericEmissions) or emissions.is_separable:
        missing_mask |= rng.random(x.shape) < 0.1
    perturbed_model = HMM(model.start, model.transitions, _perturb_parameters(emissions))
    _check_recovery(model, perturbed_model, x, "")
    _check_recovery(
        model, perturbed_model, np.ma.masked_array(x, missing_mask), " with missing values"
    )


def _assert_condition(condition: bool, reason: str) -> None:
    if not condition:
        raise AssertionError(f"The family fails: {reason}.")


def _is_close(a: Floats, b: Floats) -> bool:
    return np.shape(a) == np.shape(b) and np.allclose(a, b, rtol=1e-9, atol=1e-10)


def _encode_sample(emissions: Emissions, x: Array) -> Array:
    return emissions.encode(x.reshape(len(x), -1))


def _compute_log_densities(emissions: Emissions, x: Array) -> Floats:
    return emissions.compute_step_log_densities(_encode_sample(emissions, x))


def _check_missing_values(emissions: Emissions, x: Array) -> None:
    masked, expected = np.ma.masked_array(x[:50]), _compute_log_densities(emissions, x[:50])
    masked[::3], expected[::3] = np.ma.masked, 0
    reason = "a missing step must have density 1, and not change the densities of other steps"
    _assert_condition(_is_close(_compute_log_densities(emissions, masked), expected), reason)


def _check_additivity(emissions: Emissions, x: Array, rng: np.random.Generator) -> None:
    """Check that the statistics of two parts add up to those of the complete sample."""
    encoded, gamma = _encode_sample(emissions, x), rng.random((len(x), emissions.n_states))
    constraints = EmissionConstraints(Sequences(encoded, np.array([0, len(x)])))

    def accumulate_statistics(steps: slice, previous: Statistics | None = None) -> Statistics:
        statistics: Statistics = emissions.accumulate_step_statistics(
            previous, encoded[steps], gamma[steps]
        )
        return statistics

    first, rest = slice(len(x) // 3), slice(len(x) // 3, None)
    expected = emissions.update_parameters(accumulate_statistics(slice(None)), constraints)
    summed = accumulate_statistics(first)
    summed += accumulate_statistics(rest)
    for statistics in summed, accumulate_statistics(rest, accumulate_statistics(first)):
        for name, values in emissions.update_parameters(statistics, constraints).parameters.items():
            reason = f"the statistics of two parts give other {name} than the full sample's"
            _assert_condition(
                np.allclose(values, expected.parameters[name], rtol=1e-6, atol=0), reason
            )


def _check_serialization(model: HMM, x: Array) -> None:
    with tempfile.TemporaryDirectory() as directory:
        model.save(Path(directory, "model.json"))
        loaded = load(Path(directory, "model.json"))
    for other in loaded, copy.deepcopy(model):
        for name, values in model.emissions.parameters.items():
            is_same = np.array_equal(other.emissions.parameters[name], values)
            _assert_condition(is_same, f"saving and loading changes its {name}")
        reason = "saving and loading changes its likelihood"
        _assert_condition(other.log_likelihood(x) == model.log_likelihood(x), reason)


def _perturb_parameters(emissions: Emissions) -> Emissions:
    """Perturb every parameter, keeping tied entries equal."""
    perturbed = {}
    for name, values in emissions.parameters.items():
        domain = emissions.domains[name]
        unconstrained = domain.to_unconstrained(values)
        if domain is COVARIANCE:
            unconstrained = unconstrained * (1 + _PERTURBATION)
        elif domain is SIMPLEX:
            unconstrained = unconstrained * (
                1 + _PERTURBATION * (-1) ** np.arange(values.shape[-1])
            )
        else:
            unconstrained = unconstrained + _PERTURBATION * emissions.parameter_scales.get(
                name, 1.0
            )
        perturbed[name] = domain.from_unconstrained(unconstrained)
    return emissions.with_parameters(**perturbed)


def _compute_parameter_error(actual: Emissions, expected: Emissions, name: str) -> float:
    domain = expected.domains[name]
    a, b = (domain.to_unconstrained(emissions.parameters[name]) for emissions in (actual, expected))
    differences = np.angle(np.exp(1j * (a - b))) if domain is ANGLE else a - b
    return float(np.linalg.norm(differences / expected.parameter_scales.get(name, 1.0)))


def _check_recovery(true_model: HMM, perturbed_model: HMM, x: Array, suffix: str) -> None:
    fit = baum_welch(perturbed_model, x, max_iter=500, tol=1e-4)
    true_log_likelihood = true_model.log_likelihood(x)
    _assert_condition(fit.stop_reason != "fell", f"an update lowered the likelihood{suffix}")
    _assert_condition(
        fit.history[0] < true_log_likelihood - 10,
        f"its likelihood barely depends on its parameters{suffix}",
    )
    _assert_condition(
        fit.log_likelihood > true_log_likelihood,
        f"a fit is less likely than the true model{suffix}",
    )
    for name in true_model.emissions.parameters:
        initial_error, final_error = (
            _compute_parameter_error(model.emissions, true_model.emissions, name)
            for model in (perturbed_model, fit.model)
        )
        _assert_condition(final_error <= initial_error / 2, f"its {name} are not recovered{suffix}")
