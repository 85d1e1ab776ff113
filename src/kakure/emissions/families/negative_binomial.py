"""Negative binomial emissions, for overdispersed counts."""

from typing import Self

import numpy as np
from numpy.typing import ArrayLike
lazy from scipy import stats

from kakure.core.types import Array, Floats, Integers
from kakure.emissions.constraints import EmissionConstraints
from kakure.emissions.families.poisson import sample_poisson_counts
from kakure.emissions.histogram import WeightedHistogram
from kakure.emissions.numeric import COUNT_SUPPORT
from kakure.emissions.parametric import FrozenDistribution, Parametric, create_parameter_property
from kakure.kernels.emissions import count_densities, shapes
from kakure.kernels.emissions.densities import SADDLE_POINT_THRESHOLD
from kakure.kernels.recursions import tables
from kakure.kernels.recursions.tables import MIN_EXPECTED_COUNT
from kakure.kernels.runtime.program import CallBuilder
from kakure.kernels.simd.vector import LANE_COUNT
from kakure.parameters.domains import POSITIVE, RATE


class NegativeBinomial(Parametric[WeightedHistogram]):
    """Negative binomial emissions, for counts with variance mean + mean² / size.

    Parameters
    ----------
    means : array_like of shape (states,) or (states, features)
        The nonnegative means.
    sizes : array_like
        The positive dispersion parameters, with the shape of `means`.
    """

    family = "negative-binomial"
    domains = frozendict({"means": RATE, "sizes": POSITIVE})
    support = COUNT_SUPPORT
    means, sizes = create_parameter_property("means"), create_parameter_property("sizes")

    def __init__(self, means: ArrayLike, sizes: ArrayLike) -> None:
        self._validate_and_set_parameters(means=means, sizes=sizes)

    def _precompute_kernel_inputs(self) -> None:
        means, sizes = self._parameter_tables
        self._log_normalizers = shapes.compute_gamma_terms(sizes)[0]
        # Tabulate log probabilities up to 10 standard deviations, by the recurrence in the count.
        max_counts = means + 10 * np.sqrt(means) + 10 * means / np.sqrt(np.maximum(sizes, 0.5))
        table_size = min(max_counts.max(), SADDLE_POINT_THRESHOLD) + shapes.MIN_STIRLING_ARGUMENT
        previous_counts = np.arange(table_size)[:, None] - 1
        m, r = means.T[:, None], sizes.T[:, None]
        table = tables.compute_logs(
            (previous_counts + r) / np.maximum(previous_counts + 1, 1) * (m / (m + r))
        )
        table[:, :1] = -r * np.log1p(m / r)
        self._table = np.cumsum(table, axis=1, out=table)

    @property
    def parameter_scales(self) -> dict[str, Floats]:
        return {"means": np.sqrt(1 + self.means / self.sizes)}  # The scale of sqrt(means).

    @property
    def expected(self) -> Floats:
        return self._parameter_tables[0]

    def _create_scipy_distribution(self) -> FrozenDistribution:
        means, sizes = self._parameter_tables
        distribution: FrozenDistribution = stats.nbinom(sizes, sizes / (means + sizes))
        return distribution

    def compute_clustering_features(self, encoded: Array, rng: np.random.Generator) -> Floats:
        return np.asarray(np.log(encoded + 1.0))

    def add_density_calls(self, builder: CallBuilder, x: Floats, out: Floats) -> None:
        builder.add_call(
            count_densities.compute_negative_binomial_densities, x, self._table,
            *self._parameter_tables, self._log_normalizers,
            builder.allocate_scratch(1, self.n_states, LANE_COUNT), out,
        )  # fmt: skip

    def accumulate_statistics(
        self, statistics: WeightedHistogram | None, x: Floats, gamma: Floats
    ) -> WeightedHistogram:
        return WeightedHistogram.from_block(x, gamma, self.n_states).add_to(statistics)

    def update_parameters(
        self,
        statistics: WeightedHistogram,
        constraints: EmissionConstraints,
        step_size: float = 1.0,
    ) -> Self:
        histograms = [
            statistics.get_feature_histogram(feature) for feature in range(self.n_features)
        ]
        weights = np.array([bin_weights.sum(axis=1) for _, bin_weights in histograms]).T
        sums = np.array(
            [(bin_weights * counts).sum(axis=1) for counts, bin_weights in histograms]
        ).T
        means = self._constrain_estimate(
            "means", sums / np.maximum(weights, MIN_EXPECTED_COUNT), weights, constraints
        )
        sizes = self._parameter_tables[1].copy()
        for state, feature in zip(
            *((weights > MIN_EXPECTED_COUNT) & (means > 0)).nonzero(), strict=True
        ):
            counts, bin_weights = histograms[feature]
            sizes[state, feature] = shapes.estimate_negative_binomial_size(
                counts, bin_weights[state], means[state, feature], sizes[state, feature]
            )
        return self._with_tables(
            means, self._constrain_estimate("sizes", sizes, weights, constraints)
        )

    def sample(self, states: Integers, rng: np.random.Generator) -> Array:
        rates = rng.gamma(self.sizes[states], (self.means / self.sizes)[states])
        return sample_poisson_counts("means", rates, rng)
