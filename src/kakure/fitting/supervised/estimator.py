"""Supervised estimation: label counts, default smoothing and EM on the labelled path."""

from dataclasses import replace
from functools import reduce
from typing import cast

import numpy as np
from numpy.typing import ArrayLike

from kakure.core.errors import InputError
from kakure.core.types import Floats, Integers, Mask, Name
from kakure.data.sequences import Sequences
from kakure.data.values import rank_unique_values
from kakure.emissions import Categorical, Emissions, Independent, Words
from kakure.fitting.iterates import ModelParameters
from kakure.fitting.objective import Objective
from kakure.fitting.optimizers.em import EMOptimizer
from kakure.fitting.optimizers.protocol import Optimizer
from kakure.fitting.search.initialization import Initializer
from kakure.fitting.supervised import schemes
from kakure.inference.model_parts import get_parts
from kakure.model import learned_zeros
from kakure.model.hmm import HMM, replace_parameters

_MAX_INITIALIZATION_STEPS = 20_000  # Steps that the initial emissions are estimated from.


class SupervisedEstimator:
    """Estimates a model from labels. `path` is -1 where they allow several states."""

    def __init__(self, path: Integers, states: tuple[Name, ...], data: Sequences) -> None:
        self.path, self._states, self._data = path, states, data
        self.is_complete = bool(path.min() >= 0)
        self.has_absent_steps = data.is_present is not None
        self._bigram_counts = self.count_ngrams(2)
        self._scheme_mask = schemes.find_scheme_transitions(states, self._bigram_counts)

    def count_ngrams(self, length: int) -> Floats:
        """Return the weighted count of each state n-gram. The last index is the start or end."""
        data, n = self._data, len(self._states)
        padded_path = np.insert(self.path, data.offsets.repeat(length - 1), n)
        shifted_paths = [padded_path[i : len(padded_path) + i + 1 - length] for i in range(length)]
        is_counted = (reduce(np.minimum, shifted_paths) >= 0) & (
            np.minimum(*shifted_paths[-2:]) < n
        )
        weights = (
            data.weights
            if data.weights is None
            else data.weights.repeat(data.lengths + length - 1)[is_counted]
        )
        shape = (n + 1,) * length
        cells = reduce(lambda cell, state: cell * (n + 1) + state, shifted_paths)[is_counted]
        return np.bincount(cells, weights, (n + 1) ** length).reshape(shape).astype(np.float64)

    def should_fit_end(self, placeholder: Emissions) -> bool:
        """Return whether sequence ends are informative, as for sentences but not recordings."""
        has_many_labelled = self.is_complete and self._data.n_sequences > 1
        return self._scheme_mask is not None or (
            has_many_labelled and isinstance(placeholder, Categorical)
        )

    def restrict_transitions(self, allowed: Mask, is_explicit: bool) -> Mask:
        """Remove from `allowed` the transitions that the labels rule out, unless it is explicit."""
        is_observed = self._bigram_counts > 0
        is_observed[:, -1] &= allowed[:-1, -1].any()
        if (is_observed & ~allowed).any():
            sources, targets = [*self._states, "the start"], [*self._states, "the end"]
            i, j = np.argwhere(is_observed & ~allowed)[0]
            raise InputError(
                f"there is a transition from {sources[i]} to {targets[j]}, which topology forbids.",
                argument="labels",
            )
        if is_explicit or (self._scheme_mask is None and not self.is_complete):
            return allowed
        restricted = allowed & (
            schemes.find_plausible_transitions(self._bigram_counts)
            if self._scheme_mask is None
            else self._scheme_mask
        )
        return np.where(restricted.any(axis=1, keepdims=True), restricted, allowed)

    def record_learned_zeros(self, model: HMM, allowed: Mask, restricted: Mask) -> HMM:
        """Return `model` with the zeros that `restrict_transitions` inferred as learned zeros."""
        if self._scheme_mask is not None or not (is_learned := allowed > restricted).any():
            return model
        chain, n = get_parts(model).chain, len(self._states)
        rows = is_learned[:n] if model.order == 1 else np.tile(is_learned[:n], (n + 1, 1, 1))
        masks = {"start": is_learned[n, :n], "transitions": rows[..., :n], "end": rows[..., n]}
        zeros = dict(model.learned_zeros)
        for name, mask in masks.items():
            if name in chain.parameter_layouts and mask.any():
                zeros[name] = np.vstack(
                    [np.argwhere(mask), *([zeros[name]] if name in zeros else [])]
                )
        validated = learned_zeros.validate_learned_zeros(zeros, chain, model.emissions)
        return replace_parameters(model, chain, model.emissions, validated)

    def build_smoothing(
        self, placeholder: Emissions, has_end: bool
    ) -> tuple[Emissions, dict[str, ArrayLike]]:
        """Return the emissions to fit, and default pseudocounts that sum to 1 for each state."""
        incoming_counts = self._bigram_counts.sum(axis=0) + 1
        fractions = incoming_counts / incoming_counts.sum()
        pseudocounts: dict[str, ArrayLike] = {
            "start": fractions[:-1],
            "transitions": fractions[None, :-1],
        }
        pseudocounts |= {"end": fractions[-1]} if has_end else {}
        if not isinstance(placeholder, Categorical):
            parts = placeholder.parts if isinstance(placeholder, Independent) else ()
            return placeholder, pseudocounts | {
                name: 1 / values.shape[1]
                for name, values in (placeholder.parameters.items() if parts else ())
                if isinstance(
                    parts[cast(Independent, placeholder).split_name(name)[0]], Categorical
                )
            }
        counts = self._count_emissions(len(placeholder.symbols))
        if all(isinstance(symbol, str) for symbol in placeholder.symbols):
            placeholder, symbol_pseudocounts = Words.from_counts(placeholder.symbols, counts)
        else:
            symbol_pseudocounts = (counts.sum(axis=1)[None] + 1) / (counts.sum() + len(counts))
        return placeholder, pseudocounts | {"probabilities": symbol_pseudocounts}

    def _count_emissions(self, n_symbols: int) -> Floats:
        """Return the weighted (symbols, states) counts of the labelled steps."""
        n, is_labelled, weights = len(self._states), self.path >= 0, self._data.step_weights
        cells = (self._data.values[:, 0].astype(np.int64) * n + self.path)[is_labelled]
        counts = np.bincount(
            cells, None if weights is None else weights[is_labelled, 0], (n_symbols + 1) * n
        )
        return counts.reshape(-1, n)[:-1].astype(np.float64)

    def initialize_emissions(
        self, objective: Objective, template: ModelParameters, rng: np.random.Generator
    ) -> Emissions:
        """Return initial emissions from a random subsample that includes every state."""
        if isinstance(template[1], Categorical):
            return template[1]
        data = objective.local_data
        steps = rng.choice(
            data.n_steps, min(data.n_steps, _MAX_INITIALIZATION_STEPS), replace=False
        )
        steps = np.union1d(steps, rank_unique_values(self.path)[0])
        subsample = replace(data, weights=None).take_subsequences(steps, np.array([len(steps)]))
        return next(iter(Initializer(replace(objective, data=subsample), template, rng)))[1]

    def run_em(self, objective: Objective, initial: ModelParameters, max_iter: int) -> Optimizer:
        """Run EM on the labelled path. Most families converge in one update."""
        objective = replace(objective, labeled_path=self.path, uses_viterbi_training=False)
        optimizer = EMOptimizer(objective, *initial)
        tol = max(1e-6, 1e-10 * objective.data.n_weighted_steps)
        optimizer.run_iterations(max(max_iter, 1), tol)
        return optimizer
