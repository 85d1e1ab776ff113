"""The table of the Viterbi path's segments."""

import numpy as np

from kakure.core.display import DisplayTable, FormattedValue
from kakure.core.types import Array
from kakure.inference.paths import Path
from kakure.model.description import format_count
from kakure.reporting.view import ReportContext

_MAX_ROWS = 200


def build_segment_table(context: ReportContext) -> DisplayTable:
    """Return the `_MAX_ROWS` longest segments, in path order.

    As in `kakure decode --segments`, positions are 1-based within a sequence, and include `last`.
    """
    data, names = context.data, context.sequence_names
    lengths, posteriors = data.row_lengths, data.drop_absent_steps(context.posteriors)
    segments = Path(data.drop_absent_steps(context.path.states), np.nan, lengths, ()).segments
    title = f"{format_count(len(segments), 'segment')} of the best path"
    offsets = lengths.cumsum() - lengths
    if len(segments) > _MAX_ROWS:
        longest = np.argpartition(segments.start - segments.end, _MAX_ROWS)[:_MAX_ROWS]
        segments = segments[np.sort(longest)].view(np.recarray)
        title = f"The {_MAX_ROWS} longest of {title}"
    # A frame's default index only numbers its rows.
    time_axis = context.time_axis if context.time_axis and context.time_axis[0] != "step" else None
    times = time_axis and data.drop_absent_steps(time_axis[1])
    rows: list[list[object]] = []
    for start, end, state in segments.tolist():
        sequence = int(offsets.searchsorted(start, side="right")) - 1
        steps = np.array([start, end - 1])
        bounds = (steps - offsets[sequence] + 1).tolist()
        bounds += [] if times is None else _format_times(times[steps])
        probability = posteriors[start:end, state].mean()
        name, state_name = names[sequence] if names else sequence + 1, context.model.states[state]
        rows.append([name, state_name, *bounds, end - start, probability])
    time_titles = [f"first {time_axis[0]}", f"last {time_axis[0]}"] if time_axis else []
    header = ["sequence", "state", "first", "last", *time_titles, "steps", "mean P(state)"]
    first_column = int(data.n_sequences == 1)
    rows = [row[first_column:] for row in rows]
    formats = [""] * (len(header) - 2) + [",", ".3f"]
    return DisplayTable(title, header[first_column:], rows, formats=formats[first_column:])


def _format_times(times: Array) -> list[object]:
    if times.dtype.kind != "M":
        return list(times)
    return list(
        map(FormattedValue, times, np.datetime_as_string(times, "auto").tolist(), strict=True)
    )
