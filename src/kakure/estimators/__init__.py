"""hmmlearn's classes, as scikit-learn estimators. See docs/from-hmmlearn.md."""

from importlib.util import find_spec

if find_spec("sklearn") is None:
    raise ModuleNotFoundError(
        "kakure.estimators needs scikit-learn. Run: pip install scikit-learn", name="sklearn"
    )

from kakure.estimators.classifier import HMMClassifier
from kakure.estimators.conversion import from_hmmlearn
from kakure.estimators.discrete import CategoricalHMM, MultinomialHMM, PoissonHMM
from kakure.estimators.gaussian import GMMHMM, GaussianHMM
from kakure.estimators.monitor import ConvergenceMonitor

__all__ = [
    "GMMHMM",
    "CategoricalHMM",
    "ConvergenceMonitor",
    "GaussianHMM",
    "HMMClassifier",
    "MultinomialHMM",
    "PoissonHMM",
    "from_hmmlearn",
]
