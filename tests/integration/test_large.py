"""Large data without copies: compact dtypes, memory maps and Parquet files read in batches."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import kakure as kk
from kakure import io
from kakure.backends.cpu import backend
from kakure.emissions import alphabet, numeric
from kakure.inference.model_parts import get_parts
from kakure.io import memory_map

TRANSITIONS = [[0.9, 0.1], [0.2, 0.8]]
POISSON_MODEL = kk.HMM([0.5, 0.5], TRANSITIONS, kk.Poisson([[1, 5], [4, 2]]))


@pytest.mark.parametrize("dtype", ["uint8", "int16", "float32"])
@pytest.mark.parametrize(
    "emissions",
    [
        kk.Poisson([1, 3]),
        kk.Gaussian([1, 3], [1, 2]),
        kk.Categorical([[0.1, 0.2, 0.3, 0.4]] * 2, [3, 2, 1, 0]),
    ],
)
def test_long_data_keep_compact_dtype_with_identical_results(emissions, dtype, monkeypatch):
    model, x = (
        kk.HMM([0.5, 0.5], TRANSITIONS, emissions),
        np.random.default_rng(0).integers(0, 4, 5000),
    )
    expected_fit = kk.baum_welch(model, x, max_iter=2, tol=None)
    path = model.viterbi(x).states
    for module in numeric, alphabet, backend:
        monkeypatch.setattr(module, "MIN_COMPACT_DTYPE_SIZE", 1)
    monkeypatch.setattr(alphabet, "_CHUNK_SIZE", 700)
    assert_array_equal(compact_path := model.viterbi(x.astype(dtype)).states, path)
    assert compact_path.itemsize == 1
    assert (
        get_parts(model).build_problem(x.astype(dtype), None).data.values.itemsize
        <= np.dtype(dtype).itemsize
    )
    assert_array_equal(
        kk.baum_welch(model, x.astype(dtype), max_iter=2, tol=None).history, expected_fit.history
    )


@pytest.mark.parametrize("stickiness", [0.9, 1])
def test_baum_welch_allocates_no_per_step_arrays(stickiness, tmp_path, monkeypatch):
    monkeypatch.setenv("KAKURE_THREADS", "1")  # Each thread keeps its own scratch memory.
    transitions = stickiness * np.eye(2) + (1 - stickiness) / 2
    model = kk.HMM([0.5, 0.5], transitions, kk.Categorical([[0.5, 0.5], [0.5001, 0.4999]]))
    np.save(tmp_path / "x.npy", np.random.default_rng(0).integers(0, 2, 6_000_000, np.uint8))
    x = np.load(tmp_path / "x.npy", mmap_mode="r")
    kk.baum_welch(model, x, max_iter=1)  # Scratch memory is kept from call to call.
    tracemalloc.start()
    try:
        kk.baum_welch(model, x, max_iter=1)
        assert tracemalloc.get_traced_memory()[1] < 2 * len(x)
    finally:
        tracemalloc.stop()


def test_posteriors_write_to_memory_map_or_npy_file(tmp_path, layout):
    model = kk.HMM([1, 0], [[0.5, 0.5], [0, 1]], kk.Gaussian([0, 50], [1, 1]))
    for x in [np.r_[np.zeros(300), np.full(300, 50.0)]], [np.array([0.0, 50, 0, 0]), np.zeros(9)]:
        expected = model.posteriors(x)
        out = np.memmap(tmp_path / "map", np.float64, "w+", shape=expected.shape)
        assert model.posteriors(x, out=out) is out
        assert_array_equal(out, expected)
        assert_array_equal(model.posteriors(x, out=tmp_path / "p.npy"), expected)
    with pytest.raises(kk.InputError, match=r"out: .* shape \(1, 2\)"):
        model.posteriors([0.5], out=np.empty((1, 2), np.float32))


def test_posteriors_keep_existing_output_file_on_error(tmp_path):
    (tmp_path / "p.npy").write_text("old")
    with pytest.raises(kk.ImpossibleSequenceError):
        kk.HMM([1], [[1]], kk.Poisson([0])).posteriors([1], out=tmp_path / "p.npy")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


@pytest.fixture
def parquet_files(tmp_path, monkeypatch):
    monkeypatch.setattr(memory_map, "_CHUNK_ROW_COUNT", 64)
    x = POISSON_MODEL.sample(500)[0].astype(np.int16)
    frame = pd.DataFrame(
        {"a": x[:, 0], 'b"': x[:, 1], "id": np.repeat(list("zxy"), [100, 250, 150])}
    )
    frame["word"] = pd.Series(np.where(x[:, 0] > 2, "many", "few")).where(x[:, 1] != 3)
    frame["with_missing"] = frame["a"].astype("Int16").where(x[:, 1] != 3)
    frame[:350].to_parquet(tmp_path / "1.parquet", row_group_size=50)
    frame[350:].to_parquet(tmp_path / "2.parquet")
    return frame, [tmp_path / "1.parquet", tmp_path / "2.parquet"]


def test_mapped_converts_parquet_files_to_memory_map(parquet_files):
    frame, paths = parquet_files
    x, lengths = io.mapped(paths, ["a", 'b"'], by="id")
    assert (type(x), x.dtype, lengths.tolist()) == (np.memmap, np.int16, [100, 250, 150])
    assert_array_equal(x, frame[["a", 'b"']])
    assert_array_equal(io.mapped(paths, "with_missing")[0], frame["with_missing"].astype(float))
    words, lengths = io.mapped(paths, "word")
    sequences = [io.mapped(path, "word")[0] for path in paths]
    assert kk.fit(sequences, 1).model.emissions.symbols == ("few", "many")
    fit = kk.fit(words, 2, lengths=lengths)
    assert_allclose(fit.log_likelihood, kk.fit(frame["word"], 2, lengths=[350, 150]).log_likelihood)


@pytest.mark.parametrize(
    ("columns", "by", "message"),
    [
        ("c", None, 'no column "c"'),
        ("a", "a", "are not contiguous"),
        (["a", "id"], None, "not hold numbers"),
    ],
)
def test_mapped_with_invalid_columns_raises_input_error(parquet_files, columns, by, message):
    with pytest.raises(kk.InputError, match=message):
        io.mapped(parquet_files[1], columns, by)


def test_posteriors_reject_output_that_overlaps_input(tmp_path):
    model, path = kk.HMM([1], [[1]], kk.Gaussian([0], [1])), tmp_path / "x.npy"
    np.save(path, values := np.arange(6.0)[:, None])
    mapped = np.load(path, mmap_mode="r")
    for x, out in (mapped, path), ([np.asarray(mapped)], path), (mapped, np.load(path, "r+")):
        with pytest.raises(kk.InputError, match="the file that x maps"):
            model.posteriors(x, out=out)
    with pytest.raises(kk.InputError, match="shares memory"):
        model.posteriors(values, out=values)
    assert np.load(path).ravel().tolist() == values.ravel().tolist() == list(range(6))
