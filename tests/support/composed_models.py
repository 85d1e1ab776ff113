"""Models that combine covariates with other features, and data sampled from them."""

import numpy as np
import pandas as pd
from scipy import sparse

import kakure as kk

_START = [0.5, 0.5]
_TRANSITIONS = np.array([[0.8, 0.2], [0.3, 0.7]])
_END = np.array([0.02, 0.05])
_SLOPES = np.array([[[0], [0.8]], [[-0.6], [0]]])
_GAUSSIAN = kk.Gaussian([0, 4], [1, 1])
_SECOND_ORDER = np.array([_TRANSITIONS, [[0.6, 0.4], [0.15, 0.85]], _TRANSITIONS])
_SECOND_ORDER_SLOPES = np.array([_SLOPES, -_SLOPES, 0 * _SLOPES])
_CYCLE = np.array([[0.7, 0.3, 0], [0, 0.8, 0.2], [0.25, 0, 0.75]])


def _build_logit_model(transitions, slopes, end=None, start=_START, emissions=_GAUSSIAN):
    logit = kk.Logit(transitions, slopes, ["z"])
    return kk.HMM(start, logit, emissions, end=end, columns=["y"], by="id")


def _build_regression_model(emissions, columns=("y",)):
    return kk.HMM(_START, _TRANSITIONS, emissions, columns=columns, by="id")


def _build_poisson_regression(name):
    return kk.GeneralizedLinear(kk.Poisson([2, 9]), [[0.3], [-0.2]], [name])


_LINEAR = kk.Linear(_GAUSSIAN, [[1], [-0.5]], ["z"])
_COMPONENTS = kk.Linear(kk.Gaussian([-3, 0, 4, 8], [0.5] * 4), [[1], [0.5], [0], [-1]], ["z"])

COMPOSED_MODELS = {
    "logit, end": _build_logit_model(_TRANSITIONS * (1 - _END[:, None]), _SLOPES, _END),
    "logit, sparse": _build_logit_model(
        sparse.csr_array(_CYCLE),
        0.7 * np.roll(np.eye(3), 1, axis=1)[:, :, None],
        start=[0.4, 0.3, 0.3],
        emissions=kk.Gaussian([0, 4, 8], [1, 1, 1]),
    ),
    "logit, second order": _build_logit_model(_SECOND_ORDER, _SECOND_ORDER_SLOPES),
    "logit, second order, end": _build_logit_model(
        0.96 * _SECOND_ORDER, _SECOND_ORDER_SLOPES, np.full((3, 2), 0.04)
    ),
    "independent": _build_regression_model(
        kk.Independent([_LINEAR, _build_poisson_regression("w"), _GAUSSIAN]), ["y", "count", "v"]
    ),
    "mixture": _build_regression_model(kk.Mixture([[0.4, 0.6], [0.5, 0.5]], _COMPONENTS)),
    "zero-inflated": _build_regression_model(
        kk.ZeroInflated([0.3, 0.1], _build_poisson_regression("z"))
    ),
    "independent, zero-inflated, lags": _build_regression_model(
        kk.Independent(
            [
                kk.Linear(_GAUSSIAN, [[0.4], [-0.3]], lags=1),
                kk.ZeroInflated([0.3, 0.1], _build_poisson_regression("w")),
            ]
        ),
        ["y", "count"],
    ),
}


def sample_frame(model, n_sequences=20, max_length=40):
    """Return a frame with the columns "id", "z", "w" and the model's observations."""
    rng, frames = np.random.default_rng(0), []
    for index in range(n_sequences):
        frame = pd.DataFrame(rng.normal(size=(max_length, 2)), columns=["z", "w"])
        argument = "transition_covariates" if model.logit else "covariates"
        x = model.sample(max_length, rng, **{argument: frame})[0]
        frame = frame[: len(x)].assign(id=index)
        frame[list(model.columns)] = x.reshape(len(x), -1).astype(float)
        frames.append(frame)
    return pd.concat(frames, ignore_index=True)
