"""The constructor arguments that all estimators have, and the monitor that they configure."""

from numpy.typing import ArrayLike

from kakure.estimators.arguments import RandomStateLike
from kakure.estimators.attributes import ParameterAttributes
from kakure.estimators.monitor import DEFAULT_N_ITER, DEFAULT_TOL, ConvergenceMonitor


class EstimatorSettings(ParameterAttributes):
    """The parameters and settings of an estimator, which are all that `Trainer` needs."""

    startprob_prior: ArrayLike
    transmat_prior: ArrayLike
    algorithm: str
    random_state: RandomStateLike
    n_iter: int | None
    tol: float | None
    verbose: bool
    params: str
    init_params: str
    implementation: str
    _monitor: ConvergenceMonitor | None = None
    _monitored: tuple[object, ...] | None = ()
    """The settings last copied to `_monitor`, or None if the user assigned it."""

    @property
    def monitor_(self) -> ConvergenceMonitor:
        """The monitor. It follows `tol`, `n_iter` and `verbose`, unless one was assigned."""
        monitor = self._monitor = self._monitor or ConvergenceMonitor(
            DEFAULT_TOL, DEFAULT_N_ITER, False
        )
        if self._monitored not in (None, settings := (self.tol, self.n_iter, self.verbose)):
            monitor.tol = DEFAULT_TOL if self.tol is None else self.tol
            monitor.n_iter = DEFAULT_N_ITER if self.n_iter is None else self.n_iter
            monitor.verbose, self._monitored = self.verbose, settings
        return monitor

    @monitor_.setter
    def monitor_(self, monitor: ConvergenceMonitor) -> None:
        self._monitor, self._monitored = monitor, None
