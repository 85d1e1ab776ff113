"""Invalid input raises an `InputError` that states the cause."""

import re

import numpy as np
import pytest

import kakure as kk

UNIFORM_ROW, UNIFORM_MATRIX = [0.5, 0.5], [[0.5, 0.5], [0.5, 0.5]]
EMISSIONS = kk.Categorical(UNIFORM_MATRIX)
CATEGORICAL_MODEL = kk.HMM(UNIFORM_ROW, UNIFORM_MATRIX, EMISSIONS)
POISSON_MODEL = kk.HMM(UNIFORM_ROW, UNIFORM_MATRIX, kk.Poisson([1, 2]))
UNIVARIATE_MODEL = kk.HMM(UNIFORM_ROW, UNIFORM_MATRIX, kk.Gaussian([0, 1], [1, 1]))
BIVARIATE_MODEL = kk.HMM(UNIFORM_ROW, UNIFORM_MATRIX, kk.Gaussian(np.eye(2), np.ones((2, 2))))

ERROR_CASES = {
    "transitions: entry [0, 1] is -0.25": lambda: kk.HMM(
        UNIFORM_ROW, [[1.25, -0.25], UNIFORM_ROW], EMISSIONS
    ),
    'row 1 ("b") sums to 0.9': lambda: kk.HMM(
        UNIFORM_ROW, [UNIFORM_ROW, [0.5, 0.4]], EMISSIONS, states="ab"
    ),
    "sums to 0.99,": lambda: kk.HMM(UNIFORM_ROW, [UNIFORM_ROW, [0.5, 0.49]], EMISSIONS),
    "is the matrix transposed?": lambda: kk.HMM(UNIFORM_ROW, [[0.7, 0.4], [0.3, 0.6]], EMISSIONS),
    "start: entry [0] is nan": lambda: kk.HMM([np.nan, 1], UNIFORM_MATRIX, EMISSIONS),
    "start: has 1 entries": lambda: kk.HMM([1], UNIFORM_MATRIX, EMISSIONS),
    "square matrix": lambda: kk.HMM([1], [UNIFORM_ROW], EMISSIONS),
    "rows of equal length": lambda: kk.HMM(UNIFORM_ROW, [[1], UNIFORM_ROW], EMISSIONS),
    "emissions: has 2 states": lambda: kk.HMM([1], [[1]], EMISSIONS),
    "emissions: expected kk.Categorical": lambda: kk.HMM(
        UNIFORM_ROW, UNIFORM_MATRIX, UNIFORM_MATRIX
    ),
    "plus end: row 0 sums to 1.5": lambda: kk.HMM(
        UNIFORM_ROW, UNIFORM_MATRIX, EMISSIONS, end=UNIFORM_ROW
    ),
    'states: "a" appears twice': lambda: kk.HMM(
        UNIFORM_ROW, UNIFORM_MATRIX, EMISSIONS, states="aa"
    ),
    "symbols: got 3 names for 2": lambda: kk.Categorical(UNIFORM_MATRIX, "abc"),
    "variances: entry [1] is 0.0": lambda: kk.Gaussian([0, 1], [1, 0]),
    "but that of means is (2, 2)": lambda: kk.Gaussian(np.eye(2), [1, 1]),
    "either variances= or covariances=": lambda: kk.Gaussian([0]),
    "not positive definite": lambda: kk.Gaussian([[0, 0]], covariances=[[[1, 2], [2, 1]]]),
    "must be symmetric": lambda: kk.Gaussian([[0, 0]], covariances=[[[1, 0.5], [0, 1]]]),
    "rates: entry [1] is -1.0": lambda: kk.Poisson([1, -1]),
    "position 1: 2 is not one of the model's symbols (0 to 1)": lambda: CATEGORICAL_MODEL.viterbi(
        [0, 2]
    ),
    "position 2: -1 is not": lambda: CATEGORICAL_MODEL.viterbi([0, 1, -1]),
    "sequence 1, position 0: 1.5 is not": lambda: CATEGORICAL_MODEL.viterbi([[0, 1], [1.5]]),
    "lengths: entry 1 is 0": lambda: CATEGORICAL_MODEL.viterbi([0, 1], [2, 0]),
    "lengths: entry 0 is -1": lambda: CATEGORICAL_MODEL.viterbi([0, 1], [-1, 3]),
    "add up to 3, but x has 2": lambda: CATEGORICAL_MODEL.viterbi([0, 1], [1, 2]),
    "no observations": lambda: CATEGORICAL_MODEL.viterbi([]),
    "sequence 1 is empty": lambda: CATEGORICAL_MODEL.viterbi([[0], []]),
    "expected a sequence of observations": lambda: CATEGORICAL_MODEL.viterbi(1),
    "could be one sequence of shape (3, 1)": lambda: CATEGORICAL_MODEL.viterbi([[0], [1], [1]]),
    "could be one sequence of shape (2, 2)": lambda: kk.fit([[0.5, 1], [1, 2]], 1),
    "is (3, 1), but the model expects (steps, 2)": lambda: BIVARIATE_MODEL.viterbi(np.zeros(3)),
    "is (3, 2), but the model expects (steps,)": lambda: UNIVARIATE_MODEL.viterbi(np.zeros((3, 2))),
    "but sequence 1 has (2, 3)": lambda: BIVARIATE_MODEL.viterbi(
        [np.zeros((3, 2)), np.zeros((2, 3))]
    ),
    "position 1, feature 0: inf": lambda: BIVARIATE_MODEL.viterbi([[0, 0], [np.inf, 0]]),
    'position 1: "n/a" is not a number': lambda: UNIVARIATE_MODEL.viterbi([0, "n/a"]),
    "position 0: -1 is not a count": lambda: POISSON_MODEL.viterbi([-1]),
    "position 1: 2.5 is not a count": lambda: POISSON_MODEL.viterbi([1, 2.5]),
    "2^1000 paths": lambda: CATEGORICAL_MODEL.exhaustive_search([0] * 1000),
    "Explain a shorter subsequence": lambda: CATEGORICAL_MODEL.explain([0] * 100_000),
    "expected one sequence, got 2": lambda: CATEGORICAL_MODEL.explain([[0], [1, 1]]),
    "n: expected an integer": lambda: CATEGORICAL_MODEL.sample(0),
    'fixed: "means" is not one of': lambda: kk.baum_welch(CATEGORICAL_MODEL, [0], fixed=["means"]),
    "tol: expected a number": lambda: kk.baum_welch(CATEGORICAL_MODEL, [0], tol=-1),
    'choose "poisson" for counts': lambda: kk.fit([1, 2, 3], 2),
    'family: "cauchy" is not one of': lambda: kk.fit([1, 2, 3], 2, "cauchy"),
    'position 2: "x" is not a number': lambda: kk.fit([0.5, 1.5, "x"], 2),
    "nearly all different texts": lambda: kk.fit([f"{i}.5" for i in range(30)], 2),
    "position 1: 1000000000": lambda: POISSON_MODEL.viterbi([1, 10**400]),
    "more than the limit": lambda: CATEGORICAL_MODEL.sample(10**20),
    "more than the 2 observations": lambda: kk.fit([0.5, 1.5], 3),
    "n_states: expected an integer": lambda: kk.fit([0.5, 1.5]),
}


@pytest.mark.parametrize("message", ERROR_CASES)
def test_invalid_input_error_states_cause(message):
    with pytest.raises(kk.InputError, match=re.escape(message)):
        ERROR_CASES[message]()
