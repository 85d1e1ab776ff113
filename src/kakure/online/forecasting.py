"""Forecasts of the states and observations after the end of a sequence."""

from functools import cached_property
from typing import Self, TypedDict, cast

import numpy as np
from numpy.typing import ArrayLike
lazy from scipy.sparse import csr_array

from kakure.backends.protocol import Problem, check_cell_count
from kakure.core import validation
from kakure.core.errors import InputError
from kakure.core.pickling import Fields, Picklable
from kakure.core.types import Array, Floats, Integers, Name, Observations
from kakure.data.inputs import InputOptions
from kakure.emissions import Categorical
from kakure.emissions.base import Autoregression
from kakure.emissions.inputs import LagState
from kakure.inference import alternatives, incremental
from kakure.inference.model_parts import ModelParts
from kakure.io.serialization.chain_fields import decode_chain, encode_chain
from kakure.online import predictive
from kakure.online.history import RegressionHistory
from kakure.transitions import Chain

FORECAST_SAMPLE_COUNT = 10_000


class FutureOptions(TypedDict, total=False):
    """The options of `HMM` that have these names without "future_", for the steps ahead."""

    future_covariates: Observations | None
    future_transition_covariates: Observations | None
    future_transitions: ArrayLike | None


class ForecastOptions(InputOptions, FutureOptions, total=False):
    """The options of a sequence and of its future steps."""


def split_forecast_options(options: ForecastOptions) -> tuple[InputOptions, FutureOptions]:
    """Return the options of the observed steps, and those of the future steps."""
    validation.validate_keywords(options, ForecastOptions)
    future = {
        name: value for name, value in options.items() if name in FutureOptions.__optional_keys__
    }
    past = {name: value for name, value in options.items() if name not in future}
    return cast(InputOptions, past), cast(FutureOptions, future)


class Forecast(Picklable):
    """The predicted states and observations. Row 0 of every array is one step ahead.

    With an `end`, each row is conditional on the sequence reaching that step. Results for
    observations have shape (steps,) with one feature, and (steps, features) otherwise.
    """

    _pickled_attributes = (
        *("_steps", "_seed", "_emissions", "_chain", "_transition_inputs", "_terms"),
        *("_log_filtered", "_past_observations", "_lag_state"),
    )

    def __init__(
        self,
        model: ModelParts,
        log_filtered: Floats | None,
        history: RegressionHistory,
        steps: int,
        seed: int,
        future: FutureOptions,
    ) -> None:
        validation.validate_keywords(future, FutureOptions)
        self._steps = validation.validate_integer("steps", steps, 1)
        self._seed = validation.validate_integer("seed", seed, 0)
        check_cell_count("steps", model.chain.n_states, "states", self._steps)
        self._emissions, self._log_filtered = model.emissions, log_filtered
        self._past_observations, self._lag_state = history.past_observations, history.lag_state
        self._chain, self._transition_inputs, self._terms = _bind_future_inputs(
            model, self._steps, future, log_filtered is not None
        )
        self._predict_states()

    def _to_fields(self) -> Fields:
        lag_state = self._lag_state and tuple(self._lag_state)
        return {**super()._to_fields(), "chain": encode_chain(self._chain), "lag_state": lag_state}

    @classmethod
    def _from_fields(cls, fields: Fields) -> Self:
        chain = decode_chain(fields["chain"])
        lag_state = fields["lag_state"] and LagState(*fields["lag_state"])
        forecast = super()._from_fields({**fields, "chain": chain, "lag_state": lag_state})
        forecast._predict_states()
        return forecast

    def _predict_states(self) -> None:
        result = incremental.run_resumed_filter(self._build_problem(self._steps), self._steps)
        if not (is_reachable := result.scores > -np.inf).all():
            raise InputError(
                f"the sequence must end within {is_reachable.argmin()} more steps.",
                argument="steps",
            )
        self._expanded_probabilities, self._log_scales = result.probabilities, result.scores

    @cached_property
    def states(self) -> Floats:
        """The (steps, states) state probabilities."""
        return validation.freeze_array(
            self._chain.sum_to_model_states(self._expanded_probabilities)
        )

    @property
    def survival(self) -> Floats:
        """The (steps,) probabilities that the sequence reaches each step; 1 without an `end`."""
        return np.asarray(np.exp(self._log_scales.cumsum() * self._chain.has_end))

    @property
    def mean(self) -> Floats:
        """Each feature's expected value, or mean direction for an angle; NaN where undefined."""
        return self._squeeze_features(
            self._exact_mean if self._exact_mean is not None else self._samples.mean(0)
        )

    def quantiles(self, levels: ArrayLike) -> Floats:
        """Return the quantiles of each step's predictive distribution.

        Parameters
        ----------
        levels : float or array_like of shape (levels,)
            Probabilities strictly between 0 and 1.

        Returns
        -------
        ndarray of shape (levels, steps) or (levels, steps, features)
            The smallest values whose distribution function reaches each level. A scalar `levels`
            drops the first axis.
        """
        level_array = validation.validate_array("levels", levels, {0: "()", 1: "(levels,)"})
        flat_levels = level_array.ravel()
        validation.validate_entries(
            "levels",
            flat_levels,
            (flat_levels > 0) & (flat_levels < 1),
            "it must lie between 0 and 1",
        )
        predictive.validate_numeric_emissions(self._emissions)
        if self._has_exact_quantiles:
            values = self._distribution.compute_quantiles(flat_levels)
        else:
            values = np.quantile(self._samples, flat_levels, axis=0, method="inverted_cdf")
        return self._squeeze_features(values if level_array.ndim else values[0])

    @property
    def simulated(self) -> tuple[str, ...]:
        """Which of "mean" and "quantiles" are estimated from 10,000 seeded samples."""
        return ("mean",) * (self._exact_mean is None) + ("quantiles",) * (
            not self._has_exact_quantiles
        )

    @property
    def symbols(self) -> tuple[Name, ...]:
        """The symbols that index the columns of `probabilities`."""
        return cast(
            Categorical,
            predictive.get_feature_families(self._emissions)[self._get_categorical_feature(None)],
        ).symbols

    @property
    def probabilities(self) -> Floats:
        """The (steps, symbols) probabilities, for a model with one categorical feature."""
        return self._distribution.compute_probabilities(self._get_categorical_feature(None))

    def probabilities_of(self, feature: int) -> Floats:
        """Return the symbol probabilities of one of several categorical features.

        Parameters
        ----------
        feature : int
            The index of the feature.

        Returns
        -------
        ndarray of shape (steps, symbols)
        """
        return self._distribution.compute_probabilities(self._get_categorical_feature(feature))

    def sample(self, n: int, seed: int | np.random.Generator = 0) -> tuple[Array, Integers]:
        """Sample future trajectories.

        Parameters
        ----------
        n : int
            The number of trajectories.
        seed : int or numpy.random.Generator, default 0
            The source of randomness.

        Returns
        -------
        observations : ndarray of shape (n, steps) or (n, steps, features)
        states : ndarray of shape (n, steps)
        """
        return self._sample_trajectories(
            validation.validate_integer("n", n, 1),
            self._steps,
            validation.create_generator(seed, "forecast"),
        )

    def __repr__(self) -> str:
        return f"Forecast({self._steps:,} steps, {self._chain.n_model_states} states)"

    def _build_problem(self, steps: int) -> Problem:
        """Return the filtering problem of `steps` future steps with no observations."""
        log_densities = np.broadcast_to(0.0, (steps, self._chain.n_states))
        transition_inputs = (
            None if self._transition_inputs is None else self._transition_inputs[:steps]
        )
        return incremental.build_resumed_problem(
            self._chain, self._log_filtered, log_densities, transition_inputs
        )

    def _squeeze_features(self, values: Floats) -> Floats:
        return np.array(values[..., 0] if self._emissions.n_features == 1 else values)

    def _get_categorical_feature(self, feature: int | None) -> int:
        """Validate the index of a categorical feature. None selects the only one."""
        families = predictive.get_feature_families(self._emissions)
        categorical_features = [
            d for d, family in enumerate(families) if isinstance(family, Categorical)
        ]
        if not categorical_features:
            raise InputError(
                f"a {self._emissions.display_name} model has no symbols.", argument="emissions"
            )
        if feature is None and len(categorical_features) == 1:
            return categorical_features[0]
        if feature not in categorical_features:
            raise InputError(
                f"call probabilities_of with one of {categorical_features}, the categorical "
                "features.",
                argument="feature",
            )
        return categorical_features[categorical_features.index(feature)]

    @cached_property
    def _distribution(self) -> predictive.PredictiveDistribution:
        return predictive.PredictiveDistribution(self._emissions, self.states, self._terms)

    @cached_property
    def _has_exact_quantiles(self) -> bool:
        return not len(self._past_observations) and self._distribution.has_cdf

    @cached_property
    def _exact_mean(self) -> Floats | None:
        predictive.validate_numeric_emissions(self._emissions)
        if autoregression := self._emissions.autoregression:
            return self._compute_autoregressive_mean(autoregression)
        return None if self._emissions.lags else self._distribution.compute_mean()

    def _get_lag_state(self) -> LagState:
        """Return the distribution of the last observations in each state."""
        if self._lag_state is not None:
            return self._lag_state
        past = self._past_observations
        if np.isnan(past[self._emissions.inputs.build_lag_mask(*past.shape)]).any():
            raise InputError(
                f"an autoregression forecasts from the last {len(self._past_observations)} "
                "observations, and some of those are missing.",
                argument="x",
            )
        n, lags = self._chain.n_model_states, past[::-1].ravel()
        return LagState(np.tile(lags, (n, 1)), np.broadcast_to(0.0, (n, len(lags), len(lags))))

    def _sample_past_observations(self, state: int, rng: np.random.Generator) -> Floats:
        mean, covariance = (array[state] for array in self._get_lag_state())
        if covariance.any():
            mean = rng.multivariate_normal(mean, covariance, check_valid="ignore", method="eigh")
        return np.asarray(mean.reshape(self._past_observations.shape)[::-1])

    def _compute_autoregressive_mean(self, autoregression: Autoregression) -> Floats:
        """Return the exact (steps, features) mean of an autoregression.

        E[lags * 1(state)] follows a linear recursion, as transitions do not depend on the lags.
        """
        chain, emissions = self._chain, self._emissions
        lags = self._get_lag_state().means
        n, n_features, (starts, sources, _) = (
            chain.n_states,
            emissions.n_features,
            chain.incoming_edges,
        )
        model_states, origin = (
            np.arange(n) % chain.n_model_states,
            emissions.inputs.groups[0].lag_origin,
        )
        slopes = autoregression.lag_slopes[model_states]
        intercepts = autoregression.compute_conditional_means(
            emissions.inputs.pad_terms(self._terms)
        )
        moments = np.exp(np.asarray(self._log_filtered))[:, None] * lags[model_states]
        means = np.empty((self._steps, n_features))
        for t, probabilities in enumerate(self._expanded_probabilities[:, :, None]):
            log_weights = chain.compute_incoming_log_weights(
                None if self._transition_inputs is None else self._transition_inputs[t : t + 1],
            )
            with np.errstate(all="ignore"):
                transitions_transposed = csr_array(
                    (np.exp(log_weights[0] - self._log_scales[t]), sources, starts), (n + 1, n)
                )
                moments = (transitions_transposed @ moments)[:n]
                y = probabilities * intercepts[t, model_states] + np.einsum(
                    "kdp,kp->kd", slopes, moments - probabilities * origin
                )
                moments, means[t] = np.hstack([y, moments[:, :-n_features]]), y.sum(axis=0)
        if not np.isfinite(means).all():
            raise InputError(
                "the autoregression is explosive, so its forecast overflows.", argument="steps"
            )
        return means

    def _sample_trajectories(
        self, n: int, steps: int, rng: np.random.Generator
    ) -> tuple[Array, Integers]:
        resumed_paths = self._chain.to_model_states(
            alternatives.sample_paths(self._build_problem(steps), n, rng)
        )
        paths, emissions, terms = resumed_paths[:, -steps:], self._emissions, self._terms[:steps]
        if emissions.lags:
            trajectories = (
                emissions.sample_given_terms(
                    path[-steps:], terms, rng, self._sample_past_observations(path[0], rng)
                )
                for path in resumed_paths
            )
            return np.array(list(trajectories)), paths
        samples = emissions.sample_given_terms(paths.ravel(), np.tile(terms, (n, 1)), rng)
        return samples.reshape(n, steps, *samples.shape[1:]), paths

    @cached_property
    def _samples(self) -> Floats:
        """Sampled (samples, steps, features) observations, with NaN for text."""
        check_cell_count(
            "steps", FORECAST_SAMPLE_COUNT * self._emissions.n_features, "draws", self._steps
        )
        rng, steps = validation.create_generator(self._seed, "forecast"), self._steps
        if self._chain.has_end:  # Conditioning on a later step would bias the earlier ones.
            samples = np.stack(
                [
                    self._sample_trajectories(FORECAST_SAMPLE_COUNT, t + 1, rng)[0][:, t]
                    for t in range(steps)
                ],
                1,
            )
        else:
            samples = self._sample_trajectories(FORECAST_SAMPLE_COUNT, steps, rng)[0]
        is_text = predictive.find_text_features(self._emissions)
        numbers = np.full((FORECAST_SAMPLE_COUNT, steps, len(is_text)), np.nan)
        numbers[:, :, ~is_text] = samples.reshape(numbers.shape)[:, :, ~is_text]
        return numbers


def _bind_future_inputs(
    model: ModelParts, steps: int, future: FutureOptions, is_resumed: bool
) -> tuple[Chain, Floats | None, Floats]:
    """Return the chain, its transition inputs and the emissions' terms for the future steps."""
    options = cast(
        InputOptions, {name.removeprefix("future_"): value for name, value in future.items()}
    )
    try:
        chain, data = model.bind_unobserved_steps(steps, options, is_resumed)
        transition_inputs = data.transition_inputs
        terms = model.emissions.inputs.build_terms(data)
        if is_resumed:
            transition_inputs = incremental.build_resumed_transition_inputs(
                chain, data, options.get("transitions")
            )
    except InputError as error:
        raise InputError(
            error.reason,
            argument=error.argument and f"future_{error.argument}",
            location=error.location,
            hint=error.hint,
        ) from None
    return chain, transition_inputs, terms
