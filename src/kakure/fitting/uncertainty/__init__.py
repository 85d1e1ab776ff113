"""Standard errors and confidence intervals of fitted parameters."""

from kakure.fitting.uncertainty.bootstrap import compute_bootstrap_intervals
from kakure.fitting.uncertainty.intervals import Estimate, Intervals
from kakure.fitting.uncertainty.wald import compute_wald_intervals

__all__ = ["Estimate", "Intervals", "compute_bootstrap_intervals", "compute_wald_intervals"]
