"""Tables in real-world dialects give the values of a clean table, or an error with the reason."""

import csv
import datetime
import gzip
import re
import signal
import zipfile
from pathlib import Path
from threading import Timer

import numpy as np
import openpyxl
import pandas as pd
import pytest

import kakure as kk
from kakure import io
from kakure.core.errors import Location
from kakure.data.values import attach_symbols
from kakure.io.database import QueryError

CLEAN_TABLE = "site,y\nZürich,0.5\nGenève,-1.25\nBern,9\n"
EXPECTED_Y = [0.5, -1.25, 9]
WEATHER_MODEL = kk.HMM([1], [[1]], kk.Categorical([[0.5, 0.3, 0.2]], ["sun", "rain", "fog"]))

pytestmark = pytest.mark.usefixtures("run_cli")


def read_content(content, columns=None, name="x.csv", **options):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return io.read(name, columns, **options)


def get_values(data):
    return data[data.columns[0]].tolist()


@pytest.mark.parametrize(
    "content",
    [
        CLEAN_TABLE,
        CLEAN_TABLE.encode("utf-8-sig"),
        CLEAN_TABLE.encode("utf-16"),
        CLEAN_TABLE.encode("cp1252"),
        gzip.compress(CLEAN_TABLE.encode(), mtime=0),
        gzip.compress(CLEAN_TABLE.encode("utf-16"), mtime=0),
        CLEAN_TABLE.replace("\n", "\r\n"),
        CLEAN_TABLE.replace("\n", "\r"),
        CLEAN_TABLE.replace("\n", "\r\n", 2),
        CLEAN_TABLE.replace(",", "\t"),
        CLEAN_TABLE.replace(",", "|"),
        CLEAN_TABLE.replace(",", "   "),
        CLEAN_TABLE.replace(",", ";").replace(".", ","),
        CLEAN_TABLE.replace("\n", ",\n\n"),
        CLEAN_TABLE.replace("\n", "\n  \n"),
        CLEAN_TABLE.replace("-", "\N{MINUS SIGN}"),
        CLEAN_TABLE.replace("site,y", ', " Y "'),
        CLEAN_TABLE.replace("Bern", '"Bern,\n""BE"""'),
        f"Lake levels\n,\n{CLEAN_TABLE},\n",
        f"Lake levels\r\n\r\n\r\n{CLEAN_TABLE}",
        f"# made by a, b, c\n{CLEAN_TABLE}# the end\n",
        "t,y,\n1,0.5,a\n2,-1.25,b\n3,9,c\n",
        "t,y,note\n1,0.5\n2,-1.25,odd\n3,9\n",
        "y\n0,5\n-1,25\n9\n",
        "y\n\n0.5\n-1.25\n9\n\n",
        '"site" "y"\n"1" "Le Locle" 0.5\n"2" "Bern" -1.25\n"3" "Chur" 9\n',
        "site\ty\n1\tZug\t0.5\n2\tBern\t-1.25\n3\tChur\t9\n",
        '"y"\n"1",0.5\n"2",-1.25\n"3",9\n',
    ],
)
def test_read_table_in_any_dialect_returns_same_values(content):
    assert get_values(read_content(content, "y")) == EXPECTED_Y


@pytest.mark.parametrize("name", ["x.parquet", "x.xlsx", "x.npy"])
@pytest.mark.parametrize("is_gzipped", [False, True])
def test_read_binary_table_returns_same_values_as_csv(name, is_gzipped):
    frame = pd.DataFrame({"site": ["Zürich", None, "Bern"], " Y": EXPECTED_Y})
    frame.to_parquet("x.parquet")
    frame.to_excel("x.xlsx", startrow=2, startcol=1)
    np.save(
        "x.npy",
        np.array([("Zürich", 0.5), ("", -1.25), ("Bern", 9)], "U6,>f4").view(
            [("site", "U6"), ("y", ">f4")]
        ),
    )
    content = Path(name).read_bytes()
    data = read_content(gzip.compress(content) if is_gzipped else content, ["y", "site"], "unnamed")
    assert [data[column].tolist() for column in data.columns] == [
        EXPECTED_Y,
        ["Zürich", None, "Bern"],
    ]


def test_read_npy_returns_one_column_per_feature():
    x = np.random.default_rng(0).normal(size=(9, 2))
    x[3, 1] = np.nan
    np.save("x.npy", x)
    model = kk.HMM([1], [[1]], kk.Gaussian([[0, 0]], [[1, 1]]), columns=["a", "b"])
    np.testing.assert_array_equal(np.column_stack(list(io.read("x.npy").x.values())), x)
    np.testing.assert_array_equal(io.read("x.npy", model=model)["b"], x[:, 1])


def test_read_npy_rejects_pickled_array():
    np.save("x.npy", np.array([{}, {}]))
    with pytest.raises(kk.InputError, match="not a plain NumPy array"):
        io.read("x.npy")


@pytest.mark.parametrize(
    ("descr", "shape", "body", "message"),
    [
        ("<U0", (10**10,), b"", "expected shape"),
        ([("a", "<f8", (0,))], (10**10,), b"", "expected shape"),
        ("<f8", (10**18, 10**18), b"", "not a plain NumPy array"),
        ("<U1", (1,), b"\xff" * 4, "neither numbers nor text"),
        ([("a", [("b", "u1"), ("c", "u1")])], (1,), b"11", "neither numbers nor text"),
    ],
)
def test_read_npy_rejects_invalid_header(descr, shape, body, message):
    with Path("x.npy").open("wb") as file:
        header = {"descr": descr, "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(file, header)
        file.write(body)
    with pytest.raises(kk.InputError, match=message):
        io.read("x.npy")


def test_read_xlsx_reports_location_of_cell_outside_table():
    workbook = openpyxl.Workbook()
    for row in ["t", "y"], [1, 0.5], [], [2, 1.5], [3, 2, None, "odd"]:
        workbook.active.append(row)
    workbook.save("x.xlsx")
    with pytest.raises(kk.InputError, match="row 5: the row has 4 cells"):
        io.read("x.xlsx", "y")
    workbook.active["CV900000"] = 1
    workbook.save("x.xlsx")
    with pytest.raises(kk.InputError, match="as far as column CV and row 900,000"):
        io.read("x.xlsx", "y")


def test_read_xlsx_selects_longest_sheet_unless_named():
    workbook = openpyxl.Workbook()
    workbook.active.append(["y"]), workbook.active.append([7])
    sheet = workbook.create_sheet("Levels")
    for row in (
        ["day", "y"],
        *([datetime.date(2020, 1, 3 - i), y] for i, y in enumerate(EXPECTED_Y)),
    ):
        sheet.append(row)
    workbook.save("x.xlsx")
    data = io.read("x.xlsx", "y", time="day")
    assert (get_values(data), data["day"].argsort().tolist()) == (EXPECTED_Y, [2, 1, 0])
    assert '"Levels"' in data.notes[0]
    assert get_values(io.read("x.xlsx", sheet="sheet")) == [7]
    with pytest.raises(kk.InputError, match=r'no sheet "a"\. It has "Sheet", "Levels"'):
        io.read("x.xlsx", sheet="a")


def test_read_xlsx_rejects_uncalculated_formula():
    workbook = openpyxl.Workbook()
    workbook.active.append(["y"]), workbook.active.append([7])
    sheet = workbook.create_sheet("Sums")
    for row in ["t", "y"], [1, 0.5], [2, "=B2*2"], [3, "=B2*3"]:
        sheet.append(row)
    workbook.save("x.xlsx")
    with pytest.raises(kk.InputError, match='cell B3 of sheet "Sums" is a formula that was never'):
        io.read("x.xlsx", "y")
    assert get_values(io.read("x.xlsx", sheet="Sheet")) == [7]
    with zipfile.ZipFile("x.xlsx") as old, zipfile.ZipFile("saved.xlsx", "w") as new:
        for name in old.namelist():  # As a spreadsheet saves a number, and empty text.
            xml = re.sub(rb"\*2</f><v( ?/|></v)>", b"*2</f><v>1</v>", old.read(name))
            new.writestr(name, xml.replace(b'r="B4"', b'r="B4" t="str"'))
    np.testing.assert_array_equal(get_values(io.read("saved.xlsx", "y")), [0.5, 1, np.nan])


def test_read_xlsx_skips_empty_area_before_table():
    workbook = openpyxl.Workbook()
    workbook.active["XFD149"], workbook.active["XFD150"] = "y", 0.5
    workbook.save("x.xlsx")
    table = io.read("x.xlsx").files[0]
    assert (table.header, table.get_location(0)) == (["y"], Location(file="x.xlsx", row=150))


@pytest.mark.parametrize("word", ["Doë Vänü-Toçrévé", "寒茬猎狠", "Sasu ✅", "µ°"])
def test_encoding_detection_recognizes_utf8(word):
    assert get_values(read_content(f"site,y\n{word},0.5\n", {"site": "categorical"})) == [word]


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_encoding_detection_finds_accent_late_in_file(encoding):
    text = "site\n" + "Bern\n" * 100_000 + "Zürich und Genève\n"
    assert get_values(read_content(text.encode(encoding), "site"))[-1] == "Zürich und Genève"


@pytest.mark.parametrize(
    "literal", ["", " ", "NA", "na", "N/A", "#N/A", "NaN", "NULL", "None", "."]
)
@pytest.mark.parametrize("dialect", ["t,y\n1,0.5\n2,{}\n", "t;y\n1;0,5\n2;{}\n"])
def test_read_missing_number_literal_returns_nan(literal, dialect):
    np.testing.assert_array_equal(
        get_values(read_content(dialect.format(literal), "y")), [0.5, np.nan]
    )


@pytest.mark.parametrize(
    ("cells", "decimal", "expected"),
    [
        ("1,234;987", ".", [1234, 987]),
        ("1,234;987", ",", [1.234, 987]),
        ("1.234,5;1.000.000", ",", [1234.5, 1e6]),
        ("1\N{NO-BREAK SPACE}234,5;7", None, [1234.5, 7]),
        ("1.234;0.125", None, [1.234, 0.125]),
    ],
)
def test_read_parses_decimal_and_thousands_marks(cells, decimal, expected):
    rows = "".join(f"a;{cell}\n" for cell in cells.split(";"))
    assert get_values(read_content(f"t;y\n{rows}", "y", decimal=decimal)) == expected


@pytest.mark.parametrize(
    ("content", "options", "expected"),
    [
        ("1.5\n2.5\n", {}, [1.5, 2.5]),
        ("2020-01-01,3\n2020-01-02,1\n", {}, [3, 1]),
        ("a,1.5\nb,0.5\n", {}, [1.5, 0.5]),
        (",0\n0,1.5\n1,2.5\n", {"columns": "0"}, [1.5, 2.5]),
        ("id,0.5\na,1\nb,2\n", {"columns": "0.5", "header": True}, [1, 2]),
        ("sun\nrain\nsun\n", {}, ["sun", "rain", "sun"]),
        ("fog\nrain\nrain\n", {"model": WEATHER_MODEL}, ["fog", "rain", "rain"]),
        ("fog\nrain\nrain\n", {"header": False}, ["fog", "rain", "rain"]),
        ("sky\nrain\nrain\n", {"model": WEATHER_MODEL}, ["rain", "rain"]),
        ("word\nword\na\n", {"columns": "word"}, ["word", "a"]),
    ],
)
def test_header_detection_keeps_first_data_row(content, options, expected):
    assert get_values(read_content(content, **options)) == expected


def test_read_booleans_for_numeric_family_returns_numbers():
    content = "on\nTRUE\nFALSE\nNA\n"
    np.testing.assert_array_equal(
        get_values(read_content(content, {"on": "bernoulli"})), [1, 0, np.nan]
    )
    assert get_values(read_content(content, "on")) == [True, False, None]


def test_header_that_could_be_symbol_adds_note():
    assert read_content("fog\nrain\nrain\n").notes == [
        'x.csv: took "fog" for the header. If that is wrong, give --no-header.'
    ]
    assert not read_content("fog\nrain\nrain\n", "fog").notes


def test_read_tsv_accepts_quote_character_as_word():
    data = read_content('word\ttag\n"\tP\nhi\tI\n"\tP\n', "word", labels="tag")
    assert (get_values(data), data["tag"].tolist()) == (['"', "hi", '"'], list("PIP"))


@pytest.mark.parametrize(
    ("content", "columns"),
    [
        ("date,y\n2020-01-01,3\n2020-01-02,1\n2020-01-03,3\n", ["y"]),
        ("id,year,a,b\nx,1,0.5,2.5\ny,2,0.1,3.5\nz,3,0.7,1\n", ["a", "b"]),
        ("t,sky,note\n1,sun,\n2,sun,\n3,fog,ok\n4,fog,ok\n5,sun,\n", ["sky"]),
    ],
)
def test_read_excludes_identifier_columns_and_adds_note(content, columns):
    data = read_content(content)
    assert data.columns == columns
    assert f'remarks: "{content.split(",")[0]}"' in data.notes[-1]


def test_read_normalizes_unicode_and_spaces_in_keys_and_symbols():
    data = read_content("id,s\nZo\xeb,caf\xe9\nb,x\nZoe\u0308 , cafe\u0301\n", "s", by="id")
    assert (data.sequences[0], data.sequences[1].tolist()) == (["Zo\xeb", "b"], [2, 1])
    assert get_values(data) == ["caf\xe9", "x", "caf\xe9"]


def test_symbols_differing_only_in_case_add_note():
    assert '"Sun", "sun" differ only in case' in read_content("sky\nsun\nSun\n", "sky").notes[0]


def test_read_zoned_times_sorts_by_utc():
    content = "t,y\n2020-01-01T10:00+02:00,1\n2020-01-01 09:00Z,2\n2019-12-31,3\n"
    assert read_content(content, "y", time="t")["t"].argsort().tolist() == [2, 0, 1]


def test_read_multiple_files_matches_columns_by_name_and_separates_sequences():
    Path("a.csv").write_text("id,sky\np,sun\nq,fog\np,sun\n")
    Path("b.csv").write_text("Sky;ID\nrain;p\n")
    data = io.read(["a.csv", "b.csv"], "sky")
    assert get_values(data) == ["sun", "fog", "sun", "rain"]
    assert data.options["lengths"].tolist() == [3, 1]
    names, lengths = io.read(["a.csv", "b.csv"], "sky", by="id").sequences
    assert (names, lengths.tolist()) == (["a.csv: p", "a.csv: q", "b.csv: p"], [2, 1, 1])


@pytest.mark.parametrize("name", ["a[1].csv", "it's.csv", "k=v.csv", "水 位.csv", "*.csv"])
def test_read_treats_special_characters_in_file_name_literally(name):
    Path("a1.csv").write_text("y\n7\n")
    assert get_values(read_content(CLEAN_TABLE, "y", name)) == EXPECTED_Y


def test_database_denies_access_to_files_other_than_inputs():
    Path("other.csv").write_text(CLEAN_TABLE)
    database = read_content(CLEAN_TABLE, "y").database
    with pytest.raises(QueryError, match="Permission"):
        database.execute_query("FROM read_csv('other.csv')")
    for setting in "enable_external_access", "autoinstall_known_extensions":
        assert database.fetch_value(f"SELECT current_setting('{setting}')") is False


def test_sigint_during_query_raises_keyboard_interrupt():
    database = read_content(CLEAN_TABLE, "y").database
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)

    def run_interrupted_query():
        Timer(0.05, signal.raise_signal, [signal.SIGINT]).start()
        database.execute_query("SELECT sum(hash(range)) FROM range(500_000_000)")

    with pytest.raises(KeyboardInterrupt):
        run_interrupted_query()
    signal.signal(signal.SIGINT, handler)


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("y\n1.5\noops\n2\n", {}, 'row 3, column "y": "oops" is not a number'),
        ('T\n\nt,y\n"a\nb",1\n\n,\n3,x1\n', {"columns": {"y": "gaussian"}}, 'row 7, column "y"'),
        ("y\n" + "1.5\n" * 3000 + "x\n", {}, 'row 3002, column "y": "x"'),
        ("y\n1.5%\n2.5\n", {}, '"2.5" has a different unit from "1.5%"'),
        ("y\n3 kg\n3 kg\n", {}, '"3 kg" is not a number'),
        ("day\n2020-01-01\n2020-01-02\n", {}, '"2020-01-01" is not a number'),
        ("a,y\np,1.5\np,0.5\nq,2\n", {}, 'with --column, from "a", "y"'),
        ("a,count\n1,2\n", {"columns": "cuont"}, 'Did you mean "count"?'),
        ("y,y\n1,2\n", {"columns": "y"}, '2 columns are named "y"'),
        ("a,y\n1,2\n", {"columns": "y", "by": "Y"}, '"y" is given two uses'),
        ("a;y\n1;1,234\n2;5,678\n", {"columns": "y"}, '"1,234" is ambiguous'),
        ("a;y\n1;1.234\n2;987\n", {"columns": "y"}, '"1.234" is ambiguous'),
        ("a;y\n1;1,5\n2;2.5\n", {"columns": "y"}, '"1,5" is ambiguous'),
        ("a;y\n1;1,5\n2;2.5\n", {"columns": "y", "decimal": ","}, '"2.5" is not a number'),
        ("a,y\n1,2\n1,2,5\n3,4\n", {"columns": "y"}, "row 3: the row has 3 cells"),
        ("a,y\n1,2\n3,4\nSource: us\n", {"columns": "y"}, "row 4: the row has one cell"),
        ("a,y\n1,2,5\n2,3,5\n", {}, "row 2: the row has 3 cells, but the header has 2"),
        ('a,y\n"1,2\n3,4\n', {}, "not valid CSV"),
        ("a,y\np,1\nq,2\nTotal,3\n", {"columns": "y"}, 'row 4, column "a": "Total" marks a row'),
        ("t,s,y\n1,a,1\n2,b,2\nSum,,3\n", {"columns": "s"}, '"Sum" marks a row'),
        ("Title\n1,51\n2,49\n", {}, "either one column with decimal commas"),
        ("id,y\nelk,1\nElk,2\n", {"by": "id"}, '"elk" and "Elk" differ only in case'),
        ("id,y\nelk,1\n,2\n", {"by": "id"}, 'row 3, column "id": the cell is empty'),
        ("t,y\n01/02/03,1\n", {"time": "t"}, "--time-format"),
        ("t,y\n1,1\nNA,2\n", {"time": "t"}, 'row 3, column "t": "NA" is not a time'),
        ("t,y\n\t,1\n", {"time": "t"}, 'row 2, column "t"'),
        pytest.param("1\t" * 30_000, {}, "30,000 columns, and the limit is", id="wide"),
        ("y\n", {}, "no rows of data"),
        ("", {}, "no rows of data"),
        (gzip.compress(CLEAN_TABLE.encode(), mtime=0)[:-9], {}, "the gzip file is damaged"),
        (b"PAR1\x15\x00", {}, "the Parquet file is damaged"),
        (b"PK\x03\x04\x00", {}, "not a spreadsheet"),
        (b"\x89PNG\r\n\x1a\n\x00\x00\xff", {}, "neither text"),
    ],
)
def test_read_invalid_or_ambiguous_table_reports_reason(content, options, message):
    with pytest.raises(kk.InputError, match=re.escape(message)):
        read_content(content, **options)


def test_header_detection_prefers_requested_names_to_full_width_title():
    assert read_content("Report, 2020 edition\nt,y\n1,0.5\n2,1.5\n", "y")["y"].tolist() == [
        0.5,
        1.5,
    ]


def test_read_keeps_total_as_last_word_of_text_column():
    assert get_values(read_content("word\ttag\nin\tP\ntotal\tN\n", "word", labels="tag")) == [
        "in",
        "total",
    ]


def test_read_parses_months_as_times():
    data = read_content("t,y\n2020-10,0.5\n2020-09,1.5\n", "y", time="t")
    assert data["t"].astype("datetime64[M]").astype(str).tolist() == ["2020-10", "2020-09"]


def test_read_rejects_repeated_header():
    with pytest.raises(kk.InputError, match="the header is repeated"):
        read_content("t,w\n1,a\n2,b\nt,w\n3,a\n", "w")


@pytest.mark.parametrize("column", ["sky", "y"])
def test_units_row_is_skipped_for_any_selected_column(column):
    data = read_content("t,sky,y\ns,-,m\n1,sun,0.5\n2,fog,1.5\n", column)
    assert get_values(data) == {"sky": ["sun", "fog"], "y": [0.5, 1.5]}[column]
    assert data.notes == ["x.csv: took row 2 for units. If it is data, give --header."]


def test_ambiguous_units_row_requires_option():
    content = "sky,y\nhail,m\nsun,0.5\nfog,1.5\n"
    with pytest.raises(kk.InputError, match=r'row 2, column "y": "m" .* If the row holds units'):
        read_content(content, "sky")
    assert get_values(read_content(content, "sky", header=True)) == ["hail", "sun", "fog"]
    assert get_values(read_content(content.replace("hail", "fog"), "sky")) == ["fog", "sun", "fog"]


@pytest.mark.parametrize("separator", " ,;\t")
@pytest.mark.parametrize("row_names", ["123", "pqr"])
@pytest.mark.parametrize("y", [[5, 15, 2], ["sun", "fog", "sun"]])
@pytest.mark.parametrize("other_columns", [{}, {"site": list("uuv")}])
def test_read_accepts_r_table_with_row_names(separator, row_names, y, other_columns):
    frame = pd.DataFrame(other_columns | {"y": y}, list(row_names))
    content = frame.to_csv(sep=separator, index_label=False, quoting=csv.QUOTE_NONNUMERIC)
    assert get_values(read_content(content, "y")) == y


@pytest.mark.parametrize(
    "content", ["y\n1,5\n2,15\n3,2\n", "y\n1 500\n2 150\n3 200\n", "a,y\np,u,sun\nq,v,fog\n"]
)
def test_read_rejects_unquoted_row_names_with_hint(content):
    with pytest.raises(kk.InputError, match="If the first holds row names"):
        read_content(content, "y")


@pytest.mark.parametrize(
    ("content", "columns"),
    [("y\n0.5\n\n9\n", "y"), ("y,z\r\n0.5,1\r\n,\r\n9,2\r\n", ["y", "z"])],
)
def test_read_rejects_empty_row_that_may_be_missing_step(content, columns):
    with pytest.raises(
        kk.InputError, match=r"row 3: the row is empty\. For a missing step, write NA"
    ):
        read_content(content, columns)


@pytest.mark.parametrize(
    ("word", "encoding", "options"),
    [("forêt", "cp1252", {}), ("Ørn", "cp1252", {}), ("Łódź", "cp1250", {"encoding": "cp1250"})],
)
def test_detected_encoding_adds_note_unless_specified(word, encoding, options):
    data = read_content(f"site,y\n{word},1.5\nx,2.5\n".encode(encoding), "site", **options)
    assert get_values(data) == [word, "x"]
    assert any("--encoding" in note for note in data.notes) == (not options)


def test_read_nanosecond_times_preserves_order():
    data = read_content("t,y\n1700000000000000100,1.5\n1700000000000000001,2.5\n", "y", time="t")
    assert data.order.schema.row_indices.tolist() == [1, 0]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("1990Q1,10\n1990Q2,7\n1990Q3,9\n", [10, 7, 9]),
        ("site 1,10\nsite 2,7\nsite 3,9\n", [10, 7, 9]),
        ("a,10\nb,7\na,9\n", [10, 7, 9]),
        ("31 Jan 2024,10%\n1 Feb 2024,7%\n", [0.1, 0.07]),
        ("1990Q1,\n1990Q2,7\n1990Q3,9\n", [np.nan, 7, 9]),
        ("?,None\n1,7\n2,9\n", [np.nan, 7, 9]),
        ("1,2\n5,7\n2,9\n", [2, 7, 9]),
        ("the\tDET\ndog\tNOUN\nthe\tDET\n", ["DET", "NOUN", "DET"]),
    ],
)
def test_first_row_that_resembles_the_others_is_data(content, expected):
    np.testing.assert_array_equal(get_values(read_content(content, "2")), expected)


@pytest.mark.parametrize(
    ("content", "message", "option", "expected"),
    [
        ("Ana,10\nBo,7\nCy,9\n", "a header or data", {"header": False}, [10, 7, 9]),
        ("offline,10\n1,7\n2,9\n", "a header or data", {"header": False}, [10, 7, 9]),
        ("0,1,2\n5,7,1\n2,9,4\n", "a header or data", {"header": False}, [1, 7, 9]),
        ("A\tDET\ndog\tN\nthe\tDET\n", "a header or data", {"header": False}, ["DET", "N", "DET"]),
        ("Ana,NA\nBo,7\nCy,9\n", "a header or data", {"header": False}, [np.nan, 7, 9]),
        ("Ana,\n1,7\n2,9\n", "a title or data", {"header": False}, [np.nan, 7, 9]),
    ],
)
def test_ambiguous_first_row_names_the_option(content, message, option, expected):
    with pytest.raises(kk.InputError, match=f"row 1: .* could be {message}.* --no-header"):
        read_content(content, "2")
    np.testing.assert_array_equal(get_values(read_content(content, "2", **option)), expected)


@pytest.mark.parametrize("cell", ["-", "n.a.", "offline", "#DIV/0!"])
def test_placeholders_below_the_header_are_not_dropped_as_units(cell):
    content = f"x,y\n{cell},{cell}\n1,0.5\n2,1.5\n"
    with pytest.raises(kk.InputError, match=r"row 2, .* give --units.* --missing"):
        read_content(content, "y")
    assert get_values(read_content(content, "y", units=True)) == [0.5, 1.5]
    actual = get_values(read_content(content, "y", missing_values=[cell]))
    np.testing.assert_array_equal(actual, [np.nan, 0.5, 1.5])


@pytest.mark.parametrize("units", ["m³/s,°C", "[furlongs],(score)", "-,kWh", "m s-1,%"])
def test_known_units_are_skipped(units):
    assert get_values(read_content(f"x,y\n{units}\n1,0.5\n2,1.5\n", "y")) == [0.5, 1.5]


def test_title_above_a_single_column_is_skipped():
    assert get_values(read_content("Lake levels\n\ny\n0.5\n-1.25\n9\n")) == EXPECTED_Y


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("x;y\n0,5;1,234\n2;5,678\n", [1.234, 5.678]),
        ("x;y\n0,5;1.234\n2;987\n", [1234, 987]),
        ("x;y\n0.5;1.234\n2;987\n", [1.234, 987]),
        ('x,y\n0.5,"1,234"\n2,987\n', [1234, 987]),
    ],
)
def test_other_columns_determine_decimal_mark(content, expected):
    assert get_values(read_content(content, "y")) == expected


def test_decimal_option_does_not_change_the_numbers_of_a_workbook():
    pd.DataFrame({"y": [1.234, "2,5"]}).to_excel("x.xlsx", index=False)
    with pytest.raises(kk.InputError, match="is ambiguous"):
        io.read("x.xlsx")
    assert get_values(io.read("x.xlsx", decimal=",")) == [1.234, 2.5]


def test_codes_with_underscores_are_symbols():
    assert get_values(read_content("x\n11_1\n1_11\n11_1\n")) == ["11_1", "1_11", "11_1"]


@pytest.mark.parametrize("length", [200_000, 3_000_000])
@pytest.mark.parametrize("row", [0, 300])
def test_long_cell_is_read_without_changing_the_csv_module(length, row):
    limit, rows = csv.field_size_limit(), ["0.5,a\n"] * 301
    rows[row] = f"1.5,{'é' * length}\n"
    assert get_values(read_content("y,note\n" + "".join(rows), "y")).index(1.5) == row
    assert csv.field_size_limit() == limit


@pytest.mark.parametrize("state", ["hidden", "veryHidden"])
def test_hidden_sheet_is_read_only_if_named(state):
    with pd.ExcelWriter("x.xlsx") as writer:
        pd.DataFrame({"y": EXPECTED_Y}).to_excel(writer, sheet_name="new", index=False)
        pd.DataFrame({"y": [7] * 9}).to_excel(writer, sheet_name="old", index=False)
        writer.book["old"].sheet_state = state
    assert (get_values(io.read("x.xlsx")), io.read("x.xlsx").notes) == (EXPECTED_Y, [])
    assert get_values(io.read("x.xlsx", sheet="old")) == [7] * 9


@pytest.mark.parametrize(
    ("name", "encoding"),
    [
        *((name, "cp1252") for name in ("débit (m³/s)", "Temp °C", "preço", "Straße", "Nº")),
        ("уровень", "cp1251"),
        ("θερμοκρασία", "cp1253"),
        ("温度变化", "gb18030"),
    ],
)
def test_encoding_is_found_from_one_name_among_many_digits(name, encoding):
    rows = "".join(f"{1900 + i},{i * 7 % 13}.5\n" for i in range(500))
    assert read_content(f"year,{name}\n{rows}".encode(encoding)).columns == [name]


def test_encoding_with_no_evidence_is_an_error_that_shows_the_line():
    content = "t,y\n1,0.5\nÅ,2\n".encode("cp1252")
    with pytest.raises(kk.InputError, match=r'the line "\ufffd,2" .* --encoding'):
        read_content(content)
    assert get_values(read_content(content, {"t": "categorical"}, encoding="cp1252")) == ["1", "Å"]


def test_notes_are_logged_and_the_command_prints_them_once(run_cli, caplog, monkeypatch):
    notes = read_content("t,y\n1,0.5\n2,0.1\n3,0.7\n").notes
    assert caplog.messages == notes != []
    printed = []
    monkeypatch.setattr("kakure.cli.terminal.print_warning", printed.append)
    run_cli("fit x.csv -n 1")
    assert [text for text in printed if not text.startswith("Compiling")] == notes


def test_workbook_text_cells_determine_decimal_mark_of_other_text():
    pd.DataFrame({"x": ["1,200.5"], "y": ["1,042"]}).to_excel("x.xlsx", index=False)
    assert get_values(io.read("x.xlsx", "y")) == [1042]
    pd.DataFrame({"x": ["1.200,5"], "y": ["1.042"]}).to_excel("x.xlsx", index=False)
    with pytest.raises(kk.InputError, match="is ambiguous"):
        io.read("x.xlsx", "y")


@pytest.mark.parametrize("header", ["Na", "inf", "gap,inf", "x,y,2020", "id,10,20,30,40"])
def test_header_with_names_that_resemble_values_is_a_header(header):
    names = header.split(",")
    rows = "".join(",".join([cell] * len(names)) + "\n" for cell in ("0.5", "1.5", "0.25"))
    assert read_content(f"{header}\n{rows}").columns == names


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('word\ty\n"He\t1.5\nsaid\t2.5\nno"\t3.5\nc\t4.5\n', "line 2: the line has a quote"),
        ('y\tword\n1.5\t"He\n2.5\tsaid\n3.5\tno"\n4.5\tc\n', "line 2: the line has a quote"),
        ("month;y\n01.2024;1.234\n02.2024;987\n03.2024;2.500\n", "--decimal"),
        ("d,y\na,1.5\nb,2.5\nTotal,4.0\n,\nSource: x,\n", 'row 4, column "d": "Total" marks'),
    ],
)
def test_read_rejects_table_that_could_be_misparsed(tmp_path, content, message):
    (tmp_path / "x.txt").write_text(content)
    with pytest.raises(kk.InputError, match=message):
        io.read(tmp_path / "x.txt", "y")


@pytest.mark.parametrize(
    ("content", "column"), [("1,5\n2,25\n", None), ("a b\n1,5 7\n2,25 8,5\n", "a")]
)
def test_comma_between_digits_is_no_separator_if_it_is_the_decimal_mark(tmp_path, content, column):
    (tmp_path / "x.csv").write_text(content)
    data = io.read(tmp_path / "x.csv", column, decimal=",")
    assert data[data.columns[0]].tolist() == [1.5, 2.25]


def test_read_many_columns_parses_each_cell_and_skips_blank_rows():
    expected = np.arange(3 * 250).reshape(3, 250) + 0.5
    rows = [[f"v{i}" for i in range(250)], *expected.astype(str).tolist()]
    rows[1][0], rows[2][101], rows[3][249] = "", "NA", "$7.5"
    expected[0, 0], expected[1, 101], expected[2, 249] = np.nan, np.nan, 7.5
    rows.insert(2, [" "] * 250)
    content = "".join(f"{','.join(row)},\n" for row in rows).replace("v249,", "v249,note")
    data = read_content(content, rows[0])
    np.testing.assert_array_equal(np.column_stack([data[name] for name in rows[0]]), expected)


@pytest.mark.parametrize("max_enum_size", [0, 100])
def test_read_keys_and_symbols_by_enum_or_join_returns_each_row(max_enum_size, monkeypatch):
    monkeypatch.setattr("kakure.io.formats.table._MAX_ENUM_SIZE", max_enum_size)
    data = read_content("id,y\nb,sun\na,\n b,fog\nc,sun\n", "y", by="id")
    assert data["id"].tolist() == ["b", "a", "b", "c"]
    assert get_values(data) == ["sun", None, "fog", "sun"]


@pytest.mark.parametrize("symbols", [[7, -(2**62)], ["=a", None], [1, 2.5], [None, None]])
def test_register_arrays_decodes_long_and_short_dictionaries_alike(symbols):
    database, results = read_content(CLEAN_TABLE, "y").database, []
    for dictionary in symbols, symbols * 1000:
        query = database.register_arrays([("", attach_symbols(np.array([1, 0]), dictionary))]).query
        results.append((database.get_column_types(query), database.execute_query(query)))
    assert results[0] == results[1]
