"""Poisson emissions, for counts."""

from typing import Self

import numpy as np
from numpy.typing import ArrayLike
lazy from scipy import stats

from kakure.core.errors import InputError
from kakure.core.types import Array, Floats, Integers
from kakure.emissions.constraints import EmissionConstraints
from kakure.emissions.estimates import compute_gamma_log_prior, estimate_means
from kakure.emissions.numeric import COUNT_SUPPORT, Moments, Support, is_kernel_dtype
from kakure.emissions.parametric import (
    FrozenDistribution,
    MeanFamily,
    create_parameter_property,
    pad_count,
)
from kakure.kernels.emissions import count_densities
from kakure.kernels.runtime.program import CallBuilder
from kakure.parameters.domains import RATE


class Poisson(MeanFamily):
    """Poisson emissions, for counts. Features are independent given the state.

    Parameters
    ----------
    rates : array_like of shape (states,) or (states, features)
        The nonnegative mean counts.
    """

    family = "poisson"
    domains = frozendict({"rates": RATE})
    prior_parameter_names = ("rates",)
    support = COUNT_SUPPORT
    rates = create_parameter_property("rates")

    def __init__(self, rates: ArrayLike) -> None:
        self._validate_and_set_parameters(rates=rates)

    def _add_tables(self, builder: CallBuilder) -> None:
        n_states, n_features = (rates := self._parameter_tables[0]).shape
        self._coefficients = builder.allocate_table(n_features + 1, pad_count(n_states))
        builder.add_call(count_densities.compute_poisson_coefficients, rates, self._coefficients)

    @property
    def expected(self) -> Floats:
        return self._parameter_tables[0]

    def _create_scipy_distribution(self) -> FrozenDistribution:
        distribution: FrozenDistribution = stats.poisson(*self._parameter_tables)
        return distribution

    def compute_clustering_features(self, encoded: Array, rng: np.random.Generator) -> Floats:
        return np.asarray(np.sqrt(encoded + 0.375))  # Anscombe's variance stabilization.

    def get_plain_support(self, dtype: np.dtype) -> Support | None:
        return self.support if is_kernel_dtype(dtype) else None

    def add_density_calls(self, builder: CallBuilder, x: Floats, out: Floats) -> None:
        rates, kernel = self._parameter_tables[0], count_densities.compute_poisson_densities
        builder.add_call(kernel, x, rates, self._coefficients, out)

    def update_parameters(
        self, statistics: Moments, constraints: EmissionConstraints, step_size: float = 1.0
    ) -> Self:
        rates = estimate_means(
            "rates", statistics.means, statistics.weights, self._parameters["rates"], constraints
        )
        return self.with_parameters(rates=rates)

    def compute_log_prior(self, constraints: EmissionConstraints) -> float:
        return compute_gamma_log_prior("rates", self.rates, constraints)

    def sample(self, states: Integers, rng: np.random.Generator) -> Integers:
        return sample_poisson_counts("rates", self.rates[states], rng)


def sample_poisson_counts(argument: str, rates: Floats, rng: np.random.Generator) -> Integers:
    if rates.max(initial=0) > 1e18:
        raise InputError("counts cannot be sampled at a rate above 1e18.", argument=argument)
    return rng.poisson(rates)
