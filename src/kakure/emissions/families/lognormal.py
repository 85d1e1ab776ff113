"""Log-normal emissions, for positive values whose logarithms are Gaussian."""

from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from kakure.core.types import Array, Floats, Integers, Mask
from kakure.data.sequences import Sequences
from kakure.emissions.blocks import add_transform
from kakure.emissions.constraints import EmissionConstraints
from kakure.emissions.families.gaussian import Gaussian
from kakure.emissions.numeric import Moments, Support
from kakure.emissions.parametric import Parametric
from kakure.kernels.emissions import densities, transforms
from kakure.kernels.runtime.program import CallBuilder


class LogNormal(Parametric[Moments]):
    """Log-normal emissions, for positive values.

    Parameters
    ----------
    means : array_like of shape (states,) or (states, features)
        The means of log(x).
    variances, covariances, tied, spherical
        The covariance of log(x), as for `Gaussian`.
    """

    family = "lognormal"
    domains, prior_parameter_names = Gaussian.domains, Gaussian.prior_parameter_names
    support = Support.above_zero(family)

    def __init__(
        self,
        means: ArrayLike,
        variances: ArrayLike | None = None,
        covariances: ArrayLike | None = None,
        *,
        tied: bool | int = False,
        spherical: bool = False,
    ) -> None:
        self._gaussian = Gaussian(means, variances, covariances, tied=tied, spherical=spherical)

    def _set_parameters(self, **parameters: Floats) -> None:
        self._gaussian = self._gaussian.with_parameters(**parameters)

    means = property(lambda self: self._gaussian.means)
    variances = property(lambda self: self._gaussian.variances)
    covariances = property(lambda self: self._gaussian.covariances)
    parameters = property(lambda self: self._gaussian.parameters)
    settings = property(lambda self: self._gaussian.settings)
    parameter_scales = property(lambda self: self._gaussian.parameter_scales)
    tie_indices = property(lambda self: self._gaussian.tie_indices)
    n_states = property(lambda self: self._gaussian.n_states)
    n_features = property(lambda self: self._gaussian.n_features)
    step_cost_ns = property(lambda self: self._gaussian.step_cost_ns + 0.5 * self.n_features)

    def tie_within_groups(self, size: int) -> Self:
        return type(self)(**self._gaussian.tie_within_groups(size).arguments)

    @property
    def expected(self) -> Floats:
        with np.errstate(over="ignore"):
            return np.asarray(np.exp(self.means + self.variances / 2).reshape(self.n_states, -1))

    def cdf(self, encoded: Array, strict: bool = False) -> Floats:
        with np.errstate(divide="ignore"):  # `ZeroInflated` passes zeros.
            return self._gaussian.cdf(np.log(encoded))

    @classmethod
    def create_placeholder(
        cls, data: Sequences, n_states: int, covariance: str = "diagonal"
    ) -> Self:
        return cls(**Gaussian.create_placeholder(data, n_states, covariance).arguments)

    def compute_clustering_features(self, encoded: Array, rng: np.random.Generator) -> Floats:
        return np.asarray(np.log(encoded))

    def add_density_calls(self, builder: CallBuilder, x: Floats, out: Floats) -> None:
        logs = add_transform(builder, transforms.compute_block_logs, x)
        self._gaussian.add_density_calls(builder, logs, out)
        builder.add_call(densities.subtract_feature_sums, logs, out)

    def add_statistics_calls(self, builder: CallBuilder, x: Floats, gamma: Floats) -> Moments:
        logs = add_transform(builder, transforms.compute_block_logs, x)
        return self._gaussian.add_statistics_calls(builder, logs, gamma)

    def update_parameters(
        self, statistics: Moments, constraints: EmissionConstraints, step_size: float = 1.0
    ) -> Self:
        gaussian = self._gaussian.update_parameters(
            statistics, constraints.with_data_transform(np.log)
        )
        return self.with_parameters(**gaussian.parameters)

    def initialize_parameters(
        self, x: Floats, gamma: Floats, constraints: EmissionConstraints, rng: np.random.Generator
    ) -> Self:
        log_constraints = constraints.with_data_transform(np.log)
        gaussian = self._gaussian.initialize_parameters(np.log(x), gamma, log_constraints, rng)
        return self.with_parameters(**gaussian.parameters)

    def compute_log_prior(self, constraints: EmissionConstraints) -> float:
        return self._gaussian.compute_log_prior(constraints)

    def find_degenerate_states(self, constraints: EmissionConstraints, occupancy: Floats) -> Mask:
        return self._gaussian.find_degenerate_states(
            constraints.with_data_transform(np.log), occupancy
        )

    def build_free_masks(self, constraints: EmissionConstraints) -> dict[str, Mask]:
        return self._gaussian.build_free_masks(constraints)

    def count_parameters(self, constraints: EmissionConstraints) -> int:
        return self._gaussian.count_parameters(constraints)

    def sample(self, states: Integers, rng: np.random.Generator) -> Floats:
        return np.exp(self._gaussian.sample(states, rng))
