"""Published worked examples."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracle import load_textbook_case

import kakure as kk


@pytest.mark.parametrize("name", ["three_boxes", "three_dice", "three_boxes_longer"])
def test_recursions_and_exhaustive_search_match_published_results(name):
    model, x, expected = load_textbook_case(name)
    search = model.exhaustive_search(x)
    for log_likelihood in model.log_likelihood(x), search.log_likelihood:
        assert np.exp(log_likelihood) == pytest.approx(expected["probability"], abs=1e-10)
    for path in model.viterbi(x), search.best, model.explain(x).path:
        assert path.states.tolist() == expected["viterbi_path"]
        assert np.exp(path.log_probability) == pytest.approx(expected["viterbi_probability"])
    assert_allclose(model.posteriors(x), search.posteriors)


def test_posterior_decode_matches_published_three_boxes_path():
    model, x, expected = load_textbook_case("three_boxes")
    assert model.posterior_decode(x).states.tolist() == expected["posterior_path"]


def test_explain_matches_published_delta_and_psi():
    model, x, expected = load_textbook_case("three_boxes")
    tables = model.explain(x)
    assert_allclose(tables.delta, expected["delta"])
    assert_array_equal(tables.psi[1:], expected["psi_from_second_step"])
    lines = [line.split() for line in str(tables).splitlines()]
    assert ["3", "red", "0.00756", "0.01008", "0.0147*"] in lines
    assert ["3", "red", "1", "1", "2*"] in lines


def test_explain_prints_values_too_small_for_a_float():
    coin = kk.HMM([1], [[1]], kk.Categorical([[0.1, 0.9]]))
    assert "P(x) = 9e-401 " in str(coin.explain([0] * 400 + [1]))


def test_explain_escapes_names_in_html():
    emissions = kk.Categorical([[1.0]], ["<script>"])
    html = kk.HMM([1], [[1]], emissions, states=["<img>"]).explain(["<script>"])._repr_html_()
    assert "&lt;script&gt;" in html
    assert "<script>" not in html
    assert "<img>" not in html


def test_baum_welch_matches_published_ice_cream_updates():
    model, x, expected = load_textbook_case("ice_cream")
    fit = kk.baum_welch(model, x, max_iter=10, tol=None)
    assert_allclose(np.exp(fit.history), expected["probability_after_0_to_10_updates"], rtol=1e-9)
    expected_parameters = expected["after_10_updates"]
    for name in "start", "transitions", "end":
        assert_allclose(getattr(fit.model, name), expected_parameters[name], rtol=1e-8)
    assert_allclose(fit.model.emissions.probabilities, expected_parameters["emissions"], rtol=1e-8)
