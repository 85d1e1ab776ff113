"""Benchmark workloads. Each workload's observations are sampled from its model."""

import re
from dataclasses import dataclass

import numpy as np

import kakure as kk
from kakure.inference.model_parts import get_parts


@dataclass
class Workload:
    name: str
    family: str  # categorical, gaussian, full or poisson
    n_states: int
    size: int  # Number of symbols or features.
    n_sequences: int
    length: int
    is_ragged: bool = False
    stickiness: float = 0.0
    is_left_to_right: bool = False
    is_genome: bool = False

    def build_problem(self):
        """Return (model, observations, sequence lengths)."""
        rng = np.random.default_rng(0)
        model = kk.HMM(*self._sample_chain_parameters(rng), self._build_emissions(rng))
        lengths = np.full(self.n_sequences, self.length)
        if self.is_ragged:
            lengths = np.ceil(rng.gamma(2.5, self.length / 2.5, self.n_sequences)).astype(int)
        states = np.concatenate([get_parts(model).chain.sample(n, rng) for n in lengths])
        return model, model.emissions.sample(states, rng), lengths

    def _sample_chain_parameters(self, rng):
        n = self.n_states
        if self.is_left_to_right:
            exit_probability = n / self.length
            transitions = (1 - exit_probability) * np.eye(n) + exit_probability * np.eye(n, k=1)
            transitions[-1, -1] = 1
            return np.eye(n)[0], transitions
        base_transitions = rng.dirichlet(np.ones(n), n)
        if self.is_genome:
            base_transitions = 1 - np.eye(n)
        return np.full(n, 1 / n), self.stickiness * np.eye(n) + (
            1 - self.stickiness
        ) * base_transitions

    def _build_emissions(self, rng):
        n, size = self.n_states, self.size
        if self.is_genome:  # GC-rich and AT-rich states: weak evidence, so slow mixing.
            return kk.Categorical([[0.22, 0.28, 0.28, 0.22], [0.29, 0.21, 0.21, 0.29]])
        if self.family == "categorical":
            return kk.Categorical(rng.dirichlet(np.ones(size), n))
        if self.family == "poisson":
            return kk.Poisson(rng.uniform(1, 10 * n, (n, size)))
        means = rng.normal(0, max(1, n ** (1 / size) / 2), (n, size))
        if self.family == "gaussian":
            return kk.Gaussian(means, rng.uniform(0.5, 1.5, means.shape))
        factors = rng.normal(size=(n, size, size)) / np.sqrt(size)
        return kk.Gaussian(means, covariances=factors @ factors.mT + 0.5 * np.eye(size))


NAMED_WORKLOADS = [
    Workload("textbook: 3 states, 7 symbols long", "categorical", 3, 2, 1, 7),
    Workload("counts: 4 states, 200 steps", "poisson", 4, 1, 1, 200, stickiness=0.8),
    Workload(
        "genome: 2 states, 2M steps",
        "categorical",
        2,
        4,
        1,
        2_000_000,
        stickiness=0.9995,
        is_genome=True,
    ),
    Workload("sentences: 17 states, 10,000", "categorical", 17, 5000, 10_000, 18, is_ragged=True),
    Workload("wide: 256 states, 5,000 steps", "categorical", 256, 50, 1, 5000, stickiness=0.5),
    Workload("series: 3 states, 1M steps", "gaussian", 3, 1, 1, 1_000_000, stickiness=0.95),
    Workload(
        "sensors: 8 states, 8 features, 200 x 2,000", "gaussian", 8, 8, 200, 2000, stickiness=0.9
    ),
    Workload(
        "speech: 16 states, 13 full, 500 ragged",
        "full",
        16,
        13,
        500,
        250,
        is_ragged=True,
        stickiness=0.8,
    ),
    Workload(
        "left to right: 64 states, 100 x 1,000", "gaussian", 64, 4, 100, 1000, is_left_to_right=True
    ),
]


def sample_small_workload(seed):
    """Return a random workload of one sequence of 7 to 500 steps."""
    rng = np.random.default_rng(seed)
    family = str(rng.choice(["categorical", "gaussian", "full", "poisson"]))
    n_states, size = map(int, rng.integers(2, [9, 5]))
    length = round(np.exp(rng.uniform(np.log(7), np.log(500))))
    name = f"seed {seed}: {family}({size}), {n_states} states, {length} steps"
    return Workload(name, family, n_states, size, 1, length, stickiness=0.8)


def sample_workload(seed):
    """Return a random workload with 2 to 300 states and 1 to 10,000 sequences.

    The number of steps is chosen so that the peers take about one second.
    """
    rng = np.random.default_rng(seed)

    def sample_log_uniform(low, high):
        return round(np.exp(rng.uniform(np.log(low), np.log(high))))

    family = str(rng.choice(["categorical", "gaussian", "full", "poisson"]))
    n_states = sample_log_uniform(2, 300)
    n_steps = 10_000 if n_states >= 100 else int(np.clip(1e7 / n_states**2, 120_000, 1e6))
    n_sequences = min(sample_log_uniform(1, 10_000) if rng.random() < 0.7 else 1, n_steps // 10)
    size = sample_log_uniform(*{"categorical": (2, 2000), "full": (2, 12)}.get(family, (1, 6)))
    stickiness = float(rng.choice([0, 0.5, 0.9, 0.99, 0.999, 0.9999]))
    name = (
        f"seed {seed}: {family}({size}), {n_states} states, "
        f"{n_sequences:,} x {n_steps // n_sequences:,}, stickiness {stickiness}"
    )
    return Workload(
        name,
        family,
        n_states,
        size,
        n_sequences,
        n_steps // n_sequences,
        is_ragged=n_sequences > 20,
        stickiness=stickiness,
    )


@dataclass
class FittedWorkload:
    """Real data under a model that was fitted to them, so that it has tiny probabilities."""

    name: str
    n_states: int
    x: np.ndarray

    def build_problem(self):
        fitted = kk.fit(self.x[:100_000], self.n_states, family="categorical").model
        # The peers cannot leave a probability of exactly 0 that later data contradict.
        probabilities = np.maximum(fitted.emissions.probabilities, 1e-30)
        start = np.full(self.n_states, 1 / self.n_states)
        model = kk.HMM(start, fitted.transitions, kk.Categorical(probabilities))
        return model, self.x, np.array([len(self.x)])


def load_fitted_workloads(directory):
    def encode_characters(text):
        return np.unique(list(text), return_inverse=True)[1]

    text = re.sub("[^a-z]+", " ", (directory / "alice.txt").read_text("utf-8").lower())
    genome = (directory / "panTro5_chr1_softmasked_N.fa").read_text().partition("\n")[2]
    bases = re.sub("[^ACGT]", "", genome.upper())
    return [
        FittedWorkload("fitted: letters of a novel, 8 states", 8, encode_characters(text)),
        FittedWorkload("fitted: chimpanzee DNA, 4 states", 4, encode_characters(bases)),
    ]
