"""The tables of the textbook algorithms, for checking a manual calculation."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from kakure.backends.reference import Trellis
from kakure.core.display import (
    DisplayTable,
    FormattedValue,
    escape_unprintable,
    render_html,
    render_text,
)
from kakure.core.errors import InputError
from kakure.core.pickling import Picklable
from kakure.core.types import Array, Name
from kakure.inference.paths import Path

MAX_XI_CELLS = 100_000


def check_xi_table_size(n_states: int, n_steps: int) -> None:
    if (n_cells := n_steps * n_states**2) > MAX_XI_CELLS:
        raise InputError(
            f"{n_steps:,} steps of {n_states} states make a xi table of {n_cells:,} cells, and "
            f"the limit is {MAX_XI_CELLS:,}.",
            argument="x",
            hint="Explain a shorter subsequence.",
        )


def _format_exp(value: float) -> str:
    """Format exp(value) to six digits, even outside the range of a float."""
    if value == -math.inf or abs(value) < 700:
        return f"{math.exp(value):.6g}"
    exponent, fraction = divmod(value / math.log(10), 1)
    return f"{10**fraction:.6g}e{exponent:+.0f}"


def _build_exp_cell(value: float) -> FormattedValue:
    """Return a cell with the value exp(value), whose text does not underflow or overflow."""
    with np.errstate(over="ignore"):
        return FormattedValue(float(np.exp(value)), _format_exp(value))


class Explanation(Picklable):
    """The unscaled forward, backward and Viterbi tables of one sequence. Print it to see them.

    Attributes
    ----------
    alpha, beta, gamma, delta : ndarray of shape (steps, states)
        The tables of those names. They underflow on long sequences, but the printed text does not.
    log_alpha, log_beta, log_delta : ndarray of shape (steps, states)
        Their logarithms, which do not underflow.
    xi : ndarray of shape (steps - 1, from, to)
        The posterior probability of each transition.
    psi : ndarray of shape (steps, states)
        `psi[t, j]` is the state before j on the best path into it, or -1 at the first step.
    log_likelihood : float
        log P(observations).
    path : Path
        The Viterbi path.
    """

    _pickled_attributes = (
        *("_names", "_observations", "_has_end", "log_likelihood", "path", "psi", "log_alpha"),
        *(
            "log_beta",
            "log_delta",
            "_log_gamma",
            "_log_xi",
            "alpha",
            "beta",
            "gamma",
            "xi",
            "delta",
        ),
    )

    def __init__(self, trellis: Trellis, names: tuple[Name, ...], observations: Sequence[str]):
        self._names, self._observations = names, observations
        self._has_end = bool(trellis.end.any())
        self.log_likelihood = trellis.compute_log_likelihood()
        self.log_alpha, self.log_beta = trellis.compute_log_alpha(), trellis.compute_log_beta()
        self.log_delta, self.psi = trellis.compute_log_delta_and_psi()
        self._log_gamma, self._log_xi = trellis.compute_log_gamma(), trellis.compute_log_xi()
        with np.errstate(over="ignore"):
            self.alpha, self.beta = np.exp(self.log_alpha), np.exp(self.log_beta)
            self.gamma, self.xi = np.exp(self._log_gamma), np.exp(self._log_xi)
            self.delta = np.exp(self.log_delta)
        self.path = Path(*trellis.viterbi(), np.array([len(observations)]), names)

    def _build_state_table(
        self,
        title: str,
        table: Array,
        build_cell: Callable[[float], object] = _build_exp_cell,
        marks_path: bool = False,
    ) -> DisplayTable:
        rows = [
            [t + 1, self._observations[t], *map(build_cell, row)] for t, row in enumerate(table)
        ]
        marked = frozenset(
            (t, 2 + j) for t, j in enumerate(self.path.states.tolist()) if marks_path
        )
        return DisplayTable(title, ["t", "x(t)", *self._names], rows, marked)

    def _build_xi_table(self) -> DisplayTable:
        rows = [
            [t + 1, name, *map(_build_exp_cell, row)]
            for t, matrix in enumerate(self._log_xi)
            for name, row in zip(self._names, matrix, strict=True)
        ]
        title = "xi(t, i, j) = P(state i at t, state j at t+1 | x), with j across"
        return DisplayTable(title, ["t", "i", *self._names], rows)

    def _format_path(self, states: Array) -> str:
        return ", ".join(escape_unprintable(self._names[state]) for state in states)

    def _build_sections(self) -> list[DisplayTable | str]:
        end = ", each times its end probability" if self._has_end else ""
        score, best = self.log_likelihood, self.path.log_probability
        return [
            self._build_state_table("alpha(t, i) = P(x(1..t), state i at t)", self.log_alpha),
            f"P(x) = {_format_exp(score)} (log {score:.6f}): the sum of the last row{end}",
            self._build_state_table("beta(t, i) = P(x(t+1..T) | state i at t)", self.log_beta),
            self._build_state_table("gamma(t, i) = P(state i at t | x)", self._log_gamma),
            f"Most likely state at each step: {self._format_path(self.gamma.argmax(axis=1))}",
            *([self._build_xi_table()] if len(self.xi) else []),
            self._build_state_table(
                "delta(t, i) = P(x(1..t), best path into state i at t), with the best path marked",
                self.log_delta,
                marks_path=True,
            ),
            self._build_state_table(
                "psi(t, i) = the state at t-1 on the best path into state i at t",
                self.psi,
                lambda state: FormattedValue(None, "-") if state < 0 else self._names[int(state)],
                marks_path=True,
            ),
            f"Best path: {self._format_path(self.path.states)}\n"
            f"P(x, best path) = {_format_exp(best)} (log {best:.6f}): the largest last delta{end}",
        ]

    def __repr__(self) -> str:
        return render_text(self._build_sections())

    def _repr_html_(self) -> str:
        return render_html(self._build_sections())
