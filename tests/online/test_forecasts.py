"""Forecasts, against enumeration, closed forms and samples from the families."""

import numpy as np
import pytest
from family_examples import FAMILY_EXAMPLES, build_sticky_model
from model_cases import MODEL_KINDS, N_STEPS, build_enumeration_case
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

import kakure as kk

N_OBSERVED = 4


def build_forecast(case):
    future = case.get_options(slice(N_OBSERVED, None), "future_")
    future.pop("future_labels", None)
    return case.model.forecast(
        case.x[:N_OBSERVED], N_STEPS - N_OBSERVED, **case.get_options(slice(N_OBSERVED)), **future
    )


def enumerate_path_moments(case, steps):
    """Return each path's probability, and the mean and variance of its last observation."""
    (paths, joint), emissions = case.enumerate_paths(steps, N_OBSERVED), case.model.emissions
    base = getattr(emissions, "at_origin", emissions)
    # An observation is its mean plus a multiple of each step's noise.
    y = [np.eye(1, steps + 1) * value for value in case.x[:N_OBSERVED]]
    for t in range(N_OBSERVED, steps):
        states, coefficients = paths[:, t], np.zeros((len(paths), steps + 1))
        coefficients[:, 0], coefficients[:, t + 1] = (
            base.means[states],
            np.sqrt(base.variances[states]),
        )
        if base is not emissions:
            slopes = emissions.slopes[states]
            coefficients[:, 0] += slopes[:, 0] * case.per_step["covariates"][t]
            coefficients[:, 0] -= slopes @ emissions.design.origin
            coefficients += sum(slopes[:, [lag]] * y[-lag] for lag in range(1, emissions.lags + 1))
        y.append(coefficients)
    return special.softmax(joint), y[-1][:, 0], (y[-1][:, 1:] ** 2).sum(axis=1)


def test_forecast_of_next_state_and_symbol_matches_closed_form(fraction_model):
    forecast = fraction_model.forecast([0, 1, 1], 200)
    assert_allclose(forecast.states[0], [0.2130524862, 0.7869475138])
    assert_allclose(forecast.probabilities[0], [0.3565262431, 0.6434737569])
    assert_allclose(forecast.states[-1], [1 / 3, 2 / 3])
    assert_allclose(
        fraction_model.stream().forecast(2).states,
        [fraction_model.start, fraction_model.start @ fraction_model.transitions],
    )


@pytest.mark.parametrize("kind", MODEL_KINDS)
def test_forecast_agrees_with_enumeration(kind):
    case, levels = build_enumeration_case(kind), np.array([0.05, 0.5, 0.9])
    forecast, has_lags = build_forecast(case), "lags" in kind
    assert forecast.simulated == ("quantiles",) * has_lags
    quantiles, errors = forecast.quantiles(levels), np.sqrt(levels * (1 - levels) / 10_000)
    for row, steps in enumerate(range(N_OBSERVED + 1, N_STEPS + 1)):
        assert_allclose(forecast.states[row], case.posteriors(steps, N_OBSERVED)[-1], atol=1e-12)
        log_survival = case.log_likelihood(steps, N_OBSERVED) - case.log_likelihood(N_OBSERVED)
        assert forecast.survival[row] == pytest.approx(np.exp(log_survival))
        probabilities, means, variances = enumerate_path_moments(case, steps)
        assert forecast.mean[row] == pytest.approx(probabilities @ means, abs=1e-12)
        cdf_values = stats.norm.cdf(quantiles[:, [row]], means, np.sqrt(variances)) @ probabilities
        assert (abs(cdf_values - levels) < (4 * errors if has_lags else 1e-12)).all()


@pytest.mark.parametrize("name", FAMILY_EXAMPLES)
def test_mean_and_quantiles_match_samples_for_every_family(name):
    model, rng, n = build_sticky_model(FAMILY_EXAMPLES[name]), np.random.default_rng(0), 20_000
    forecast = model.forecast(model.sample(5)[0], 2)
    samples = model.emissions.sample(rng.choice(2, n, p=forecast.states[1]), rng).reshape(n, -1)
    for level, values in zip([0.1, 0.8], forecast.quantiles([0.1, 0.8])[:, 1], strict=True):
        assert ((samples < values).mean(axis=0) < level + 0.02).all()
        assert ((samples <= values).mean(axis=0) > level - 0.02).all()
    means, errors = samples.mean(axis=0), 0.05 * samples.std(axis=0)
    angles = {"vonmises": [0, 1], "independent": [2]}.get(name, [])
    means[angles] = stats.circmean(samples, np.pi, -np.pi, axis=0)[angles]
    assert (abs(forecast.mean[1] - means) < errors).all()
    assert bool(forecast.simulated) == ("laplace" in name or "geometric" in name)


def test_count_quantiles_are_exact_integers():
    model, levels = kk.HMM([1], [[1]], kk.Poisson([[3.5, 1e6]])), np.array([1e-6, 0.3, 0.999])
    actual = model.stream().forecast(1).quantiles(levels)[:, 0]
    assert_array_equal(actual, stats.poisson.ppf(levels[:, None], [3.5, 1e6]))


def test_generalized_linear_forecast_uses_future_covariates():
    z, options = np.array([-1.0, 2.0]), {"covariates": [0]}
    success_probabilities = special.expit(np.log(3) + 0.5 * z)
    for base, slopes, means, medians in [
        (kk.Poisson([3]), [[0.5]], 3 * np.exp(0.5 * z), stats.poisson.median(3 * np.exp(0.5 * z))),
        (kk.Bernoulli([0.75]), [[0.5]], success_probabilities, [1, 1]),
        (
            kk.Categorical([[0.25, 0.75]], [5, 1]),
            [[[0], [0.5]]],
            5 - 4 * success_probabilities,
            [1, 1],
        ),
    ]:
        model = kk.HMM([1], [[1]], kk.GeneralizedLinear(base, slopes))
        forecast = model.forecast([1], 2, future_covariates=z, **options)
        assert_allclose(forecast.mean, means)
        assert_array_equal(forecast.quantiles(0.5), medians)
    assert_allclose(
        forecast.probabilities, np.column_stack([1 - success_probabilities, success_probabilities])
    )


def test_vector_autoregression_mean_matches_its_recursion():
    slopes, x = np.random.default_rng(0).normal(0, 0.3, (1, 2, 4)), [[1.0, 2.0], [3.0, -1.0]]
    model = kk.HMM([1], [[1]], kk.Linear(kk.Gaussian([[1, -1]], [[1, 1]]), slopes, lags=2))
    forecast = model.forecast(np.array(x), 4)
    for _ in range(4):
        x.append([1, -1] + slopes[0] @ np.r_[x[-1], x[-2]])
    assert_allclose(forecast.mean, x[2:])
    assert_allclose(forecast.sample(4000)[0].mean(axis=0), x[2:], atol=0.1)


def test_forecast_supports_mixed_categorical_and_numeric_features(fraction_model):
    words = kk.Categorical(fraction_model.emissions.probabilities, ["dry", "wet"])
    model = kk.HMM(
        fraction_model.start,
        fraction_model.transitions,
        kk.Independent([kk.Poisson([1, 3]), words]),
    )
    forecast = model.stream().forecast(2)
    assert forecast.symbols == ("dry", "wet")
    assert_allclose(forecast.probabilities_of(1), forecast.states @ words.probabilities)
    assert_allclose(forecast.mean[0], [2, np.nan])
    assert_allclose(forecast.quantiles(0.5)[0], [2, np.nan])


def test_undefined_forecast_raises_input_error(fraction_model):
    text = kk.HMM([1], [[1]], kk.Categorical([[1]], ["a"]))
    terminating = kk.HMM([1, 0], [[0, 1], [0, 0]], kk.Poisson([1, 1]), end=[0, 1])
    lagged = kk.HMM([1], [[1]], kk.Linear(kk.Gaussian([0], [1]), [[2.0]], lags=1))
    logit_model = build_enumeration_case("logit").model
    for call, message in [
        (lambda: fraction_model.forecast([0], 0), "steps: expected an integer"),
        (lambda: fraction_model.forecast([0], 10**12), "more than the limit"),
        (lambda: fraction_model.forecast([np.ones(2), np.ones(3)], 1), "expected one sequence"),
        (lambda: fraction_model.forecast([0], 1).quantiles(1), "between 0 and 1"),
        (
            lambda: fraction_model.forecast([0], 1, future_covariates=[1]),
            "future_covariates: .*none",
        ),
        (lambda: text.forecast("a", 1).mean, "text has no mean"),
        (lambda: terminating.forecast([1], 2), "must end within 1 more"),
        (lambda: terminating.forecast([1], 1).probabilities, "has no symbols"),
        (lambda: lagged.forecast([np.nan], 1).mean, "some of those are missing"),
        (lambda: lagged.forecast([1], 1100).mean, "explosive"),
        (lambda: logit_model.forecast([0], 1, transition_covariates=[0]), "future_transition_cov"),
    ]:
        with pytest.raises(kk.InputError, match=message):
            call()
