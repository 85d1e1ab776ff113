"""One table of cells for every reader: text files, workbooks, Parquet, streams and frames."""

import csv
import re
from io import StringIO
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal

import kakure as kk
from kakure import io
from kakure.data.frames import FrameAdapter
from kakure.io.columns import ColumnRequest
from kakure.io.streaming_csv import StreamingCsvReader

pytestmark = pytest.mark.usefixtures("run_cli")

NAN = float("nan")
NUMBER_MODEL = kk.HMM([1], [[1]], kk.Gaussian([0], [1]), columns=["y"])
SYMBOL_MODEL = kk.HMM([1], [[1]], kk.Categorical([[0.5, 0.5]], ["EU", "AS"]), columns=["y"])


def build_dates(*texts):
    return np.array(texts, "datetime64")


# A stream reads a row at a time, so the first cell of each case resolves any ambiguity.
NUMBERS = [
    (["1.5", "-2", "+.5", "1e3", " 7 "], [1.5, -2, 0.5, 1000, 7]),
    (["1,5", "-2", "1,234"], [1.5, -2, 1.234]),
    (["1,068.1", "987", "1,200"], [1068.1, 987, 1200]),
    (["1.068,1", "12,5"], [1068.1, 12.5]),
    (["1,234,567", "12,34,567"], [1234567, 1234567]),
    (["1\N{NARROW NO-BREAK SPACE}234,5", "2 000"], [1234.5, 2000]),
    (["1'234.5"], [1234.5]),
    (["0,125", "3,125"], [0.125, 3.125]),
    (["\N{MINUS SIGN}2.5", "(1.5)"], [-2.5, -1.5]),
    (["\uff11\uff12\uff0e\uff15"], [12.5]),
    (["1.1%", "-20 %"], [0.011, -0.2]),
    (["$1,200.50", "-$3", "($4.25)", "5"], [1200.5, -3, -4.25, 5]),
    (["1.200,50 €"], [1200.5]),
    (["TRUE", "false", "NA"], [1, 0, NAN]),
    (["1.5", "", "NA", "n/a", "None", ".", "?", "#N/A"], [1.5, *[NAN] * 7]),
]
INVALID_NUMBERS = [
    (["1.5", "11_1"], '"11_1" is not a number'),
    (["1.5", "+-1"], '"+-1" is not a number'),
    (["1.5", "0x10"], '"0x10" is not a number'),
    (["1.5", "12 34"], '"12 34" is not a number'),
    (["1.5", "1,23.4"], '"1,23.4" is not a number'),
    (["1.5", "#DIV/0!"], "give --missing"),
    (["1.5", "2,5"], '"2,5" is ambiguous'),
    (["7", "1,234"], '"1,234" is ambiguous'),
    (["1.5%", "2.5"], "has a different unit"),
    (["$1.5", "€2.5"], "has a different unit"),
    (["1.5", "true"], "has a different unit"),
]
TIMES = [
    (["9", "10"], np.array([9, 10])),
    (["0,5", "1,25"], np.array([0.5, 1.25])),
    (["1700000000000000001", "1700000000000000002"], 1700000000000000001 + np.arange(2)),
    (["2001-1-3", "2001/01/04", "2001.1.5"], build_dates("2001-01-03", "2001-01-04", "2001-01-05")),
    (["2020-09", "10/2020", "Nov 2020"], build_dates("2020-09", "2020-10", "2020-11")),
    (["12.2020", "01.2021"], build_dates("2020-12", "2021-01")),
    (["1990Q4", "Q1 1991", "1991-W20"], build_dates("1990-10-01", "1991-01-01", "1991-05-13")),
    (["31/01/2024", "01/02/2024"], build_dates("2024-01-31", "2024-02-01")),
    (["1/31/24", "2/1/24"], build_dates("2024-01-31", "2024-02-01")),
    (["31.01.2024 13:05", "1.2.2024 0:00"], build_dates("2024-01-31T13:05", "2024-02-01T00:00")),
    (["31-Jan-24", "Thursday, February 1st, 2024"], build_dates("2024-01-31", "2024-02-01")),
    (["2024年1月31日", "01FEB2024"], build_dates("2024-01-31", "2024-02-01")),
    (
        ["1/31/2024 12:30 AM", "1/31/2024 12 pm"],
        build_dates("2024-01-31T00:30", "2024-01-31T12:00"),
    ),
    (
        ["2024-01-31 23:59:59.5", "2024-01-31 24:00"],
        build_dates("2024-01-31T23:59:59.5", "2024-02"),
    ),
    (["2024-01-31T00:00:00.000000001"], build_dates("2024-01-31T00:00:00.000000001")),
    (["2300-01-01 00:00:00.000001"], build_dates("2300-01-01T00:00:00.000001")),
    (
        ["2020-01-01T10:00:00+02:00", "2020-01-01 09:00:00Z", "2020-01-01 07:00:00-03:30"],
        build_dates("2020-01-01T08:00", "2020-01-01T09:00", "2020-01-01T10:30"),
    ),
    (
        ["2021-10-31 01:30 BST", "2021-10-31 01:15 GMT"],
        build_dates("2021-10-31T00:30", "2021-10-31T01:15"),
    ),
    (
        ["20210701T120000Z", "2021-07-01 22:00 Asia/Tokyo"],
        build_dates("2021-07-01T12:00", "2021-07-01T13:00"),
    ),
]
INVALID_TIMES = [
    (["01/02/2024", "02/02/2024"], '"01/02/2024" could begin with the day or the month'),
    (["31/01/2024", "02/13/2024"], "day and month in another order"),
    (["2021-02-28", "2021-02-30"], '"2021-02-30" is not a time'),
    (["2021-01-01", "2021-01-02 25:00"], "is not a time"),
    (["2021-01-01", "NA"], '"NA" is not a time'),
    (["23:59", "00:01"], '"23:59" is not a time'),
    (["1", "1_0"], '"1_0" is not a number'),
    (["2021-01-01 10:00 XYZ"], 'unknown time zone "XYZ"'),
    (["2021-01-01 01:00 JST", "2021-01-01 10:00 CST"], "names several time zones"),
]


def format_text(columns, separator):
    text = StringIO()
    csv.writer(text, delimiter=separator).writerows([columns, *zip(*columns.values(), strict=True)])
    return text.getvalue()


def make_file_reader(write):
    def read_columns(columns, model, **options):
        write(columns, Path("data.bin"))
        data = io.read("data.bin", model=model, **options)
        return {name: data[name] for name in data.x}

    return read_columns


def read_stream(columns, model, time=None, missing_values=None, decimal=None, time_format=None):
    request = ColumnRequest.from_arguments(None, None, model, {"time": time}, {})
    hints = request.build_parse_options(
        None, decimal, missing_values=missing_values, time_format=time_format
    )
    rows = list(StreamingCsvReader(StringIO(format_text(columns, ",")), request, hints))
    return {"y": np.array([row.values[0] for row in rows]), "t": np.array([r.time for r in rows])}


def make_frame_reader(build_frame):
    return lambda columns, model, time: {time: FrameAdapter(build_frame(columns)).get_times(time)}


TEXT_READERS = {
    "csv": make_file_reader(lambda c, path: path.write_bytes(format_text(c, ",").encode())),
    "tsv": make_file_reader(lambda c, path: path.write_bytes(format_text(c, "\t").encode())),
    "xlsx": make_file_reader(lambda c, path: pd.DataFrame(c).to_excel(path, engine="openpyxl")),
    "parquet": make_file_reader(lambda c, path: pd.DataFrame(c).to_parquet(path)),
    "stream": read_stream,
}
READERS = TEXT_READERS | {
    "dict": make_frame_reader(dict),
    "pandas": make_frame_reader(pd.DataFrame),
    "polars": make_frame_reader(pl.DataFrame),
    "arrow": make_frame_reader(pa.table),
}


def read_values(reader, cells, model=NUMBER_MODEL, **options):
    return READERS[reader]({"t": range(len(cells)), "y": cells}, model, **options)["y"]


def read_times(reader, cells, **options):
    return READERS[reader]({"t": cells, "y": [1] * len(cells)}, NUMBER_MODEL, time="t", **options)


@pytest.mark.parametrize("reader", TEXT_READERS)
@pytest.mark.parametrize(("cells", "expected"), NUMBERS)
def test_number_is_parsed(reader, cells, expected):
    assert_array_equal(read_values(reader, cells), expected)


@pytest.mark.parametrize("reader", TEXT_READERS)
@pytest.mark.parametrize(("cells", "message"), INVALID_NUMBERS)
def test_invalid_number_error_reports_row_and_column(reader, cells, message):
    with pytest.raises(kk.InputError, match=rf'row [23], column "y": .*{re.escape(message)}'):
        read_values(reader, cells)


@pytest.mark.parametrize("reader", TEXT_READERS)
@pytest.mark.parametrize(("decimal", "expected"), [(".", 1234), (",", 1.234)])
def test_decimal_option_resolves_an_ambiguous_number(reader, decimal, expected):
    assert_array_equal(read_values(reader, ["7", "1,234"], decimal=decimal), [7, expected])


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize(("cells", "expected"), TIMES)
def test_time_is_parsed(reader, cells, expected):
    actual = read_times(reader, cells)["t"]
    assert actual.dtype.kind == expected.dtype.kind
    assert_array_equal(actual, expected)


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize(("cells", "message"), INVALID_TIMES)
def test_invalid_time_error_reports_row_and_column(reader, cells, message):
    with pytest.raises(kk.InputError, match=rf'row \d.*column "t".*{re.escape(message)}'):
        read_times(reader, cells)


@pytest.mark.parametrize("reader", sorted(READERS.keys() - {"stream"}))
@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["01/02/2024", "13/02/2024"], build_dates("2024-02-01", "2024-02-13")),
        (["01/01/2024", "01/01/2025"], build_dates("2024", "2025")),
    ],
)
def test_date_order_is_inferred_from_the_entire_column(reader, cells, expected):
    assert_array_equal(read_times(reader, cells)["t"], expected)


def test_two_digit_years_across_the_pivot_are_rejected():
    with pytest.raises(kk.InputError, match='"31-Dec-68" has no century'):
        read_times("csv", ["31-Dec-68", "1-Jan-69"])


@pytest.mark.parametrize("reader", TEXT_READERS)
def test_time_format_resolves_an_ambiguous_date(reader):
    actual = read_times(reader, ["01/02/2024", "02/02/2024"], time_format="%m/%d/%Y")["t"]
    assert_array_equal(actual, build_dates("2024-01-02", "2024-02-02"))
    with pytest.raises(kk.InputError, match='"31/01/2024" does not match --time-format'):
        read_times(reader, ["31/01/2024"], time_format="%m/%d/%Y")


@pytest.mark.parametrize("reader", TEXT_READERS)
def test_missing_values_replace_the_default_list(reader):
    cells, missing = ["1.5", "-999", "-999.0", "off", "NA"], [-999, "off"]
    assert_array_equal(read_values(reader, cells, missing_values=missing), [1.5, *[NAN] * 4])
    cells = ["EU", "NA", "off", "-999", ""]
    assert read_values(reader, cells, SYMBOL_MODEL).tolist() == ["EU", None, "off", "-999", None]
    actual = read_values(reader, cells, SYMBOL_MODEL, missing_values=missing)
    assert actual.tolist() == ["EU", "NA", None, None, None]
