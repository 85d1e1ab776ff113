"""Classification of complete sequences."""

import copy
from itertools import pairwise
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.metrics import accuracy_score
from sklearn.utils import Tags
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted
lazy import pandas as pd

from kakure.core import validation
from kakure.core.errors import InputError, format_value
from kakure.core.logarithms import compute_log, logsumexp
from kakure.core.types import Array, Floats, Observations
from kakure.data.sequences import Sequences
from kakure.data.time_order import get_index_times
from kakure.estimators.arguments import (
    FeatureNames,
    attach_time_index,
    get_feature_names,
    select_features,
    to_sample_array,
)
from kakure.estimators.attributes import validate_shape
from kakure.estimators.base import Estimator
from kakure.model.hmm import Lengths


class HMMClassifier(ClassifierMixin, BaseEstimator):  # type: ignore[misc]
    """A sequence classifier that fits one HMM per class and applies Bayes' rule.

    In every method, `X` is a list of sequences, an array with one sequence per row, or
    concatenated sequences with their `lengths`. `y` has shape (n_sequences,).

    Parameters
    ----------
    estimator : Estimator
        The estimator to copy for each class.
    class_prior : array_like of shape (n_classes,), optional
        The probabilities of the classes, in sorted order. By default, their frequencies in `y`.
    """

    def __init__(self, estimator: Estimator, class_prior: ArrayLike | None = None) -> None:
        self.estimator, self.class_prior = estimator, class_prior

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def fit(self, X: Observations, y: ArrayLike, lengths: Lengths = None) -> Self:
        """Fit one model to the sequences of each class, and store them in `estimators_`."""
        if not isinstance(self.estimator, Estimator):
            raise InputError(
                f"expected one such as GaussianHMM(3), got {format_value(self.estimator)}.",
                argument="estimator",
            )
        names = _get_feature_names(X, lengths)
        data, labels = _read_sequences(X, lengths, names), np.asarray(y)
        if labels.shape != (data.n_sequences,):
            expected = f"a class for each of {data.n_sequences:,} sequences"
            raise InputError(f"expected {expected}, got shape {labels.shape}.", argument="y")
        check_classification_targets(labels)
        classes, codes, counts = np.unique(labels, return_inverse=True, return_counts=True)
        prior = counts / counts.sum() if self.class_prior is None else self.class_prior
        class_prior = validation.validate_distributions(
            "class_prior", validate_shape("class_prior", prior, counts.shape)
        )
        # Unlike `clone`, a copy keeps an assigned monitor.
        template = copy.deepcopy(self.estimator)
        if template.n_features is None:  # Every class needs the symbols of all classes.
            template.n_features = template._infer_n_features(data)
        items = _split_sequences(X, lengths, data, names)
        class_data = (
            _concatenate_sequences([items[i] for i in np.flatnonzero(codes == k)])
            for k in range(len(classes))
        )
        self.estimators_ = [
            copy.deepcopy(template).fit(x, lengths=class_lengths) for x, class_lengths in class_data
        ]
        self.classes_, self.class_prior_ = classes, class_prior
        self.__dict__.pop("feature_names_in_", None)
        if names:
            self.feature_names_in_ = np.array(names, object)
            for estimator in self.estimators_:
                estimator.feature_names_in_ = self.feature_names_in_
        return self

    def predict_log_proba(self, X: Observations, lengths: Lengths = None) -> Floats:
        """Return log P(class | sequence), of shape (n_sequences, n_classes)."""
        check_is_fitted(self)
        names = vars(self).get("feature_names_in_")
        x, sequence_lengths = _concatenate_sequences(
            _split_sequences(X, lengths, _read_sequences(X, lengths, names), names)
        )
        scores = [
            estimator._run_query(estimator.model_.log_likelihoods, x, sequence_lengths)
            for estimator in self.estimators_
        ]
        log_joint = np.column_stack(scores) + compute_log(self.class_prior_)
        if (is_impossible := np.isneginf(log_joint).all(axis=1)).any():
            raise InputError(
                f"sequence {is_impossible.argmax()} is impossible in every class.",
                argument="X",
                hint="Priors above 1 keep probabilities from becoming 0.",
            )
        return np.asarray(log_joint - logsumexp(log_joint, axis=1)[:, None])

    def predict_proba(self, X: Observations, lengths: Lengths = None) -> Floats:
        """Return P(class | sequence), of shape (n_sequences, n_classes)."""
        return np.exp(self.predict_log_proba(X, lengths))

    def predict(self, X: Observations, lengths: Lengths = None) -> Array:
        """Return the most probable class of each sequence, of shape (n_sequences,)."""
        class_indices = self.predict_log_proba(X, lengths).argmax(axis=1)
        return np.asarray(self.classes_[class_indices])

    def score(
        self,
        X: Observations,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        lengths: Lengths = None,
    ) -> float:
        """Return the fraction of sequences that are classified correctly."""
        return float(accuracy_score(y, self.predict(X, lengths), sample_weight=sample_weight))


def _get_feature_names(x: Observations, lengths: Lengths) -> list[str] | None:
    """Return the feature names. A frame without `lengths` has none: its columns are steps."""
    if lengths is not None:
        return get_feature_names(x)
    return get_feature_names(x[0]) if isinstance(x, list | tuple) and x else None


def _read_sequences(x: Any, lengths: Lengths, names: FeatureNames) -> Sequences:
    if lengths is not None:
        return Sequences.from_observations(select_features(x, names), lengths, None)
    items = x if isinstance(x, list | tuple) else to_sample_array(x)
    return Sequences.from_observations([select_features(item, names) for item in items], None, None)


def _split_sequences(x: Any, lengths: Lengths, data: Sequences, names: FeatureNames) -> list[Any]:
    """Return each sequence of `data`, with the time index that it has in `x`, if any."""
    arrays = np.split(data.values, data.offsets[1:-1])
    if get_index_times(x) is None or (lengths is None and not isinstance(x, list | tuple)):
        return arrays
    bounds = pairwise(data.offsets.tolist())
    items = x if lengths is None else [x.iloc[start:stop] for start, stop in bounds]
    return [
        attach_time_index(array, item, names) for array, item in zip(arrays, items, strict=True)
    ]


def _concatenate_sequences(items: list[Any]) -> tuple[Any, list[int]]:
    lengths = list(map(len, items))
    if isinstance(items[0], np.ndarray):
        return np.concatenate(items), lengths
    return pd.concat(items), lengths
