"""The methods of `HMM` that need more than one call to the inference package."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from kakure.backends.protocol import Problem
from kakure.backends.reference import Trellis
from kakure.core import validation
from kakure.core.errors import InputError, format_value
from kakure.core.logarithms import compute_log
from kakure.core.types import Array, DataFrame, Floats, Integers
from kakure.data.frames import FrameAdapter
from kakure.data.inputs import InputOptions
from kakure.data.sequences import Sequences
from kakure.data.values import attach_symbols
from kakure.inference import alternatives, decoding, likelihood, smoothing
from kakure.inference.absent_steps import find_best_row_paths
from kakure.inference.model_parts import ModelParts
from kakure.inference.paths import Path

_SAMPLE_OPTIONS = {"covariates", "transition_covariates", "transitions", "start"}


def build_path(
    model: ModelParts, states: Integers, log_probability: float, data: Sequences
) -> Path:
    """Return the `Path` of (steps,) `states`, in the order of the input's rows."""
    rows = data.schema and data.schema.row_indices
    rows = None if rows is None else data.drop_absent_steps(rows)
    return Path(data.to_row_order(states), log_probability, data.row_lengths, model.states, rows)


def find_best_paths(model: ModelParts, problem: Problem, n: int) -> list[Path]:
    """Return up to `n` best paths, which differ in the rows that are present."""
    data = problem.data
    if data.is_present is None:
        return [
            build_path(model, *path, data) for path in alternatives.find_k_best_paths(problem, n)
        ]
    # Raises an error with the position if a sequence is impossible.
    decoding.run_viterbi(problem)
    paths, rows = find_best_row_paths(problem, n), data.is_present.cumsum()
    return [build_path(model, states[rows - 1], score, data) for states, score in paths]


def annotate_frame(
    model: ModelParts, x: DataFrame | Mapping[str, ArrayLike], options: InputOptions
) -> object:
    """Return the frame `x` with columns for the Viterbi path and the posteriors."""
    frame = FrameAdapter.from_frame(x)
    if frame is None:
        raise InputError(f"expected a data frame, got {format_value(x)}.", argument="x")
    names = ["state", *(f"p_{name}" for name in model.states)]
    if duplicates := set(names) & set(frame.column_names):
        raise InputError(
            f"it already has a column {format_value(min(duplicates))}.",
            argument="x",
            hint="Rename that column.",
        )
    if len(set(names)) < len(names):
        raise InputError(
            "two have names that look the same.", argument="states", hint="Rename one."
        )
    problem = model.build_problem(x, None, options)
    path, to_row_order = decoding.run_viterbi(problem)[0], problem.data.to_row_order
    # A column has one type, so if any name is text, all are.
    is_text = any(isinstance(name, str) for name in model.states)
    state_values = list(map(str, model.states)) if is_text else model.states
    results = [
        attach_symbols(to_row_order(path), state_values),
        *to_row_order(smoothing.compute_posteriors(problem)).T,
    ]
    return frame.with_columns(dict(zip(names, results, strict=True)))


def sample_sequence(
    model: ModelParts, n: int, seed: int | np.random.Generator, options: InputOptions
) -> tuple[Array, Integers]:
    """Return the observations and the states of one sequence of at most `n` steps."""
    rng, emissions = validation.create_generator(seed), model.emissions
    for name in options.keys() - _SAMPLE_OPTIONS:
        raise TypeError(f"got an unexpected keyword argument {name!r}")
    chain, data = model.bind_unobserved_steps(
        validation.validate_integer("n", n, 1, 2**40), options
    )
    states = chain.sample(n, rng, data.transition_inputs)
    if not emissions.n_inputs:
        return emissions.sample(states, rng), states
    terms = emissions.inputs.build_terms(data)
    return emissions.sample_given_terms(states, terms[: len(states)], rng), states


def compute_transition_matrices(model: ModelParts, covariates: Any) -> Floats:
    """Return the transition matrix for each row of `covariates`."""
    frame = FrameAdapter.from_frame(covariates)
    n = len(
        frame.get_column("covariates", frame.column_names[0])
        if frame and frame.column_names
        else covariates
    )
    chain, data = model.bind_unobserved_steps(n, {"transition_covariates": covariates})
    weights = chain.compute_weights(np.asarray(data.transition_inputs))
    return np.ascontiguousarray(np.moveaxis(chain.scatter_transitions(weights), -1, 0))


def build_trellis(model: ModelParts, problem: Problem) -> Trellis:
    """Return the dense tables of one sequence under a first-order chain."""
    if model.chain.order > 1:
        raise InputError("the textbook's tables are for chains of first order.", argument="model")
    if problem.data.n_sequences > 1:
        raise InputError(f"expected one sequence, got {problem.data.n_sequences}.", argument="x")
    if problem.data.transition_powers is not None:
        raise InputError(
            "its times have a gap that is too long for the textbook's tables.", argument="x"
        )
    decoding.run_viterbi(problem)  # Raises an error with the position if it is impossible.
    start, end = problem.chain.log_boundary_weights
    chain, _, data = problem.bind_gap_transitions()
    inputs = data.transition_inputs
    if chain.is_time_varying and inputs is not None:
        log_transitions = chain.compute_matrices(inputs, is_log_space=True)[1:]
    else:
        log_transitions = compute_log(chain.to_matrix(chain.probabilities))
    return Trellis(start, log_transitions, end, likelihood.compute_log_densities(problem))
