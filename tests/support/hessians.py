"""Compare reported covariances with finite differences of the objective."""

import numpy as np
import pytest
from scipy import sparse

import kakure as kk


def displace_model(intervals, direction):
    """Return the model displaced by `direction`, in units of standard errors."""
    model = intervals.model
    new = {name: e.value + e.root @ direction for name, e in intervals.items()}
    emissions = model.emissions.with_parameters(
        **{n: new[n] for n in model.emissions.parameters if n in new}
    )
    transitions = new.get("transitions", model.transitions)
    if sparse.issparse(model.transitions):
        transitions = sparse.coo_array(
            (transitions, model.transitions.tocoo().coords), model.transitions.shape
        )
    if exported := model.transition_model:
        coefficients = {name: new[f"transition_{name}"] for name in exported.parameters}
        transitions = type(exported)(transitions, **coefficients, **exported.design.arguments)
    return kk.HMM(new["start"], transitions, emissions, model.states, new.get("end"))


def assert_covariance_inverts_hessian(fit, compute_objective, n_on_boundary=0):
    """Assert that a step of z standard errors in any direction lowers the objective by z² / 2."""
    intervals, z = fit.intervals(), 0.01
    n = intervals["start"].root.shape[-1]
    assert n == fit.n_parameters - n_on_boundary
    for direction in np.random.default_rng(0).normal(size=(4, n)):
        direction *= z / np.linalg.norm(direction)
        below, maximum, above = (
            compute_objective(displace_model(intervals, s * direction)) for s in (-1, 0, 1)
        )
        assert 2 * maximum - below - above == pytest.approx(z * z, rel=1e-3)
    for estimate in intervals.values():
        is_estimated = estimate.status == "estimated"
        assert ((estimate.low < estimate.value) & (estimate.value < estimate.high))[
            is_estimated
        ].all()
        assert np.isnan(estimate.error[~is_estimated]).all()
