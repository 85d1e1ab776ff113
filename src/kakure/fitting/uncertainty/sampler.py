"""Sampling of bootstrap data sets with the design of the original data."""

from dataclasses import replace

import numpy as np

from kakure.backends.protocol import Problem
from kakure.core.errors import InputError
from kakure.core.types import Integers
from kakure.data.sequences import Sequences

_MAX_STEPS = 10**8


class BootstrapSampler:
    """Samples data with the original lengths, missing values, covariates and label positions.

    A chain with end probabilities samples its own lengths, and the rest of the design repeats as
    needed.
    """

    def __init__(self, problem: Problem, rng: np.random.Generator) -> None:
        self._chain, self._emissions, data = problem
        self._data, self._rng = _expand_weights(data), rng
        without_lags = replace(self._data, missing_lags=None)
        chain, _, bound_data = Problem(
            self._chain, self._emissions, without_lags
        ).bind_gap_transitions()
        self._chain = self._chain if chain.has_end else chain
        self._transition_inputs = (self._data if chain.has_end else bound_data).transition_inputs
        if data.start_weights is not None:
            raise InputError(
                "a bootstrap needs the same start for every sequence.", argument="start"
            )
        if (mask := data.state_mask) is not None:
            set_sizes = (mask.log_table[np.unique(mask.set_indices)] == 0).sum(axis=1)
            if ((set_sizes > 1) & (set_sizes < self._chain.n_model_states)).any():
                raise InputError(
                    "a bootstrap cannot draw labels that are sets of states.", argument="labels"
                )
        # Raise early if the family cannot sample.
        self._emissions.sample(np.zeros(1, np.int64), rng)

    def sample_dataset(self) -> tuple[Sequences, Integers]:
        """Return a new data set and its true state path."""
        data, n_states = self._data, self._chain.n_model_states
        paths, offset = [], 0
        for length in data.lengths.tolist():
            paths.append(self._sample_path(offset, length))
            offset += len(paths[-1])
        states = np.concatenate(paths)
        replicate = data.take_subsequences(
            np.arange(len(states)) % data.n_steps, np.array(list(map(len, paths)))
        )
        if self._chain.has_end:  # The drawn lengths are independent of the time gaps.
            replicate.transition_powers = None
        replicate = self._emissions.resample_data(replicate, states, self._rng)
        if (state_mask := replicate.state_mask) is not None:
            is_labelled = state_mask.log_table.min(axis=1)[state_mask.set_indices[:, 0]] < 0
            replicate = replicate.constrain_to_path(np.where(is_labelled, states, -1), n_states)
        return replicate, states

    def _sample_path(self, offset: int, length: int) -> Integers:
        """Sample the sequence that begins at step `offset`. With `end`, its length is drawn."""

        def sample_states(n: int, rng: np.random.Generator) -> Integers:
            inputs = self._transition_inputs
            if inputs is not None:  # Longer data repeat their covariates.
                inputs = inputs.take(offset + np.arange(n), axis=0, mode="wrap")
            return self._chain.sample(n, rng, inputs)

        if not self._chain.has_end:
            return sample_states(length, self._rng)
        # Reuse the seed when the limit grows: a new draw would be biased toward short paths.
        seed, max_length = self._rng.integers(2**63), 4 * length
        while len(path := sample_states(max_length, np.random.default_rng(seed))) == max_length:
            if (max_length := 4 * max_length) > _MAX_STEPS:
                raise InputError(
                    f"a drawn sequence had not ended after {len(path):,} steps.", argument="end"
                )
        return path


def _expand_weights(data: Sequences) -> Sequences:
    """Replace integer weights with that many copies of each sequence."""
    if data.weights is None:
        return data
    if (data.weights % 1).any() or data.n_weighted_steps > _MAX_STEPS:
        raise InputError(
            "a bootstrap draws one copy of a sequence per unit of weight, so the weights must be "
            f"integers that give at most {_MAX_STEPS:,} steps.",
            argument="weights",
        )
    copies = np.arange(data.n_sequences).repeat(data.weights.astype(np.intp))
    steps = np.concatenate([np.arange(*data.offsets[s : s + 2]) for s in copies])
    return replace(data, weights=None).take_subsequences(steps, data.lengths[copies])
