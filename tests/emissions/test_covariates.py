"""Transitions and emissions that depend on covariates, against enumeration and closed forms."""

import pickle
from functools import partial

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracle import BASIC_FAMILIES, build_random_model, build_reference_trellis, sample_sequences
from scipy import optimize, special, stats

import kakure as kk
from kakure.backends.reference import Trellis
from kakure.core.logarithms import compute_log, logsumexp

TRANSITIONS = np.array([[0.9, 0.1], [0.2, 0.8]])
GAUSSIAN = kk.Gaussian([0, 3], [1, 1])
SLOPES = np.array([[[0], [1.5]], [[-1], [0]]])
LOGIT_MODEL = kk.HMM([0.5, 0.5], kk.Logit(TRANSITIONS, SLOPES, ["z"]), GAUSSIAN)


def build_time_varying_case(seed, lengths):
    """Return (model, options, sequences, reference trellises). Even seeds give a logit model."""
    rng = np.random.default_rng(seed)
    n_states = [2, 3, 3, 5, 18][seed % 5 if sum(lengths) > 20 else seed % 2]
    base_model = build_random_model(
        rng, BASIC_FAMILIES[seed % 3 + 1], n_states, zero_fraction=0.3 * (seed % 4 > 1)
    )
    x, z = sample_sequences(rng, base_model, lengths), rng.normal(5, 1, (sum(lengths), 2))
    slopes = rng.normal(size=(n_states, n_states, 2))
    matrices = special.softmax(
        compute_log(base_model.transitions) + np.einsum("ijp,tp->tij", slopes, z - 5), 2
    )
    model, options = base_model, {"transitions": matrices}
    if seed % 2 == 0:
        model = kk.HMM(
            base_model.start,
            kk.Logit(base_model.transitions, slopes, origin=[5, 5]),
            base_model.emissions,
        )
        options = {"transition_covariates": z}
    log_matrices = np.split(compute_log(matrices), np.cumsum(lengths)[:-1])
    trellises = [build_reference_trellis(base_model, sequence) for sequence in x]
    references = [
        Trellis(t.start, a[1:], t.end, t.emissions)
        for t, a in zip(trellises, log_matrices, strict=True)
    ]
    return model, options, x, references


@pytest.mark.parametrize("seed", range(8))
def test_time_varying_transitions_match_enumeration(seed):
    model, options, (x,), (reference,) = build_time_varying_case(seed, [6])
    paths, log_transitions = reference.enumerate_paths(), reference.transitions
    joint = reference.start[paths[:, 0]] + reference.emissions[range(6), paths].sum(axis=1)
    joint += sum(log_transitions[t - 1][paths[:, t - 1], paths[:, t]] for t in range(1, 6))
    path_probabilities, indicators = np.exp(joint - logsumexp(joint)), np.eye(model.n_states)[paths]
    assert model.log_likelihood(x, **options) == pytest.approx(logsumexp(joint))
    assert_allclose(model.exhaustive_search(x, **options).log_probabilities, joint)
    assert_array_equal(model.viterbi(x, **options).states, paths[joint.argmax()])
    gamma = np.einsum("p,pti->ti", path_probabilities, indicators)
    assert_allclose(model.posteriors(x, **options), gamma, atol=1e-12)
    assert_allclose(model.explain(x, **options).gamma, gamma, atol=1e-12)
    counts = np.einsum("p,pti,ptj->ij", path_probabilities, indicators[:, :-1], indicators[:, 1:])
    assert_allclose(model.expected_transitions(x, **options), counts, atol=1e-12)
    legal = model.posterior_decode(x, legal=True, **options)
    rewards = np.where(joint > -np.inf, gamma[range(6), paths].sum(axis=1), 0)
    assert legal.log_probability == pytest.approx(joint[rewards.argmax()])


@pytest.mark.parametrize("uses_logs", [False, True])
@pytest.mark.parametrize("seed", range(10))
def test_time_varying_transitions_match_reference(seed, uses_logs, layout, select_cpu_backend):
    select_cpu_backend(layout, forces_log_space=uses_logs)
    model, options, x, references = build_time_varying_case(seed, [1, 300, 2, 70])
    assert_allclose(
        model.log_likelihoods(x, **options), [r.compute_log_likelihood() for r in references]
    )
    gamma = np.exp(np.concatenate([r.compute_log_gamma() for r in references]))
    assert_allclose(model.posteriors(x, **options), gamma, atol=1e-9)
    alpha = np.concatenate([r.compute_log_alpha() for r in references])
    assert_allclose(model.filter(x, **options), special.softmax(alpha, axis=1), atol=1e-9)
    counts = sum(np.exp(r.compute_log_xi()).sum(axis=0) for r in references)
    assert_allclose(model.expected_transitions(x, **options), counts, atol=1e-8)
    path = np.concatenate([r.viterbi()[0] for r in references])
    assert_array_equal(model.viterbi(x, **options).states, path)
    assert np.diff(kk.baum_welch(model, x, max_iter=4, tol=None, **options).history).min() > -1e-8


def test_log_likelihood_is_exact_when_transition_probability_underflows():
    model = kk.HMM([1, 0], kk.Logit(TRANSITIONS, SLOPES), kk.Categorical(np.eye(2)))
    log_likelihood = model.log_likelihood([0, 1], transition_covariates=[0, -2000])
    assert log_likelihood == pytest.approx(np.log(1 / 9) - 3000)


def test_transition_covariate_applies_to_transition_into_its_step():
    z = np.zeros(40)
    z[7], z[20] = 100, -100
    model = kk.HMM([1, 0], kk.Logit([[1 - 1e-12, 1e-12], [1e-12, 1 - 1e-12]], SLOPES), GAUSSIAN)
    assert model.sample(40, transition_covariates=z)[1].nonzero()[0].tolist() == list(range(7, 20))
    assert_allclose(LOGIT_MODEL.transitions_at([2.0])[0, 0, 1], special.expit(np.log(1 / 9) + 3))


def sample_logit_frame(n_steps=3000):
    z = np.random.default_rng(0).normal(size=n_steps)
    x, states = LOGIT_MODEL.sample(n_steps, transition_covariates=z)
    return pd.DataFrame({"x": x, "z": z}), states


def test_labelled_transitions_match_logistic_regression():
    frame, states = sample_logit_frame()
    fit = kk.fit(frame, labels=states, transition_covariates="z", pseudocounts=0)
    z, next_states = frame["z"].to_numpy()[1:][states[:-1] == 0], states[1:][states[:-1] == 0]
    best = optimize.minimize(
        lambda b: np.logaddexp(0, (1 - 2 * next_states) * (b[0] + b[1] * z)).sum(), [0, 0]
    )
    logit = fit.model.logit
    assert_allclose([logit.intercepts[0, 1], logit.slopes[0, 1, 0]], best.x, atol=2e-3)


@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (1e-9, 0), (1e6, 1e12)])
def test_fit_is_invariant_to_covariate_scale_and_offset(scale, offset):
    frame, _ = sample_logit_frame()
    best = kk.baum_welch(LOGIT_MODEL, frame[["x"]], transition_covariates=frame["z"], tol=1e-9)
    fit = kk.fit(frame.assign(z=frame["z"] * scale + offset), 2, transition_covariates=["z"])
    assert fit.log_likelihood == pytest.approx(best.log_likelihood, abs=1e-4)
    assert_allclose(fit.model.logit.slopes * scale, best.model.logit.slopes, atol=2e-3)
    assert (fit.n_parameters, fit.separated_states, fit.model.columns) == (9, (), ("x",))


def test_fixed_transition_slope_is_unchanged():
    frame, _ = sample_logit_frame(500)
    fixed = {"transition_slopes": [True, False]}
    fit = kk.baum_welch(LOGIT_MODEL, frame[["x"]], transition_covariates=frame[["z"]], fixed=fixed)
    assert fit.model.logit.slopes[0, 1, 0] == 1.5 != -1.5 * fit.model.logit.slopes[1, 0, 0]
    assert fit.n_parameters == 8


def test_perfect_separation_gives_finite_slopes_and_is_reported():
    rng = np.random.default_rng(0)
    z = rng.normal(size=400)
    fit = kk.fit(rng.normal(10.0 * (z > 0)), 2, transition_covariates=z)
    assert fit.separated_states == (0, 1)
    assert np.isfinite(fit.model.logit.slopes).all()
    assert "Perfect separation" in str(fit)
    bernoulli_fit = kk.fit((z > 0.5) * 1, 1, "bernoulli", covariates=z)
    assert (bernoulli_fit.separated_states, bernoulli_fit.log_likelihood) == (
        (0,),
        pytest.approx(0, abs=0.5),
    )


@pytest.mark.parametrize("outlier", [0, 1e6, -1e6])
def test_logistic_fit_converges_with_skewed_covariate_or_outlier(outlier):
    rng = np.random.default_rng(0)
    z = np.r_[outlier, np.exp(3 * rng.normal(size=3000))]
    y = 1 * (rng.random(3001) < special.expit(z - 2))
    best = optimize.minimize(
        lambda b: np.logaddexp(0, (1 - 2 * y) * (b[0] + b[1] * z)).sum(),
        [-2, 1],
        method="Nelder-Mead",
    )
    fit = kk.fit(y, 1, "bernoulli", covariates=z)
    assert fit.log_likelihood == pytest.approx(-best.fun, abs=1e-3)
    assert (fit.converged, fit.separated_states) == (True, ())


def test_category_with_only_zero_counts_is_reported_as_separation():
    groups = np.tile(list("aaaaaaabbc"), 100)
    counts = np.random.default_rng(0).poisson(3.0 * (groups != "c"))
    assert kk.fit(counts, 1, "poisson", covariates=groups).separated_states == (0,)


def test_covariates_accept_missing_first_step_and_numeric_categories():
    frame, _ = sample_logit_frame(300)
    x, z = frame["x"], frame["z"]
    assert LOGIT_MODEL.log_likelihood(
        x, transition_covariates=z.where(z.index > 0)
    ) == LOGIT_MODEL.log_likelihood(x, transition_covariates=z)
    frame["g"] = pd.Categorical(np.tile([1, 2, 3], 100))
    assert kk.fit(frame, 1, covariates=["z", "g"]).model.emissions.terms == ["z", "g=2", "g=3"]


def test_fit_with_per_step_transitions_estimates_only_start_and_emissions():
    frame, _ = sample_logit_frame(600)
    matrices = LOGIT_MODEL.transitions_at(frame)
    fit = kk.fit(frame["x"], 2, transitions=matrices)
    best = kk.baum_welch(
        kk.HMM([0.5, 0.5], TRANSITIONS, GAUSSIAN), frame["x"], transitions=matrices
    )
    assert (fit.log_likelihood, fit.n_parameters) == (
        pytest.approx(best.log_likelihood, abs=1e-3),
        5,
    )
    assert_array_equal(best.model.transitions, TRANSITIONS)


def build_regression_model(family):
    rng = np.random.default_rng(1)
    base = {
        "gaussian": kk.Gaussian([0, 2], [1, 0.5]),
        "full": kk.Gaussian(
            [[0, 1], [2, 0]], covariances=[[[1, 0.5], [0.5, 1]], [[2, -1], [-1, 1]]]
        ),
        "poisson": kk.Poisson([[2, 30], [8, 10]]),
        "bernoulli": kk.Bernoulli([[0.1, 0.8, 0.2], [0.9, 0.3, 0.7]]),
        "categorical": kk.Categorical([[0.6, 0.2, 0.1, 0.1], [0.1, 0.1, 0.3, 0.5]], "abcd"),
    }[family]
    slopes = rng.normal(0, 0.4, (*next(iter(base.parameters.values())).shape, 3))
    regression_class = kk.Linear if isinstance(base, kk.Gaussian) else kk.GeneralizedLinear
    return kk.HMM(
        [0.5, 0.5],
        TRANSITIONS,
        regression_class(base, slopes, ["u", "g"], [None, ["p", "q", "r"]], [1, 0, 0]),
    )


def sample_covariates(n_steps):
    rng = np.random.default_rng(2)
    return pd.DataFrame({"u": rng.normal(1, 1, n_steps), "g": rng.choice(["p", "q", "r"], n_steps)})


FAMILIES = ["gaussian", "full", "poisson", "bernoulli", "categorical"]


@pytest.mark.parametrize("family", FAMILIES)
def test_regression_densities_with_missing_values_match_scipy(family, layout, tmp_path):
    build_regression_model(family).save(tmp_path / "m")
    model, z = pickle.loads(pickle.dumps(kk.load(tmp_path / "m"))), sample_covariates(60)
    x, base = model.sample(60, covariates=z)[0], model.emissions.at_origin
    x = x.astype(object if family == "categorical" else float)
    x[5], x.reshape(60, -1)[9, 0] = np.nan, np.nan
    terms = np.column_stack([z["u"] - 1, z["g"] == "q", z["g"] == "r"])
    shifts, y = np.einsum("k...p,tp->tk...", model.emissions.slopes, terms), x[:, None]
    if family == "categorical":
        logs = special.log_softmax(np.log(base.probabilities) + shifts, axis=2)
        densities = (logs * (y[:, None] == np.array(list("abcd"), object))).sum(axis=2)
    elif family == "poisson":
        densities = np.nansum(stats.poisson.logpmf(y, base.rates * np.exp(shifts)), axis=2)
    elif family == "bernoulli":
        probabilities = special.expit(special.logit(base.probabilities) + shifts)
        densities = np.nansum(stats.bernoulli.logpmf(y, probabilities), axis=2)
    else:
        densities = np.zeros((60, 2))
        for t, k in np.ndindex(60, 2):
            residuals = np.ravel(x[t] - base.means[k] - shifts[t, k])
            if (is_observed := ~np.isnan(residuals)).any():
                covariance = base.covariances[k][np.ix_(is_observed, is_observed)]
                densities[t, k] = stats.multivariate_normal(cov=covariance).logpdf(
                    residuals[is_observed]
                )
    reference = Trellis(np.log(model.start), np.log(TRANSITIONS), np.zeros(2), densities)
    assert model.log_likelihood(x, covariates=z) == pytest.approx(
        reference.compute_log_likelihood(), rel=1e-12
    )
    history = kk.baum_welch(model, x, covariates=z, max_iter=8, tol=None, pseudocounts=0.5).history
    assert np.diff(history).min() > -1e-9


@pytest.mark.parametrize("family", FAMILIES)
def test_regression_fit_reaches_likelihood_of_fit_from_true_parameters(family):
    true_model, z = build_regression_model(family), sample_covariates(2000)
    x, _ = true_model.sample(2000, covariates=z)
    options = (
        {"family": "gaussian", "covariance": family} if family == "full" else {"family": family}
    )
    fit, best = kk.fit(x, 2, covariates=z, **options), kk.baum_welch(true_model, x, covariates=z)
    assert fit.log_likelihood > best.log_likelihood - 1e-2
    assert (fit.n_parameters, fit.separated_states, fit.converged) == (best.n_parameters, (), True)
    assert "g=r" in str(fit)


def test_fixed_emission_slope_gives_least_squares_for_other_coefficients():
    z = sample_covariates(200)[["u"]].assign(v=np.arange(200.0))
    y = np.random.default_rng(0).normal(3 * z["u"] + 0.5 * z["v"])
    emissions = kk.fit(y, 1, covariates=z, fixed={"slopes": [[2, None]]}).model.emissions
    assert_allclose(
        [emissions.slopes[0, 1], emissions.intercepts[0]], np.polyfit(z["v"], y - 2 * z["u"], 1)
    )
    assert emissions.slopes[0, 0] == 2


@pytest.mark.parametrize("n_features", [1, 2])
def test_autoregression_matches_least_squares_within_sequences(n_features):
    rng = np.random.default_rng(0)
    x = [rng.normal(size=(n, n_features)).cumsum(axis=0) + 1e6 for n in (50, 2, 80)]
    terms = np.vstack([np.hstack([s[1:-1], s[:-2]]) - 1e6 for s in x])
    terms, y = np.column_stack([terms, np.ones(126)]), np.vstack([s[2:] for s in x]) - 1e6
    best = np.linalg.lstsq(terms, y)[0]
    residuals = y - terms @ best
    fit = kk.fit(x, 1, lags=2, covariance="full")
    assert_allclose(fit.model.emissions.slopes.reshape(n_features, -1), best[:-1].T, atol=1e-7)
    normal = stats.multivariate_normal(cov=residuals.T @ residuals / 126)
    assert (fit.log_likelihood, fit.n_steps, fit.n_missing) == (
        pytest.approx(normal.logpdf(residuals).sum()),
        126,
        0,
    )
    assert len(fit.model.viterbi(x).states) == 132


def test_fit_recovers_states_that_differ_only_in_lag_slopes():
    emissions = kk.Linear(kk.Gaussian([0, 0], [1, 1]), [[0.9, -0.2], [-0.6, 0.1]], lags=2)
    true_model = kk.HMM([0.5, 0.5], [[0.98, 0.02], [0.03, 0.97]], emissions)
    x, _ = true_model.sample(5000)
    slopes = kk.fit(x, 2, lags=2).model.emissions.slopes
    assert_allclose(slopes[slopes[:, 0].argsort()], emissions.slopes[::-1], atol=0.06)


@pytest.mark.parametrize("seed", range(3))
def test_fit_of_elk_and_interest_rate_data_reaches_best_known_optima(shared_data_directory, seed):
    families = {"step": "zero-inflated-gamma", "angle": "vonmises"}
    elk = pd.read_csv(shared_data_directory / "elk_steps.csv")
    fit = kk.fit(elk, 2, families, seed, by="ID", transition_covariates=["dist_water"])
    assert fit.log_likelihood == pytest.approx(-1887.4456, abs=1e-4)
    assert fit.model.log_likelihood(elk) == pytest.approx(fit.log_likelihood)
    rates = pd.read_csv(shared_data_directory / "fedfunds.csv")["fedfunds"]
    fit = kk.fit(rates, 2, seed=seed, lags=1, covariance="tied", start="stationary")
    assert fit.log_likelihood == pytest.approx(-264.71069, abs=1e-5)


@pytest.mark.parametrize("argument", ["covariates", "transition_covariates"])
@pytest.mark.parametrize(
    ("column", "message"),
    [
        ([1.0] * 19 + [None], 'row 19: "w" is missing'),
        (["a", None] + ["b"] * 18, 'row 1: "w" is missing'),
        ([0.5] * 19 + ["high"], '"w" is "high", not a finite number'),
        ([7.0] * 20, '"w" is constant'),
        (["a"] * 20, '"w" has fewer than two'),
        (3 * np.arange(20) + 1, '"w" is collinear with "z"'),
    ],
)
def test_invalid_covariate_error_names_column(argument, column, message):
    frame = pd.DataFrame({"x": np.sin(np.arange(20)), "z": np.arange(20), "w": column})
    with pytest.raises(kk.InputError, match=f"{argument}: .*{message}"):
        kk.fit(frame, 2, **{argument: ["z", "w"]})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: LOGIT_MODEL.viterbi([0.5, 1]), 'the model needs "z"'),
        (
            lambda: LOGIT_MODEL.viterbi([0.5, 1], transition_covariates=[1, 2, 3]),
            "got 3 rows for 2 steps",
        ),
        (
            lambda: LOGIT_MODEL.viterbi([0.5], covariates=[1], transition_covariates=[1]),
            "depend on none",
        ),
        (
            lambda: build_regression_model("gaussian").viterbi(
                [0.5], covariates={"u": [1], "g": ["s"]}
            ),
            'not one of "p"',
        ),
        (
            lambda: kk.fit([1, 2, 3, 9], 1, "poisson", lags=1),
            "lags: a regression needs a Gaussian",
        ),
        (
            lambda: kk.HMM([1], [[1]], kk.Poisson([1])).viterbi([0, 1], transitions=[[[1]], [[2]]]),
            "position 1: row 0",
        ),
    ],
)
def test_invalid_covariate_lag_or_transition_arguments_raise(call, message):
    with pytest.raises(kk.InputError, match=message):
        call()


def test_select_rejects_held_out_data_with_per_step_transitions():
    x, matrices = np.arange(6) / 4, np.full((6, 2, 2), 0.5)
    with pytest.raises(kk.InputError, match="held_out: the data cannot be scored"):
        kk.select(x, [2], held_out=x, transitions=matrices)


def test_fit_stores_mean_of_per_step_matrices_that_apply_to_a_transition():
    x, matrix = np.random.default_rng(0).normal(size=40), [[0.9, 0.1], [0, 1]]
    fit = kk.fit(x, 2, lengths=[2] * 20, transitions=np.array([matrix] * 40))
    assert_allclose(fit.model.transitions, matrix)


def test_model_fitted_with_per_step_transitions_requires_them(tmp_path):
    x, matrices = np.repeat([0.1, 3.2], 5) + np.arange(10) / 10, np.full((10, 2, 2), 0.5)
    fit = kk.fit(x, 2, transitions=matrices)
    fit.model.save(tmp_path / "model.json")
    refitted = kk.baum_welch(
        kk.HMM([1, 0], np.eye(2), fit.model.emissions), x, transitions=matrices
    )
    for model in fit.model, kk.load(tmp_path / "model.json"), refitted.model:
        (stream := model.stream()).update(x, transitions=matrices)
        for method, argument in [
            (model.viterbi, x),
            (model.sample, 3),
            (stream.update, 0.5),
            (stream.forecast, 1),
            (partial(kk.baum_welch, model), x),
        ]:
            with pytest.raises(kk.InputError, match="fitted with a matrix for each step"):
                method(argument)
    assert fit.model.log_likelihood(x, transitions=matrices) == pytest.approx(fit.log_likelihood)


@pytest.mark.parametrize("option", ["transition_covariates", "order"])
def test_summary_gives_the_mean_dwell_time_of_the_data(option):
    z = np.random.default_rng(0).exponential(1, 3000)
    logit = kk.Logit([[0.99, 0.01], [0.2, 0.8]], [[[0], [2]], [[0], [0]]])
    x, path = kk.HMM([1, 0], logit, kk.Gaussian([0, 9], [1, 1])).sample(
        3000, transition_covariates=z
    )
    options = {"order": 2, "labels": path} if option == "order" else {option: z}
    fit = pickle.loads(pickle.dumps(kk.fit(x, 2, **options)))
    first_state = str(fit).partition("mean stay")[2].splitlines()[1].split()
    expected = np.sum(path == 0) / np.sum(np.diff(path) == 1)
    assert float(first_state[2]) == pytest.approx(expected, rel=0.02)
