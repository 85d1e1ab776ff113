"""Properties that every emission family must satisfy."""

from functools import partial

import numpy as np
import pytest
from family_examples import (
    FAMILY_EXAMPLES,
    Laplace,
    build_sticky_model,
    compute_scipy_log_densities,
    sample_with_missing,
)
from numpy.testing import assert_allclose, assert_array_equal

import kakure as kk
from kakure.data.sequences import Sequences
from kakure.emissions import EmissionConstraints
from kakure.emissions.registry import create_placeholder_emissions
from kakure.inference.likelihood import compute_log_densities
from kakure.inference.model_parts import get_parts
from kakure.kernels.simd.blocks import convert_to_block
from kakure.parameters.domains import COVARIANCE, SIMPLEX

parametrize_examples = pytest.mark.parametrize(
    "emissions", FAMILY_EXAMPLES.values(), ids=FAMILY_EXAMPLES
)
BUILT_IN_EXAMPLES = {
    name: example
    for name, example in FAMILY_EXAMPLES.items()
    if not name.endswith(("laplace", "geometric"))
}
parametrize_built_ins = pytest.mark.parametrize(
    "emissions", BUILT_IN_EXAMPLES.values(), ids=BUILT_IN_EXAMPLES
)


def assert_objective_is_nondecreasing(fit):
    assert fit.stop_reason != "fell"
    if not fit.collapsed_states:  # EM tolerates the larger rounding of a singular covariance.
        assert (np.diff(fit.history) >= -1e-10 * abs(fit.history[1:])).all()


@parametrize_examples
def test_family_passes_conformance_check(emissions):
    kk.check_family(emissions, partial(compute_scipy_log_densities, emissions))


@parametrize_examples
def test_log_densities_with_missing_values_match_scipy_marginals(emissions):
    x = sample_with_missing(emissions, 70, 0.35)
    actual = compute_log_densities(get_parts(build_sticky_model(emissions)).build_problem(x, None))
    assert_allclose(actual, compute_scipy_log_densities(emissions, x), rtol=1e-10, atol=1e-11)


def perturb_parameter(emissions, name, direction, step):
    domain, values = emissions.domains[name], emissions.parameters[name]
    return emissions.with_parameters(
        **{name: domain.from_unconstrained(domain.to_unconstrained(values) + step * direction)}
    )


def compute_objective(model, emissions, x, **options):
    initial_model = kk.HMM(model.start, model.transitions, emissions)
    return kk.baum_welch(initial_model, x, max_iter=0, **options).history[0]


def build_prior_options(emissions):
    """Return fit options with a prior or pseudocounts for every parameter that supports them."""
    parameters = {
        n: v for n, v in emissions.parameters.items() if n in emissions.prior_parameter_names
    }
    simplex_names = [name for name in parameters if emissions.domains[name] is SIMPLEX]
    priors = {
        name: kk.Prior(0.9 * abs(v) if emissions.domains[name] is not COVARIANCE else 2.0, 7)
        for name, v in parameters.items()
        if name not in simplex_names
    }
    return {"priors": priors, "pseudocounts": dict.fromkeys(simplex_names, 5)}


@pytest.mark.parametrize("case", ["plain", "priors", "fixed"])
@parametrize_built_ins
def test_fit_with_missing_values_ends_at_zero_gradient(emissions, case):
    model, x, rng = (
        build_sticky_model(emissions),
        sample_with_missing(emissions, 600),
        np.random.default_rng(0),
    )
    fixed_masks = {
        name: np.zeros(values.shape, bool) for name, values in emissions.parameters.items()
    }
    for mask in fixed_masks.values():
        mask.flat[0] = case == "fixed"
    options = build_prior_options(emissions) if case == "priors" else {}
    fit = kk.baum_welch(model, x, max_iter=5000, tol=1e-11, fixed=fixed_masks, **options)
    assert_objective_is_nondecreasing(fit)
    actual = fit.model.emissions
    is_tied = any(
        getattr(actual, "components", actual).settings.get(s) for s in ("tied", "spherical")
    )
    for name, mask in fixed_masks.items():
        assert_array_equal(actual.parameters[name][mask], emissions.parameters[name][mask])
        is_covariance = name in ("variances", "covariances")
        direction = (
            np.ones(mask.shape) if is_tied and is_covariance else rng.normal(size=mask.shape)
        )
        if mask.any():  # Any change in a simplex row or a covariance also changes its fixed entry.
            direction[0 if is_covariance or actual.domains[name] is SIMPLEX else mask] = 0
            direction *= not (is_tied and is_covariance)
        forward_value, backward_value = (
            compute_objective(
                fit.model, perturb_parameter(actual, name, direction, step), x, **options
            )
            for step in (1e-5, -1e-5)
        )
        assert abs(forward_value - backward_value) / 2e-5 < 2e-3, name


def test_emission_update_is_independent_of_layout(layout):
    for name in "gaussian, full", "zero-inflated-negative-binomial", "gaussian-mixture", "laplace":
        emissions = FAMILY_EXAMPLES[name]
        model, x = (
            build_sticky_model(emissions),
            sample_with_missing(emissions, 500).reshape(500, -1),
        )
        statistics = emissions.accumulate_step_statistics(None, x, model.posteriors(x))
        expected = emissions.update_parameters(
            statistics, EmissionConstraints(Sequences.from_observations(x, None, None))
        )
        actual = kk.baum_welch(model, x, max_iter=1, tol=None).model.emissions
        for key, values in expected.parameters.items():
            assert_allclose(actual.parameters[key], values, rtol=1e-8)


def create_matching_placeholder(emissions, data, n_states):
    if isinstance(emissions, kk.Independent):
        return create_placeholder_emissions(
            dict(enumerate(["gamma", "gamma", "vonmises"])), data, n_states
        )
    inner = getattr(emissions, "components", emissions)
    covariance = "full" if "covariances" in inner.parameters else None
    covariance = "tied" if covariance and inner.settings else covariance
    trials = inner.settings.get("trials")
    return create_placeholder_emissions(
        emissions.display_name, data, n_states, covariance=covariance, trials=trials
    )


@parametrize_examples
def test_initialization_is_accurate_and_handles_nearly_empty_states(emissions):
    model, rng = build_sticky_model(emissions), np.random.default_rng(0)
    x = sample_with_missing(emissions, 800, 0.1)
    raw, gamma = (
        Sequences.from_observations(x, None, None),
        np.pad(model.posteriors(x), ((0, 0), (0, 2))),
    )
    gamma[5] = 0, 0, 1, 0
    placeholder = create_matching_placeholder(emissions, raw, 4)
    data = raw.with_values(placeholder.encode(raw.feature_table))
    assert not np.isinf(placeholder.compute_clustering_features(data.values, rng)).any()
    initial = placeholder.initialize_parameters(
        convert_to_block(data.values, 0.0),
        convert_to_block(gamma, 0.0),
        EmissionConstraints(data),
        rng,
    )
    assert all(np.isfinite(values).all() for values in initial.parameters.values())
    assert not initial.find_degenerate_states(EmissionConstraints(data), np.full(4, 200.0)).any()
    assert (
        build_sticky_model(initial.reorder_states(np.arange(2))).log_likelihood(x)
        > model.log_likelihood(x) - 0.2 * x.size
    )
    assert_objective_is_nondecreasing(
        kk.baum_welch(
            build_sticky_model(initial.reorder_states(np.array([0, 1, 1, 2, 3]))), x, max_iter=20
        )
    )


@parametrize_built_ins
def test_random_parameters_fit_to_finite_values_or_are_rejected(emissions):
    rng, x, n_accepted = np.random.default_rng(0), sample_with_missing(emissions, 40), 0
    for scale in np.geomspace(0.1, 150, 30):
        parameters = {
            name: emissions.domains[name].from_unconstrained(scale * rng.normal(size=values.shape))
            for name, values in emissions.parameters.items()
        }
        try:
            fit = kk.baum_welch(
                build_sticky_model(emissions.with_parameters(**parameters)), x, max_iter=2, tol=None
            )
        except kk.InputError:
            continue
        n_accepted += 1
        assert all(np.isfinite(v).all() for v in fit.model.emissions.parameters.values())
    assert n_accepted >= 10


@parametrize_built_ins
def test_cdf_and_expected_values_match_large_sample(emissions):
    rng, n = np.random.default_rng(0), 40_000
    for k in range(emissions.n_states):
        samples = emissions.sample(np.full(n, k), rng).reshape(n, -1)
        probes = np.vstack([samples[:20], np.full(samples.shape[1], np.nan)])
        for strict, comparison in (False, np.less_equal), (True, np.less):
            actual = emissions.cdf(emissions.encode(probes), strict)[:, k]
            # The Dvoretzky-Kiefer-Wolfowitz bound, for a failure probability of 1e-6.
            assert_allclose(
                actual[:-1], comparison(samples[:, None], probes[:-1]).mean(0), atol=0.0135
            )
            assert np.isnan(actual[-1]).all()
        errors = samples - emissions.expected[k]
        if emissions.display_name in ("vonmises", "independent"):
            errors[:, -1], errors[:, 0] = (
                np.sin(errors[:, -1]),
                (np.sin if emissions.display_name == "vonmises" else np.array)(errors[:, 0]),
            )
        assert (abs(errors.mean(0)) < 5 * errors.std(0) / np.sqrt(n)).all()


@pytest.mark.parametrize("name", ["gaussian, full", "gaussian-mixture, tied", "student-t"])
def test_initialization_is_invariant_to_data_scale_and_offset(name):
    emissions, scores = FAMILY_EXAMPLES[name], []
    x = sample_with_missing(emissions, 800)
    gamma = convert_to_block(build_sticky_model(emissions).posteriors(x), 0.0)
    for scale, offset in (1, 0), (1e-40, 1e-34), (1e40, -1e46):
        data = Sequences.from_observations(scale * x + offset, None, None)
        placeholder, rng = create_matching_placeholder(emissions, data, 2), np.random.default_rng(0)
        initial = placeholder.initialize_parameters(
            convert_to_block(data.values, 0.0), gamma, EmissionConstraints(data), rng
        )
        jacobian = np.count_nonzero(~np.isnan(x)) * np.log(scale)
        scores.append(build_sticky_model(initial).log_likelihood(data.values) + jacobian)
    assert_allclose(scores, scores[0], rtol=1e-9)


def test_custom_estimate_is_not_called_for_zero_weight_state():
    model = build_sticky_model(Laplace([0, 9], [1, 2]))
    new = kk.baum_welch(model, [1.0, 2.0, 6.0], labels=[0, 0, 0], max_iter=1).model.emissions
    assert_allclose([new.locations.ravel(), new.scales.ravel()], [[2, 9], [5 / 3, 2]])
