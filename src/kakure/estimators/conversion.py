"""Conversion of hmmlearn estimators."""

import copy
from typing import Any

import numpy as np

from kakure.core.errors import InputError, format_values
from kakure.estimators.attributes import ATTRIBUTE_NAMES
from kakure.estimators.base import Estimator
from kakure.estimators.discrete import CategoricalHMM, MultinomialHMM, PoissonHMM
from kakure.estimators.gaussian import GMMHMM, GaussianHMM

_CLASSES: dict[str, type[Estimator]] = {
    estimator_type.__name__: estimator_type
    for estimator_type in (CategoricalHMM, GaussianHMM, GMMHMM, MultinomialHMM, PoissonHMM)
}


def from_hmmlearn(fitted: Any) -> Estimator:
    """Convert an hmmlearn estimator.

    Parameters
    ----------
    fitted : hmmlearn.base.BaseHMM
        An instance of one of the five supported classes, fitted or with assigned parameters.

    Returns
    -------
    Estimator
        An estimator with the same settings and parameters. Its `model_` is the native model.
    """
    name = type(fitted).__name__
    # A subclass may override the densities, which conversion would silently discard.
    if name not in _CLASSES or not type(fitted).__module__.startswith("hmmlearn."):
        raise InputError(
            f"expected hmmlearn's {format_values(_CLASSES)}, got a {name}.", argument="fitted"
        )
    estimator, fitted = _CLASSES[name](**fitted.get_params()), copy.deepcopy(fitted)
    if hasattr(fitted, "means_"):  # `covars_` may need `n_features`, which is set lazily.
        fitted.n_features = np.shape(fitted.means_)[-1]
    values = {
        letter: getattr(fitted, ATTRIBUTE_NAMES[letter])
        for letter in estimator._parameter_letters
        if hasattr(fitted, ATTRIBUTE_NAMES[letter])
    }
    if name == "GaussianHMM" and fitted.covariance_type == "spherical" and "c" in values:
        # After a fit, hmmlearn repeats each state's matrix for every feature.
        values["c"] = values["c"][:: len(values["c"]) // fitted.n_components]
    estimator._assign_parameters(values)
    estimator.model_  # noqa: B018  Validate the parameters now, not at first use.
    return estimator
