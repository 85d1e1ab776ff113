"""Compatibility of the estimators with scikit-learn conventions."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV
from sklearn.utils import get_tags

import kakure as kk
from kakure import estimators

RNG = np.random.default_rng(0)
X = RNG.normal(np.tile(np.repeat([0, 4], 10), 4))[:, None]


def test_clone_keeps_only_parameters_outside_init_params():
    estimator = estimators.GaussianHMM(2, init_params="mc")
    estimator.startprob_, estimator.transmat_ = [1, 0], np.array([[0.9, 0.1], [0, 1]])
    estimator.means_ = [[0], [4]]
    copy = clone(estimator)
    assert not hasattr(copy, "means_")
    assert copy.transmat_ is not estimator.transmat_
    search = GridSearchCV(estimator, {"covariance_type": ["diag", "tied"]}, cv=2).fit(X)
    assert search.best_estimator_.transmat_[1, 0] == 0


def test_clone_drops_fitted_values_that_were_never_assigned():
    fitted = estimators.GaussianHMM(2, init_params="mc").fit(X).fit(X)
    assert clone(fitted).set_params(n_components=3).fit(X).transmat_.shape == (3, 3)


@pytest.mark.parametrize("covariance_type", ["diag", "spherical", "full", "tied"])
@pytest.mark.parametrize("estimator_type", [estimators.GaussianHMM, estimators.GMMHMM])
def test_min_covar_bounds_variance_in_every_direction(estimator_type, covariance_type):
    levels = np.repeat([0.0, 5.0], 100)
    x = np.column_stack([levels, levels]) + RNG.normal(0, 0.01, (200, 2))
    estimator = estimator_type(2, covariance_type=covariance_type, min_covar=0.25).fit(x)
    for fitted in estimator.model_, estimator.set_params(init_params="").fit(x).model_:
        gaussian = getattr(fitted.emissions, "components", fitted.emissions)
        assert_allclose(np.linalg.eigvalsh(gaussian.covariances), 0.25)
        assert_allclose(gaussian.means[:, 0], [0, 5], atol=0.01)


def test_fit_with_labels_as_lengths_suggests_working_remedies():
    labels = (X[:, 0] > 2).astype(int)
    with pytest.raises(kk.InputError, match=r"kk.fit\(X, labels=y\).*lengths=\[len\(X\)\]"):
        estimators.GaussianHMM(2).fit(X, labels)
    assert kk.fit(X, labels=labels).converged
    assert estimators.GaussianHMM(2).fit(X, labels, lengths=[len(X)]).monitor_.converged


def test_unknown_symbol_error_names_no_native_option():
    sequences = [np.array([0, 1, 0]), np.array([1, 1, 0])]
    classifier = estimators.HMMClassifier(estimators.CategoricalHMM(1)).fit(sequences, ["a", "b"])
    estimator, unknown = classifier.estimators_[0], np.array([0, 1, 5])
    for call in estimator.score, estimator.predict, lambda x: classifier.predict([x]):
        with pytest.raises(kk.InputError, match=r"symbols \(0 to 1\)\.$"):
            call(unknown)


def test_tags_allow_nan():
    estimator = estimators.PoissonHMM()
    assert get_tags(estimator).input_tags.allow_nan
    assert get_tags(estimators.HMMClassifier(estimator)).input_tags.allow_nan
