"""Tables keep their values, and format them only for display."""

import numpy as np
import pandas as pd

from kakure.core.display import DisplayTable, FormattedValue

TABLE = DisplayTable(
    "States",
    ["state", "steps", "dwell time"],
    [["<a>", np.int64(1200), np.float64(2.345)], [7, 3, FormattedValue(np.inf, "infinite")]],
    formats=["", ",", ".1f"],
)


def test_to_text_applies_column_formats_and_cell_overrides():
    assert TABLE.to_text().splitlines() == [
        "States",
        "  state  steps  dwell time",
        "    <a>  1,200         2.3",
        "      7      3    infinite",
    ]


def test_to_html_escapes_and_highlights_formatted_cells():
    html = TABLE._replace(highlighted_cells=frozenset({(0, 1)})).to_html()
    assert ">&lt;a&gt;</td>" in html
    assert "<mark><b>1,200</b></mark>" in html
    assert (html.count("<mark>"), html.count("<th "), html.count("<td ")) == (1, 3, 6)


def test_to_columns_keeps_unrounded_values_and_their_types():
    expected = pd.DataFrame(
        {"state": ["<a>", 7], "steps": [1200, 3], "dwell time": [2.345, np.inf]}
    )
    pd.testing.assert_frame_equal(pd.DataFrame(TABLE.to_columns()), expected, check_exact=True)


def test_to_columns_keeps_columns_with_repeated_names():
    columns = DisplayTable("", ["t", "t", "t_2", 0], [[1, 2, 3, 4]]).to_columns()
    actual = {name: column.item() for name, column in columns.items()}
    assert actual == {"t": 1, "t_2": 2, "t_2_2": 3, "0": 4}


def test_format_rows_leaves_text_in_numeric_column_unchanged():
    table = DisplayTable("", ["p"], [[0.5], ["..."]], formats=[".2f"])
    assert table.format_rows() == [["0.50"], ["..."]]


def test_to_text_aligns_wide_escaped_and_highlighted_cells():
    table = DisplayTable("", ["a", "b"], [["隠れ", 1], ["\n", 2]], frozenset({(1, 1)}))
    assert table.to_text().splitlines()[1:] == ["     a   b", "  隠れ   1", "    \\n   2*"]
