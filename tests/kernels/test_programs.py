"""Kernel calls as data, and the programs that run them without the GIL."""

import numpy as np
import pytest
from cpu_layouts import LAYOUT_CONFIGS
from numpy.testing import assert_allclose, assert_array_equal

import kakure as kk
from kakure.kernels.recursions.tables import take_values
from kakure.kernels.runtime.program import IMMEDIATE, CallRecorder
from kakure.kernels.simd.blocks import CURSOR_FIELDS, add_values, gather_block
from kakure.kernels.simd.vector import LANE_COUNT
from kakure.parameters.domains import REAL


@pytest.mark.parametrize("shape", [(5,), (2, 3), (2, 3, 4)])
def test_call_reads_the_data_and_shape_of_an_array(shape):
    values, indices = np.arange(100.0) / 2, np.arange(np.prod(shape)).reshape(shape) * 3
    IMMEDIATE.add_call(take_values, values, indices, out := np.zeros(shape))
    assert_array_equal(out, indices / 2)


def test_call_rejects_an_array_that_is_not_contiguous():
    with pytest.raises(AssertionError):
        IMMEDIATE.add_call(add_values, np.zeros(4), np.zeros(8)[::2])


def test_recorded_calls_run_again_on_current_values():
    recorder, total, addend, condition = CallRecorder(), np.zeros(2), np.ones(2), np.zeros(1)
    recorder.add_call(add_values, total, addend)
    recorder.add_callback(np.negative, total, total, condition=condition)
    recorder.replay_calls()
    addend[0], condition[0] = 5, 1
    recorder.replay_calls()
    assert total.tolist() == [-6, -2]


@pytest.mark.parametrize("n_columns", [1, 3, 9])
def test_gather_converts_integers_of_any_size_exactly(n_columns):
    magnitudes = [0, 1, -1, 2**31, -(2**31) - 1, 2**32 + 5, 2**53 + 2, -(2**63), 2**63 - 1]
    values = np.resize(np.array(magnitudes), (LANE_COUNT, n_columns))
    cursor, out = np.zeros(len(CURSOR_FIELDS), np.int64), np.empty((1, n_columns, LANE_COUNT))
    cursor[:5] = 0, 1, LANE_COUNT, 1, LANE_COUNT
    IMMEDIATE.add_call(gather_block, values, cursor, 0, out)
    assert_array_equal(out[0].T, values.astype(np.float64))


class FailingNormal(kk.Family):
    """A unit normal whose density raises `error` at an observation above 100."""

    domains, error = frozendict(means=REAL), None

    def log_density(self, x):
        if (x > 100).any():
            raise self.error
        return -0.5 * (x - self.means.T) ** 2 - 0.5 * np.log(2 * np.pi)

    def estimate(self, x, weights):
        return {"means": weights.T @ x / weights.sum(axis=0)[:, None]}


@pytest.mark.parametrize("error", [ZeroDivisionError("in a callback"), KeyboardInterrupt()])
@pytest.mark.parametrize("step", [0, 1000, 3999])
def test_exception_in_a_callback_reaches_the_caller(error, step, select_cpu_backend, monkeypatch):
    select_cpu_backend(LAYOUT_CONFIGS["time-parallel"])
    monkeypatch.setattr(FailingNormal, "error", error)
    chain, x = ([0.5, 0.5], [[0.9, 0.1], [0.2, 0.8]]), np.random.default_rng(0).normal(size=4000)
    model = kk.HMM(*chain, FailingNormal(means=[0, 1]))
    with pytest.raises(type(error)):
        model.posteriors(np.where(np.arange(4000) == step, 200, x))
    assert_allclose(model.posteriors(x), kk.HMM(*chain, kk.Gaussian([0, 1], [1, 1])).posteriors(x))
