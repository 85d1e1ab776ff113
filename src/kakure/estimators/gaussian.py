"""Estimators with Gaussian and Gaussian mixture emissions."""

from abc import abstractmethod
from contextlib import suppress
from typing import cast

import numpy as np
from numpy.typing import ArrayLike

from kakure.core import validation
from kakure.core.errors import InputError
from kakure.core.types import Floats
from kakure.data.sequences import Sequences
from kakure.emissions import Emissions, Gaussian, Mixture
from kakure.emissions.constraints import PriorStatistics
from kakure.estimators.arguments import (
    RandomStateLike,
    Shape,
    broadcast_argument,
    broadcast_nonnegative,
    build_dirichlet_prior,
)
from kakure.estimators.attributes import ParametersByLetter, build_uniform
from kakure.estimators.base import Estimator
from kakure.estimators.covariances import CovarianceLayout
from kakure.fitting import fit
from kakure.model.hmm import HMM


class _GaussianEstimator(Estimator):
    _location_letter = "m"
    covariance_type: str
    min_covar: float | None
    means_prior: ArrayLike
    means_weight: ArrayLike
    covars_prior: ArrayLike | None
    means_: Floats

    @property
    @abstractmethod
    def _batch_shape(self) -> Shape:
        """The shape of the means without the feature axis."""

    @abstractmethod
    def _compute_covariance_prior(self, layout: CovarianceLayout) -> tuple[Floats, Floats]:
        """Return the prior's contributions to the scatter and to the occupancy that divides it."""

    @abstractmethod
    def _broadcast_means_weight(self, shape: Shape) -> Floats:
        """Return `means_weight` in the shape of the means."""

    def _get_covariance_layout(self, n_features: int) -> CovarianceLayout:
        return CovarianceLayout.from_settings(self.covariance_type, self._batch_shape, n_features)

    def _build_placeholders(self, n_features: int) -> ParametersByLetter:
        covars = self._get_covariance_layout(n_features).broadcast_matrix(np.eye(n_features))
        return {"m": np.zeros((*self._batch_shape, n_features)), "c": covars}

    def _validate_parameter(
        self, letter: str, value: ArrayLike, shape: Shape, n_features: int
    ) -> Floats:
        if letter == "c":
            return self._get_covariance_layout(n_features).validate_covars(value)
        return super()._validate_parameter(letter, value, shape, n_features)

    def _build_emissions(self, values: ParametersByLetter) -> Emissions:
        n_features = values["m"].shape[-1]
        return Gaussian(
            values["m"].reshape(-1, n_features),
            **self._get_covariance_layout(n_features).build_gaussian_arguments(values["c"]),
        )

    def _extract_parameters(self, model: HMM) -> ParametersByLetter:
        values = super()._extract_parameters(model)
        return values | {
            "c": self._get_covariance_layout(model.emissions.n_features).to_compact(values["c"])
        }

    def _get_min_variance(self) -> float:
        return validation.validate_float("min_covar", self.min_covar or 0, 0)

    def _compute_initial_values(self, data: Sequences, letters: set[str]) -> ParametersByLetter:
        min_variance = self._get_min_variance()
        if "c" not in letters:
            return {}
        layout, n_steps = self._get_covariance_layout(data.values.shape[1]), data.n_steps
        pooled_fit = fit(data.values, 1, "gaussian", covariance="full" if layout.is_full else None)
        unbiased = (
            cast(Gaussian, pooled_fit.model.emissions).covariances[0]
            * n_steps
            / max(n_steps - 1, 1)
        )
        return {"c": layout.broadcast_matrix(unbiased + min_variance * np.eye(layout.n_features))}

    def _build_priors(self, emissions: Emissions) -> dict[str, PriorStatistics]:
        layout = self._get_covariance_layout(emissions.n_features)
        shape = emissions.parameters["means"].shape
        weight = self._broadcast_means_weight(shape)
        means = PriorStatistics(
            weight * broadcast_argument("means_prior", self.means_prior, shape), weight
        )
        covariance_prior = (
            np.broadcast_to(array, layout.native_shape)
            for array in self._compute_covariance_prior(layout)
        )
        return {"means": means, layout.parameter_name: PriorStatistics(*covariance_prior)}


class GaussianHMM(_GaussianEstimator):
    """An HMM with Gaussian emissions.

    `means_` has shape (n_components, n_features), and `covars_` has one matrix per state.
    `covariance_type` is "diag", "spherical", "full", or "tied" for one matrix in all states.
    """

    _parameter_letters, _shape_settings = "stmc", ("n_components", "covariance_type")
    covars_weight: ArrayLike

    def __init__(
        self,
        n_components: int = 1,
        covariance_type: str = "diag",
        min_covar: float | None = None,
        startprob_prior: ArrayLike = 1.0,
        transmat_prior: ArrayLike = 1.0,
        means_prior: ArrayLike = 0,
        means_weight: ArrayLike = 0,
        covars_prior: ArrayLike | None = None,
        covars_weight: ArrayLike = 1,
        algorithm: str = "viterbi",
        random_state: RandomStateLike = None,
        n_iter: int | None = None,
        tol: float | None = None,
        verbose: bool = False,
        params: str = "stmc",
        init_params: str = "stmc",
        implementation: str = "log",
    ) -> None:
        self._store_arguments(locals())

    @property
    def covars_(self) -> Floats:
        """The covariances, of shape (n_components, n_features, n_features).

        The compact shape of `covariance_type` can also be assigned.
        """
        self._check_assigned("c")
        covars = vars(self)["covars_"]
        if self.covariance_type == "spherical" and self.n_features is None:
            self._check_assigned("m")
        if not (isinstance(covars, np.ndarray) and covars.ndim == 3):
            with suppress(InputError):  # Like other attributes, it is validated on use.
                layout = self._get_covariance_layout(
                    self.n_features or np.atleast_1d(covars).shape[-1]
                )
                # Store the returned array, so that in-place edits take effect.
                self._assign_parameters(
                    {"c": (covars := layout.to_matrices(layout.validate_covars(covars)))}
                )
        return np.asarray(covars)

    @covars_.setter
    def covars_(self, value: ArrayLike) -> None:
        self._assign_parameters({"c": value})

    @property
    def _batch_shape(self) -> Shape:
        return (self.n_components,)

    def _broadcast_means_weight(self, shape: Shape) -> Floats:
        return broadcast_nonnegative("means_weight", self.means_weight, shape)

    def _compute_covariance_prior(self, layout: CovarianceLayout) -> tuple[Floats, Floats]:
        prior = 0 if self.covars_prior is None else self.covars_prior
        weight = broadcast_argument("covars_weight", self.covars_weight, self._batch_shape)
        if not layout.is_full:
            total = broadcast_nonnegative("covars_prior", prior, layout.native_shape)
            return total, (weight - 1).clip(0)[:, None]
        total = broadcast_argument("covars_prior", prior, layout.native_shape)
        return total, (weight - layout.n_features).clip(0)[:, None, None]


class GMMHMM(_GaussianEstimator):
    """An HMM with Gaussian mixture emissions.

    `weights_` has shape (n_components, n_mix), and `means_` (n_components, n_mix, n_features).
    `covars_` is compact, or has one matrix per mixture component. "tied" ties within each state.
    """

    _parameter_letters, _shape_settings = "stwmc", ("n_components", "n_mix", "covariance_type")
    n_mix: int
    weights_prior: ArrayLike
    covars_weight: ArrayLike | None
    weights_: Floats
    covars_: Floats

    def __init__(
        self,
        n_components: int = 1,
        n_mix: int = 1,
        min_covar: float | None = None,
        startprob_prior: ArrayLike = 1.0,
        transmat_prior: ArrayLike = 1.0,
        weights_prior: ArrayLike = 1.0,
        means_prior: ArrayLike = 0.0,
        means_weight: ArrayLike = 0.0,
        covars_prior: ArrayLike | None = None,
        covars_weight: ArrayLike | None = None,
        algorithm: str = "viterbi",
        covariance_type: str = "diag",
        random_state: RandomStateLike = None,
        n_iter: int | None = None,
        tol: float | None = None,
        verbose: bool = False,
        params: str = "stmcw",
        init_params: str = "stmcw",
        implementation: str = "log",
    ) -> None:
        self._store_arguments(locals())

    @property
    def _batch_shape(self) -> Shape:
        return self.n_components, validation.validate_integer("n_mix", self.n_mix, 1)

    def _build_placeholders(self, n_features: int) -> ParametersByLetter:
        return {"w": build_uniform(*self._batch_shape)} | super()._build_placeholders(n_features)

    def _build_emissions(self, values: ParametersByLetter) -> Emissions:
        return Mixture(values["w"], super()._build_emissions(values))

    def _build_priors(self, emissions: Emissions) -> dict[str, PriorStatistics]:
        weights = build_dirichlet_prior("weights_prior", self.weights_prior, self._batch_shape)
        return {"weights": weights} | super()._build_priors(emissions)

    def _broadcast_means_weight(self, shape: Shape) -> Floats:
        weights = broadcast_nonnegative("means_weight", self.means_weight, self._batch_shape)
        return np.broadcast_to(weights[:, :, None], shape)

    def _compute_covariance_prior(self, layout: CovarianceLayout) -> tuple[Floats, Floats]:
        """Use the mode of the normal-inverse-Wishart or -gamma posterior. None is a flat prior."""
        n_features = layout.n_features

        def broadcast_setting(name: str, shape: Shape, flat_value: float) -> Floats:
            value = getattr(self, name)
            return broadcast_argument(name, flat_value if value is None else value, shape)

        if layout.is_full:
            flat_value = -(n_features + 1) - (self.n_mix if layout.covariance_type == "tied" else 1)
            weight = (
                broadcast_setting("covars_weight", layout.compact_shape[:-2], flat_value)[
                    ..., None, None
                ]
                - flat_value
            )
            return layout.to_native(
                broadcast_setting("covars_prior", layout.compact_shape, 0)
            ), layout.to_native(weight)
        # Here `covars_prior` is the gamma's shape parameter, and `covars_weight` its scale.
        n_tied_features = n_features if layout.covariance_type == "spherical" else 1
        flat_shape = -1 - n_tied_features / 2
        weight = broadcast_setting("covars_prior", layout.compact_shape, flat_shape) - flat_shape
        total = broadcast_setting("covars_weight", layout.compact_shape, 0)
        return layout.to_native(2 * total / n_tied_features), layout.to_native(
            2 * weight / n_tied_features
        )
