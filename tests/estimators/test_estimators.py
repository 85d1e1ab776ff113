"""Estimator behavior beyond hmmlearn's: defaults, in-place edits, errors and scikit-learn."""

import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracle import build_reference_trellis
from scipy import stats
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV, KFold, cross_val_score
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import StandardScaler

import kakure as kk
from kakure import estimators as hmm
from kakure.backends.cpu.plan import PlanConfig

START, TRANSITIONS = [0.5, 0.5], [[0.9, 0.1], [0.2, 0.8]]
MEANS = [[0.0, 1.0], [4.0, 3.0]]
COMPACT_COVARS = {
    "spherical": [1.0, 2.0],
    "diag": [[1.0, 1.0], [2.0, 2.0]],
    "full": [np.eye(2), 2 * np.eye(2)],
    "tied": [[2.0, 0.5], [0.5, 1.0]],
}


def assign_parameters(estimator, **values):
    for name, value in ({"startprob_": START, "transmat_": TRANSITIONS} | values).items():
        setattr(estimator, name, np.array(value))
    return estimator


def build_gaussian(covariance_type="diag", **settings):
    return assign_parameters(
        hmm.GaussianHMM(2, covariance_type, **settings),
        means_=MEANS,
        covars_=COMPACT_COVARS[covariance_type],
    )


def build_categorical(emissions=((0.7, 0.2, 0.1), (0.1, 0.2, 0.7)), **settings):
    return assign_parameters(hmm.CategoricalHMM(2, **settings), emissionprob_=emissions)


@pytest.fixture(scope="module")
def x():
    return build_gaussian().sample(600, 0)[0]


SEARCH_CASES = {
    "diag": (hmm.GaussianHMM(2), build_gaussian(), {"family": "gaussian"}),
    "tied": (
        hmm.GaussianHMM(2, "tied"),
        build_gaussian(),
        {"family": "gaussian", "covariance": "tied"},
    ),
    "mixture": (hmm.GMMHMM(2, 2), build_gaussian(), {"family": "gaussian-mixture"}),
    "categorical": (hmm.CategoricalHMM(2), build_categorical(), {"family": "categorical"}),
    "poisson": (
        hmm.PoissonHMM(2),
        assign_parameters(hmm.PoissonHMM(2), lambdas_=[[1], [6]]),
        {"family": "poisson"},
    ),
    "multinomial": (
        hmm.MultinomialHMM(2),
        assign_parameters(hmm.MultinomialHMM(2, 4), emissionprob_=[[0.8, 0.2], [0.3, 0.7]]),
        {"family": "multinomial"},
    ),
}


@pytest.mark.parametrize("seed", [None, 3])
@pytest.mark.parametrize("case", SEARCH_CASES)
def test_default_fit_matches_native_search(case, seed):
    estimator, true_estimator, options = SEARCH_CASES[case]
    x, lengths = true_estimator.sample(600, 0)[0], [200, 400]
    fitted = clone(estimator).set_params(random_state=seed).fit(x, lengths)
    native = kk.fit(x, 2, seed=seed or 0, lengths=lengths, **options)
    assert fitted.monitor_.converged
    assert_array_equal(fitted.monitor_.history, native.history[:-1])
    assert_array_equal(fitted.transmat_, native.model.transitions)
    assert_allclose(fitted.bic(x, lengths), native.bic, rtol=1e-12)


def test_fit_is_scale_equivariant(x):
    unscaled, small = (hmm.GaussianHMM(2, "full").fit(x * unit) for unit in (1, 1e-4))
    assert_allclose(small.covars_, unscaled.covars_ * 1e-8, rtol=1e-6)


@pytest.mark.parametrize("init_params", ["", "st", "mc", "stmc"])
def test_monitor_is_not_converged_at_n_iter(x, init_params):
    estimator = build_gaussian(n_iter=1, tol=1e-12, init_params=init_params).fit(x)
    assert estimator.monitor_.iter == 1
    assert not estimator.monitor_.converged


def test_monitor_is_not_converged_when_log_likelihood_decreases():
    monitor = hmm.ConvergenceMonitor(0.01, 10, False)
    for score, converged in (-9, False), (-10, False), (-9.999, True):
        monitor.report(score)
        assert monitor.converged == converged


def test_fit_with_prior_continues_when_likelihood_decreases(x):
    estimator = hmm.GaussianHMM(2).fit(x).set_params(init_params="", means_weight=50).fit(x)
    assert estimator.monitor_.history[1] < estimator.monitor_.history[0] - 1
    assert estimator.monitor_.converged
    assert estimator.set_params(tol=0.1, means_weight=500).fit(x).monitor_.iter == 2


def test_search_continues_to_explicit_tol(x):
    assert hmm.GaussianHMM(2, n_iter=40, tol=-np.inf).fit(x).monitor_.iter == 40
    history = hmm.GaussianHMM(3, tol=1e-10).fit(x).monitor_.history
    assert abs(history[-1] - history[-2]) < 1e-10


def test_monitor_follows_settings_until_replaced(x):
    class ThreeUpdateMonitor(hmm.ConvergenceMonitor):
        converged = property(lambda self: self.iter == 3)

    estimator = build_gaussian(tol=0.5, init_params="")
    assert (estimator.monitor_.tol, estimator.monitor_.iter) == (0.5, 0)
    assert estimator.set_params(tol=-1, n_iter=7).fit(x).monitor_.iter == 7
    estimator.monitor_ = monitor = ThreeUpdateMonitor(0, 100, False)
    assert estimator.set_params(tol=1e9).fit(x).monitor_ is monitor
    assert (monitor.iter, monitor.tol) == (3, 0)


def test_verbose_prints_one_line_per_update(x, capsys):
    estimator = hmm.GaussianHMM(2, verbose=True).fit(x)
    out, err = capsys.readouterr()
    assert not out
    printed = [float(line.split()[1]) for line in err.splitlines()]
    assert_allclose(printed, estimator.monitor_.history)


@pytest.mark.parametrize("letter", "stmc")
def test_assigned_parameter_is_initial_or_fixed_value(x, letter):
    name = {"s": "startprob_", "t": "transmat_", "m": "means_", "c": "covars_"}[letter]
    value, others = getattr(build_gaussian(), name), "stmc".replace(letter, "")

    def fit_estimator(**settings):
        estimator = hmm.GaussianHMM(2, init_params=others, **settings)
        setattr(estimator, name, value.copy())
        return estimator.fit(x)

    assert_array_equal(getattr(fit_estimator(n_iter=0), name), value)
    assert_array_equal(getattr(fixed := fit_estimator(params=others), name), value)
    assert fixed.score(x) > build_gaussian().score(x)
    assert_allclose(fit_estimator().score(x), hmm.GaussianHMM(2).fit(x).score(x), atol=1e-4)


@pytest.mark.parametrize("name", ["startprob_", "transmat_", "means_", "covars_"])
def test_parameter_outside_params_keeps_initial_value(x, name):
    params = "stmc".replace(name[0], "")
    first, last = (hmm.GaussianHMM(2, params=params, n_iter=n).fit(x) for n in (0, 20))
    assert_array_equal(getattr(first, name), getattr(last, name))
    assert last.score(x) > first.score(x)


def test_fit_keeps_order_of_assigned_means(x):
    estimator = hmm.GaussianHMM(2, init_params="stc")
    estimator.means_ = MEANS[::-1]
    assert_allclose(estimator.fit(x).means_, MEANS[::-1], atol=0.3)


def test_fit_keeps_assigned_topology():
    x = np.random.default_rng(0).normal(np.repeat([9, 0, 5], 50), 1)[:, None]
    transitions = np.array([[0.5, 0.5, 0], [0, 0.5, 0.5], [0, 0, 1]])
    estimator = hmm.GaussianHMM(3, init_params="mc")
    assign_parameters(estimator, startprob_=[1, 0, 0], transmat_=transitions).fit(x)
    assert_array_equal(estimator.transmat_ > 0, transitions > 0)
    assert_array_equal(estimator.predict(x), np.repeat([0, 1, 2], 50))


def test_covariances_are_estimated_around_fixed_means(x):
    estimator = hmm.GaussianHMM(1, "full", params="c", init_params="stc")
    estimator.means_ = [[0, 0]]
    assert_allclose(estimator.fit(x).covars_[0], x.T @ x / len(x))


def test_search_applies_priors():
    x = build_categorical().sample(300, 0)[0]
    smoothed = hmm.CategoricalHMM(2, emissionprob_prior=2, n_features=5).fit(x)
    assert_allclose(smoothed.emissionprob_[:, 4], 1 / (smoothed.predict_proba(x).sum(0) + 5), 1e-3)


def test_sparse_priors_do_not_degrade_likelihood():
    x = build_categorical().sample(1000, 0)[0]
    sparse = hmm.CategoricalHMM(2, 0.5, 0.5, emissionprob_prior=0.5).fit(x)
    assert sparse.monitor_.converged
    assert sparse.startprob_.min() == 0
    assert sparse.score(x) > build_categorical().score(x)


def test_html_repr_works_with_inconsistent_attributes():
    assert "GaussianHMM" in build_gaussian().set_params(n_components=3)._repr_html_()


def test_fit_logs_discarded_assigned_value(x, caplog):
    build_gaussian(init_params="m").fit(x)
    assert caplog.messages == [
        'fit discards the present means_. To start from them, take "m" out of init_params.'
    ]


@pytest.mark.parametrize("covariance_type", COMPACT_COVARS)
def test_in_place_edits_update_model(x, covariance_type):
    estimator = hmm.GaussianHMM(2, covariance_type).fit(x)
    arrays = start, transitions, means, covars = [
        getattr(estimator, name) for name in ("startprob_", "transmat_", "means_", "covars_")
    ]
    for array, new in zip(arrays, [START, TRANSITIONS, MEANS, 3 * covars], strict=True):
        estimator.score(x)
        array[...] = new
        native = kk.HMM(start, transitions, kk.Gaussian(means, covariances=covars))
        assert_allclose(estimator.score(x), native.log_likelihood(x), rtol=1e-12)
    assert estimator.model_ is estimator.model_


@pytest.mark.parametrize("covariance_type", COMPACT_COVARS)
def test_covars_accept_compact_and_full_shapes(x, covariance_type):
    compact, full = build_gaussian(covariance_type), build_gaussian(covariance_type)
    full.covars_ = build_gaussian(covariance_type).covars_
    assert full.covars_.shape == (2, 2, 2)
    assert full.score(x) == compact.score(x)
    single_component = {"weights_": [[1], [1]], "means_": np.array(MEANS)[:, None]}
    mixture = assign_parameters(
        hmm.GMMHMM(2, covariance_type=covariance_type),
        covars_=full.covars_[:, None],
        **single_component,
    )
    assert_allclose(mixture.score(x), compact.score(x), rtol=1e-12)


def test_map_decoding_returns_log_probability_of_path():
    emissions = [[3 / 4, 1 / 4], [1 / 4, 3 / 4]]
    estimator = build_categorical(emissions, algorithm="map")
    estimator.transmat_ = [[3 / 4, 1 / 4], [1 / 8, 7 / 8]]
    score, path = estimator.decode([[0], [1], [1]])
    assert_array_equal(path, [0, 1, 1])
    assert_allclose(score, np.log(189 / 4096))


def test_impossible_sequence_raises_in_decoding():
    estimator, x = build_categorical([[0.5, 0.5, 0], [0.2, 0.8, 0]]), [[0], [2]]
    assert estimator.score(x) == -np.inf
    for method in estimator.predict, estimator.predict_proba, estimator.score_samples:
        with pytest.raises(kk.ImpossibleSequenceError, match="sequence 0, position 1"):
            method(x)


def test_score_accepts_frames_lists_and_missing_values(x):
    estimator = build_gaussian()
    assert estimator.score(pd.DataFrame(x)) == estimator.score(x.tolist()) == estimator.score(x)
    expected = np.log(stats.norm.pdf(1, [0, 4], np.sqrt([1, 2])).mean())
    assert_allclose(estimator.score([[1, np.nan]]), expected)


def test_sample_uses_random_state():
    estimator = build_gaussian()
    assert_array_equal(estimator.sample(5, 1)[0], build_gaussian(random_state=1).sample(5)[0])
    for state in np.random.RandomState(0), np.random.default_rng(0), None:
        np.random.seed(0)
        assert (estimator.sample(5, state)[0] != estimator.sample(5, state)[0]).all()
    np.random.seed(0)
    assert_array_equal(estimator.sample(5)[0], estimator.sample(5, np.random.RandomState(0))[0])
    assert {estimator.sample(3, seed, currstate=1)[1][0] for seed in range(20)} == {1}


def test_multinomial_sample_uses_fitted_row_total():
    estimator = hmm.MultinomialHMM().fit([[1, 4], [3, 2]])
    assert set(estimator.sample(9, 0)[0].sum(axis=1)) == {5}
    with pytest.raises(ValueError, match="n_trials: sampling needs one number"):
        estimator.fit([[1, 4], [3, 3]]).sample()


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("startprob_", [1, 0, 0], r"startprob_: expected shape \(2,\), got \(3,\)"),
        ("transmat_", [[0.9, 0.2], [0.1, 0.8]], "transmat_: row 0 sums to 1.1.*transposed"),
        ("means_", [0, 1], r"means_: expected shape \(n_components, n_features\)"),
        ("means_", "none", "means_: expected numbers"),
        ("covars_", [[1, 1], [1, 0]], r"covars_: entry \[1, 1\] is 0.0"),
        ("covars_", np.ones((2, 2, 2)), 'covars_: .* does not fit covariance_type="diag"'),
        ("covariance_type", "diagonal", 'covariance_type: "diagonal" is not one of'),
        ("n_components", 3, r"expected shape \(3,\)"),
        ("n_features", 3, r"means_: expected shape \(2, 3\)"),
        ("algorithm", "best", 'algorithm: "best" is not one of'),
    ],
)
def test_invalid_attribute_error_names_attribute(x, name, value, message):
    estimator = build_gaussian()
    estimator.predict(x)
    setattr(estimator, name, value)
    with pytest.raises(kk.InputError, match=message):
        estimator.predict(x)


@pytest.mark.parametrize(
    ("estimator", "x", "message"),
    [
        (hmm.GaussianHMM(n_iter=-1), [[0], [1]], "n_iter: expected an integer"),
        (hmm.GaussianHMM(tol="small"), [[0], [1]], "tol: expected a number"),
        (hmm.GaussianHMM(min_covar=-1), [[0], [1]], "min_covar: expected a number of 0"),
        (hmm.GaussianHMM(implementation="fast"), [[0], [1]], "implementation: "),
        (hmm.GaussianHMM(params=None), [[0], [1]], "params: expected letters"),
        (hmm.GaussianHMM(random_state=-1), [[0], [1]], "random_state: "),
        (hmm.GaussianHMM(transmat_prior=-1), [[0], [1]], "transmat_prior: .* 0 or more"),
        (hmm.GaussianHMM(means_prior=[1, 2, 3]), [[0], [1]], "means_prior: expected numbers"),
        (hmm.GaussianHMM(3), [[0], [1]], "n_components: 3 is more than the 2 samples"),
        (hmm.GaussianHMM(), [[0], [1, 2]], "X: its rows differ in length"),
        (hmm.GMMHMM(n_mix=0), [[0], [1]], "n_mix: "),
        (hmm.CategoricalHMM(), [[0], [1.5]], "position 1: 1.5 is not a symbol"),
        (hmm.CategoricalHMM(n_features=2), [[0], [2]], "2 is not one of the model's symbols"),
        (hmm.MultinomialHMM(), [[0], [2]], "use CategoricalHMM"),
        (hmm.MultinomialHMM(n_trials=2), [[1, 1], [1, 2]], "row 1 sums to 3, but n_trials is 2"),
        (hmm.PoissonHMM(), [[0], [-1]], "-1 is not a count"),
    ],
)
def test_fit_rejects_invalid_settings_and_data(estimator, x, message):
    with pytest.raises(kk.InputError, match=message):
        estimator.fit(x)


def test_unfitted_error_lists_missing_attributes():
    with pytest.raises(NotFittedError, match="has no means_, covars_"):
        assign_parameters(hmm.GaussianHMM(2)).score([[0]])
    assert not hasattr(hmm.GaussianHMM(), "covars_")


@pytest.mark.parametrize("case", SEARCH_CASES)
def test_fit_preserves_settings_and_pickles(case):
    estimator, true_estimator, _ = SEARCH_CASES[case]
    x = true_estimator.sample(200, 0)[0]
    fitted = clone(estimator).fit(x)
    assert fitted.get_params() == estimator.get_params()
    assert pickle.loads(pickle.dumps(fitted)).score(x) == fitted.score(x)
    assert not hasattr(clone(fitted), "transmat_")


def test_pipeline_passes_lengths(x):
    pipeline = Pipeline([("scale", StandardScaler()), ("hmm", hmm.GaussianHMM(2))])
    scaled, lengths = StandardScaler().fit_transform(x), [100] * 6
    direct = hmm.GaussianHMM(2).fit(scaled, lengths)
    assert pipeline.fit(x, hmm__lengths=lengths).score(x) == direct.score(scaled)
    assert_array_equal(pipeline.predict(x, lengths=lengths), direct.predict(scaled, lengths))


def test_grid_search_selects_number_of_states(x):
    search = GridSearchCV(hmm.GaussianHMM(), {"n_components": [1, 2]}, cv=KFold(2)).fit(x)
    assert search.best_params_ == {"n_components": 2}


def test_only_estimators_package_imports_sklearn():
    code = "import sys, kakure.cli, kakure as kk; kk.check_family; print('sklearn' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


@pytest.fixture(scope="module")
def labelled_sequences():
    """Two classes that differ only in the order of their values."""
    sticky, alternating = build_gaussian(), build_gaussian()
    sticky.transmat_, alternating.transmat_ = [[0.9, 0.1], [0.1, 0.9]], [[0.1, 0.9], [0.9, 0.1]]
    models = [sticky, sticky, alternating] * 6
    sequences = [model.sample(30 + i, i)[0] for i, model in enumerate(models)]
    return sequences, np.array(["sticky", "sticky", "alternating"] * 6)


def test_classifier_applies_bayes_rule(labelled_sequences):
    sequences, y = labelled_sequences
    classifier = hmm.HMMClassifier(hmm.GaussianHMM(2)).fit(sequences, y)
    short = sequences[0][:2]
    joint = np.exp([estimator.score(short) for estimator in classifier.estimators_]) * [
        1 / 3,
        2 / 3,
    ]
    assert_allclose(classifier.predict_proba([short]), [joint / joint.sum()])
    assert list(classifier.classes_) == ["alternating", "sticky"]


def test_classifier_accepts_every_sequence_format(labelled_sequences):
    sequences, y = labelled_sequences
    concatenated, lengths = np.vstack(sequences), list(map(len, sequences))
    classifier = hmm.HMMClassifier(hmm.GaussianHMM(2)).fit(concatenated, y, lengths)
    assert classifier.score(concatenated, y, lengths=lengths) == 1
    stacked = np.array([sequence[:30] for sequence in sequences])
    for form in stacked, stacked.tolist(), np.array(sequences, dtype=object):
        assert_array_equal(classifier.predict(form), y)
    assert cross_val_score(classifier, sequences, y, cv=2).min() == 1


def test_classifier_uses_common_symbols_for_all_classes():
    classifier = hmm.HMMClassifier(hmm.CategoricalHMM()).fit([[0, 0, 1], [2, 2]], ["a", "b"])
    assert list(classifier.predict([[2], [1, 0]])) == ["b", "a"]
    with pytest.raises(kk.InputError, match="sequence 1 is impossible in every class"):
        classifier.predict([[0], [0, 2]])
    with pytest.raises(kk.InputError, match="y: expected a class for each of 2 sequences"):
        classifier.fit([[0], [1]], ["a"])


def test_categorical_row_is_equivalent_to_column():
    estimator = assign_parameters(
        hmm.CategoricalHMM(2), emissionprob_=[[0.7, 0.2, 0.1], [0.1, 0.1, 0.8]]
    )
    column = estimator.sample(40, 0)[0]
    for name in "predict", "predict_proba", "score", "bic":
        method = getattr(estimator, name)
        assert_array_equal(method(column.T.tolist()), method(column))
        assert_array_equal(method(column.T, [15, 25]), method(column, [15, 25]))
    fits = [hmm.CategoricalHMM(2).fit(x).emissionprob_ for x in (column.T, column)]
    assert_array_equal(*fits)
    with pytest.raises(kk.InputError, match=r"its shape is \(2, 20\)"):
        estimator.predict(column.reshape(2, 20))


def test_score_samples_runs_one_forward_pass(select_cpu_backend):
    estimator = build_gaussian()
    x, passes = estimator.sample(50, 0)[0], select_cpu_backend(PlanConfig())
    score, posteriors = estimator.score_samples(x)
    assert len(passes) == 1
    reference = build_reference_trellis(estimator.model_, x)
    assert_allclose(score, reference.compute_log_likelihood(), rtol=1e-12)
    assert_allclose(posteriors, np.exp(reference.compute_log_gamma()), atol=1e-12)


def test_score_samples_combines_log_and_linear_domain_sequences():
    values = {"transmat_": np.eye(2), "emissionprob_": [[0.99, 0.01], [0.01, 0.99]]}
    estimator = assign_parameters(hmm.CategoricalHMM(2), **values)
    # The second state's relative likelihood decreases to 99^-300, then returns to 1.
    x = np.repeat([0, 1, 0], [300, 300, 1])[:, None]
    score, posteriors = estimator.score_samples(x, [600, 1])
    assert_allclose(score, 300 * np.log(0.99 * 0.01) + np.log(0.5), rtol=1e-12)
    assert_allclose(posteriors, [[0.5, 0.5]] * 600 + [[0.99, 0.01]], atol=1e-10)


def test_stationary_distribution_of_reducible_chain_uses_uniform_start():
    estimator = assign_parameters(
        hmm.PoissonHMM(3), transmat_=[[1, 0, 0], [0.3, 0.6, 0.1], [0, 0, 1]]
    )
    assert_allclose(estimator.get_stationary_distribution(), [7 / 12, 0, 5 / 12], atol=1e-15)
