"""Conformance of every module in `kakure.emissions.families`, with no list to edit.

A family that has no entry in `FAMILY_EXAMPLES` is tested with its `create_example()`.
"""

import inspect
import sys

import numpy as np
import pytest
from family_examples import FAMILY_EXAMPLES, Geometric, Laplace, build_sticky_model
from numpy.testing import assert_allclose

import kakure as kk
from kakure.emissions import FAMILIES, Emissions, families

WEIBULL_MODULE = """
import numpy as np

from kakure.emissions.custom import Family
from kakure.emissions.numeric import Support
from kakure.parameters.domains import POSITIVE


class CubicWeibull(Family):
    family = "cubic-weibull"
    domains = frozendict({"scales": POSITIVE})
    support = Support.above_zero(family)

    def log_density(self, x):
        z = x[:, None] / self.scales
        return (np.log(3 * z**2 / self.scales) - z**3).sum(axis=2)

    def estimate(self, x, weights):
        return {"scales": np.cbrt(weights.T @ x**3 / weights.sum(axis=0)[:, None])}

    def sample(self, states, rng):
        return self.scales[states] * rng.weibull(3, self.scales[states].shape)
"""


def find_family_classes():
    """Return the families that the modules define. A test's class may shadow one in `FAMILIES`."""
    return [
        member
        for module in families.import_modules()
        for member in vars(module).values()
        if inspect.isclass(member)
        and issubclass(member, Emissions)
        and member.__module__ == module.__name__
        and not inspect.isabstract(member)
    ]


EXAMPLE_CLASSES = set(map(type, FAMILY_EXAMPLES.values()))
# The last four test `create_example` itself, with one class for each kind of domain.
DERIVED_CLASSES = [cls for cls in find_family_classes() if cls not in EXAMPLE_CLASSES]
DERIVED_CLASSES += [Laplace, Geometric, kk.Bernoulli, kk.VonMises]


def assert_densities_match_samples(emissions):
    """Integrate each state's density between quantiles of its samples, if it has one feature."""
    rng = np.random.default_rng(0)
    for state in range(emissions.n_states if emissions.n_features == 1 else 0):
        samples = emissions.sample(np.full(40_000, state), rng).ravel()
        low, high = np.quantile(samples, [0.1, 0.9], method="inverted_cdf")
        is_integer = emissions.support.is_integer
        points = np.arange(low, high + 1) if is_integer else np.linspace(low, high, 2001)
        log_densities = emissions.compute_step_log_densities(emissions.encode(points[:, None]))
        densities = np.exp(log_densities[:, state])
        mass = densities.sum() if is_integer else np.trapezoid(densities, points)
        assert mass == pytest.approx(np.mean((samples >= low) & (samples <= high)), abs=0.01)


def assert_family_conforms(family_class, run_cli, tmp_path):
    emissions, name = family_class.create_example(), family_class.family
    kk.check_family(emissions)
    assert_densities_match_samples(emissions)
    model = build_sticky_model(emissions)
    x = model.sample(1000)[0].reshape(1000, -1)
    fit = kk.fit(x, 2, name)
    assert type(fit.model.emissions) is family_class
    assert fit.log_likelihood > model.log_likelihood(x)
    header = ",".join(f"y{feature}" for feature in range(x.shape[1]))
    np.savetxt(tmp_path / "x.csv", x, "%.17g", ",", header=header, comments="")
    run_cli(f"fit x.csv -n 2 --family {name} -o model.json")
    assert_allclose(kk.load(tmp_path / "model.json").log_likelihood(x), fit.log_likelihood)


@pytest.mark.parametrize("family_class", DERIVED_CLASSES, ids=lambda cls: cls.family)
def test_family_conforms_with_derived_example(family_class, run_cli, tmp_path, monkeypatch):
    monkeypatch.setitem(FAMILIES, family_class.family, family_class)
    assert_family_conforms(family_class, run_cli, tmp_path)


def test_new_module_is_discovered_and_conforms(run_cli, tmp_path, monkeypatch):
    (tmp_path / "cubic_weibull.py").write_text(WEIBULL_MODULE)
    monkeypatch.setattr(families, "__path__", [*families.__path__, str(tmp_path)])
    try:
        (family_class,) = [cls for cls in find_family_classes() if cls.family == "cubic-weibull"]
        assert "zero-inflated-cubic-weibull" in kk.family_names(combined=True)
        assert_family_conforms(family_class, run_cli, tmp_path)
    finally:
        FAMILIES.pop("cubic-weibull", None)
        sys.modules.pop(f"{families.__name__}.cubic_weibull", None)
        vars(families).pop("cubic_weibull", None)
