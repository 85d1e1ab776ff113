"""Selection of the number of states."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from kakure.core import validation
from kakure.core.display import DisplayTable, render_html, render_text
from kakure.core.errors import ImpossibleSequenceError, InputError, ObservationError, format_value
from kakure.core.pickling import Picklable
from kakure.core.types import Floats, Observations
from kakure.data.inputs import InputOptions
from kakure.fitting.automatic_fit import MAX_STATES, FamilySpec, fit
from kakure.fitting.result import Fit

_CRITERION_TITLES = frozendict({"bic": "BIC", "aic": "AIC", "held-out": "held-out likelihood"})


@dataclass(frozen=True, eq=False, repr=False)
class Selection(Picklable):
    """A fit for each number of states. Print it for the table."""

    fits: tuple[Fit, ...]
    """The fits, by increasing number of states."""
    held_out: tuple[float, ...] | None
    """Each fit's held-out log-likelihood, with the smoothed start that `select` describes."""
    criterion: str
    """The criterion that selects `best`: "bic", "aic" or "held-out"."""

    @property
    def best(self) -> Fit:
        """The best fit by `criterion`. Fits with collapsed states rank last."""

        def compute_rank_key(i: int) -> tuple[bool, bool, float]:
            result, is_held_out = self.fits[i], self.criterion == "held-out"
            loss = (
                -self.held_out[i]
                if self.held_out and is_held_out
                else getattr(result, self.criterion)
            )
            return loss == np.inf, bool(result.collapsed_states), loss

        return self.fits[min(range(len(self.fits)), key=compute_rank_key)]

    def _build_sections(self) -> list[DisplayTable | str]:
        header = ["states", "log-likelihood", "parameters", "AIC", "BIC"]
        header += ["held out"] * bool(self.held_out) + [""]
        best, rows = self.best, []
        for i, result in enumerate(self.fits):
            notes = ["best"] * (result is best) + ["collapsed"] * bool(result.collapsed_states)
            notes += ["unused states"] * bool(result.unused_states)
            notes += [f"not converged ({result.stop_reason})"] * (not result.converged)
            scores = result.log_likelihood, result.n_parameters, result.aic, result.bic
            held_out_cells = [self.held_out[i]] if self.held_out else []
            rows.append([result.model.n_states, *scores, *held_out_cells, ", ".join(notes)])
        formats = ["", ".4f", "", ".3f", ".3f", *[".4f"] * bool(self.held_out), ""]
        title = f"Number of states, chosen by {_CRITERION_TITLES[self.criterion]}"
        return [DisplayTable(title, header, rows, formats=formats)]

    def __repr__(self) -> str:
        return render_text(self._build_sections())

    def _repr_html_(self) -> str:
        return render_html(self._build_sections())


def select(
    x: Observations,
    n_states: Iterable[int],
    family: FamilySpec | None = None,
    seed: int | np.random.Generator = 0,
    *,
    held_out: Observations | None = None,
    held_out_lengths: ArrayLike | None = None,
    criterion: str | None = None,
    progress: Callable[[float], None] | None = None,
    **options: Any,
) -> Selection:
    """Fit a model for each number of states, and compare the fits.

    Ctrl-C returns the fits made so far.

    Parameters
    ----------
    x : array_like or data frame
        One sequence or several, as for `fit`.
    n_states : iterable of int
        The numbers of states to compare, such as range(1, 6).
    family : str, type or dict, optional
        The emission family, as for `fit`.
    seed : int or Generator
        Seeds the initial models, as for `fit`.
    held_out : array_like or data frame, optional
        Validation data in the form of `x`. A start distribution that was fitted to n sequences
        is mixed with the states' occupancy fractions, which get the weight 1 / n.
    held_out_lengths : array_like of shape (sequences,), optional
        The sequence lengths, if `held_out` is a concatenation of sequences.
    criterion : str, optional
        "bic", "aic" or "held-out". The default is "held-out" with `held_out`, and else "bic".
    progress : callable, optional
        Called periodically with the completed fraction of the work.
    **options
        Any other arguments of `fit`.

    Returns
    -------
    Selection
        The fits, their scores and the best one.
    """
    requested = list(n_states) if isinstance(n_states, Iterable) else []
    if not requested:
        raise InputError(
            f"expected numbers such as range(1, 6), got {format_value(n_states)}.",
            argument="n_states",
        )
    state_counts = sorted(
        {validation.validate_integer("n_states", n, 1, MAX_STATES) for n in requested}
    )
    criterion = criterion or ("bic" if held_out is None else "held-out")
    if (
        validation.validate_choice("criterion", criterion, _CRITERION_TITLES) == "held-out"
        and held_out is None
    ):
        raise InputError('"held-out" needs the data, as held_out=.', argument="criterion")
    if held_out is not None and options.get("transitions") is not None:
        raise InputError(
            "the data cannot be scored, as transitions= has matrices only for x.",
            argument="held_out",
        )
    fits: list[Fit] = []
    scores: list[float] = []

    def report_progress(fraction: float) -> None:
        if progress:
            progress(
                (sum(state_counts[: len(fits)]) + fraction * state_counts[len(fits)])
                / sum(state_counts)
            )

    try:
        for n in state_counts:
            result = fit(x, n, family, seed, progress=report_progress, **options)
            if held_out is not None:
                scores.append(_score_held_out(result, held_out, held_out_lengths, options))
            fits.append(result)
            if result.stop_reason == "interrupted":
                break
    except KeyboardInterrupt:
        if not fits:
            raise
    if held_out is not None and criterion == "held-out" and max(scores) == -np.inf:
        _score_held_out(fits[-1], held_out, held_out_lengths, options, raise_if_impossible=True)
    return Selection(tuple(fits), tuple(scores[: len(fits)]) or None, criterion)


def _score_held_out(
    fit: Fit,
    x: Observations,
    lengths: ArrayLike | None,
    options: dict[str, Any],
    raise_if_impossible: bool = False,
) -> float:
    model, unseen = fit.model, options.get("unseen", "error")
    input_options: InputOptions = {"unseen": unseen, "start": _smooth_start(fit)}
    try:
        if raise_if_impossible:
            model.viterbi(x, lengths, **input_options)
        return model.log_likelihood(x, lengths, **input_options)
    except ObservationError as error:
        error.with_argument("held_out")
        if isinstance(error, ImpossibleSequenceError):
            hint = (
                "Every fit gives the held-out data probability 0, so they cannot rank the fits. "
                'Set criterion to "bic", or keep the estimates from 0 with a prior or pseudocounts.'
            )
            error.with_hint(f"{error.hint} {hint}" if error.hint else hint)
        raise


def _smooth_start(fit: Fit) -> Floats:
    """Return a start distribution for new data. One fitted to a single sequence is one-hot."""
    assert fit._objective is not None
    chain, start = fit._objective.template[0], fit.model.start
    is_free = fit._objective.transition_constraints.free_mask[
        chain.parameter_layouts["start"].edges
    ]
    occupancy = (fit.occupancy + 1e-300) * is_free
    if not is_free.any():
        return start
    weight = is_free / fit.n_sequences
    return np.asarray(
        (1 - weight) * start + weight * start[is_free].sum() * occupancy / occupancy.sum()
    )
