"""Multinomial logistic regression on sparse binary features, given as feature indices."""

import numpy as np

from kakure.core.types import Floats, Integers
from kakure.kernels.compiler import inline_kernel, kernel


@inline_kernel
def _compute_probabilities(features: Integers, weights: Floats, out: Floats) -> None:
    n_classes = len(out)
    for k in range(n_classes):
        out[k] = 0.0
    for feature in features:
        for k in range(n_classes):
            out[k] += weights[feature, k]
    max_logit, total = -np.inf, 0.0
    for k in range(n_classes):
        max_logit = max(max_logit, out[k])
    for k in range(n_classes):
        out[k] = np.exp(out[k] - max_logit)
        total += out[k]
    for k in range(n_classes):
        out[k] /= total


@kernel
def predict_probabilities(features: Integers, weights: Floats, out: Floats) -> None:
    """Write the class probabilities of each example to `out` (examples, classes)."""
    for i in range(len(out)):
        _compute_probabilities(features[i], weights, out[i])


@kernel
def run_adagrad_epoch(
    order: Integers, features: Integers, targets: Floats, learning_rate: float, weight_decay: float,
    weights: Floats, squared_gradients: Floats, residuals: Floats,
) -> None:  # fmt: skip
    """Update `weights` by AdaGrad, visiting the examples in `order`. Feature index 0 is padding.

    `targets` has shape (examples, classes), and a row's sum is the example's weight. `weights` and
    the running sums `squared_gradients` have shape (features, classes).
    """
    n_classes = targets.shape[1]
    for i in order:
        _compute_probabilities(features[i], weights, residuals)
        example_weight = 0.0
        for k in range(n_classes):
            example_weight += targets[i, k]
        for k in range(n_classes):
            residuals[k] = example_weight * residuals[k] - targets[i, k]
        for feature in features[i]:
            for k in range(n_classes if feature else 0):
                gradient = residuals[k] + weight_decay * weights[feature, k]
                squared_gradients[feature, k] += gradient * gradient
                weights[feature, k] -= (
                    learning_rate * gradient / np.sqrt(squared_gradients[feature, k])
                )
