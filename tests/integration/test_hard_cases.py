"""Inputs on which the scaled recursions underflow, with expected values computed to 50 digits."""

import numpy as np
import pytest
from hard_cases import HARD_CASES, build_hard_case, expand_run_lengths
from numpy.testing import assert_allclose, assert_array_equal

import kakure as kk


@pytest.mark.parametrize("n_other_sequences", [0, 3, 40])
@pytest.mark.parametrize("case", HARD_CASES, ids=lambda case: case["name"])
def test_inference_on_hard_case_matches_high_precision_result(case, n_other_sequences, layout):
    model, x = build_hard_case(case)
    expected = case["expected"]
    other_sequences = [
        model.sample(1 + 7 * seed % 50, seed)[0] for seed in range(n_other_sequences)
    ]
    case_index = n_other_sequences // 2
    batch = [*other_sequences[:case_index], x, *other_sequences[case_index:]]
    first_step = sum(map(len, batch[:case_index]))
    steps = slice(first_step, first_step + len(x))

    log_likelihood = float(expected["log_likelihood"])
    assert model.log_likelihoods(batch)[case_index] == pytest.approx(log_likelihood, rel=1e-9)
    if log_likelihood == -np.inf:
        for method in model.viterbi, model.posteriors, model.filter, model.posterior_decode:
            with pytest.raises(
                kk.ImpossibleSequenceError, match=f"sequence {case_index}, position"
            ):
                method(batch)
        return

    posteriors = model.posteriors(batch)[steps]
    for step, row in expected["posteriors"].items():
        assert_allclose(posteriors[int(step)], row, atol=1e-8, rtol=0)

    path, counts = model.viterbi(batch), model.expected_transitions(batch)
    viterbi_log_probability = path.log_probability
    if other_sequences:
        viterbi_log_probability -= model.viterbi(other_sequences).log_probability
        counts -= model.expected_transitions(other_sequences)
    assert viterbi_log_probability == pytest.approx(expected["viterbi_log_probability"], rel=1e-9)
    if "viterbi_path" in expected:
        assert_array_equal(path.states[steps], expand_run_lengths(expected["viterbi_path"]))
    if "transition_counts" in expected:
        assert_allclose(counts, expected["transition_counts"], atol=1e-8, rtol=1e-8)
    assert model.posterior_decode(batch, legal=True).log_probability > -np.inf
