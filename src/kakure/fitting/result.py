"""The results of a fit, and their printed summary."""

import math
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from kakure.core.display import DisplayTable, FormattedValue, render_html, render_text
from kakure.core.errors import format_values
from kakure.core.pickling import Fields, Picklable
from kakure.core.types import Floats
from kakure.fitting.objective import MIN_USED_OCCUPANCY, Objective
from kakure.fitting.optimizers.protocol import StopReason
from kakure.inference.model_parts import get_parts
from kakure.io.serialization.chain_fields import decode_chain, encode_chain
from kakure.model import description
from kakure.model.description import MAX_TABLE_COLUMNS, format_count, format_dwell_times
from kakure.model.hmm import HMM
from kakure.transitions import Chain
lazy from kakure.fitting.uncertainty import (
    Intervals,
    compute_bootstrap_intervals,
    compute_wald_intervals,
)

_STOP_MESSAGES = frozendict(
    {
        "converged": "Converged after {}.",
        "max_iter": "NOT converged: stopped at the limit of {}.",
        "interrupted": "NOT converged: interrupted after {}.",
        "fell": "NOT converged: after {}, the next would have lowered the likelihood.",
    }
)


class _SearchResult(Picklable):
    """A result whose pickle has its mean chain as plain data, and omits the objective's data."""

    def _to_fields(self) -> Fields:
        fields = {
            name: value for name, value in super()._to_fields().items() if name != "objective"
        }
        return fields | {"mean_chain": (chain := fields["mean_chain"]) and encode_chain(chain)}

    @classmethod
    def _from_fields(cls, fields: Fields) -> Self:
        chain = fields["mean_chain"] and decode_chain(fields["mean_chain"])
        return super()._from_fields({**fields, "mean_chain": chain})


@dataclass(frozen=True, eq=False)
class Optimum(_SearchResult):
    """One of the distinct local optima of a search. `kk.baum_welch` can refine its model."""

    model: HMM
    """The model at this optimum."""
    log_likelihood: float
    """The log-likelihood of `model`."""
    n_starts: int
    """The number of initial models that converged to this optimum."""
    collapsed: bool
    """Whether any state has collapsed."""
    _mean_chain: Chain | None = field(default=None, repr=False)


@dataclass(frozen=True, eq=False, repr=False)
class Fit(_SearchResult):
    """A fitted model, with its convergence history and diagnostics. Print it for a summary."""

    model: HMM
    """The fitted model."""
    log_likelihood: float
    """log P(data) under `model`, with no prior."""
    history: Floats
    """The (updates + 1,) objective values: before any update, and after each.

    The last is that of `model`. The objective is the log-likelihood, plus the log prior if there is
    one. In Viterbi training it is the log probability of the most probable path.
    """
    stop_reason: StopReason
    """One of "converged", "max_iter", "interrupted", or "fell" if the objective would decrease."""
    n_parameters: int
    """The number of free parameters, which are neither fixed nor structural zeros."""
    n_steps: float
    """The number of scored steps, each counted with the weight of its sequence.

    A step is not scored if it has no observed value, or if lags condition on it.
    """
    n_sequences: int
    """The number of sequences in the data."""
    occupancy: Floats
    """The (states,) expected number of steps in each state, at the last E-step."""
    collapsed_states: tuple[int, ...]
    """States whose variance is at its floor because of tied values, or with too few values."""
    n_missing: int
    """The number of missing values in the data, including those of absent rows."""
    separated_states: tuple[int, ...]
    """States whose transitions or outcomes the covariates predict perfectly, so slopes diverge."""
    mean_weight: float
    """The mean weight of a step. It is 1 unless the sequences have weights."""
    _objective: Objective | None = None
    optima: tuple[Optimum, ...] = ()
    """The best optima of the search, this one first, and any with other dwell times."""
    n_starts: int = 1
    """The number of initial models tried. It is 0 if every step had a label."""
    _mean_chain: Chain | None = None  # Set unless the model's chain is homogeneous and first-order.
    _length: int = 0  # The unweighted step count, including missing steps.

    @property
    def converged(self) -> bool:
        """Whether `stop_reason` is "converged"."""
        return self.stop_reason == "converged"

    @property
    def aic(self) -> float:
        """Akaike's information criterion. Lower is better."""
        return 2 * self.n_parameters - 2 * self.log_likelihood

    @property
    def bic(self) -> float:
        """The Bayesian information criterion, with sample size `n_steps`. Lower is better."""
        return math.log(self.n_steps or 1) * self.n_parameters - 2 * self.log_likelihood

    @property
    def unused_states(self) -> tuple[int, ...]:
        """States with no occupancy, whose parameters the data do not determine."""
        return tuple((self.occupancy < MIN_USED_OCCUPANCY).nonzero()[0].tolist())

    def intervals(self, level: float = 0.95) -> Intervals:
        """Compute standard errors and confidence intervals from the observed information.

        Parameters
        ----------
        level : float
            The confidence level, between 0 and 1.

        Returns
        -------
        Intervals
            An `Estimate` for each parameter.
        """
        return compute_wald_intervals(self.model, self._objective, level)

    def bootstrap(
        self, n: int = 200, level: float = 0.95, seed: int | np.random.Generator = 0
    ) -> Intervals:
        """Compute standard errors and percentile intervals by a parametric bootstrap.

        Each data set is sampled from the model, with the lengths, missing values and covariates
        of the original data.

        Parameters
        ----------
        n : int
            The number of data sets to sample and refit.
        level : float
            The confidence level, between 0 and 1.
        seed : int or Generator
            Seeds the sampling.

        Returns
        -------
        Intervals
            An `Estimate` for each parameter.
        """
        return compute_bootstrap_intervals(self.model, self._objective, n, level, seed)

    def __copy__(self) -> Fit:
        return replace(self)

    def __repr__(self) -> str:
        return render_text(summarize_fit(self))

    def _repr_html_(self) -> str:
        return render_html(summarize_fit(self))


def summarize_fit(fit: Fit) -> list[DisplayTable | str]:
    heading, *optima = summarize_search(fit)
    tables = description.build_parameter_tables(
        get_parts(fit.model), fit.occupancy, fit._length, mean=fit._mean_chain
    )
    return [heading, *tables, *optima]


def summarize_search(fit: Fit) -> list[DisplayTable | str]:
    """Return the sections of the summary other than the parameter tables."""
    return [_format_heading(fit), *([_build_optima_table(fit)] if len(fit.optima) > 1 else [])]


def _format_heading(fit: Fit) -> str:
    model, step_count = fit.model, fit._length
    missing = f", with {format_count(fit.n_missing, 'missing value')}" if fit.n_missing else ""
    stop_message = _STOP_MESSAGES[fit.stop_reason].format(
        format_count(len(fit.history) - 1, "update")
    )
    if fit.n_starts > 1:
        stop_message += f" {fit.optima[0].n_starts} of {fit.n_starts} starts reached this optimum."
    lines = [
        f"{description.format_model_type(get_parts(model))}, "
        f"fitted to {format_count(step_count, 'step')}"
        f"{description.format_columns(get_parts(model))} "
        f"in {format_count(fit.n_sequences, 'sequence')}{missing}",
        f"Log-likelihood {fit.log_likelihood:.4f}, {format_count(fit.n_parameters, 'parameter')}, "
        f"AIC {fit.aic:.3f}, BIC {fit.bic:.3f}",
        "Counted from the labels." if fit.n_starts == 0 and fit.converged else stop_message,
        *description.describe_time_step(get_parts(model)),
    ]
    warnings = {
        "Unused states, which the data never visit": fit.unused_states,
        "Collapsed states, which have tied values or too few values": fit.collapsed_states,
        "Perfect separation, so that the slopes are arbitrarily large, in": fit.separated_states,
    }
    for text, states in warnings.items():
        if states:
            lines.append(f"{text}: {format_values(model.states[i] for i in states)}.")
    return "\n".join(lines)


def _build_optima_table(fit: Fit) -> DisplayTable:
    rows = []
    for optimum in fit.optima:
        score_text = f"{optimum.log_likelihood:.2f}" + " (collapsed)" * optimum.collapsed
        chain = optimum._mean_chain or get_parts(optimum.model).chain
        dwell_times = format_dwell_times(chain, fit._length)[:MAX_TABLE_COLUMNS]
        score = FormattedValue(optimum.log_likelihood, score_text)
        durations = FormattedValue(chain.durations, " / ".join(map(str, dwell_times)))
        rows.append([score, optimum.n_starts, durations])
    return DisplayTable("Optima found", ["log-likelihood", "starts", "mean dwell times"], rows)
