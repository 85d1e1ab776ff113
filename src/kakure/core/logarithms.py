"""Arithmetic on log probabilities."""

import numpy as np

from kakure.core.types import Floats

logsumexp = np.logaddexp.reduce


def compute_log(probabilities: Floats) -> Floats:
    """Return the logarithms of `probabilities`, with -inf and no warning for 0."""
    with np.errstate(divide="ignore"):
        return np.log(probabilities)
