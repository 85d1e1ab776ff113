"""Addition of covariates and lags to the emissions that a fit starts from."""

import numpy as np

from kakure.core.errors import InputError
from kakure.core.types import Floats
from kakure.data.covariates import Design
from kakure.data.sequences import Sequences
from kakure.emissions.base import Emissions
from kakure.emissions.inputs import build_lag_matrix
from kakure.emissions.regression.base import Regression
from kakure.emissions.regression.generalized_linear import GeneralizedLinear
from kakure.emissions.regression.linear import Linear


def add_regressions(emissions: Emissions, data: Sequences, lags: int) -> Emissions:
    """Return `emissions` with a regression, of zero slopes, around each family that allows one.

    The covariates of the encoded `data` apply to every Gaussian, Poisson, Bernoulli and
    categorical family, and `lags` apply to every Gaussian. Each must apply to at least one.
    """
    covariates = data.covariates.get("covariates", {})
    if not (covariates or lags):
        return emissions
    family_names: list[str] = []

    def add_regression(family: Emissions, features: slice) -> Emissions:
        family_names.append(family.display_name)
        regression: Regression
        if type(family) in Linear.base_classes:
            design = _build_design(data, features, lags)
            regression = Linear(
                family, _create_slopes(family, design), **design.arguments, lags=lags
            )
        elif covariates and type(family) in GeneralizedLinear.base_classes:
            design = _build_design(data, features, 0)
            regression = GeneralizedLinear(
                family, _create_slopes(family, design), **design.arguments
            )
        else:
            return family
        regression.design = design  # The arguments omit the scales of the terms.
        return regression

    result = emissions.map_families(add_regression)
    if result.lags < lags or not result.n_inputs:
        alternatives = "" if lags else ", Poisson, Bernoulli or categorical"
        raise InputError(
            f"a regression needs a Gaussian{alternatives} family, "
            f"not {' or '.join(dict.fromkeys(family_names))}.",
            argument="lags" if lags else "covariates",
        )
    return result


def _build_design(data: Sequences, features: slice, lags: int) -> Design:
    covariates, values = data.covariates.get("covariates", {}), data.values[:, features]
    names = [
        f"lag {lag}" + f" of feature {feature}" * (data.values.shape[1] > 1)
        for lag in range(1, lags + 1)
        for feature in range(features.start, features.stop)
    ]
    lag_columns = dict(zip(names, build_lag_matrix(values, data.offsets, lags).T, strict=True))
    return Design.from_data("covariates" if covariates else "lags", covariates, data, lag_columns)


def _create_slopes(family: Emissions, design: Design) -> Floats:
    return np.zeros((*next(iter(family.parameters.values())).shape, len(design.origin)))
