"""The parametric bootstrap, and the data sets that it samples."""

import numpy as np
import pytest
from example_models import (
    COVARIATES,
    GAUSSIAN_EMISSIONS,
    GAUSSIAN_MODEL,
    LENGTHS,
    LOGIT,
    REGRESSIONS,
    START,
    TRANSITIONS,
)
from family_examples import FAMILY_EXAMPLES, build_sticky_model, sample_with_missing

import kakure as kk
from kakure.fitting.uncertainty.sampler import BootstrapSampler
from kakure.inference.model_parts import get_parts


def sample_replicate(model, x, lengths=None, **options):
    problem = get_parts(model).build_problem(x, lengths, options)
    return problem.data, *BootstrapSampler(problem, np.random.default_rng(0)).sample_dataset()


def assert_matches_wald_errors(fit):
    """Assert agreement with the Wald errors. 100 refits estimate an error to within 7%."""
    bootstrap, wald = fit.bootstrap(100), fit.intervals()
    for name in wald.keys() - {"start"}:
        assert bootstrap[name].error == pytest.approx(wald[name].error, rel=0.35, nan_ok=True)
        assert (bootstrap[name].status == wald[name].status).all()


@pytest.mark.parametrize("name", FAMILY_EXAMPLES)
def test_replicate_keeps_missing_mask_and_has_new_values(name):
    model = build_sticky_model(FAMILY_EXAMPLES[name])
    original, replicate, _ = sample_replicate(
        model, sample_with_missing(model.emissions, 200), [150, 50]
    )
    assert (
        model.emissions.get_missing_mask(replicate.values)
        == model.emissions.get_missing_mask(original.values)
    ).all()
    assert not np.array_equal(replicate.values, original.values, equal_nan=True)
    assert replicate.lengths.tolist() == [150, 50]


def test_multinomial_replicate_keeps_row_totals():
    x = np.random.default_rng(0).poisson(20, (50, 4))
    _, replicate, _ = sample_replicate(build_sticky_model(FAMILY_EXAMPLES["multinomial"]), x)
    assert (replicate.values.sum(axis=1) == x.sum(axis=1)).all()


def test_autoregressive_replicate_starts_from_observed_values():
    model = kk.HMM([1], [[1]], kk.Linear(kk.Gaussian([0], [1e-20]), [[0.5, 2]], lags=2))
    _, replicate, _ = sample_replicate(model, [1, 2, 0, 0, np.nan, 4, 8, 0, 3, 0, 0], [8, 3])
    # The recursion continues through the missing value, which is 8.75.
    expected = [np.nan, np.nan, 3, 5.5, np.nan, 15.375, 25.1875, 43.34375, np.nan, np.nan, 6]
    assert replicate.values[:, -1] == pytest.approx(expected, nan_ok=True)


def test_replicate_labels_new_states_at_same_steps():
    _, replicate, states = sample_replicate(GAUSSIAN_MODEL, np.zeros(100), labels=[0, None] * 50)
    allowed = replicate.state_mask.log_table[replicate.state_mask.set_indices[:, 0]] == 0
    assert (allowed[::2] == np.eye(2)[states[::2]]).all()
    assert allowed[1::2].all()


def test_replicate_samples_lengths_with_end_probabilities():
    model = kk.HMM([1], [[0.9]], kk.Poisson([3]), end=[0.1])
    _, replicate, _ = sample_replicate(model, np.zeros(2000), [1] * 2000)
    assert replicate.lengths.mean() == pytest.approx(10, abs=0.7)


@pytest.mark.parametrize("name", ["linear", "lags", "counts"])
def test_bootstrap_matches_wald_for_regressions_with_logit(name):
    model = kk.HMM(START, LOGIT, REGRESSIONS[name])
    covariate_options = dict.fromkeys(["covariates", "transition_covariates"], COVARIATES)
    x = model.sample(1200, **covariate_options)[0]
    assert_matches_wald_errors(kk.baum_welch(model, x, LENGTHS, **covariate_options))


def test_bootstrap_treats_weights_as_copies():
    x = GAUSSIAN_MODEL.sample(1200)[0]
    assert_matches_wald_errors(kk.baum_welch(GAUSSIAN_MODEL, x, LENGTHS, weights=[0, 8] * 15))


def test_bootstrap_matches_wald_for_supervised_fit():
    x, states = GAUSSIAN_MODEL.sample(600)
    assert_matches_wald_errors(kk.fit(x, labels=states))


def test_bootstrap_unwraps_angles_near_pi():
    model = kk.HMM(START, TRANSITIONS, kk.VonMises([np.pi, 0], [4, 4]))
    assert_matches_wald_errors(kk.baum_welch(model, model.sample(1000)[0]))


def test_same_seed_gives_same_intervals():
    fit = kk.baum_welch(GAUSSIAN_MODEL, GAUSSIAN_MODEL.sample(200)[0])
    a, b, c = (fit.bootstrap(39, seed=seed)["means"].low.tolist() for seed in (1, 1, 2))
    assert a == b != c


def test_bootstrap_rejects_unsupported_inputs():
    x = GAUSSIAN_MODEL.sample(200)[0]
    with pytest.raises(kk.InputError, match="39 or more"):
        kk.baum_welch(GAUSSIAN_MODEL, x).bootstrap(10)
    with pytest.raises(kk.InputError, match="must be integers"):
        kk.baum_welch(GAUSSIAN_MODEL, x, weights=[0.5]).bootstrap()
    three_state_model = build_sticky_model(GAUSSIAN_EMISSIONS.reorder_states(np.array([0, 1, 1])))
    with pytest.raises(kk.InputError, match="sets of states"):
        kk.baum_welch(three_state_model, x, labels=[{0, 1}] + [None] * 199).bootstrap()
    precomputed_model = kk.HMM(START, TRANSITIONS, kk.LogLikelihoods(2))
    with pytest.raises(kk.InputError, match="no distribution to draw from"):
        kk.baum_welch(precomputed_model, np.c_[-(x**2), -((x - 3) ** 2)]).bootstrap()
