"""Every file that a release wrote opens with the results that the release recorded."""

import gzip
import json
import pickle
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from pickle_cases import assert_results_match, compute_results

import kakure as kk
from kakure import io

RELEASES = sorted((Path(__file__).parents[1] / "fixtures" / "released").iterdir())
PICKLES = "model", "fit", "stream", "estimator"


def load_json(path):
    return json.loads(path.read_text(encoding="utf-8"))


def list_cases(kind):
    return [
        pytest.param(release, name, expected, id=f"{release.name}-{name}")
        for release in RELEASES
        for name, expected in load_json(release / "expected.json")[kind].items()
    ]


def convert_observations(x):
    """Return JSON observations as a frame, a list of symbols or an array."""
    return x if isinstance(x, dict) or isinstance(x[0], str) else np.array(x)


@pytest.mark.parametrize(("release", "name", "expected"), list_cases("models"))
def test_model_file_gives_recorded_results_also_after_saving(release, name, expected, tmp_path):
    model, x = kk.load(release / f"{name}.json"), convert_observations(expected["x"])
    model.save(tmp_path / "model.json")
    for loaded in model, kk.load(tmp_path / "model.json"):
        assert loaded.log_likelihood(x) == pytest.approx(expected["log_likelihood"], rel=1e-12)
        assert loaded.viterbi(x).states.tolist() == expected["path"]


@pytest.mark.parametrize(("release", "name", "expected"), list_cases("streams"))
def test_stream_file_resumes_with_recorded_results(release, name, expected):
    stream = kk.load(release / f"{name}.json").resume(release / f"{name}.stream.json")
    assert_allclose(stream.update(expected["next"]), expected["belief"], rtol=1e-10)
    assert stream.log_likelihood == pytest.approx(expected["log_likelihood"], rel=1e-12)


@pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)
def test_pickles_give_recorded_results(release):
    expected = load_json(release / "expected_pickles.json")
    x = np.array(expected["x"])
    model, fit, stream, estimator = (io.read_pickle(release / f"{name}.pickle") for name in PICKLES)
    assert model.time_step == "rows"
    assert model.log_likelihood(x) == pytest.approx(expected["model_score"], rel=1e-12)
    assert estimator.score(x) == pytest.approx(expected["estimator_score"], rel=1e-12)
    assert fit.log_likelihood == expected["fit_log_likelihood"]
    assert f"{fit.log_likelihood:.4f}" in str(fit)
    assert_allclose(stream.belief, expected["stream_belief"], rtol=1e-12)
    assert stream.update(x).shape == (len(x), model.n_states)


@pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)
@pytest.mark.parametrize("is_pickled_again", [False, True])
def test_every_pickled_type_gives_recorded_results(release, is_pickled_again, subtests):
    expected = json.loads(gzip.decompress((release / "expected_objects.json.gz").read_bytes()))
    objects = io.read_pickle(release / "objects.pickle")
    objects |= pickle.loads((release / "estimators.pickle").read_bytes())
    if is_pickled_again:
        objects = pickle.loads(pickle.dumps(objects))
    assert objects.keys() == expected.keys()
    assert objects["optimum"] is objects["fit"].optima[0]
    for name, value in objects.items():
        with subtests.test(name):
            assert repr(value)
            assert_results_match(compute_results(name, value), expected[name])


@pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)
def test_every_released_file_is_tested(release):
    expected = load_json(release / "expected.json")
    tested = {f"{name}.json" for name in [*expected["models"], "expected", "expected_pickles"]}
    tested |= {f"{name}.stream.json" for name in expected["streams"]}
    tested |= {f"{name}.pickle" for name in (*PICKLES, "objects", "estimators")}
    tested |= {"expected_objects.json.gz"}
    assert {path.name for path in release.iterdir()} == tested
