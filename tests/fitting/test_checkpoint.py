"""A fit that was killed resumes from its checkpoint to an identical result."""

import hashlib
import io
import pickle
import sqlite3
import subprocess
import sys
from contextlib import closing

import numpy as np
import pytest
from example_models import COVARIATES, LOGIT, REGRESSIONS, START
from family_examples import FAMILY_EXAMPLES, build_sticky_model
from numpy.testing import assert_array_equal

import kakure as kk
from kakure.inference import smoothing

DATA_EXPRESSION = (
    "kk.HMM([1, 0], [[0.9, 0.1], [0.2, 0.8]], kk.Gaussian([0, 2], [1, 2])).sample(70_000)[0]"
)
KILLED_FIT_SCRIPT = """
import os, kakure as kk
from kakure.fitting.checkpoint import Checkpoint
get_or_compute, calls = Checkpoint.get_or_compute, []
def exit_after_five_calls(*arguments):
    calls.append(None)
    return os._exit(9) if len(calls) > 5 else get_or_compute(*arguments)
Checkpoint.get_or_compute = exit_after_five_calls
kk.fit({data}, 2, checkpoint={path!r})
"""


@pytest.fixture
def e_step_sizes(monkeypatch):
    """Record the number of steps in each E-step that is computed."""
    sizes, compute_statistics = [], smoothing.compute_expected_statistics
    monkeypatch.setattr(
        smoothing,
        "compute_expected_statistics",
        lambda p, *a: sizes.append(p.data.n_steps) or compute_statistics(p, *a),
    )
    return sizes


def test_search_resumes_after_process_is_killed(tmp_path, e_step_sizes):
    path, x = str(tmp_path / "fit.db"), eval(DATA_EXPRESSION)
    assert (
        subprocess.run(
            [sys.executable, "-c", KILLED_FIT_SCRIPT.format(data=DATA_EXPRESSION, path=path)]
        ).returncode
        == 9
    )
    kk.fit(x, 2, checkpoint=tmp_path / "other.db")
    n_passes, uninterrupted = e_step_sizes.count(len(x)), kk.fit(x, 2)
    resumed = kk.fit(x, 2, checkpoint=path)
    assert e_step_sizes.count(len(x)) == 2 * n_passes - 5
    assert_array_equal(resumed.history, uninterrupted.history)
    assert_array_equal(resumed.model.transitions, uninterrupted.model.transitions)


@pytest.mark.parametrize("name", FAMILY_EXAMPLES)
def test_checkpoint_restores_statistics_of_every_family(name, tmp_path, e_step_sizes):
    model = build_sticky_model(FAMILY_EXAMPLES[name])
    x, options = model.sample(200)[0], {"tol": None, "checkpoint": tmp_path / "fit.db"}
    kk.baum_welch(model, x, max_iter=3, **options)
    resumed = kk.baum_welch(model, x, max_iter=5, **options)
    assert len(e_step_sizes) == 5
    assert_array_equal(resumed.history, kk.baum_welch(model, x, max_iter=5, tol=None).history)


def test_checkpoint_is_not_reused_for_other_data(fraction_model, tmp_path):
    for x in [0, 1, 1], [0, 1, 0]:
        fit = kk.baum_welch(fraction_model, x, max_iter=2, checkpoint=tmp_path / "fit.db")
        assert_array_equal(fit.history, kk.baum_welch(fraction_model, x, max_iter=2).history)


def test_checkpoint_rejects_foreign_file_and_leaves_it_unchanged(fraction_model, tmp_path):
    (path := tmp_path / "notes.txt").write_text(text := "my notes, which are long enough " * 30)
    with pytest.raises(kk.InputError, match="checkpoint: cannot use"):
        kk.baum_welch(fraction_model, [0, 1], checkpoint=path)
    assert path.read_text() == text


def add_checksum(key, archive):
    return hashlib.sha256(key + archive).digest() + archive


def replace_array(key, record, name, value):
    arrays, buffer = dict(np.load(io.BytesIO(record[32:]))), io.BytesIO()
    assert name in arrays
    np.savez(buffer, **arrays | {name: value})
    return add_checksum(key, buffer.getvalue())


RECORD_EDITS = {
    "pickle": lambda key, record: add_checksum(key, pickle.dumps(np.ones(3))),
    "flipped bit": lambda key, record: record[:-1] + bytes([record[-1] ^ 1]),
    "empty": lambda key, record: b"",
    "integer": lambda key, record: 7,
    "newer format": lambda key, record: replace_array(key, record, ".format_version", 99),
    "wrong shape": lambda key, record: replace_array(key, record, ".counts", np.ones(2)),
    "unknown class": lambda key, record: replace_array(key, record, ".emissions@type", "Other"),
    "object array": lambda key, record: replace_array(key, record, ".counts", np.array([None])),
}


@pytest.mark.parametrize("edit", RECORD_EDITS)
def test_unreadable_record_is_recomputed_and_replaced(edit, fraction_model, tmp_path, e_step_sizes):
    path, x = tmp_path / "fit.db", [0, 0, 1, 1, 1, 0]
    expected = kk.baum_welch(fraction_model, x, max_iter=3, tol=None, checkpoint=path).history
    with closing(sqlite3.connect(path, isolation_level=None)) as connection:
        for key, record in connection.execute("select key, result from passes").fetchall():
            edited = RECORD_EDITS[edit](key, record)
            connection.execute("update passes set result = ? where key = ?", [edited, key])
    for _ in range(2):
        resumed = kk.baum_welch(fraction_model, x, max_iter=3, tol=None, checkpoint=path)
        assert_array_equal(resumed.history, expected)
        assert len(e_step_sizes) == 6


def test_checkpoint_restores_transition_and_missing_lag_statistics(tmp_path, e_step_sizes):
    model = kk.HMM(START, LOGIT, REGRESSIONS["lags"])
    options = dict.fromkeys(["covariates", "transition_covariates"], COVARIATES)
    x = model.sample(len(COVARIATES), **options)[0]
    x[10::50] = np.nan
    options |= {"max_iter": 3, "tol": None, "checkpoint": tmp_path / "fit.db"}
    expected, n_passes = kk.baum_welch(model, x, **options).history, len(e_step_sizes)
    assert_array_equal(kk.baum_welch(model, x, **options).history, expected)
    assert len(e_step_sizes) == n_passes
