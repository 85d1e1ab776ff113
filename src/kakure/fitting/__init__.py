"""Parameter estimation, model selection and confidence intervals."""

from kakure.fitting.automatic_fit import fit
from kakure.fitting.priors import Prior
from kakure.fitting.result import Fit
from kakure.fitting.selection import Selection, select
from kakure.fitting.uncertainty import Intervals
from kakure.fitting.warm_start import baum_welch

__all__ = ["Fit", "Intervals", "Prior", "Selection", "baum_welch", "fit", "select"]
