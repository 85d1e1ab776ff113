"""Transitions that depend on covariates through a multinomial logit."""

from collections.abc import Iterable, Mapping
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from kakure.core import validation
from kakure.core.logarithms import compute_log
from kakure.core.types import Array, Floats, Integers, Mask, Name
from kakure.data.covariates import Design
from kakure.data.sequences import Sequences
from kakure.kernels.recursions import tables
from kakure.parameters import glm
from kakure.parameters.statistics import Statistics
from kakure.transitions.compiled import CompiledTransitionModel
from kakure.transitions.edges import EdgeProbabilities, TransitionMatrix, is_sparse
from kakure.transitions.model import TransitionModel

_SLOPE_SHAPES = {3: "(states, states, terms)", 4: "(states + 1, states, states, terms)"}


class Logit(CompiledTransitionModel):
    """Transitions that depend on covariates through a multinomial logit. Pass it to `HMM`.

    The probability of a transition from i to j, for terms z, is proportional to `at_origin[i, j] *
    exp(slopes[i, j] @ (z - origin))`. End probabilities do not depend on z.

    Parameters
    ----------
    at_origin : array_like or sparse array of shape (from, to)
        The transitions when the covariates are at `origin`, in any form that `HMM` takes. A second
        order has a leading axis for the previous state.
    slopes : array_like of shape (from, to, terms)
        The coefficients, with the axes of `at_origin` and then the terms. A fit keeps those of the
        self-transitions fixed.
    covariates : iterable of str, optional
        The covariates' column names in a frame.
    categories : iterable, optional
        For each covariate, its categories, or None if it is numeric. Each category after the first
        is a term.
    origin : array_like of shape (terms,), optional
        The value of each term at which `at_origin` applies. By default 0.
    """

    kind = "logit"
    parameter_axes = frozendict(slopes="transition")
    design: Design

    def __init__(
        self,
        at_origin: ArrayLike,
        slopes: ArrayLike,
        covariates: Iterable[str] | None = None,
        categories: Iterable[Iterable[Name] | None] | None = None,
        origin: ArrayLike | None = None,
    ) -> None:
        self.set_origin_matrix(at_origin)
        ndim = self.at_origin.ndim + 1
        array = validation.validate_array("slopes", slopes, {ndim: _SLOPE_SHAPES.get(ndim, "")})
        design = Design(array.shape[-1], covariates, categories, origin)
        super().__init__(self.at_origin, {"slopes": array}, design)

    @classmethod
    def from_design(cls, at_origin: TransitionMatrix, design: Design) -> Self:
        model = cls(at_origin, np.zeros((*at_origin.shape, len(design.origin))))
        model.design = design
        return model

    @property
    def slopes(self) -> Floats:
        return self.parameters["slopes"]

    @property
    def intercepts(self) -> Floats:
        """The log odds of each transition against the self-transition, when every term is 0."""
        matrix = self._get_dense_matrix()
        scores = compute_log(matrix) - self.slopes @ self.design.origin
        references = np.take_along_axis(scores, self._find_references(matrix), axis=-1)
        return np.asarray(scores - references.clip(-1e308))

    @property
    def derived_parameters(self) -> dict[str, Floats]:
        return {"intercepts": self.intercepts}

    def find_compared_transitions(self) -> NDArray[np.intp]:
        """Return the indices of the possible transitions, apart from each row's reference."""
        matrix = self._get_dense_matrix()
        is_compared = matrix > 0
        np.put_along_axis(is_compared, self._find_references(matrix), False, axis=-1)
        return np.argwhere(is_compared)

    def __repr__(self) -> str:
        return f"Logit({self.slopes.shape[1]} states, {', '.join(self.design.term_names)})"

    def _get_dense_matrix(self) -> Floats:
        matrix = self.at_origin
        return np.asarray(matrix.toarray() if is_sparse(matrix) else matrix)

    @staticmethod
    def _find_references(matrix: Floats) -> Integers:
        is_self = np.broadcast_to(np.eye(matrix.shape[-1], dtype=bool), matrix.shape)
        return _choose_references(matrix, is_self)[..., None]

    def get_underflow_threshold(self, edges: EdgeProbabilities, data: Sequences) -> float | None:
        if edges.underflow_threshold is not None:
            return -1.0
        max_log_change = 2 * (abs(self.slopes) @ data.max_abs_inputs).max()
        min_log = edges.log_probabilities[edges.graph.transition_edges].min() - max_log_change
        return None if min_log > -230 else -1.0

    def fill_weight_block(
        self, edges: EdgeProbabilities, inputs: Floats, is_log_space: bool, out: Floats
    ) -> None:
        log_rows, continuation = tables.compute_logs(edges.conditional_rows), edges.continuation
        if continuation is not None:
            log_rows[continuation == 0] = 0  # Avoids 0 / 0 in a state that always ends.
        glm.compute_softmax(inputs, log_rows, _to_rows(edges, self.slopes), is_log_space, out)
        if continuation is not None:
            factors = continuation.repeat(edges.graph.row_width)[:, None]
            if is_log_space:
                out[:, : len(factors)] += compute_log(factors)
            else:
                out[:, : len(factors)] *= factors

    def compute_block_statistics(
        self, edges: EdgeProbabilities, inputs: Floats, weights: Floats, xi: Floats
    ) -> glm.NewtonStatistics:
        if edges.continuation is not None:
            weights = np.minimum(weights / np.maximum(edges.continuation, 1e-300)[:, None, None], 1)
        return glm.NewtonStatistics.from_softmax_blocks(inputs, self.slopes.shape[-1], xi, weights)

    def build_free_masks(self, edges: EdgeProbabilities, is_fixed_edge: Mask) -> dict[str, Mask]:
        """A fixed or impossible transition has no free slopes, and nor has a row's reference."""
        is_free = edges.to_rows((edges.probabilities > 0) & ~is_fixed_edge)
        is_free[np.arange(edges.n_states), _find_row_references(edges)] = False
        return {"slopes": _from_rows(edges, is_free)[..., None].repeat(self.slopes.shape[-1], -1)}

    def compute_unit_information(self, edges: EdgeProbabilities) -> dict[str, Floats]:
        probabilities = _from_rows(edges, edges.conditional_rows)[..., None]
        return {"slopes": probabilities * (1 - probabilities) * self.design.scales**2}

    def compute_gradients(
        self, edges: EdgeProbabilities, statistics: Statistics
    ) -> tuple[Floats, dict[str, Floats]]:
        assert isinstance(statistics, glm.NewtonStatistics)
        scores = statistics.gradients.reshape(edges.n_states, edges.graph.row_width, -1)
        return scores[:, :, 0], {"slopes": _from_rows(edges, scores[:, :, 1:])}

    def update_parameters(
        self,
        edges: EdgeProbabilities,
        statistics: Statistics,
        free_edges: Mask,
        free: Mapping[str, Mask],
        pseudocounts: Floats | None,
        step_size: float,
    ) -> tuple[Floats, Self]:
        assert isinstance(statistics, glm.NewtonStatistics)
        rows = edges.conditional_rows
        if pseudocounts is not None:
            statistics = statistics.with_pseudocounts(edges.to_rows(pseudocounts), rows)
        with np.errstate(invalid="ignore"):  # A state that always ends has a row of zeros.
            rows, slope_rows = glm.update_softmax_parameters(
                statistics,
                rows,
                _to_rows(edges, self.slopes),
                _stack_free_masks(edges, free_edges, free["slopes"]),
                _find_row_references(edges),
                step_size,
            )
        is_present = _from_rows(edges, np.ones(rows.shape, bool))[..., None]
        slopes = np.where(is_present, _from_rows(edges, slope_rows), self.slopes)
        return rows, self.with_parameters(slopes=slopes)

    def find_separated_states(
        self,
        edges: EdgeProbabilities,
        statistics: Statistics,
        free_edges: Mask,
        free: Mapping[str, Mask],
    ) -> Mask:
        assert isinstance(statistics, glm.NewtonStatistics)
        is_free = _stack_free_masks(edges, free_edges, free["slopes"])
        is_separated = statistics.find_separated_rows(is_free.reshape(edges.graph.n_columns, -1))
        return np.asarray(is_separated.reshape(edges.n_states, -1).any(axis=1))


def select_logit(model: TransitionModel | None) -> Logit | None:
    return model if isinstance(model, Logit) else None


def _to_rows(edges: EdgeProbabilities, array: Array) -> Array:
    return edges.graph.to_rows(edges.gather_transitions(array))


def _from_rows(edges: EdgeProbabilities, rows: Array) -> Array:
    return edges.scatter_transitions(edges.graph.from_rows(rows))


def _stack_free_masks(edges: EdgeProbabilities, free_edges: Mask, free_slopes: Mask) -> Mask:
    """Return the (state, row width, intercept and terms) mask of free coefficients."""
    return np.dstack([edges.to_rows(free_edges), _to_rows(edges, free_slopes)])


def _find_row_references(edges: EdgeProbabilities) -> Integers:
    n = edges.expansion.n_model_states
    is_self = edges.graph.row_targets % n == np.arange(edges.n_states)[:, None] % n
    return _choose_references(edges.conditional_rows, is_self)


def _choose_references(probabilities: Floats, is_self: Mask) -> Integers:
    """Return each row's reference for log odds: its self-transition if possible, else its first."""
    return np.asarray(((probabilities > 0) * (1 + is_self)).argmax(axis=-1))
