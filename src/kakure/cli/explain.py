"""kakure explain"""

import re
from typing import Annotated, Any

from typer import Argument, Option

import kakure as kk
from kakure.cli.options import (
    FileOptions,
    ModelFileArgument,
    StartOption,
    UnseenOption,
    load_model,
    parse_start,
)
from kakure.cli.terminal import print_result, show_progress
from kakure.core.errors import InputError, Location
from kakure.data.parsing.cells import CellError, parse_literal, parse_symbols
from kakure.data.parsing.numbers import NumberParser
from kakure.io.columns import ColumnRequest, get_feature_symbols
from kakure.io.formats.parse_options import ParseOptions

EXAMPLE = "kakure explain boxes.json --observations red,white,red"
_SEPARATORS = ";\N{FULLWIDTH COMMA}\N{IDEOGRAPHIC COMMA}\N{FULLWIDTH SEMICOLON}\N{ARABIC COMMA}"


def explain(
    model_file: ModelFileArgument,
    file: Annotated[str | None, Argument(metavar="FILE", help="A file of one sequence.")] = None,
    observations: Annotated[
        str | None,
        Option("--observations", "-x", help="The sequence itself, with commas or spaces."),
    ] = None,
    *,
    file_options: FileOptions,
    unseen: UnseenOption = "error",
    start: StartOption = None,
) -> None:
    """Show the alpha, beta, gamma, xi, delta and psi tables of a short sequence."""
    if (file is None) == (observations is None):
        raise InputError("give either a FILE or --observations.")
    with show_progress("Explaining"):
        model = load_model(model_file)
        options: dict[str, Any] = {"unseen": unseen} | parse_start(start)
        if file is None:
            parse_options = file_options.build_parse_options(
                ColumnRequest.from_arguments(None, None, model, {}, {})
            )
            tables = model.explain(
                _parse_observations(model, observations or "", parse_options), **options
            )
        else:
            data = file_options.read_dataset([file], model=model)
            if (n_sequences := len(data.sequences[1])) > 1:
                raise InputError(
                    f"explain takes one sequence, not {n_sequences}.", location=Location(file=file)
                )
            options |= {name: value for name, value in data.options.items() if name != "lengths"}
            with data.locate_errors():
                tables = model.explain(data.x, **options)
    print_result(tables)


def _parse_observations(model: kk.HMM, text: str, parse_options: ParseOptions) -> list[object]:
    """Parse the value of --observations. Single-character symbols need no separators."""
    if (n_features := model.emissions.n_features) > 1:
        raise InputError(
            f"the model has {n_features} features, so give a FILE instead.",
            argument="--observations",
        )
    (symbols,) = get_feature_symbols(model.emissions)
    separators = "".join(c for c in _SEPARATORS if not any(c in str(s) for s in symbols or ()))
    tokens = re.findall(rf"[^,{separators}\s]+", text)
    if symbols is None:
        try:
            cells = [
                "" if parse_literal(token) in parse_options.missing_symbols else token
                for token in tokens
            ]
            return list(NumberParser(".").parse_cells(cells))
        except CellError as error:
            raise InputError(str(error), argument="--observations") from None
    if all(len(str(symbol)) == 1 for symbol in symbols) and len(tokens) == 1:
        tokens = list(tokens[0])
    return list(parse_symbols(tokens, symbols, parse_options.missing_symbols))
