"""Without `columns`, data frames and files exclude the same identifier columns."""

import re

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import kakure as kk
from kakure import io
from kakure.data.frames import FrameAdapter

ROW_COUNT = 60
RNG = np.random.default_rng(0)
STEPS = np.arange(ROW_COUNT)
IDENTIFIERS = {
    "row counter": STEPS,
    "falling years": 2020 - STEPS,
    "years with gaps": 1900 + RNG.integers(1, 4, ROW_COUNT).cumsum(),
    "decimal years": (1990 + STEPS / 12).round(3),
    "dates": np.datetime64("2020-01-01", "us") + STEPS // 2 * np.timedelta64(1, "D"),
    "dates in text": [f"{1 + i // 3}/12/2020" for i in STEPS],
    "quarters": [f"{1990 + i // 4}Q{1 + i % 4}" for i in STEPS],
    "names": [f"row {i}" for i in STEPS],
    "remarks": ["checked" if i % 20 == 3 else None for i in STEPS],
}
MEASUREMENTS = {
    "fractions": RNG.normal(size=ROW_COUNT),
    "random walk": RNG.normal(size=ROW_COUNT).cumsum(),
    "counts": RNG.poisson(3, ROW_COUNT),
    "one switch": STEPS // 30,
    "constant": np.zeros(ROW_COUNT),
    "symbols": RNG.choice(["sun", "rain"], ROW_COUNT).tolist(),
    "percentages": [f"{value:.4f}%" for value in RNG.normal(size=ROW_COUNT)],
    "amounts": [f"${value:,.2f}" for value in RNG.uniform(0, 1e4, ROW_COUNT)],
    "units": [f"{value:.4f} kg" for value in RNG.uniform(size=ROW_COUNT)],
}
AMBIGUOUS = {
    "rising fractions": RNG.uniform(size=ROW_COUNT).cumsum(),
    "year of monthly rows": 1990 + STEPS // 12,
    "month": 1 + STEPS % 12,
    "cumulative counts": RNG.integers(1, 9, ROW_COUNT).cumsum(),
    "sparse symbols": [None if i % 5 > 1 else "ab"[i % 2] for i in STEPS],
}


def build_frame_selector(build_frame):
    def select_columns(columns, by=None, time=None):
        names = [name for name in columns if name not in (by, time)]
        return FrameAdapter(build_frame(columns)).drop_identifier_columns(names, by, time, None)

    return select_columns


def select_file_columns(columns, **options):
    """Return the columns read, or the candidates in the error if they have different types."""
    pd.DataFrame(columns).to_csv("data.csv", index=False)
    try:
        return io.read("data.csv", **options).columns
    except kk.InputError as error:
        if match := re.search("Choose what to model with --column, from (.*)", str(error)):
            return re.findall('"(.*?)"', match[1])
        raise


@pytest.fixture(params=[dict, pd.DataFrame, pl.DataFrame, pa.table, "file"])
def select_columns(request, run_cli):
    return select_file_columns if request.param == "file" else build_frame_selector(request.param)


def add_measurement(values):
    return {"other": values, "y": np.random.default_rng(1).normal(size=len(values))}


@pytest.mark.parametrize("case", IDENTIFIERS)
def test_identifier_column_is_excluded(select_columns, case):
    assert select_columns(add_measurement(IDENTIFIERS[case])) == ["y"]


@pytest.mark.parametrize("case", MEASUREMENTS)
def test_measurement_column_is_kept(select_columns, case):
    assert select_columns(add_measurement(MEASUREMENTS[case])) == ["other", "y"]


@pytest.mark.parametrize("values", [[0.2, 0.9, 1.1, 2.5], [2, 3, 4], [1, 4, 5, 9, 11]])
def test_short_increasing_column_is_kept(select_columns, values):
    assert select_columns(add_measurement(values)) == ["other", "y"]


@pytest.mark.parametrize("case", AMBIGUOUS)
def test_ambiguous_column_is_named_in_an_error(select_columns, case):
    with pytest.raises(kk.InputError, match=r'column "other" .* with (columns=|--column)'):
        select_columns(add_measurement(AMBIGUOUS[case]))


@pytest.mark.parametrize("row_count", [ROW_COUNT, 6000])
def test_counter_of_shuffled_panel_is_excluded(select_columns, row_count):
    rows = np.random.default_rng(2).permutation(row_count)
    columns = add_measurement(1990 + rows % 6) | {"id": rows // 6, "wave": rows % 6}
    assert select_columns(columns, by="id", time="wave") == ["y"]


@pytest.mark.parametrize("years", [np.full(ROW_COUNT, 2020), RNG.permutation(1960 + STEPS)])
def test_column_named_year_is_excluded_in_any_order(select_columns, years):
    assert select_columns({"Year": years, "y": MEASUREMENTS["fractions"]}) == ["y"]
