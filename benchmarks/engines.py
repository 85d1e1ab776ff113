"""Adapters that run the four benchmark tasks in each library, on float64 NumPy arrays.

Each engine's `run_likelihood`, `run_viterbi`, `run_posteriors` and `run_baum_welch` use the
library's fastest API and are timed. `normalize_result` converts a result to a common format for
comparison, or returns None if it is not comparable.
"""

import logging
from functools import cache
from importlib import util
from pathlib import Path

import numpy as np

import kakure as kk

N_UPDATES = 5  # Baum-Welch iterations per timed call. Times are reported per iteration.


def has_full_covariance(emissions):
    return "covariances" in emissions.parameters


class Engine:
    is_precompiled = False

    def get_workload_fraction(self, task):
        """Return the fraction of the workload that `task` runs. Times are divided by it."""
        return 1.0

    def normalize_result(self, task, result):
        return result


@cache
def load_dynamax_inference():
    """Load dynamax's inference module without its package, whose models need dm-tree."""
    path = Path(util.find_spec("dynamax").origin).parent / "hidden_markov_model" / "inference.py"
    spec = util.spec_from_file_location("dynamax_inference", path)
    module = util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


class Kakure(Engine):
    def __init__(self, model, x, lengths):
        self.model, self.data = model, (x, lengths if len(lengths) > 1 else None)

    def run_likelihood(self):
        return self.model.log_likelihood(*self.data)

    def run_viterbi(self):
        return self.model.viterbi(*self.data).states

    def run_posteriors(self):
        return self.model.posteriors(*self.data)

    def run_baum_welch(self):
        return kk.baum_welch(self.model, *self.data, max_iter=N_UPDATES, tol=None).history[:-1]


class Hmmlearn(Engine):
    is_precompiled = True

    def __init__(self, model, x, lengths):
        logging.getLogger("hmmlearn").setLevel(logging.ERROR)
        self.model, self.data = (
            model,
            (x.reshape(len(x), -1), lengths if len(lengths) > 1 else None),
        )
        self.peer = self._build_peer()

    def _build_peer(self):
        from hmmlearn import hmm

        emissions, n_states = self.model.emissions, self.model.n_states
        options = {
            "implementation": "scaling",
            "init_params": "",
            "n_iter": N_UPDATES,
            "tol": -np.inf,
        }
        if isinstance(emissions, kk.Categorical):
            peer = hmm.CategoricalHMM(n_states, n_features=len(emissions.symbols), **options)
            peer.emissionprob_ = emissions.probabilities.copy()
        elif isinstance(emissions, kk.Poisson):
            peer = hmm.PoissonHMM(n_states, **options)
            peer.lambdas_ = emissions.rates.copy()
        else:
            covariance_type = "full" if has_full_covariance(emissions) else "diag"
            peer = hmm.GaussianHMM(n_states, covariance_type, covars_prior=0, **options)
            peer.means_, peer.covars_ = (array.copy() for array in emissions.parameters.values())
        peer.startprob_, peer.transmat_ = self.model.start.copy(), self.model.transitions.copy()
        return peer

    def run_likelihood(self):
        return self.peer.score(*self.data)

    def run_viterbi(self):
        return self.peer.decode(*self.data)[1]

    def run_posteriors(self):
        return self.peer.predict_proba(*self.data)

    def run_baum_welch(self):
        return np.array(self._build_peer().fit(*self.data).monitor_.history)


class Dynamax(Engine):
    """dynamax's array functions under jit and vmap.

    Ragged sequences are sorted into padded batches before timing starts. Padding changes the
    Viterbi path and the transition counts, so only the likelihood and the posteriors of padded
    batches are compared.
    """

    def __init__(self, model, x, lengths):
        import jax

        jax.config.update("jax_enable_x64", True)
        import jax.numpy as jnp

        hmm = load_dynamax_inference()

        self.jax, self.jnp, self.model = jax, jnp, model
        self.is_padded, self.batches, self.step_indices = len(set(lengths)) > 1, [], []
        offsets = lengths.cumsum() - lengths
        for batch in np.array_split(lengths.argsort(kind="stable"), 6 if self.is_padded else 1):
            times = np.arange(lengths[batch].max())
            is_valid = times < lengths[batch, None]
            steps = np.where(is_valid, offsets[batch, None] + times, 0)
            self.batches.append((jnp.asarray(x[steps]), jnp.asarray(is_valid)))
            self.step_indices.append((steps, is_valid))
        arrays = model.start, model.transitions, *model.emissions.parameters.values()
        self.parameters = tuple(map(jnp.asarray, arrays))

        def map_batches(function, parameters, batches):
            def run_sequence(x, is_valid):
                densities = self._compute_log_densities(x, *parameters[2:])
                densities = (
                    jnp.where(is_valid[:, None], densities, 0) if self.is_padded else densities
                )
                return function(*parameters[:2], densities)

            return [
                jax.vmap(run_sequence)(x, is_valid) if len(x) > 1
                else jax.tree.map(lambda a: a[None], run_sequence(x[0], is_valid[0]))
                for x, is_valid in batches
            ]  # fmt: skip

        def compile_task(function):
            jitted = jax.jit(lambda *arguments: map_batches(function, *arguments))
            return lambda: [np.asarray(part) for part in jitted(self.parameters, self.batches)]

        self.run_likelihood = compile_task(lambda *a: hmm.hmm_filter(*a).marginal_loglik)
        self.run_viterbi = compile_task(hmm.hmm_posterior_mode)
        self.run_posteriors = compile_task(lambda *a: hmm.hmm_smoother(*a).smoothed_probs)
        self._run_em_step = jax.jit(
            lambda p, b: self._update_parameters(map_batches(hmm.hmm_smoother, p, b), b)
        )

    def _compute_log_densities(self, x, first_parameter, second_parameter=None):
        jnp, emissions = self.jnp, self.model.emissions
        if isinstance(emissions, kk.Categorical):
            return jnp.log(first_parameter.T)[x]
        if isinstance(emissions, kk.Poisson):
            constant = self.jax.scipy.special.gammaln(x + 1.0).sum(axis=1, keepdims=True)
            return x @ jnp.log(first_parameter).T - first_parameter.sum(axis=1) - constant
        residuals = x[:, None] - first_parameter
        if not has_full_covariance(emissions):
            return -0.5 * (
                (residuals**2 / second_parameter).sum(2)
                + jnp.log(2 * np.pi * second_parameter).sum(1)
            )
        z = jnp.einsum(
            "kde,tke->tkd", jnp.linalg.inv(jnp.linalg.cholesky(second_parameter)), residuals
        )
        return -0.5 * ((z**2).sum(axis=2) + jnp.linalg.slogdet(2 * np.pi * second_parameter)[1])

    def _update_parameters(self, results, batches):
        jnp, emissions, n_states = self.jnp, self.model.emissions, self.model.n_states
        pairs = list(zip(results, batches, strict=True))
        gamma = jnp.concat(
            [(r.smoothed_probs * b[1][..., None]).reshape(-1, n_states) for r, b in pairs]
        )
        x = jnp.concat([x.reshape(-1, *x.shape[2:]) for x, _ in batches])
        start = sum(result.initial_probs.sum(axis=0) for result in results)
        transition_counts = sum(result.trans_probs.sum(axis=0) for result in results)
        weights = gamma.sum(axis=0)[:, None]
        if isinstance(emissions, kk.Categorical):
            emission_parameters = [
                jnp.zeros((len(emissions.symbols), n_states)).at[x].add(gamma).T / weights
            ]
        else:
            emission_parameters = [means := gamma.T @ x / weights]
            if has_full_covariance(emissions):
                products = jnp.einsum("tk,td,te->kde", gamma, x, x) / weights[:, None]
                emission_parameters.append(products - means[:, :, None] * means[:, None])
            elif isinstance(emissions, kk.Gaussian):
                emission_parameters.append(gamma.T @ x**2 / weights - means**2)
        parameters = (
            start / start.sum(),
            transition_counts / transition_counts.sum(axis=1, keepdims=True),
            *emission_parameters,
        )
        return parameters, sum(result.marginal_loglik.sum() for result in results)

    def run_baum_welch(self):
        parameters, history = self.parameters, []
        for _ in range(N_UPDATES):
            parameters, log_likelihood = self._run_em_step(parameters, self.batches)
            history.append(log_likelihood)
        self.jax.block_until_ready(parameters)
        return np.array(history)

    def normalize_result(self, task, result):
        if task == "likelihood":
            return sum(part.sum() for part in result)
        if task == "baum_welch":
            return result[:1] if self.is_padded else result
        if task == "viterbi" and self.is_padded:
            return None
        order = np.concatenate([steps[is_valid] for steps, is_valid in self.step_indices]).argsort()
        pairs = zip(result, self.step_indices, strict=True)
        return np.concatenate([part[is_valid] for part, (_, is_valid) in pairs])[order]


class Pomegranate(Engine):
    """pomegranate, timed on a subset of the data (see `MAX_LOOP_STEPS`) and extrapolated.

    It loops over steps in Python, and fails on sequences of length 1, which are also excluded. Its
    update also estimates end probabilities, so only the first log-likelihood is compared.
    """

    MAX_LOOP_STEPS = 1000

    def __init__(self, model, x, lengths):
        import torch

        self.torch, self.model = torch, model
        sequences = np.split(x.reshape(len(x), -1), lengths.cumsum()[:-1])
        self.batches, self.step_indices, n_loop_steps = [], [], 0
        offsets = lengths.cumsum() - lengths
        for length in np.random.default_rng(0).permutation(np.unique(lengths[lengths > 1])):
            if n_loop_steps >= self.MAX_LOOP_STEPS:
                break
            sequence_indices, truncated_length = (
                (lengths == length).nonzero()[0],
                min(length, self.MAX_LOOP_STEPS),
            )
            batch = torch.from_numpy(
                np.stack([sequences[i][:truncated_length] for i in sequence_indices])
            )
            self.batches.append(
                batch.double() if isinstance(model.emissions, kk.Poisson) else batch
            )
            self.step_indices.append(
                (offsets[sequence_indices, None] + np.arange(truncated_length)).ravel()
            )
            n_loop_steps += truncated_length
        self._n_steps, self._training_batches = len(x), self.batches
        if len(getattr(model.emissions, "symbols", ())) > 1000:  # A step costs O(n_symbols).
            self._training_batches = [self.batches[0][:20]]
        self.peer = self._build_peer()

    def _build_peer(self):
        from pomegranate import distributions
        from pomegranate.hmm import DenseHMM

        tensor, model, emissions = self.torch.tensor, self.model, self.model.emissions
        self.torch.set_default_dtype(self.torch.float64)
        states = zip(*map(tensor, emissions.parameters.values()), strict=True)
        if isinstance(emissions, kk.Categorical):
            parts = [distributions.Categorical(p[None], check_data=False) for (p,) in states]
        elif isinstance(emissions, kk.Poisson):
            parts = [distributions.Poisson(rates, check_data=False) for (rates,) in states]
        else:
            covariance_type = "full" if has_full_covariance(emissions) else "diag"
            parts = [
                distributions.Normal(*state, covariance_type, check_data=False) for state in states
            ]
        ends = self.torch.ones(model.n_states)
        return DenseHMM(
            parts, tensor(model.transitions), tensor(model.start), ends, check_data=False
        )

    def run_likelihood(self):
        return sum(self.peer.log_probability(batch).sum().item() for batch in self.batches)

    def run_viterbi(self):
        return [self.peer.viterbi(batch).numpy() for batch in self.batches]

    def run_posteriors(self):
        return [self.peer.predict_proba(batch).numpy() for batch in self.batches]

    def run_baum_welch(self):
        # An M-step on a subset of the data can fail, so only one E-step runs.
        peer = self._build_peer()
        return [sum(peer.summarize(batch).sum().item() for batch in self._training_batches)]

    def get_workload_fraction(self, task):
        batches = self._training_batches if task == "baum_welch" else self.batches
        steps = sum(batch.shape[0] * batch.shape[1] for batch in batches)
        return steps / self._n_steps / (N_UPDATES if task == "baum_welch" else 1)

    def normalize_result(self, task, result):
        if self.get_workload_fraction(task) * (N_UPDATES if task == "baum_welch" else 1) < 1:
            return None
        if task in ("likelihood", "baum_welch"):
            return result if task == "likelihood" else np.array(result[:1])
        parts = np.concatenate([part.reshape(-1, *part.shape[2:]) for part in result])
        return parts[np.concatenate(self.step_indices).argsort()]


PEERS = {"hmmlearn": Hmmlearn, "dynamax": Dynamax, "pomegranate": Pomegranate}
