"""Von Mises emissions, for angles."""

import math
from typing import Self

import numpy as np
from numpy.typing import ArrayLike
lazy from scipy.stats import vonmises

from kakure.core import validation
from kakure.core.types import Array, Floats, Integers, Mask
from kakure.emissions import variance_floors
from kakure.emissions.blocks import add_transform
from kakure.emissions.constraints import EmissionConstraints
from kakure.emissions.numeric import Moments, Support
from kakure.emissions.parametric import Parametric, create_parameter_property
from kakure.kernels.emissions import densities, transforms
from kakure.kernels.emissions.shapes import compute_bessel_terms, estimate_concentrations
from kakure.kernels.recursions.tables import MIN_EXPECTED_COUNT
from kakure.kernels.runtime.program import CallBuilder
from kakure.parameters.domains import ANGLE, POSITIVE

_MAX_ANGLE = 6.3  # 2π, with a margin for rounded data.
_RANGE_ERROR_TEMPLATE = (
    "{} is outside [-2π, 2π], the range of an angle in radians. Convert degrees with np.radians."
)


class VonMises(Parametric[Moments]):
    """Von Mises emissions, for angles in radians.

    The density is computed as that of a Gaussian in (cos x, sin x) with variance 1 / concentration,
    which avoids the loss of precision in the cosine of a small difference.

    Parameters
    ----------
    means : array_like of shape (states,) or (states, features)
        The mean directions, from -2π to 2π.
    concentrations : array_like
        The positive concentrations, with the shape of `means`.
    """

    family = "vonmises"
    domains = frozendict({"means": ANGLE, "concentrations": POSITIVE})
    prior_parameter_names = ("means",)
    support = Support(-_MAX_ANGLE, _MAX_ANGLE, error_template=_RANGE_ERROR_TEMPLATE)
    means, concentrations = map(create_parameter_property, domains)

    def __init__(self, means: ArrayLike, concentrations: ArrayLike) -> None:
        self._validate_and_set_parameters(means=means, concentrations=concentrations)
        requirement = "an angle is in radians, from -2π to 2π"
        validation.validate_entries("means", self.means, abs(self.means) <= _MAX_ANGLE, requirement)

    def _precompute_kernel_inputs(self) -> None:
        means, concentrations = self._parameter_tables
        log_bessels, circular_variances = compute_bessel_terms(concentrations)
        log_normalizers, scales = (
            -0.5 * (log_bessels + math.log(2 * math.pi)),
            np.sqrt(concentrations / 2),
        )
        self._resultants = (1 - circular_variances) * np.exp(1j * means)
        self._gaussian_inputs = (
            np.concatenate([np.cos(means), np.sin(means)], axis=1),
            np.concatenate([scales, scales], axis=1),
            np.concatenate(
                [log_normalizers, log_normalizers, 2 * log_normalizers.sum(axis=1, keepdims=True)],
                axis=1,
            ),
        )

    @property
    def parameter_scales(self) -> dict[str, Floats]:
        return {"means": 1 / np.sqrt(1 + self.concentrations)}

    @property
    def expected(self) -> Floats:
        """The mean directions."""
        return ANGLE.from_unconstrained(self._parameter_tables[0])

    def expected_under(self, weights: Floats) -> Floats:
        return np.asarray(np.angle(weights @ self._resultants))

    def cdf(self, encoded: Array, strict: bool = False) -> Floats:
        """Return the CDF, measured from -π."""
        # SciPy's CDF is unwrapped: it increases by 1 every 2π.
        unwrapped_cdf = vonmises(self._parameter_tables[1], self.expected).cdf
        angles = np.where(abs(encoded) > math.pi, encoded - np.sign(encoded) * 2 * math.pi, encoded)
        return np.asarray((unwrapped_cdf(angles[:, None]) - unwrapped_cdf(-math.pi)).clip(0, 1))

    def compute_clustering_features(self, encoded: Array, rng: np.random.Generator) -> Floats:
        return np.hstack([np.cos(encoded), np.sin(encoded)])

    def add_density_calls(self, builder: CallBuilder, x: Floats, out: Floats) -> None:
        unit_vectors = add_transform(builder, transforms.compute_block_cos_sin, x, 2)
        kernel = densities.compute_diagonal_gaussian_densities
        builder.add_call(kernel, unit_vectors, *self._gaussian_inputs, out)

    def add_statistics_calls(self, builder: CallBuilder, x: Floats, gamma: Floats) -> Moments:
        unit_vectors = add_transform(builder, transforms.compute_block_cos_sin, x, 2)
        return Moments.add_calls(builder, unit_vectors, gamma, self.n_states, includes_scatter=True)

    def update_parameters(
        self, statistics: Moments, constraints: EmissionConstraints, step_size: float = 1.0
    ) -> Self:
        n_features = self.n_features
        prior_directions, prior_weights = self._get_prior(constraints)
        weights, mean_vectors = (
            statistics.weights[:, :n_features],
            statistics.means[:, :n_features] + 1j * statistics.means[:, n_features:],
        )
        means = self._constrain_estimate(
            "means",
            np.angle(weights * mean_vectors + prior_weights * prior_directions),
            weights + prior_weights,
            constraints,
        )
        unit_vectors = np.exp(1j * means)
        squares = statistics.scatter[:, :n_features, 0] + statistics.scatter[:, n_features:, 0]
        squares += (
            weights * abs(mean_vectors - unit_vectors) ** 2
            + prior_weights * abs(prior_directions - unit_vectors) ** 2
        )
        estimates = estimate_concentrations(0.5 * squares / np.maximum(weights, MIN_EXPECTED_COUNT))
        concentrations = variance_floors.clip_concentrations(
            estimates, self._parameter_tables[1], constraints.resolution
        )
        return self._with_tables(
            means, self._constrain_estimate("concentrations", concentrations, weights, constraints)
        )

    def _get_prior(self, constraints: EmissionConstraints) -> tuple[Array | float, Floats | float]:
        """Return the prior mean directions as unit complex numbers, and their weights."""
        if "means" not in constraints.priors:
            return 0.0, 0.0
        prior_sums, prior_weights = (
            array.reshape(self._parameter_tables[0].shape) for array in constraints.priors["means"]
        )
        return np.exp(
            1j * prior_sums / np.maximum(prior_weights, MIN_EXPECTED_COUNT)
        ), prior_weights

    def compute_log_prior(self, constraints: EmissionConstraints) -> float:
        means, concentrations = self._parameter_tables
        prior_directions, prior_weights = self._get_prior(constraints)
        squared_distances = abs(prior_directions - np.exp(1j * means)) ** 2
        return -0.5 * float((concentrations * prior_weights * squared_distances).sum())

    def find_degenerate_states(self, constraints: EmissionConstraints, occupancy: Floats) -> Mask:
        is_narrow = variance_floors.find_states_at_max_concentration(
            self._parameter_tables[1], constraints.resolution
        )
        return self._build_degenerate_mask(is_narrow, "concentrations", constraints, occupancy)

    def sample(self, states: Integers, rng: np.random.Generator) -> Floats:
        return np.asarray(rng.vonmises(self.means[states], self.concentrations[states]))
