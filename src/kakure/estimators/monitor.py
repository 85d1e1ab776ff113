"""The log-likelihood history and stopping rule of a fit."""

import math
import sys
from collections import deque

# The defaults of `baum_welch`.
DEFAULT_TOL, DEFAULT_N_ITER = 1e-6, 1000
_ROUNDING_TOLERANCE = 1e-12  # Relative to the log-likelihood.


class ConvergenceMonitor:
    """The history and stopping rule of `fit`.

    `history` holds the log-likelihood before each update, and `iter` counts the updates. For a
    custom rule, override `converged` and assign an instance to `monitor_`.

    Parameters
    ----------
    tol : float
        The gain in log-likelihood below which the fit has converged.
    n_iter : int
        The maximum number of updates.
    verbose : bool
        Whether to print each update to standard error.
    """

    _verdict: bool | None = None  # Overrides `converged` if the search determined convergence.

    def __init__(self, tol: float, n_iter: int, verbose: bool) -> None:
        self.tol, self.n_iter, self.verbose = tol, n_iter, verbose
        self.history: deque[float] = deque()
        self.iter = 0

    def report(self, log_prob: float) -> None:
        """Record an update. If `verbose`, print its index, log-likelihood and gain to stderr."""
        self.history.append(log_prob)
        self.iter += 1
        if self.verbose:
            print(
                f"{self.iter:>6} {log_prob:>20.8f} {compute_last_gain(self):>+18.8f}",
                file=sys.stderr,
            )

    @property
    def converged(self) -> bool:
        """Whether the last gain was below `tol`. A decrease or reaching `n_iter` does not count."""
        if self._verdict is not None:
            return self._verdict
        gain = compute_last_gain(self)
        return bool(
            gain < self.tol and -gain <= max(self.tol, _ROUNDING_TOLERANCE * abs(self.history[-1]))
        )

    def __repr__(self) -> str:
        fields = (f"{name}={getattr(self, name)}" for name in ("tol", "n_iter", "verbose", "iter"))
        return f"{type(self).__name__}({', '.join(fields)}, history={list(self.history)})"


# These are functions, not methods, so that they also accept hmmlearn's monitor.


def compute_last_gain(monitor: ConvergenceMonitor) -> float:
    return monitor.history[-1] - monitor.history[-2] if len(monitor.history) > 1 else math.nan


def reset_monitor(monitor: ConvergenceMonitor) -> None:
    monitor.history.clear()
    monitor.iter, monitor._verdict = 0, None
