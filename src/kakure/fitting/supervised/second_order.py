"""Second-order transitions from labels, with Witten-Bell smoothing.

The counts after each pair of states get pseudocounts in proportion to the first-order
probabilities. Without covariates, normalizing the sums gives the estimate. With covariates, the
same pseudocounts apply at the origin of a logit, which EM then fits along the labelled path.

Tables are (previous, current, next). The last previous state is the start, and the last next state
is the end.
"""

from dataclasses import replace

import numpy as np

from kakure.core.types import Floats
from kakure.fitting.constraints import build_free_masks
from kakure.fitting.objective import Objective
from kakure.transitions import Chain, ChainConstraints, Logit
from kakure.transitions.expansions import SecondOrderExpansion

_BACKOFF_WEIGHT = 4.0  # First-order pseudocounts per distinct successor of a pair of states.


class SecondOrderEstimate:
    """The smoothed second-order `chain` for trigram counts, given a constant first-order chain."""

    def __init__(self, trigram_counts: Floats, first_order: Chain, is_smoothed: bool) -> None:
        n = first_order.n_states
        counts = trigram_counts[:, :n].copy()
        counts[:, :, -1] *= first_order.has_end
        n_successors = np.count_nonzero(counts, axis=2)[:, :, None]
        weights = np.where(n_successors > 0, _BACKOFF_WEIGHT * n_successors * is_smoothed, 1)
        backoff_counts = weights * first_order.to_dense(first_order.probabilities)[:n]
        rows = counts + backoff_counts
        rows /= rows.sum(axis=2, keepdims=True)
        self._pseudocounts = backoff_counts * is_smoothed
        self.chain = _build_chain(first_order.start, rows, first_order.has_end)
        # The first-order parameter count covers the matrix after the start.
        self.n_added_parameters = int(np.count_nonzero(rows[:n]) - n * n)

    def build_logit_objective(self, first_order: Objective) -> tuple[Objective, Chain]:
        """Return the second-order form of an objective with covariates, and an initial chain."""
        (template, emissions), constraints = (
            first_order.template,
            first_order.transition_constraints,
        )
        assert template.model.design is not None
        at_origin = self.chain.to_matrix(self.chain.probabilities)
        model = Logit.from_design(at_origin, template.model.design)
        expanded = expand_template(template).with_model(model)
        free_edges, free_coefficients, _ = build_free_masks((), expanded, emissions)
        start_counts = np.zeros(template.n_states)
        if constraints.pseudocounts is not None:
            start_counts = template.to_dense(constraints.pseudocounts)[-1, :-1]
        edge_counts = _build_chain(start_counts, self._pseudocounts, template.has_end).probabilities
        expanded_constraints = ChainConstraints(
            free_edges, edge_counts * free_edges, free_coefficients=free_coefficients
        )
        n_parameters = first_order.n_parameters - constraints.count_parameters(template)
        objective = replace(
            first_order,
            transition_constraints=expanded_constraints,
            template=(expanded, emissions),
            n_parameters=n_parameters + expanded_constraints.count_parameters(expanded),
        )
        return objective, self.chain.with_model(model)


def expand_template(template: Chain) -> Chain:
    """Return a constant second-order chain with the structural zeros of a first-order one."""
    n, table = template.n_states, template.to_dense(template.probabilities)
    rows = np.broadcast_to(table[:n], (n + 1, n, n + 1))
    return _build_chain(table[n, :n], rows, template.has_end)


def _build_chain(start: Floats, rows: Floats, has_end: bool) -> Chain:
    end = rows[:, :, -1] if has_end else None
    return Chain.from_arrays(SecondOrderExpansion(len(start)), start, rows[:, :, :-1], end)
