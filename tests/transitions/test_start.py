"""The option `start`, and held-out scores that do not rely on a learned one."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import kakure as kk

TRANSITIONS, EMISSIONS = [[0.9, 0.1], [0.3, 0.7]], kk.Gaussian([0, 6], [1, 1])
ONE_HOT, STATIONARY = (kk.HMM(start, TRANSITIONS, EMISSIONS) for start in ([1, 0], [0.75, 0.25]))
X = [5.5, 6.1, 0.2]


@pytest.mark.parametrize("start", ["stationary", [0.75, 0.25]])
def test_start_option_overrides_model_start_in_every_query(start, tmp_path):
    for query in (
        lambda model, **options: model.log_likelihood(X, **options),
        lambda model, **options: model.predictive_log_likelihoods(X, **options),
        lambda model, **options: model.posterior_decode(X, **options).log_probability,
        lambda model, **options: model.best_paths(X, 2, **options)[1].log_probability,
        lambda model, **options: model.explain(X, **options).log_alpha,
        lambda model, **options: model.exhaustive_search(X, **options).log_probabilities,
        lambda model, **options: model.forecast([3.0], 2, **options).states,
        lambda model, **options: model.sample(1, seed=4, **options)[0],
        lambda model, **options: model.stream(**options).forecast(2).states,
        lambda model, **options: kk.residuals(model, X, **options),
    ):
        assert_allclose(query(ONE_HOT, start=start), query(STATIONARY))
    ONE_HOT.stream(start=start).save(tmp_path / "stream.json")
    stream = ONE_HOT.resume(tmp_path / "stream.json")
    assert_allclose(stream.belief, [0.75, 0.25])
    assert_allclose(stream.update(X), STATIONARY.filter(X))
    with pytest.raises(kk.InputError, match="has processed 3 steps"):
        stream.update(X, start=start)


@pytest.mark.parametrize("start", [[0.75, 0.25], [[0.9, 0.1], [0.6, 0.4]]])
def test_fit_with_start_option_keeps_start_fixed(start):
    x = [STATIONARY.sample(100, seed)[0] for seed in (0, 1)]
    for fit in kk.fit(x, 2, start=start), kk.baum_welch(ONE_HOT, x, start=start):
        assert_allclose(fit.model.start, [0.75, 0.25])
        assert fit.n_parameters == 6
        assert fit.model.log_likelihood(x, start=start) == pytest.approx(fit.log_likelihood)


@pytest.mark.parametrize(
    ("start", "message"),
    [("uniform", "is not one of"), ([1, 0, 0], "expected shape"), ([0.5, 0.1], "sum to 0.6")],
)
def test_invalid_start_raises_input_error(start, message):
    with pytest.raises(kk.InputError, match=f"start: .*{message}"):
        ONE_HOT.log_likelihood(X, start=start)


def test_select_scores_held_out_sequences_starting_in_another_state():
    rng = np.random.default_rng(0)
    x, held_out = rng.normal(np.repeat([0, 30, 0], 50)), list(rng.normal(30, 1, (20, 5)))
    selection = kk.select(x, [1, 2], held_out=held_out)
    assert selection.best.model.n_states == 2
    assert selection.best.model.start.max() == pytest.approx(1)


def test_select_raises_input_error_when_all_held_out_scores_are_infinite():
    x, held_out = np.column_stack([np.arange(20) % 5, np.zeros(20)]), np.array([[1, 0], [2, 1]])
    with pytest.raises(kk.InputError, match=r"held_out: .*position 1.*cannot rank"):
        kk.select(x, [1, 2], "poisson", held_out=held_out)
    assert (
        kk.select(x, [1, 2], "poisson", held_out=held_out, criterion="bic").held_out[0] == -np.inf
    )
    priors = {"rates": kk.Prior(0.1)}
    assert kk.select(x, [1, 2], "poisson", held_out=held_out, priors=priors).held_out[0] > -np.inf
