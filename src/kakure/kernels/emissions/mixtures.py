"""Log densities and posteriors of mixtures and zero-inflated families, for one block.

Component m of state k is column k * n_components + m of `components`.
"""

from kakure.core.types import Floats
from kakure.kernels.compiler import inline_kernel, kernel
from kakure.kernels.simd.elementary import exp, log
from kakure.kernels.simd.vector import Vector, maximum, to_vector, view_vectors, where


@inline_kernel
def _exponentiate_components(
    components: Floats, log_weights: Floats, t: int, k: int
) -> tuple[Vector, Vector]:
    """Replace the log densities of state `k` with weight * density / e^shift.

    Return their sum and `shift`.
    """
    component, n_components = view_vectors(components), log_weights.shape[1]
    # The shift is finite, because -inf - -inf is NaN.
    shift, total = to_vector(-1e308), to_vector(0.0)
    for m in range(n_components):
        component[t, k * n_components + m] += log_weights[k, m]
        shift = maximum(component[t, k * n_components + m], shift)
    for m in range(n_components):
        component[t, k * n_components + m] = exp(component[t, k * n_components + m] - shift)
        total += component[t, k * n_components + m]
    return total, shift


@kernel
def compute_mixture_densities(components: Floats, log_weights: Floats, out: Floats) -> None:
    """Compute out[k] = log sum_m weight[k, m] * exp(components[k, m]), overwriting `components`."""
    for t in range(len(components)):
        for k in range(len(log_weights)):
            total, shift = _exponentiate_components(components, log_weights, t, k)
            view_vectors(out)[t, k] = shift + log(total)


@kernel
def compute_component_posteriors(
    components: Floats, log_weights: Floats, gamma: Floats, sums: Floats
) -> None:
    """Overwrite `components` with their posteriors, and add those to `sums` (components, lanes)."""
    n_components = log_weights.shape[1]
    for t in range(len(components)):
        for k in range(len(log_weights)):
            total, _ = _exponentiate_components(components, log_weights, t, k)
            scale = where(total > 0.0, view_vectors(gamma)[t, k] / total, 0.0)
            for column in range(k * n_components, k * n_components + n_components):
                view_vectors(components)[t, column] *= scale
                view_vectors(sums)[column] += view_vectors(components)[t, column]


@kernel
def add_zero_inflation_terms(x: Floats, log_probabilities: Floats, out: Floats) -> None:
    """Add log_probabilities[0, k, d] for zeros and log_probabilities[1, k, d] for nonzeros."""
    for t in range(len(x)):
        for k in range(log_probabilities.shape[1]):
            total = view_vectors(out)[t, k]
            for d in range(x.shape[1]):
                value = view_vectors(x)[t, d]
                nonzero_term = where((value < 0.0) | (value > 0.0), log_probabilities[1, k, d], 0.0)
                total += where(value == 0.0, log_probabilities[0, k, d], nonzero_term)
            view_vectors(out)[t, k] = total
