"""The operations of `Statistics`, for every family."""

import io
import pickle

import numpy as np
import pytest
from family_examples import FAMILY_EXAMPLES
from numpy.testing import assert_allclose, assert_array_equal

import kakure as kk
from kakure.data.sequences import Sequences
from kakure.emissions import EmissionConstraints
from kakure.emissions.numeric import Moments
from kakure.parameters.statistics import Statistics, WeightedSums

POISSON_REGRESSION = kk.GeneralizedLinear(kk.Poisson([2, 6]), [[0.3], [-0.2]])
EXAMPLES = {
    **FAMILY_EXAMPLES,
    "nested regression": kk.Independent(
        [kk.Gaussian([0, 2], [1, 1]), kk.ZeroInflated([0.2, 0.4], POISSON_REGRESSION)]
    ),
}


def accumulate_sample(emissions, weight=1.0):
    """Return the statistics of a seeded sample with its weights times `weight`, and constraints."""
    rng = np.random.default_rng(0)
    samples = emissions.sample(rng.integers(emissions.n_states, size=200), rng)
    values = emissions.encode(samples.reshape(200, -1))
    encoded = np.hstack([rng.normal(size=(200, emissions.n_inputs)), values])
    gamma = weight * rng.random((200, emissions.n_states))
    statistics = emissions.accumulate_step_statistics(None, encoded, gamma)
    return statistics, EmissionConstraints(Sequences(encoded, np.array([0, 200])))


def assert_arrays_close(actual, expected):
    assert actual.keys() == expected.keys()
    for path, array in expected.items():
        if array.dtype.kind != "f":
            assert_array_equal(actual[path], array)
        elif not path.endswith("difference_sums"):  # Only the ratio of its rows is used.
            assert_allclose(actual[path], array, rtol=1e-9, atol=1e-9, err_msg=path)


@pytest.mark.parametrize("name", EXAMPLES)
def test_statistics_round_trip_through_npz_without_pickle(name):
    emissions = EXAMPLES[name]
    statistics, constraints = accumulate_sample(emissions)
    np.savez(file := io.BytesIO(), allow_pickle=False, **statistics.to_arrays())
    restored = Statistics.from_arrays(np.load(io.BytesIO(file.getvalue())))
    assert type(restored) is type(statistics)
    actual = emissions.update_parameters(restored, constraints).parameters
    for key, expected in emissions.update_parameters(statistics, constraints).parameters.items():
        assert_array_equal(actual[key], expected)


@pytest.mark.parametrize("name", EXAMPLES)
def test_scale_by_equals_accumulating_with_scaled_weights(name):
    statistics, _ = accumulate_sample(EXAMPLES[name])
    before = pickle.dumps(statistics)
    scaled = statistics.scale_by(0.25)
    assert_arrays_close(scaled.to_arrays(), accumulate_sample(EXAMPLES[name], 0.25)[0].to_arrays())
    scaled += accumulate_sample(EXAMPLES[name], 3.0)[0]
    assert pickle.dumps(statistics) == before


@pytest.mark.parametrize(
    ("name", "is_sufficient", "may_overshoot"),
    [
        ("gaussian", True, False),
        ("gamma", True, False),
        ("student-t", False, False),
        ("negative-binomial, large counts", False, False),
        ("laplace", False, False),
        ("nested regression", False, True),
    ],
)
def test_flags_follow_nested_statistics(name, is_sufficient, may_overshoot):
    statistics, _ = accumulate_sample(EXAMPLES[name])
    assert (statistics.is_sufficient, statistics.may_overshoot) == (is_sufficient, may_overshoot)


def test_step_size_shortens_only_a_nested_newton_step():
    emissions = EXAMPLES["nested regression"]
    statistics, constraints = accumulate_sample(emissions)
    initial = emissions.parameters["1.slopes"]
    short = emissions.update_parameters(statistics, constraints, 0.25).parameters
    full = emissions.update_parameters(statistics, constraints).parameters
    assert_allclose(short["1.slopes"] - initial, (full["1.slopes"] - initial) / 4)
    assert_array_equal(short["0.means"], full["0.means"])


def test_from_arrays_rejects_missing_entries_and_other_classes():
    arrays = WeightedSums(np.ones(2)).to_arrays()
    with pytest.raises(ValueError, match="expected Moments, got WeightedSums"):
        Moments.from_arrays(arrays)
    with pytest.raises(ValueError, match="no entry or class"):
        Statistics.from_arrays(arrays | {"@type": np.array("os.system")})
    with pytest.raises(ValueError, match="no entry or class"):
        Statistics.from_arrays({"@type": arrays["@type"]})
