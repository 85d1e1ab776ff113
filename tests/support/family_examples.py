"""An example of every emission family, and reference log densities from SciPy."""

import numpy as np
from scipy import special, stats

import kakure as kk
from kakure.emissions import POSITIVE, REAL


class Laplace(kk.Family):
    """A user-defined family whose update needs all observations."""

    domains = frozendict({"locations": REAL, "scales": POSITIVE})

    def log_density(self, x):
        return (-abs(x[:, None] - self.locations) / self.scales - np.log(2 * self.scales)).sum(2)

    def estimate(self, x, weights):
        medians = [np.quantile(x, 0.5, axis=0, weights=w, method="inverted_cdf") for w in weights.T]
        errors = np.einsum("tk,tkd->kd", weights, abs(x[:, None] - medians))
        return {"locations": medians, "scales": errors / weights.sum(0)[:, None]}

    def sample(self, states, rng):
        return rng.laplace(self.locations[states], self.scales[states])


class Geometric(kk.Family):
    """A user-defined family with additive statistics, which marginalizes missing features."""

    domains = frozendict({"means": POSITIVE})
    support = kk.Poisson.support
    marginalizes = True

    def log_density(self, x):
        logs = x[:, None] * np.log(self.means) - (x[:, None] + 1) * np.log1p(self.means)
        return np.nansum(logs, axis=2)

    def statistics(self, x, weights):
        return weights.T @ np.nan_to_num(x), weights.T @ ~np.isnan(x)

    def estimate(self, sums, counts):
        return {"means": sums / counts}

    def sample(self, states, rng):
        return rng.geometric(1 / (1 + self.means[states])) - 1


PARAMETERS_A, PARAMETERS_B = np.array([[1.0, 6.0], [9.0, 2.0]]), np.array([[2.0, 3.0], [5.0, 1.5]])
PROBABILITIES = np.array([[0.1, 0.7, 0.2, 0.8], [0.8, 0.2, 0.6, 0.1]])
BASE_COVARIANCE = np.array([[2, 1, -0.5], [1, 1, 0], [-0.5, 0, 1.5]])
FULL_COVARIANCES = np.array([BASE_COVARIANCE, [[1, -0.6, 0.3], [-0.6, 2, 0.8], [0.3, 0.8, 1]]])
MEAN_VECTORS = np.array([[0.0, 0, 0], [4, -4, 0], [8, 8, 4], [-4, 4, 8]])
MIXTURE_WEIGHTS, ZERO_PROBABILITIES = [[0.3, 0.7], [0.6, 0.4]], [[0.1, 0.3], [0.4, 0.2]]

FAMILY_EXAMPLES = {
    "categorical": kk.Categorical(
        PROBABILITIES / PROBABILITIES.sum(1, keepdims=True), [3, 1, 2, 7]
    ),
    "gaussian": kk.Gaussian(PARAMETERS_A, PARAMETERS_B),
    "gaussian, spherical": kk.Gaussian(PARAMETERS_A, [[1, 1], [2, 2]], spherical=True),
    "gaussian, tied diagonal": kk.Gaussian(PARAMETERS_A, PARAMETERS_B[[0, 0]], tied=True),
    "gaussian, full": kk.Gaussian(MEAN_VECTORS[:2], covariances=FULL_COVARIANCES),
    "gaussian, tied": kk.Gaussian(
        MEAN_VECTORS[:2], covariances=FULL_COVARIANCES[[0, 0]], tied=True
    ),
    "poisson": kk.Poisson(PARAMETERS_A),
    "bernoulli": kk.Bernoulli(PROBABILITIES),
    "binomial": kk.Binomial(PROBABILITIES[:, 0], 12),
    "binomial, trials by feature": kk.Binomial(PROBABILITIES, [3, 10, 1, 20]),
    "multinomial": kk.Multinomial(PROBABILITIES / PROBABILITIES.sum(1, keepdims=True), 9),
    "negative-binomial": kk.NegativeBinomial(PARAMETERS_A, PARAMETERS_B),
    "negative-binomial, large counts": kk.NegativeBinomial([3000, 90_000], [2, 40]),
    "exponential": kk.Exponential(PARAMETERS_A),
    "gamma": kk.Gamma(PARAMETERS_A, PARAMETERS_B),
    "lognormal": kk.LogNormal(PARAMETERS_A, PARAMETERS_B),
    "lognormal, full": kk.LogNormal(MEAN_VECTORS[:2], covariances=FULL_COVARIANCES),
    "student-t": kk.StudentT(3 * PARAMETERS_A, PARAMETERS_B / 2, PARAMETERS_B),
    "beta": kk.Beta(PARAMETERS_A, PARAMETERS_B),
    "vonmises": kk.VonMises([[0, 3], [-2, 1]], PARAMETERS_B),
    "zero-inflated-gamma": kk.ZeroInflated(
        ZERO_PROBABILITIES, kk.Gamma(PARAMETERS_A, PARAMETERS_B)
    ),
    "zero-inflated-poisson": kk.ZeroInflated(ZERO_PROBABILITIES, kk.Poisson(PARAMETERS_A)),
    "zero-inflated-negative-binomial": kk.ZeroInflated(
        [0.2, 0.4], kk.NegativeBinomial([4, 30], [5, 3])
    ),
    "gaussian-mixture": kk.Mixture(MIXTURE_WEIGHTS, kk.Gaussian(MEAN_VECTORS, np.ones((4, 3)))),
    "gaussian-mixture, full": kk.Mixture(
        MIXTURE_WEIGHTS, kk.Gaussian(MEAN_VECTORS, covariances=FULL_COVARIANCES[[0, 1, 1, 0]])
    ),
    "gaussian-mixture, tied": kk.Mixture(
        MIXTURE_WEIGHTS,
        kk.Gaussian(MEAN_VECTORS, covariances=FULL_COVARIANCES[[0, 0, 1, 1]], tied=2),
    ),
    "poisson-mixture": kk.Mixture(MIXTURE_WEIGHTS, kk.Poisson([1, 10, 25, 50])),
    "independent": kk.Independent(
        [kk.Gamma(PARAMETERS_A, PARAMETERS_B), kk.VonMises([0, 2], [1, 4])]
    ),
    "laplace": Laplace(PARAMETERS_A, PARAMETERS_B),
    "geometric": Geometric(PARAMETERS_A),
    "zero-inflated-geometric": kk.ZeroInflated(ZERO_PROBABILITIES, Geometric(3 * PARAMETERS_A)),
}

_SCIPY_FACTORIES = {
    "gaussian": lambda means, variances: stats.norm(means, np.sqrt(variances)),
    "poisson": stats.poisson,
    "bernoulli": stats.bernoulli,
    "negative-binomial": lambda means, sizes: stats.nbinom(sizes, sizes / (sizes + means)),
    "exponential": lambda means: stats.expon(0, means),
    "gamma": lambda means, shapes: stats.gamma(shapes, 0, means / shapes),
    "lognormal": lambda means, variances: stats.lognorm(np.sqrt(variances), 0, np.exp(means)),
    "student-t": lambda locations, scales, degrees: stats.t(degrees, locations, scales),
    "beta": stats.beta,
    "vonmises": lambda means, concentrations: stats.vonmises(concentrations, means),
    "laplace": stats.laplace,
    "geometric": lambda means: stats.geom(1 / (1 + means), -1),
}


def _compute_feature_log_densities(emissions, x):
    """Return (steps, states, features) log densities of a family with independent features."""
    if isinstance(emissions, kk.ZeroInflated):
        zeros, base = emissions.zeros.reshape(emissions.n_states, -1), emissions.base
        logs = np.log1p(-zeros) + _compute_feature_log_densities(base, x)
        log_density_at_zero = np.logaddexp(
            np.log(zeros), logs if base.support.is_integer else -np.inf
        )
        return np.where(x[:, None] == 0, log_density_at_zero, logs)
    tables = [array.reshape(len(array), -1) for array in emissions.parameters.values()]
    if emissions.family == "binomial":
        distribution = stats.binom(emissions.trials, *tables)
    else:
        distribution = _SCIPY_FACTORIES[emissions.family](*tables)
    return (distribution.logpmf if emissions.support.is_integer else distribution.logpdf)(
        x[:, None]
    )


def _compute_row_log_densities(emissions, row):
    """Return one row's log density in each state, for a family with dependent features."""
    is_observed = ~np.isnan(row)
    if not is_observed.any():
        return np.zeros(emissions.n_states)
    if isinstance(emissions, kk.Multinomial):
        probabilities = emissions.probabilities[:, is_observed]
        return [
            stats.multinomial.logpmf(row[is_observed], row[is_observed].sum(), p / p.sum())
            for p in probabilities
        ]
    is_log = isinstance(emissions, kk.LogNormal)
    values = np.log(row[is_observed]) if is_log else row[is_observed]
    return [
        stats.multivariate_normal.logpdf(
            values, mean[is_observed], covariance[is_observed][:, is_observed]
        )
        - is_log * values.sum()
        for mean, covariance in zip(emissions.means, emissions.covariances, strict=True)
    ]


def compute_scipy_log_densities(emissions, x):
    """Return (steps, states) log densities. NaN in `x` is a missing value."""
    x = np.asarray(x, dtype=float).reshape(len(x), -1)
    if isinstance(emissions, kk.Independent):
        parts = zip(emissions.parts, emissions.column_slices, strict=True)
        return sum(compute_scipy_log_densities(part, x[:, columns]) for part, columns in parts)
    if isinstance(emissions, kk.Mixture):
        component_densities = compute_scipy_log_densities(emissions.components, x).reshape(
            -1, *emissions.weights.shape
        )
        return special.logsumexp(component_densities + np.log(emissions.weights), axis=2)
    if isinstance(emissions, kk.Categorical):
        return (x == emissions.symbols) @ np.log(emissions.probabilities).T
    if isinstance(emissions, kk.Multinomial) or "covariances" in emissions.parameters:
        return np.array([_compute_row_log_densities(emissions, row) for row in x])
    with np.errstate(invalid="ignore", divide="ignore"):  # NaN values; probabilities of 0 or 1.
        return np.where(np.isnan(x[:, None]), 0, _compute_feature_log_densities(emissions, x)).sum(
            axis=2
        )


def build_sticky_model(emissions):
    n = emissions.n_states
    return kk.HMM(np.full(n, 1 / n), 0.8 * np.eye(n) + 0.2 / n, emissions)


def sample_with_missing(emissions, n, missing_fraction=0.2):
    """Sample `n` steps as floats, with NaN values (or entire NaN rows, for `Laplace`)."""
    x = build_sticky_model(emissions).sample(n)[0].astype(float)
    shape = len(x) if isinstance(emissions, Laplace) else x.shape
    x[np.random.default_rng(1).random(shape) < missing_fraction] = np.nan
    return x
