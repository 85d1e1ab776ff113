"""Regressions inside `Independent`, `Mixture` and `ZeroInflated`, against SciPy and enumeration."""

import pickle
from itertools import product

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, special, stats

import kakure as kk

START, TRANSITIONS = np.array([0.6, 0.4]), np.array([[0.9, 0.1], [0.2, 0.8]])
WEIGHTS = [[0.3, 0.7], [0.6, 0.4]]
LINEAR = kk.Linear(kk.Gaussian([0, 4], [1, 0.5]), [[1], [-0.5]], ["u"], origin=[1])
POISSON = kk.GeneralizedLinear(
    kk.Poisson([2, 9]), [[0.5, 0.2], [-0.3, 0.3]], ["g", "u"], [["p", "q"], None], [0, 0.5]
)
SYMBOLS = kk.GeneralizedLinear(
    kk.Categorical([[0.7, 0.2, 0.1], [0.1, 0.3, 0.6]], "abc"),
    [[[0], [0.5], [-0.5]], [[0], [-1], [0.3]]],
    ["v"],
)
LINEAR_COMPONENTS = kk.Linear(
    kk.Gaussian([0, 5, 10, 16], [1, 0.5, 1, 1]), [[1], [-0.5], [0.3], [0.8]], ["u"]
)
POISSON_COMPONENTS = kk.GeneralizedLinear(
    kk.Poisson([2, 15, 40, 90]), [[0.3], [-0.2], [0.1], [0.2]], ["v"]
)
AR1 = kk.Linear(kk.Gaussian([0, 4], [1, 0.5]), [[0.7, 0.5], [-0.4, -0.3]], ["v"], lags=1)
AR2 = kk.Linear(kk.Gaussian([1, 3], [1, 1]), [[0.5, -0.2], [0.1, 0.3]], origin=[2, 2], lags=2)
EXAMPLES = {
    "independent": kk.Independent([kk.Gamma([1, 5], [2, 3]), POISSON, LINEAR]),
    "independent symbols": kk.Independent([LINEAR, SYMBOLS]),
    "mixture": kk.Mixture(WEIGHTS, LINEAR_COMPONENTS),
    "zero-inflated linear": kk.ZeroInflated([0.3, 0.1], LINEAR),
    "zero-inflated poisson": kk.ZeroInflated([0.3, 0.1], POISSON),
    "zero-inflated poisson pair": kk.ZeroInflated(
        [[0.3, 0.2], [0.1, 0.4]],
        kk.GeneralizedLinear(
            kk.Poisson([[2, 9], [8, 1.5]]), [[[0.3], [0.1]], [[-0.2], [0.4]]], ["v"]
        ),
    ),
    "three levels": kk.Independent(
        [LINEAR, kk.Mixture(WEIGHTS, kk.ZeroInflated([0.2, 0.1, 0.1, 0.3], POISSON_COMPONENTS))]
    ),
    "mixture of independent": kk.Mixture(
        WEIGHTS, kk.Independent([LINEAR_COMPONENTS, POISSON_COMPONENTS])
    ),
    "independent lags": kk.Independent([SYMBOLS, AR1, AR2]),
    "mixture lags": kk.Mixture(
        WEIGHTS,
        kk.Linear(
            kk.Gaussian([0, 4, 9, 14], [1] * 4),
            [[0.2, 0.3], [0.5, 0], [0, 0.2], [1, 0.1]],
            ["u"],
            lags=1,
        ),
    ),
    "zero-inflated lags": kk.ZeroInflated([0.3, 0.1], AR1),
}
LAGGED_NAMES = [name for name in EXAMPLES if "lags" in name]


def sample_frame(name, n_steps, missing_fraction=0.0):
    """Return a model and a frame of its sample and covariates. Lagged models miss no value."""
    emissions, rng = EXAMPLES[name], np.random.default_rng(1)
    columns = [f"y{i}" for i in range(emissions.n_features)]
    model = kk.HMM(START, TRANSITIONS, emissions, columns=columns)
    frame = pd.DataFrame(
        {
            "u": rng.normal(1, 1, n_steps),
            "v": rng.normal(size=n_steps),
            "g": rng.choice(["p", "q"], n_steps),
        }
    )
    x = model.sample(n_steps, covariates=select_covariates(model, frame))[0].reshape(n_steps, -1)
    for column, values in zip(columns, x.T, strict=True):
        is_missing = rng.random(n_steps) < missing_fraction * (name not in LAGGED_NAMES)
        frame[column] = pd.Series(values.tolist()).mask(is_missing)
    return model, frame


def select_covariates(model, frame):
    return frame[list(model.emissions.inputs.covariate_names)]


def compute_shifts(regression, frame, y):
    """Return slopes @ (terms - origin), as (steps, states, features or symbols)."""
    terms = {"u": frame["u"], "v": frame["v"], "g=q": frame["g"] == "q"}
    terms |= {f"lag {lag}": y.iloc[:, 0].shift(lag) for lag in range(1, regression.lags + 1)}
    matrix = np.column_stack([terms[name] for name in regression.terms]).astype(float)
    shifts = np.einsum(
        "k...p,tp->tk...", regression.slopes, matrix - regression.arguments["origin"]
    )
    return shifts.reshape(len(y), regression.n_states, -1)


def compute_feature_densities(emissions, frame, y):
    """Return (steps, states, features) densities, with NaN for a missing value."""
    n = emissions.n_states
    if isinstance(emissions, kk.Gamma):
        return stats.gamma.pdf(
            y.to_numpy(), emissions.shapes, 0, emissions.means / emissions.shapes
        )[..., None]
    if isinstance(emissions, kk.ZeroInflated):
        zeros, values = emissions.zeros.reshape(n, -1), y.to_numpy(float)[:, None]
        base = (1 - zeros) * compute_feature_densities(emissions.base, frame, y)
        return np.where(values == 0, zeros + base * (not emissions.base.is_continuous), base)
    base, shifts = emissions.at_origin, compute_shifts(emissions, frame, y)
    if isinstance(base, kk.Categorical):
        probabilities = special.softmax(np.log(base.probabilities) + shifts, axis=2)
        is_symbol = y.to_numpy(object)[:, None] == np.array(base.symbols, object)
        return np.where(
            y.isna().to_numpy()[:, None], np.nan, (probabilities * is_symbol).sum(2, keepdims=True)
        )
    values = y.to_numpy(float)[:, None]
    if isinstance(base, kk.Poisson):
        return stats.poisson.pmf(values, base.rates.reshape(n, -1) * np.exp(shifts))
    return stats.norm.pdf(values, base.means[:, None] + shifts, np.sqrt(base.variances)[:, None])


def compute_densities(emissions, frame, y):
    """Return the (steps, states) densities of the columns `y`."""
    if isinstance(emissions, kk.Independent):
        pairs = zip(emissions.parts, emissions.column_slices, strict=True)
        return np.prod([compute_densities(part, frame, y.iloc[:, s]) for part, s in pairs], axis=0)
    if isinstance(emissions, kk.Mixture):
        densities = compute_densities(emissions.components, frame, y)
        return (densities.reshape(len(y), *emissions.weights.shape) * emissions.weights).sum(axis=2)
    return np.nanprod(compute_feature_densities(emissions, frame, y), axis=2)


@pytest.mark.parametrize("name", EXAMPLES)
def test_queries_match_enumeration_after_saving(name, tmp_path):
    model, frame = sample_frame(name, 9, 0.2)
    model.save(tmp_path / "model.json")
    model = pickle.loads(pickle.dumps(kk.load(tmp_path / "model.json")))
    densities = compute_densities(model.emissions, frame, frame[list(model.columns)])
    densities[: model.emissions.lags] = 1
    paths = np.array(list(product(range(2), repeat=9)))
    joint = START[paths[:, 0]] * TRANSITIONS[paths[:, :-1], paths[:, 1:]].prod(axis=1)
    joint *= densities[range(9), paths].prod(axis=1)
    assert model.log_likelihood(frame) == pytest.approx(np.log(joint.sum()), rel=1e-12)
    assert_allclose(model.posteriors(frame)[:, 1], joint @ paths / joint.sum(), atol=1e-12)
    assert_array_equal(model.viterbi(frame).states, paths[joint.argmax()])
    assert_allclose(model.explain(frame).gamma, model.posteriors(frame), atol=1e-12)


@pytest.mark.parametrize("name", EXAMPLES)
def test_baum_welch_converges_to_a_stationary_point(name):
    model, frame = sample_frame(name, 1500, 0.05)
    fit = kk.baum_welch(model, frame, tol=1e-10, max_iter=3000)
    assert fit.converged
    assert np.diff(fit.history).min() > -1e-8
    emissions, lags = fit.model.emissions, model.emissions.lags
    assert fit.n_missing == frame.isna().sum().sum()
    assert fit.n_steps == frame[list(model.columns)][lags:].notna().any(axis=1).sum()

    def compute_log_likelihood(vector, key):
        changed = emissions.with_parameters(
            **{key: vector.reshape(emissions.parameters[key].shape)}
        )
        return kk.HMM(
            fit.model.start, fit.model.transitions, changed, columns=model.columns
        ).log_likelihood(frame)

    for key, values in emissions.parameters.items():
        if key.endswith(("slopes", "zeros", "rates", "means")):
            gradient = optimize.approx_fprime(values.ravel(), compute_log_likelihood, 1e-7, key)
            assert abs(gradient).max() < 0.02, key


@pytest.mark.parametrize("name", EXAMPLES)
def test_intervals_cover_true_slopes_and_intercepts(name):
    model, frame = sample_frame(name, 1500, 0.05)
    fit = kk.baum_welch(model, frame)
    intervals, derived_parameters = fit.intervals(), model.emissions.derived_parameters
    for key, derived in derived_parameters.items():
        slopes = model.emissions.parameters[derived.slopes_name]
        for estimate, expected in (
            (intervals[key], derived.values),
            (intervals[derived.slopes_name], slopes),
        ):
            is_estimated = estimate.status == "estimated"
            assert is_estimated.mean() > 0.6
            assert (abs(estimate.value - expected) < 4 * estimate.error)[is_estimated].all()
        assert derived.term_names[-1] in str(fit)
        assert key in str(intervals)


@pytest.mark.parametrize("name", ["three levels", "independent lags", "zero-inflated lags"])
def test_bootstrap_errors_match_observed_information(name):
    model, frame = sample_frame(name, 600)
    fit = kk.baum_welch(model, frame)
    key = next(iter(model.emissions.derived_parameters.values())).slopes_name
    actual, expected = fit.bootstrap(40)[key], fit.intervals()[key]
    is_estimated = expected.status == "estimated"
    assert_allclose(actual.error[is_estimated], expected.error[is_estimated], rtol=0.5)


@pytest.mark.parametrize("name", EXAMPLES)
def test_resumed_stream_matches_batch_filter(name, tmp_path):
    model, frame = sample_frame(name, 12, 0.2)
    stream, filtered = model.stream(), []
    for start, stop in (0, 1), (1, 2), (2, 7), (7, 12):
        filtered.append(stream.update(frame[start:stop]))
        stream.save(tmp_path / "stream.json")
        stream = model.resume(tmp_path / "stream.json")
    assert_allclose(np.vstack(filtered), model.filter(frame), atol=1e-12)
    assert stream.log_likelihood == pytest.approx(model.log_likelihood(frame))


@pytest.mark.parametrize("name", EXAMPLES)
def test_forecast_matches_its_samples(name):
    model, frame = sample_frame(name, 12)
    future = select_covariates(model, frame)[:3]
    forecast = model.forecast(frame, 3, future_covariates=future)
    assert bool(forecast.simulated) == (name in LAGGED_NAMES)
    samples = forecast.sample(3000, seed=5)[0].reshape(3000, 3, -1)
    means, quantiles = forecast.mean.reshape(3, -1), forecast.quantiles(0.8).reshape(3, -1)
    for feature, values in enumerate(samples.transpose(2, 0, 1)):
        if isinstance(values[0, 0], str):
            continue
        values = values.astype(float)
        assert_allclose(means[:, feature], values.mean(axis=0), atol=0.1 * values.std())
        assert ((values < quantiles[:, feature]).mean(axis=0) < 0.84).all()
        assert ((values <= quantiles[:, feature]).mean(axis=0) > 0.76).all()


@pytest.mark.parametrize("name", ["independent symbols", "independent lags"])
def test_forecast_of_nested_symbols_matches_softmax(name):
    model, frame = sample_frame(name, 12)
    forecast = model.forecast(frame, 3, future_covariates=select_covariates(model, frame)[:3])
    shifts = compute_shifts(SYMBOLS, frame, frame)[:3]
    by_state = special.softmax(np.log(SYMBOLS.at_origin.probabilities) + shifts, axis=2)
    assert_allclose(forecast.probabilities, np.einsum("tk,tkv->tv", forecast.states, by_state))


@pytest.mark.parametrize("name", EXAMPLES)
def test_residuals_of_a_sample_are_standard_normal(name):
    model, frame = sample_frame(name, 20_000, 0.05)
    for residuals in kk.residuals(model, frame).reshape(20_000, -1).T:
        assert stats.kstest(residuals[~np.isnan(residuals)], "norm").pvalue > 1e-3


@pytest.mark.parametrize("name", ["three levels", "mixture of independent", "independent lags"])
def test_report_shows_nested_coefficients(name, tmp_path):
    model, frame = sample_frame(name, 200, 0.05)
    kk.report(model, frame, path=tmp_path / "report.html")
    assert "intercept" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("name", "family", "options"),
    [
        ("zero-inflated poisson", "zero-inflated-poisson", {"covariates": ["g", "u"]}),
        ("mixture", "gaussian-mixture", {"covariates": ["u"]}),
        (
            "independent",
            {"y0": "gamma", "y1": "poisson", "y2": "gaussian"},
            {"covariates": ["g", "u"]},
        ),
        ("zero-inflated lags", "zero-inflated-gaussian", {"covariates": ["v"], "lags": 1}),
    ],
)
def test_fit_reaches_likelihood_of_fit_from_true_parameters(name, family, options):
    model, frame = sample_frame(name, 1000)
    fit = kk.fit(frame[[*model.columns, *options["covariates"]]], 2, family, **options)
    assert fit.log_likelihood > kk.baum_welch(model, frame).log_likelihood - 1e-2


def test_fit_names_the_families_if_none_takes_covariates():
    _, frame = sample_frame("independent", 50)
    family = {"y0": "gamma", "y1": "zero-inflated-negative-binomial"}
    with pytest.raises(kk.InputError, match=r"^covariates: .*not gamma or negative-binomial"):
        kk.fit(frame, 2, family, covariates=["u"])


def test_fixed_intercept_of_one_part_gives_constrained_least_squares():
    _, frame = sample_frame("independent", 200)
    family, u = {"y1": "poisson", "y2": "gaussian"}, frame["u"]
    fit = kk.fit(frame, 1, family, covariates=["u"], fixed={"y2.intercepts": [2]})
    poisson, linear = fit.model.emissions.parts
    assert linear.slopes.item() == pytest.approx(u @ (frame["y2"] - 2) / (u @ u))
    assert poisson.arguments["origin"] == pytest.approx(u.median())
    with pytest.raises(kk.InputError, match=r'"y1\.intercepts", "y2\.intercepts"'):
        kk.fit(frame, 1, family, covariates=["u"], fixed={"intercepts": [2]})


def test_fixed_intercepts_of_a_mixture_have_a_component_axis():
    model, frame = sample_frame("three levels", 200)
    expected = model.emissions.derived_parameters["y1.intercepts"].values
    emissions = kk.baum_welch(model, frame, fixed="1.intercepts", max_iter=3).model.emissions
    assert expected.shape == (2, 2)
    assert_allclose(emissions.derived_parameters["y1.intercepts"].values, expected)


def test_separation_is_reported_for_a_nested_regression():
    z = np.random.default_rng(0).normal(size=400)
    frame = {"bit": 1 * (z > 0.5), "size": np.exp(z), "z": z}
    fit = kk.fit(frame, 1, {"bit": "bernoulli", "size": "gamma"}, covariates=["z"])
    assert fit.separated_states == (0,)


@pytest.mark.parametrize("name", LAGGED_NAMES)
def test_missing_lag_in_a_composite_raises_at_the_step_that_needs_it(name):
    model, frame = sample_frame(name, 10)
    frame.loc[5, model.columns[-1]] = np.nan
    assert np.isfinite(model.log_likelihood(frame[:6]))
    with pytest.raises(kk.InputError, match="a lag of this value is missing") as caught:
        model.log_likelihood(frame)
    assert (caught.value.location.row, caught.value.location.column) == (6, model.columns[-1])
    (stream := model.stream()).update(frame[:4])
    with pytest.raises(kk.InputError, match="a lag of this value is missing") as caught:
        stream.update(frame[4:])
    assert caught.value.location.row == 2


def test_time_gap_in_a_lagged_composite_raises():
    model, frame = sample_frame("mixture lags", 10)
    with pytest.raises(kk.InputError, match="a lag of this value is missing"):
        model.log_likelihood(frame.assign(t=[*range(9), 50_000]), time="t")


def test_covariate_with_two_types_raises():
    numeric = kk.Linear(kk.Gaussian([0, 1], [1, 1]), [[1], [1]], ["g"])
    with pytest.raises(kk.InputError, match='"g" is numeric in one part'):
        kk.Independent([POISSON, numeric])


def test_composite_without_its_covariates_raises():
    with pytest.raises(kk.InputError, match='the model needs "g", "u"'):
        kk.HMM(START, TRANSITIONS, EXAMPLES["independent"]).log_likelihood(np.ones((3, 3)))


def test_commands_fit_and_apply_nested_regressions(run_cli, tmp_path):
    _, frame = sample_frame("independent symbols", 300)
    frame.to_csv(tmp_path / "x.csv", index=False)
    run_cli("fit x.csv -n 2 -c y0:gaussian -c y1:categorical --covariate u --covariate g -o m.json")
    model = kk.load(tmp_path / "m.json")
    assert list(model.emissions.derived_parameters) == ["y0.intercepts", "y1.intercepts"]
    run_cli("decode m.json x.csv -o states.csv")
    assert_array_equal(pd.read_csv(tmp_path / "states.csv")["state"], model.viterbi(frame).states)
