"""kakure decode"""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

import numpy as np
from typer import Option

import kakure as kk
from kakure import io
from kakure.cli.follow import filter_standard_input
from kakure.cli.options import (
    OUTPUT_FORMAT_HELP,
    FileOptions,
    FilesArgument,
    ModelFileArgument,
    OutputOption,
    StartOption,
    UnseenOption,
    load_model,
    parse_start,
)
from kakure.cli.outputs import check_not_sibling_table, check_output
from kakure.cli.terminal import resolve_output_format, show_progress
from kakure.core.errors import InputError
from kakure.core.types import Floats, Integers, Name
from kakure.data.parsing.cells import PROBABILITY_DECIMALS
from kakure.data.values import attach_symbols
from kakure.io.database import NamedArrays
from kakure.io.formats.conllu import ConlluRecords
from kakure.io.limits import require_memory
from kakure.io.segments import PathSegments
from kakure.io.writing import (
    TABLE_FORMATS,
    write_bed,
    write_conllu,
    write_rows,
    write_table,
)

EXAMPLE = "kakure decode m.json quakes.csv -o states.csv"


def decode(
    model_file: ModelFileArgument,
    files: FilesArgument,
    method: Annotated[
        Literal["viterbi", "posterior", "legal", "filter"],
        Option(
            help="viterbi: the most probable path. posterior: each step's most probable state. "
            "legal: the same, restricted to possible paths. filter: each step's most probable "
            "state given the past, which processes standard input line by line."
        ),
    ] = "viterbi",
    probabilities: Annotated[
        bool, Option("--probabilities", help="Add every state's probability.")
    ] = False,
    segments: Annotated[
        bool, Option("--segments", help="Write a row for each segment of one state.")
    ] = False,
    to: Annotated[
        Literal["csv", "tsv", "parquet", "bed", "bedgraph", "conllu"] | None,
        Option(help=OUTPUT_FORMAT_HELP),
    ] = None,
    *,
    output: OutputOption = None,
    file_options: FileOptions,
    unseen: UnseenOption = "error",
    start: StartOption = None,
) -> None:
    """Write each row with its state and that state's probability, or the path's segments."""
    check_output(output, model_file, *files)
    requested_format = resolve_output_format(
        output, to, [*TABLE_FORMATS, "bed", "bedgraph", "conllu"]
    )
    if requested_format == "conllu" and (probabilities or segments):
        raise InputError(
            "CoNLL-U has no field for probabilities or segments.",
            argument="--probabilities, --segments",
        )
    options = {"unseen": unseen} | parse_start(start)
    if (
        method == "filter"
        and files == ["-"]
        and not (output or segments)
        and to in (None, "csv", "tsv")
    ):
        filter_standard_input(
            load_model(model_file),
            file_options,
            options,
            probabilities,
            "\t" if to == "tsv" else ",",
        )
        return
    with show_progress("Decoding"):
        model = load_model(model_file)
        check_not_sibling_table(output, model.states, *files)
        data = file_options.read_dataset(files, model=model)
        supports_conllu = isinstance(data.files[0], ConlluRecords) and not (
            probabilities or segments
        )
        output_format = resolve_output_format(
            output, to, ["conllu"] * supports_conllu + [*TABLE_FORMATS, "bed", "bedgraph"]
        )
        if output_format in ("bed", "bedgraph") and probabilities:
            raise InputError(
                "BED has no field for probabilities.",
                argument="--probabilities",
                hint="Write --segments as CSV.",
            )
        states, posteriors = _decode_dataset(
            model, data, method, output_format in TABLE_FORMATS, options
        )
    if output_format == "conllu":
        write_conllu(output, data, states, model.states, model.label_column)
        return
    probability_columns = _build_probability_columns(
        states, posteriors, model.states if probabilities else ()
    )
    if output_format in ("bed", "bedgraph"):
        has_text_names = output_format == "bedgraph" and any(
            type(s) not in (int, float) for s in model.states
        )
        write_bed(output, data, states, range(model.n_states) if has_text_names else model.states)
    elif segments:
        path_segments = PathSegments.from_states(data, states)
        means = [
            (name, path_segments.compute_means(values)) for name, values in probability_columns
        ]
        rows = path_segments.to_relation(
            data, _build_output_columns(path_segments.states, model, means)
        )
        write_table(output, output_format, data.database, rows)
    else:
        write_rows(
            output, output_format, data, _build_output_columns(states, model, probability_columns)
        )


def _decode_dataset(
    model: kk.HMM, data: io.Dataset, method: str, needs_probabilities: bool, options: dict[str, Any]
) -> tuple[Integers, Floats | None]:
    """Return the states and, if `needs_probabilities`, the (steps, states) probabilities."""
    n_columns = 0.5 + model.n_states * (needs_probabilities + (method != "viterbi"))
    operation = f"Decoding {data.n_steps:,} steps of {model.n_states:,} states"
    require_memory(8 * data.n_steps * n_columns, operation)
    options = data.options | options
    with data.locate_errors():
        if method == "filter":
            filtered = model.filter(data.x, **options)
            return filtered.argmax(axis=1), filtered if needs_probabilities else None
        if method == "viterbi":
            path = model.viterbi(data.x, **options)
        else:
            path = model.posterior_decode(data.x, legal=method == "legal", **options)
        return path.states, model.posteriors(data.x, **options) if needs_probabilities else None


def _build_probability_columns(
    states: Integers, posteriors: Floats | None, names: Sequence[Name]
) -> NamedArrays:
    """Return the probability of the decoded state, then that of each state in `names`."""
    if posteriors is None:
        return []
    decoded_probabilities = np.take_along_axis(posteriors, states[:, None], axis=1)[:, 0]
    state_columns = zip(names, posteriors.T, strict=False)
    return [
        ("probability", decoded_probabilities),
        *((f"p_{name}", column) for name, column in state_columns),
    ]


def _build_output_columns(
    states: Integers, model: kk.HMM, probabilities: NamedArrays
) -> NamedArrays:
    """Return the state column, followed by the rounded `probabilities`."""
    rounded = [(name, values.round(PROBABILITY_DECIMALS)) for name, values in probabilities]
    return [("state", attach_symbols(states, model.states)), *rounded]
