"""Family names, composite and user-defined families, and their validation errors."""

import re
import subprocess
import sys

import numpy as np
import pytest
from family_examples import (
    FAMILY_EXAMPLES,
    Geometric,
    Laplace,
    build_sticky_model,
    compute_scipy_log_densities,
    sample_with_missing,
)
from numpy.testing import assert_allclose, assert_array_equal

import kakure as kk
from kakure.data.sequences import Sequences
from kakure.emissions import FAMILIES
from kakure.emissions.registry import create_placeholder_emissions, normalize_family_name


@pytest.fixture(autouse=True)
def _restore_family_registry():
    original = dict(FAMILIES)
    yield
    FAMILIES.clear()
    FAMILIES.update(original)


def create_placeholder(family, x, **settings):
    return create_placeholder_emissions(
        family, Sequences.from_observations(np.array(x), None, None), 2, **settings
    )


def compute_log_likelihood(emissions, x):
    return build_sticky_model(emissions).log_likelihood(np.array(x))


@pytest.mark.parametrize(
    ("spelling", "name"),
    {
        "normal": "gaussian", "t": "student-t", "Student_T": "student-t", "von-mises": "vonmises",
        "log-normal": "lognormal", "negative_binomial": "negative-binomial",
        "normal_mixture": "gaussian-mixture", "zero_inflated_log_normal": "zero-inflated-lognormal",
    }.items(),
)  # fmt: skip
def test_family_alias_normalizes_to_canonical_name(spelling, name):
    assert normalize_family_name(spelling) == name


def test_every_listed_family_name_creates_that_family():
    for name in kk.family_names(combined=True):
        is_binomial = re.match("(zero-inflated-)?binomial", name)
        x = [[1, 1], [1, 1]] if "multinomial" in name else [1, 1]
        assert create_placeholder(name, x, trials=3 if is_binomial else None).display_name == name


@pytest.mark.parametrize(
    ("covariance", "n_covariance_parameters"),
    {"diagonal": 24, "spherical": 6, "full": 60, "tied": 20, "tied-diagonal": 8}.items(),
)
def test_mixture_ties_covariances_within_each_state(covariance, n_covariance_parameters):
    x = np.random.default_rng(0).normal(size=(200, 4))
    emissions = create_placeholder("gaussian-mixture", x, covariance=covariance, components=3)
    fit = kk.baum_welch(
        build_sticky_model(emissions.with_parameters(means=x[:6].reshape(2, 3, 4))), x, max_iter=3
    )
    assert fit.n_parameters == 3 + 4 + 24 + n_covariance_parameters
    covariances = fit.model.emissions.components.covariances
    assert np.array_equal(covariances[0], covariances[2]) == covariance.startswith("tied")
    assert not np.array_equal(covariances[2], covariances[3])


def test_von_mises_mixture_expected_value_is_circular_mean():
    mixture = kk.Mixture([[0.5, 0.5]], kk.VonMises([3, -3], [2, 2]))
    assert_allclose(abs(mixture.expected), [[np.pi]])


def test_undefined_mean_propagates_only_with_positive_weight():
    emissions = kk.StudentT([1, 2], [1, 1], [1, 3])
    assert_array_equal(emissions.expected_under(np.array([[0.5, 0.5], [0, 1]])), [[np.nan], [2]])


def test_log_likelihood_table_is_equivalent_to_its_emissions(tmp_path):
    emissions = kk.Poisson([0, 4])
    x = sample_with_missing(emissions, 500)
    table = np.where(np.isnan(x)[:, None], np.nan, compute_scipy_log_densities(emissions, x))
    assert np.isneginf(table).any()
    expected = kk.baum_welch(build_sticky_model(emissions), x, fixed="emissions")
    actual = kk.baum_welch(build_sticky_model(kk.LogLikelihoods(2)), table)
    assert_allclose(actual.history, expected.history)
    assert actual.n_parameters == 3
    actual.model.save(tmp_path / "m.json")
    assert_array_equal(
        kk.load(tmp_path / "m.json").viterbi(table).states, expected.model.viterbi(x).states
    )


@pytest.mark.parametrize("name", ["laplace", "geometric"])
def test_custom_family_fits_without_initial_values(name):
    emissions = FAMILY_EXAMPLES[name]
    x = sample_with_missing(emissions, 300)
    assert kk.fit(x, 2, family=type(emissions)).log_likelihood > compute_log_likelihood(
        emissions, x
    )


def test_gaussian_fit_does_not_import_scipy_stats_or_special():
    code = "import sys, kakure; kakure.fit([0.5, 1.5, None, 2], 2); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"scipy.stats", "scipy.special"} & set(loaded)


def create_geometric_with_overrides(**methods):
    return type("Broken", (Geometric,), methods)([1, 20])


BROKEN_METHODS = {
    "differ from the reference": {"log_density": lambda s, x: Geometric.log_density(s, x) + 1e-6},
    "statistics of two parts": {
        "statistics": lambda s, x, w: (w.T @ x / w.sum(0)[:, None], np.ones((2, 1)))
    },
    "lowered the likelihood": {"estimate": lambda s, sums, counts: {"means": 3 * sums / counts}},
    "less likely than the true model": {"estimate": lambda s, sums, counts: {}},
}


@pytest.mark.parametrize("message", BROKEN_METHODS)
def test_check_family_detects_broken_method(message):
    with pytest.raises(AssertionError, match=message):
        kk.check_family(
            create_geometric_with_overrides(**BROKEN_METHODS[message]),
            lambda x: compute_scipy_log_densities(Geometric([1, 20]), x),
        )


GAMMA, NAN = kk.Gamma([1], [1]), np.nan
ERROR_CASES = {
    'For data with zeros, choose "zero-inflated-gamma"': lambda: compute_log_likelihood(
        GAMMA, [1, 0]
    ),
    "position 2: -1 is not above 0": lambda: compute_log_likelihood(
        kk.ZeroInflated([0.5], GAMMA), [1, 0, -1]
    ),
    "position 0: 1 is not strictly between 0 and 1": lambda: compute_log_likelihood(
        kk.Beta([1], [1]), [1]
    ),
    "-0.5 is negative": lambda: compute_log_likelihood(kk.Exponential([1]), [NAN, -0.5]),
    "position 1: 90 is outside [-2π, 2π]": lambda: compute_log_likelihood(
        kk.VonMises([0], [1]), [3, 90]
    ),
    "an angle is in radians": lambda: kk.VonMises([180], [1]),
    "2 is neither 0 nor 1": lambda: compute_log_likelihood(kk.Bernoulli([0.5]), [2]),
    "6 is not an integer from 0 to 5": lambda: compute_log_likelihood(kk.Binomial([0.5], 5), [6]),
    "feature 0: 3 exceeds this feature's": lambda: compute_log_likelihood(
        kk.Binomial([[0.5, 0.5]], [2, 5]), [[3, 3]]
    ),
    "needs the number of trials": lambda: create_placeholder("binomial", [1, 2]),
    "trials: entry [0] is 2.5": lambda: kk.Binomial([0.5], 2.5),
    "trials: got 3 for 1": lambda: kk.Binomial([0.5], [1, 2, 3]),
    'For one column of symbols, choose "categorical"': lambda: create_placeholder(
        "multinomial", [0, 1]
    ),
    "a column of counts for each outcome": lambda: compute_log_likelihood(
        FAMILY_EXAMPLES["multinomial"], [0, 1]
    ),
    "every value of feature 1 is missing": lambda: create_placeholder(
        "gamma", [[1, NAN], [2, NAN]]
    ),
    "shapes: its shape is (1,), but that of means is (2,)": lambda: kk.Gamma([1, 2], [1]),
    "shapes: entry [0] is 0.0": lambda: kk.Gamma([1], [0]),
    'family: "cauchy-mixture" is not one of': lambda: create_placeholder("cauchy-mixture", [1.5]),
    "components: a gamma model has no use": lambda: create_placeholder(
        "gamma", [1.5], components=2
    ),
    "it has 1 states, but weights has 2": lambda: kk.Mixture([[0.5, 0.5]], GAMMA),
    "already have this parameter": lambda: kk.Mixture([[1]], kk.Mixture([[1]], GAMMA)),
    "base: expected a numeric family with separable": lambda: create_placeholder(
        "zero-inflated-multinomial", [[1, 2]]
    ),
    "zeros: its shape is (2,)": lambda: kk.ZeroInflated([0.5, 0.5], GAMMA),
    "tied=2 makes them equal": lambda: kk.Gaussian([0, 1, 2, 3], [1, 1, 2, 3], tied=2),
    "do not make groups of 2": lambda: kk.Gaussian([0, 1, 2], [1, 1, 1], tied=2),
    "a probability cannot be above 1": lambda: kk.baum_welch(
        build_sticky_model(kk.Bernoulli([0.5])), [1], priors={"probabilities": kk.Prior(2)}
    ),
    "feature 1: inf is beyond": lambda: compute_log_likelihood(kk.LogLikelihoods(2), [[0, np.inf]]),
    "For an impossible state, use -inf": lambda: compute_log_likelihood(
        kk.LogLikelihoods(2), [[0, NAN]]
    ),
    "leave only the chain to fit": lambda: create_placeholder(kk.LogLikelihoods, [[0.5, 1]]),
    "does not set `marginalizes`": lambda: compute_log_likelihood(
        Laplace([[0, 0]], [[1, 1]]), [[0, NAN]]
    ),
    "Broken.log_density: it gave shape": lambda: compute_log_likelihood(
        create_geometric_with_overrides(log_density=lambda s, x: x), [1]
    ),
    "it gave nan for x = 1.0 in state 0": lambda: compute_log_likelihood(
        create_geometric_with_overrides(log_density=lambda s, x: x * [NAN, 1]), [1]
    ),
}


@pytest.mark.parametrize("message", ERROR_CASES)
def test_invalid_family_input_error_states_cause(message):
    with pytest.raises(kk.InputError, match=re.escape(message)):
        ERROR_CASES[message]()
