"""On a real cluster of local worker processes, results are those of one process."""

import json
import os
import signal
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracle import BASIC_FAMILIES, build_random_model, sample_sequences

import kakure as kk

distributed = pytest.importorskip("distributed")
bags = pytest.importorskip("dask.bag")
frames = pytest.importorskip("dask.dataframe")

EMISSIONS = kk.Gaussian([[0, 5], [2, 3]], [[1, 2], [1, 1]])
MODEL = kk.HMM([0.5, 0.5], [[0.9, 0.1], [0.2, 0.8]], EMISSIONS, columns=["a", "b"], by="id")


@pytest.fixture(scope="module")
def client():
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "silence_logs": 50}
    with (
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster,
        distributed.Client(cluster) as client,
    ):
        yield client


def assert_same_fit(fit, local):
    assert_allclose(fit.log_likelihood, local.log_likelihood, rtol=1e-11)
    assert_allclose(fit.model.transitions, local.model.transitions, rtol=1e-11, atol=1e-14)
    for name, values in local.model.emissions.parameters.items():
        assert_allclose(fit.model.emissions.parameters[name], values, rtol=1e-11, atol=1e-14)
    assert (fit.n_steps, fit.n_missing, fit.bic) == (
        local.n_steps,
        local.n_missing,
        pytest.approx(local.bic),
    )


def build_frame(lengths, interleaved):
    x = np.concatenate(sample_sequences(np.random.default_rng(0), MODEL, lengths))
    frame = pd.DataFrame({"id": np.repeat(list("zxywv"), lengths), "a": x[:, 0], "b": x[:, 1]})
    frame.loc[7, "b"] = None
    steps = np.concatenate(list(map(np.arange, lengths)))
    return frame.iloc[steps.argsort(kind="stable")].reset_index(drop=True) if interleaved else frame


@pytest.mark.parametrize("family", BASIC_FAMILIES)
def test_baum_welch_on_a_bag_matches_local_fit(client, family):
    rng = np.random.default_rng(0)
    model = build_random_model(rng, family, 3, stickiness=0.8)
    x = sample_sequences(rng, model, [900, 1, 40, 300, 7])
    options = {"max_iter": 4, "tol": None, "weights": [1, 2, 3, 0.5, 1]}
    fit = kk.baum_welch(model, bags.from_sequence(x, npartitions=3), **options)
    assert_same_fit(fit, kk.baum_welch(model, x, **options))


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("by", ["id", None])
def test_sequences_that_span_partitions_match_local_results(client, by, interleaved):
    local = build_frame([200, 1, 350, 120, 90], interleaved)
    frame = frames.from_pandas(local, npartitions=6)
    assert_same_fit(*(kk.baum_welch(MODEL, x, by=by, max_iter=3, tol=None) for x in (frame, local)))
    for method in (
        MODEL.log_likelihood,
        MODEL.log_likelihoods,
        MODEL.expected_transitions,
        MODEL.posteriors,
        MODEL.filter,
    ):
        assert_allclose(method(frame, by=by), method(local, by=by), rtol=1e-11, atol=1e-14)
    for method in MODEL.viterbi, MODEL.posterior_decode:
        path, expected = method(frame, by=by), method(local, by=by)
        assert_array_equal(path.states, expected.states)
        assert list(map(list, path.split())) == list(map(list, expected.split()))
        assert path.log_probability == pytest.approx(expected.log_probability, rel=1e-11)
    pd.testing.assert_frame_equal(
        MODEL.annotate(frame, by=by).compute().sort_index(),
        MODEL.annotate(local, by=by),
        check_dtype=False,
    )


@pytest.mark.parametrize("scale", [1, 100], ids=["small", "subsampled"])
def test_automatic_fit_matches_local_fit(client, scale):
    local = build_frame(scale * np.array([200, 1, 350, 120, 90]), False)
    fit = kk.fit(frames.from_pandas(local, npartitions=4), 2, by="id")
    assert_same_fit(fit, kk.fit(local, 2, by="id"))
    assert (fit.model.columns, fit.model.by) == (("a", "b"), "id")


def test_selection_finds_every_symbol_of_a_bag(client):
    x = ["aaab" * 300, "bbba" * 300, "aaab" * 300 + "c"]
    fits = kk.select(bags.from_sequence(x, npartitions=3), [1, 2]).fits
    for fit, local in zip(fits, kk.select(list(map(list, x)), [1, 2]).fits, strict=True):
        assert fit.model.emissions.symbols == ("a", "b", "c")
        assert fit.log_likelihood == pytest.approx(local.log_likelihood, rel=1e-11)


def test_datetime_keys_index_keys_and_bags_of_frames_match_local_results(client):
    local = build_frame([200, 1, 350, 120, 90], True)
    days = pd.to_datetime(local["id"].map(ord), unit="D", utc=True)
    for frame in local.assign(id=days), local.set_index("id"):
        remote = frames.from_pandas(frame, npartitions=5, sort=False)
        assert_allclose(MODEL.posteriors(remote), MODEL.posteriors(local), atol=1e-12)
    parts = [group[["b", "a"]] for _, group in local.groupby("id")]
    assert_same_fit(
        kk.fit(bags.from_sequence(parts), 2, columns=["a", "b"]),
        kk.fit(parts, 2, columns=["a", "b"]),
    )


def test_fit_is_unchanged_when_a_worker_is_killed(client, monkeypatch):
    local, update_parameters, calls = (
        build_frame([200, 1, 350, 120, 90], True),
        kk.Gaussian.update_parameters,
        [],
    )
    expected = kk.baum_welch(MODEL, local, max_iter=5, tol=None)

    def kill_worker_and_update(*arguments):
        calls.append(None)
        if len(calls) == 2:
            worker_address = next(address for address, keys in client.has_what().items() if keys)
            os.kill(client.run(os.getpid, workers=[worker_address])[worker_address], signal.SIGKILL)
        return update_parameters(*arguments)

    monkeypatch.setattr(kk.Gaussian, "update_parameters", kill_worker_and_update)
    fit = kk.baum_welch(MODEL, frames.from_pandas(local, npartitions=4), max_iter=5, tol=None)
    assert_same_fit(fit, expected)


def test_error_reports_location_in_the_complete_input(client):
    local = build_frame([200, 1, 350, 120, 90], True)
    local.loc[500, "a"] = np.inf
    with pytest.raises(kk.InputError, match=r'row 500 \(id "."\), column "a": inf'):
        MODEL.log_likelihood(frames.from_pandas(local, npartitions=4))
    x = [np.zeros((3, 2))] * 5 + [np.array([[0, 0], [np.inf, 0]])]
    with pytest.raises(kk.InputError, match="sequence 5, position 1"):
        kk.baum_welch(MODEL, bags.from_sequence(x, npartitions=3))
    with pytest.raises(kk.InputError, match="does not run on Dask"):
        MODEL.explain(bags.from_sequence(x))


@pytest.mark.parametrize("files", ["a.csv --by id", "a.csv b.csv --by id", "a.csv b.csv", "x.fa"])
def test_fit_command_on_a_scheduler_matches_local_fit(client, run_cli, files):
    local = build_frame([200, 1, 350, 120, 90], True)
    local[:400].to_csv("a.csv", index=False)
    local[400:].to_csv("b.csv", index=False)
    Path("x.fa").write_text(">one\n" + "AATN" * 50 + "GCCG" * 50 + "\n>two\n" + "GGCA" * 40)
    command = f"fit {files} --states 2 --json" + " -c a -c b" * (files != "x.fa")
    expected = json.loads(run_cli(f"{command} -o expected.json"))
    fit = json.loads(run_cli(f"{command} --scheduler {client.scheduler.address} -o m.json"))
    assert fit["log_likelihood"] == pytest.approx(expected["log_likelihood"], rel=1e-11)
    assert (fit["n_sequences"], kk.load("m.json").by) == (
        expected["n_sequences"],
        kk.load("expected.json").by,
    )


def test_composite_key_distinguishes_sequences(client):
    lengths = [200, 1, 350, 120, 90]
    single_key = build_frame(lengths, interleaved=True)
    composite_key = single_key.assign(id=single_key["id"] < "y", day=single_key["id"].map(ord) % 3)
    frame, by = frames.from_pandas(composite_key, npartitions=4), ["id", "day"]
    assert_allclose(MODEL.log_likelihoods(frame, by=by), MODEL.log_likelihoods(single_key))
    fit = kk.fit(frame, 2, by=by)
    assert (fit.model.columns, fit.model.by, fit.n_sequences) == (("a", "b"), "id & day", 5)


@pytest.mark.parametrize("lags", [0, 1])
def test_time_gaps_and_missing_lags_agree_with_one_process(client, lags):
    rng = np.random.default_rng(0)
    times = np.r_[np.delete(np.arange(200), rng.choice(200, 30)), 10**9 + np.arange(50)]
    times = np.r_[times, 2 * np.arange(40)]  # On its own, this sequence would suggest a step of 2.
    x = rng.normal(4 * (np.arange(len(times)) // 20 % 2))
    frame = pd.DataFrame({"id": ["a"] * (len(times) - 40) + ["b"] * 40, "t": times, "x": x})
    remote, options = frames.from_pandas(frame, npartitions=3), {"by": "id", "time": "t"}
    fit, local = (kk.fit(data, 2, lags=lags, **options) for data in (remote, frame))
    assert (fit.model.time_step, fit.n_steps, fit.n_missing) == (1, local.n_steps, local.n_missing)
    assert fit.log_likelihood == pytest.approx(local.log_likelihood, abs=1e-3)
    model = kk.HMM(local.model.start, local.model.transitions, local.model.emissions)
    assert model.posteriors(remote, **options) == pytest.approx(local.model.posteriors(frame))
    refit = kk.baum_welch(model, remote, max_iter=1, **options)
    assert refit.model.log_likelihood(frame) == pytest.approx(local.log_likelihood, abs=1e-3)
