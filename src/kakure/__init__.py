"""Hidden Markov models: exact, and fast.

Numba is slow to import, so every module that needs it loads on first use.
"""

from kakure.core.errors import ImpossibleSequenceError, InputError
from kakure.core.pickling import restore_object as restore_object
from kakure.core.version import __version__ as __version__
lazy import kakure.estimators
lazy import kakure.io  # noqa: F401
lazy from kakure.core.threads import get_threads, set_threads
lazy from kakure.diagnostics.conformance import check_family
lazy from kakure.diagnostics.evaluation import Evaluation, evaluate
lazy from kakure.emissions import (
    Bernoulli,
    Beta,
    Binomial,
    Categorical,
    Exponential,
    Family,
    Gamma,
    Gaussian,
    GeneralizedLinear,
    Independent,
    Linear,
    LogLikelihoods,
    LogNormal,
    Mixture,
    Multinomial,
    NegativeBinomial,
    Poisson,
    StudentT,
    VonMises,
    Words,
    ZeroInflated,
    family_names,
)
lazy from kakure.fitting import Fit, Intervals, Prior, Selection, baum_welch, fit, select
lazy from kakure.inference.explanation import Explanation
lazy from kakure.inference.paths import Enumeration, Path
lazy from kakure.model.hmm import HMM, load
lazy from kakure.online.forecasting import Forecast
lazy from kakure.online.streaming import Stream
lazy from kakure.reporting import plot, report, residuals
lazy from kakure.transitions import Logit

__all__ = [
    "HMM",
    "Bernoulli",
    "Beta",
    "Binomial",
    "Categorical",
    "Enumeration",
    "Evaluation",
    "Explanation",
    "Exponential",
    "Family",
    "Fit",
    "Forecast",
    "Gamma",
    "Gaussian",
    "GeneralizedLinear",
    "ImpossibleSequenceError",
    "Independent",
    "InputError",
    "Intervals",
    "Linear",
    "LogLikelihoods",
    "LogNormal",
    "Logit",
    "Mixture",
    "Multinomial",
    "NegativeBinomial",
    "Path",
    "Poisson",
    "Prior",
    "Selection",
    "Stream",
    "StudentT",
    "VonMises",
    "Words",
    "ZeroInflated",
    "baum_welch",
    "check_family",
    "evaluate",
    "family_names",
    "fit",
    "get_threads",
    "load",
    "plot",
    "report",
    "residuals",
    "select",
    "set_threads",
]


def __dir__() -> list[str]:
    return __all__
