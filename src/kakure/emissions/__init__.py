"""Emission models: the distribution families, their combinations and regressions."""

from kakure.emissions.base import FAMILIES, Densities, Emissions
from kakure.emissions.composite.independent import Independent
from kakure.emissions.composite.mixture import Mixture
from kakure.emissions.composite.zero_inflated import ZeroInflated
from kakure.emissions.constraints import EmissionConstraints
from kakure.emissions.custom import Family
from kakure.emissions.families import (
    Bernoulli,
    Beta,
    Binomial,
    Categorical,
    Exponential,
    Gamma,
    Gaussian,
    LogNormal,
    Multinomial,
    NegativeBinomial,
    Poisson,
    StudentT,
    VonMises,
)
from kakure.emissions.log_likelihoods import LogLikelihoods
from kakure.emissions.numeric import Support
from kakure.emissions.registry import family_names
from kakure.emissions.regression.base import Regression
from kakure.emissions.regression.generalized_linear import GeneralizedLinear
from kakure.emissions.regression.linear import Linear
from kakure.emissions.text.words import Words
from kakure.parameters.domains import ANGLE, POSITIVE, PROBABILITY, RATE, REAL, SIMPLEX

__all__ = [
    "ANGLE",
    "FAMILIES",
    "POSITIVE",
    "PROBABILITY",
    "RATE",
    "REAL",
    "SIMPLEX",
    "Bernoulli",
    "Beta",
    "Binomial",
    "Categorical",
    "Densities",
    "EmissionConstraints",
    "Emissions",
    "Exponential",
    "Family",
    "Gamma",
    "Gaussian",
    "GeneralizedLinear",
    "Independent",
    "Linear",
    "LogLikelihoods",
    "LogNormal",
    "Mixture",
    "Multinomial",
    "NegativeBinomial",
    "Poisson",
    "Regression",
    "StudentT",
    "Support",
    "VonMises",
    "Words",
    "ZeroInflated",
    "family_names",
]
