"""Small models and covariates used by several test modules."""

import numpy as np

import kakure as kk

START, TRANSITIONS = [0.4, 0.6], np.array([[0.9, 0.1], [0.2, 0.8]])
GAUSSIAN_EMISSIONS = kk.Gaussian([0.0, 3.0], [1.0, 2.0])
GAUSSIAN_MODEL = kk.HMM(START, TRANSITIONS, GAUSSIAN_EMISSIONS)
COVARIATES = np.random.default_rng(0).normal(5, 2, (1200, 2))
LENGTHS = [40] * 30
LOGIT = kk.Logit(TRANSITIONS, [[[0, 0], [0.4, -0.2]], [[-0.3, 0.1], [0, 0]]], origin=[5, 5])
SLOPES = np.array([[0.2, -0.1], [-0.2, 0.3]])
CATEGORICAL_EMISSIONS = kk.Categorical([[0.8, 0.1, 0.1], [0.1, 0.3, 0.6]], "abc")
REGRESSIONS = {
    "linear": kk.Linear(GAUSSIAN_EMISSIONS, SLOPES, origin=[5, 5]),
    "lags": kk.Linear(GAUSSIAN_EMISSIONS, np.c_[SLOPES, [0.5, -0.2]], origin=[5, 5, 1], lags=1),
    "counts": kk.GeneralizedLinear(kk.Poisson([2, 9]), SLOPES, origin=[5, 5]),
    "bits": kk.GeneralizedLinear(
        kk.Bernoulli([[0.1] * 3, [0.8] * 3]), SLOPES[:, None].repeat(3, 1), origin=[5, 5]
    ),
    "symbols": kk.GeneralizedLinear(
        CATEGORICAL_EMISSIONS, SLOPES[:, None] * [[0], [1], [-1]], origin=[5, 5]
    ),
}
SPECIAL_CHARACTER_NAMES = ["_a $x^$ <b>", "隠れ\ue000\\$"]
