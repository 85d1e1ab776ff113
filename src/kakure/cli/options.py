"""The arguments and options that several commands take."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, is_dataclass
from functools import wraps
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

import kakure as kk
from kakure import io
from kakure.core.errors import InputError, Location, format_value
from kakure.data.parsing.cells import parse_missing_values
from kakure.io.columns import ColumnRequest
from kakure.io.formats.parse_options import ParseOptions

OUTPUT_FORMAT_HELP = "The format to write, if the output has no suffix for one."
_FILES_HELP = "Tables, BED, FASTA, CoNLL-U or text, gzipped or not. Give - for standard input."

FilesArgument = Annotated[list[str], Argument(metavar="FILE", help=_FILES_HELP)]
ModelFileArgument = Annotated[str, Argument(metavar="MODEL", help="A model's JSON file.")]
OutputOption = Annotated[
    Path | None, Option("--output", "-o", metavar="FILE", help="The file to write.")
]
JsonOption = Annotated[bool, Option("--json", help="Print one JSON object instead.")]
SeedOption = Annotated[int, Option(min=0, help="The same seed gives the same result.")]
UnseenOption = Annotated[
    Literal["error", "missing"], Option(help="How to treat an unknown symbol.")
]
StartOption = Annotated[
    str | None,
    Option(
        metavar="P,P,...", help="Override the initial distribution: stationary, or probabilities."
    ),
]


def parse_start(text: str | None) -> dict[str, Any]:
    """Return the library's option for `--start`, if it is given."""
    if text in (None, "stationary"):
        return {"start": text} if text else {}
    try:
        return {"start": [float(token) for token in str(text).split(",")]}
    except ValueError:
        expected = '"stationary", or probabilities with commas'
        raise InputError(
            f"expected {expected}, got {format_value(text)}.", argument="--start"
        ) from None


def load_model(path: str) -> kk.HMM:
    model = kk.load(path)
    if model.requires_transitions:
        raise InputError(
            "the model was fitted with a transition matrix for each step, which no command can "
            "supply.",
            location=Location(file=path),
            hint="In Python, pass the matrices to its methods.",
        )
    return model


@dataclass(frozen=True)
class FileOptions:
    """Options for reading data files, named as in `io.read`."""

    columns: Annotated[
        list[str] | None,
        Option("--column", "-c", metavar="NAME", help="A column to model. Repeat it for more."),
    ] = None
    by: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="A column that identifies the sequence. Repeat it for more."),
    ] = None
    time: Annotated[str | None, Option(metavar="NAME", help="A column that orders the rows.")] = (
        None
    )
    time_step: Annotated[
        str | None,
        Option(
            metavar="STEP", help='The interval of --time: 5, "1 day", or rows to ignore time gaps.'
        ),
    ] = None
    labels: Annotated[
        str | None, Option(metavar="NAME", help="A column of the states, where known.")
    ] = None
    covariates: Annotated[
        list[str] | None,
        Option("--covariate", metavar="NAME", help="A column that the emissions depend on."),
    ] = None
    transition_covariates: Annotated[
        list[str] | None,
        Option(
            "--transition-covariate",
            metavar="NAME",
            help="A column that the transitions depend on.",
        ),
    ] = None
    format: Annotated[
        Literal["table", "bed", "fasta", "dna", "protein", "conllu", "words", "characters"] | None,
        Option(help="Needed for plain text: its words, or its characters."),
    ] = None
    sheet: Annotated[
        str | None, Option(metavar="NAME", help="The sheet, if a spreadsheet has several.")
    ] = None
    header: Annotated[
        bool | None, Option(help="Whether a table has a header, if that is unclear.")
    ] = None
    decimal: Annotated[
        Literal[".", ","] | None, Option(help="The decimal mark, if that is unclear.")
    ] = None
    encoding: Annotated[
        str | None, Option(metavar="NAME", help="The text encoding, such as cp1250.")
    ] = None
    units: Annotated[bool, Option("--units", help="The row below the header holds units.")] = False
    wide: Annotated[
        bool, Option("--wide", help="Each row is a sequence, with a column for each step.")
    ] = False
    time_format: Annotated[
        str | None, Option(metavar="FORMAT", help="The format of --time, such as %d/%m/%Y.")
    ] = None
    missing_values: Annotated[
        list[str] | None,
        Option(
            "--missing", metavar="VALUE", help="A marker of missing values. Repeat it for more."
        ),
    ] = None

    def read_dataset(self, files: Sequence[str], **overrides: Any) -> io.Dataset:
        return io.read(files, **(vars(self) | overrides))

    def build_parse_options(self, request: ColumnRequest) -> ParseOptions:
        """Return the parse options for cells that do not pass through `io.read`."""
        parsed = self.missing_values and parse_missing_values(self.missing_values)
        missing = parsed or (request.model.missing_values if request.model else None)
        return request.build_parse_options(
            self.header,
            self.decimal,
            units=self.units,
            time_format=self.time_format,
            missing_values=missing,
        )


def expand_option_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Replace each dataclass parameter of `command` by its fields: Typer has no option groups."""
    groups, parameters = {}, list[inspect.Parameter]()
    for name, parameter in inspect.signature(command).parameters.items():
        if isinstance(group_type := parameter.annotation, type) and is_dataclass(group_type):
            groups[name] = group_type
            parameters += inspect.signature(group_type).parameters.values()
        else:
            parameters.append(parameter)

    @wraps(command)
    def run_command(**arguments: object) -> None:
        for name, group_type in groups.items():
            arguments[name] = group_type(
                **{field: arguments.pop(field) for field in group_type.__dataclass_fields__}
            )
        command(**arguments)

    signature = inspect.Signature([p.replace(kind=p.KEYWORD_ONLY) for p in parameters])
    vars(run_command)["__signature__"] = signature
    run_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run_command
