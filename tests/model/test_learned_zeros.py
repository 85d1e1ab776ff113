"""A later fit can change an estimated zero, but not a structural one."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

import kakure as kk
from kakure import estimators

START, STICKY = [0.5, 0.5], [[0.9, 0.1], [0.1, 0.9]]
IDENTITY = kk.Categorical(np.eye(2))
FORWARD_ONLY, BIDIRECTIONAL = [0, 0, 0, 1, 1], [1, 1, 0, 0, 0, 1]


@pytest.fixture(params=["memory", "file", "pickle", "reordered twice"])
def copy_model(request, tmp_path):
    def copy_model(model):
        model.save(tmp_path / "model.json")
        order = np.arange(model.n_states)[::-1]
        return {
            "memory": model,
            "file": kk.load(tmp_path / "model.json"),
            "pickle": pickle.loads(pickle.dumps(model)),
            "reordered twice": model.reordered(order).reordered(order),
        }[request.param]

    return copy_model


@pytest.mark.parametrize("convert", [np.array, sparse.csr_array])
def test_baum_welch_reestimates_learned_start_and_transition_zeros(convert, copy_model):
    first = kk.baum_welch(kk.HMM(START, convert(STICKY), IDENTITY), FORWARD_ONLY)
    assert first.model.log_likelihood(BIDIRECTIONAL) == -np.inf
    assert first.model.learned_zeros["transitions"].tolist() == [[1, 0]]
    second = kk.baum_welch(copy_model(first.model), BIDIRECTIONAL)
    assert_allclose(second.model.start, [0, 1])
    assert_allclose(second.model.transitions @ np.eye(2), [[2 / 3, 1 / 3], [1 / 2, 1 / 2]])
    assert second.n_parameters == first.n_parameters


def test_baum_welch_keeps_structural_zeros(copy_model):
    model = kk.HMM(START, [[0.9, 0.1], [0, 1]], kk.Poisson([1, 9]))
    first = kk.baum_welch(model, [0, 1, 0, 9, 9]).model
    assert kk.baum_welch(copy_model(first), [9, 9, 9, 0, 1, 0]).model.transitions[1, 0] == 0
    left_to_right = kk.fit([0, 1, 0, 9, 9], 2, "poisson", topology="left-to-right").model
    assert kk.baum_welch(copy_model(left_to_right), [9, 9, 0, 1]).model.start[1] == 0


@pytest.mark.parametrize(
    ("emissions", "first_data", "second_data", "name", "expected"),
    [
        (kk.Poisson([1]), [0, 0], [0, 4], "rates", 2),
        (kk.Bernoulli([0.5]), [1, 1], [0, 1, 1, 1], "probabilities", 0.75),
        (kk.Binomial([0.5], 2), [0, 0], [0, 1], "probabilities", 0.25),
        (kk.Categorical([[0.5, 0.5]]), [1, 1], [0, 1, 1, 1], "probabilities", 0.25),
        (
            kk.Multinomial([[0.5, 0.5]]),
            np.array([[0, 3]]),
            np.array([[1, 3]]),
            "probabilities",
            0.25,
        ),
        (kk.ZeroInflated([0.5], kk.Exponential([1])), [1, 2], [0, 1, 2, 3], "zeros", 0.25),
        (kk.Mixture([[0.5, 0.5]], IDENTITY), [1, 1], [0, 1, 1, 1], "weights", 0.25),
        (kk.Independent([kk.Poisson([1])]), [0, 0], [0, 4], "0.rates", 2),
    ],
)
def test_baum_welch_reestimates_learned_emission_boundary_values(
    emissions, first_data, second_data, name, expected, copy_model
):
    first = kk.baum_welch(kk.HMM([1], [[1]], emissions), first_data).model
    fitted = kk.baum_welch(copy_model(first), second_data).model.emissions
    assert fitted.parameters[name].flat[0] == pytest.approx(expected)


def test_baum_welch_reestimates_second_order_learned_zeros(copy_model):
    first = kk.fit(
        [0, 0, 0, 1, 1, 1], labels=list("aaabbb"), family="poisson", order=2, pseudocounts=0
    )
    x, labels = [1, 0, 1, 0, 1], list("babab")
    second = kk.baum_welch(copy_model(first.model), x, labels=labels)
    assert second.log_likelihood == pytest.approx(-3)  # Three counts of 1 at rate 1.


def test_baum_welch_does_not_stop_at_tiny_probability_with_positive_gradient():
    emissions = kk.Gaussian([0, 1], [1, 1])
    x = kk.HMM(START, STICKY, emissions).sample(400)[0]
    near_zero_fit = kk.baum_welch(
        kk.HMM([1, 0], [[1, 1e-200], [0.1, 0.9]], emissions), x, fixed="emissions"
    )
    interior_fit = kk.baum_welch(kk.HMM([1, 0], STICKY, emissions), x, fixed="emissions")
    assert near_zero_fit.log_likelihood == pytest.approx(interior_fit.log_likelihood, abs=1e-4)
    assert (np.diff(near_zero_fit.history) >= 0).all()


def test_warm_start_recovers_unused_state():
    rng, model = np.random.default_rng(0), kk.HMM(START, STICKY, kk.Gaussian([0, 500], [1, 1]))
    first = kk.baum_welch(model, rng.normal(size=100))
    assert first.unused_states == (1,)
    x = rng.normal(np.repeat([0, 5, 0], 100))
    second = kk.baum_welch(first.model, x)
    assert second.log_likelihood == pytest.approx(kk.fit(x, 2).log_likelihood, abs=1e-3)
    assert_allclose(second.model.emissions.means, [0, 5], atol=0.3)


def test_estimator_warm_start_reestimates_only_learned_zeros():
    estimator = estimators.CategoricalHMM(2, init_params="", params="st")
    estimator.startprob_, estimator.transmat_, estimator.emissionprob_ = START, STICKY, np.eye(2)
    estimator.fit(FORWARD_ONLY).fit(BIDIRECTIONAL)
    assert_allclose(estimator.transmat_, [[2 / 3, 1 / 3], [1 / 2, 1 / 2]])
    estimator.fit(FORWARD_ONLY).transmat_ = [[0.5, 0.5], [0, 1]]
    with pytest.raises(kk.ImpossibleSequenceError):
        estimator.fit(BIDIRECTIONAL)


@pytest.mark.parametrize(
    ("zeros", "message"),
    [
        ({"means": [[0]]}, "is not one of"),
        ({"start": [[2]]}, "must be an index"),
        ({"transitions": [[-1, 0]]}, "must be an index"),
        ({"transitions": [[0]]}, "expected 2 indices"),
        ([1], "expected indices by parameter name"),
    ],
)
def test_invalid_learned_zeros_raise_input_error(zeros, message):
    with pytest.raises(kk.InputError, match=message):
        kk.HMM(START, STICKY, IDENTITY, learned_zeros=zeros)


@pytest.mark.parametrize("seed", range(20))
def test_stationary_fit_from_subnormal_probabilities_is_valid(seed):
    rng = np.random.default_rng(seed)
    transitions = [[1e-300, 1e-300, 1], [0.003, 0.997, 1e-300], [1e-300, 0.01, 0.99]]
    model = kk.HMM([1 / 3] * 3, transitions, kk.Gaussian([-3, 0, 0], [0.1, 0.5, 3]))
    fitted = kk.baum_welch(model, rng.standard_t(4, 300), start="stationary", max_iter=60).model
    assert min(fitted.transitions.min(), fitted.start.min()) >= 0


@pytest.mark.parametrize("order", [1, 2])
def test_baum_welch_reestimates_transition_absent_from_earlier_labels(order, copy_model):
    labels = np.tile(np.repeat([0, 1, 2], 3), 40)
    first = kk.fit(labels, labels=labels, family="poisson", order=order).model
    assert first.log_likelihood(labels[::-1], labels=labels[::-1]) == -np.inf
    second = kk.baum_welch(copy_model(first), labels[::-1], labels=labels[::-1])
    assert second.log_likelihood > -np.inf
