"""The built-in emission families, one module each. Importing a module registers its families.

A new family needs no edit here: `import_modules` finds it. The names below are the public classes.
"""

from importlib import import_module
from pkgutil import iter_modules
from types import ModuleType

from kakure.emissions.families.beta import Beta
from kakure.emissions.families.binomial import Bernoulli, Binomial
from kakure.emissions.families.categorical import Categorical
from kakure.emissions.families.exponential import Exponential
from kakure.emissions.families.gamma import Gamma
from kakure.emissions.families.gaussian import Gaussian
from kakure.emissions.families.lognormal import LogNormal
from kakure.emissions.families.multinomial import Multinomial
from kakure.emissions.families.negative_binomial import NegativeBinomial
from kakure.emissions.families.poisson import Poisson
from kakure.emissions.families.student_t import StudentT
from kakure.emissions.families.von_mises import VonMises

__all__ = [
    "Bernoulli",
    "Beta",
    "Binomial",
    "Categorical",
    "Exponential",
    "Gamma",
    "Gaussian",
    "LogNormal",
    "Multinomial",
    "NegativeBinomial",
    "Poisson",
    "StudentT",
    "VonMises",
]


def import_modules() -> list[ModuleType]:
    """Import and return every module of this package."""
    return [import_module(f"{__name__}.{module.name}") for module in iter_modules(__path__)]


import_modules()
