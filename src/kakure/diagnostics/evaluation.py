"""Accuracy of the Viterbi path against known labels."""

from dataclasses import dataclass
from typing import cast

import numpy as np
from numpy.typing import ArrayLike, NDArray

from kakure.core import validation
from kakure.core.display import DisplayTable, render_html, render_text
from kakure.core.errors import InputError, format_value
from kakure.core.pickling import Picklable
from kakure.core.types import Name, Observations
from kakure.data.inputs import InputOptions, read_sequences, split_strings
from kakure.emissions import Categorical
from kakure.inference import decoding
from kakure.inference.model_parts import get_parts
from kakure.model.hmm import HMM


@dataclass(frozen=True, eq=False, repr=False)
class Evaluation(Picklable):
    """The agreement between decoded states and labels. Print it for the confusion matrix.

    Steps that do not have exactly one label are excluded.
    """

    names: tuple[Name, ...]
    """The model's states, followed by any labels that are not states."""
    confusion: NDArray[np.int64]
    """Step counts by label and decoded state, of shape (len(names), n_states)."""
    n_unseen: int
    """The number of steps whose symbol is unknown to the model."""
    n_unseen_right: int
    """The number of unknown symbols that were decoded correctly."""

    @property
    def n_steps(self) -> int:
        """The number of steps that were compared."""
        return int(self.confusion.sum())

    @property
    def accuracy(self) -> float:
        """The fraction of steps that were decoded correctly."""
        return int(self.confusion.trace()) / self.n_steps

    @property
    def known_accuracy(self) -> float | None:
        """The accuracy on known symbols, or None if there are none."""
        n_known = self.n_steps - self.n_unseen
        return (int(self.confusion.trace()) - self.n_unseen_right) / n_known if n_known else None

    @property
    def unseen_accuracy(self) -> float | None:
        """The accuracy on unknown symbols, or None if there are none."""
        return self.n_unseen_right / self.n_unseen if self.n_unseen else None

    def _build_sections(self) -> list[DisplayTable | str]:
        lines = [f"Accuracy {self.accuracy:.2%} of {self.n_steps:,} steps"]
        if not self.confusion[: self.confusion.shape[1]].any():
            lines = ["No label is the name of a state, so there is no accuracy."]
        elif self.n_unseen:
            if self.known_accuracy is not None:
                lines.append(
                    f"Known symbols: {self.known_accuracy:.2%} of {self.n_steps - self.n_unseen:,}"
                )
            lines.append(f"Unseen symbols: {self.unseen_accuracy:.2%} of {self.n_unseen:,}")
        rows = [[name, *row] for name, row in zip(self.names, self.confusion.tolist(), strict=True)]
        header = ["label", *self.names[: self.confusion.shape[1]]]
        return [
            "\n".join(lines),
            DisplayTable("Steps by label (rows) and decoded state (columns)", header, rows),
        ]

    def __repr__(self) -> str:
        return render_text(self._build_sections())

    def _repr_html_(self) -> str:
        return render_html(self._build_sections())


def evaluate(
    model: HMM,
    x: Observations,
    labels: Observations,
    lengths: ArrayLike | None = None,
    **options: object,
) -> Evaluation:
    """Decode `x` without its labels, and compare the Viterbi path with them.

    Parameters
    ----------
    model : HMM
        The model to evaluate.
    x, lengths, **options
        The observations and their options, as for the methods of `HMM`.
    labels : array_like or str
        The true states, in the layout of `x`, or the name of a column.

    Returns
    -------
    Evaluation
        The accuracy and the confusion matrix.
    """
    if not isinstance(model, HMM):
        raise InputError(
            f"expected a kk.HMM, such as a fit's .model, got {format_value(model)}.",
            argument="model",
        )
    validation.validate_keywords(options, InputOptions)
    input_options = cast(InputOptions, options | {"labels": labels})
    x = split_strings(x, model.emissions.characters) if lengths is None else x
    sequences, label_sets = read_sequences(
        x, lengths, model.emissions.n_features, get_parts(model).schema, input_options
    )
    if label_sets is None or not label_sets.names:
        raise InputError("no step has one.", argument="labels")
    names = (*model.states, *(name for name in label_sets.names if name not in model.states))
    problem = get_parts(model).build_problem_from_sequences(sequences, None, input_options)
    true_states = label_sets.to_path(names)
    states = problem.data.drop_absent_steps(decoding.run_viterbi(problem)[0])
    is_unseen = np.zeros(len(true_states), bool)
    if isinstance(emissions := model.emissions, Categorical):
        unknown_code = len(emissions.symbols) + 1
        is_unseen = (
            emissions._alphabet.encode(sequences.feature_table[:, :], lambda _: unknown_code)[:, 0]
            == unknown_code
        )
    is_labelled, n_states = true_states >= 0, model.n_states
    if not is_labelled.any():
        raise InputError("no step has exactly one label.", argument="labels")
    confusion = np.bincount(
        (true_states * n_states + states)[is_labelled], minlength=len(names) * n_states
    )
    is_unseen &= is_labelled
    n_unseen_correct = int((true_states == states)[is_unseen].sum())
    return Evaluation(
        names, confusion.reshape(-1, n_states), int(is_unseen.sum()), n_unseen_correct
    )
