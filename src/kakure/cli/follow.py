"""kakure decode --method filter: write one output row for each line of standard input."""

import csv
import sys
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from io import TextIOWrapper
from typing import Any

import kakure as kk
from kakure.cli.options import FileOptions
from kakure.cli.terminal import print_warning
from kakure.core.errors import InputError, Location, ObservationError
from kakure.core.types import Observations
from kakure.data.parsing import cells
from kakure.io.columns import ColumnRequest, get_covariate_schemas
from kakure.io.files import validate_encoding
from kakure.io.streaming_csv import StreamingCsvReader
from kakure.io.writing import deduplicate_column_names

_TIME_KEY = "(time)"  # The key of a row's time. It differs from every column name.


def filter_standard_input(
    model: kk.HMM,
    file_options: FileOptions,
    model_options: dict[str, Any],
    writes_all_probabilities: bool,
    separator: str,
) -> None:
    """Filter each row as soon as it is read, so that the input may be unbounded.

    `model_options` holds the library options `unseen` and `start`.
    """
    if unsupported := [
        name for name in ("labels", "format", "sheet", "wide") if getattr(file_options, name)
    ]:
        raise InputError(
            "this option needs the complete input.",
            argument=f"--{unsupported[0]}",
            hint="Name a file instead.",
        )
    roles = {"by": file_options.by, "time": file_options.time}
    covariate_columns = {
        name: getattr(file_options, name) for name in ("covariates", "transition_covariates")
    }
    request = ColumnRequest.from_arguments(
        file_options.columns, None, model, roles, covariate_columns
    )
    text = TextIOWrapper(
        sys.stdin.buffer, validate_encoding(file_options.encoding or "utf-8"), newline=""
    )
    reader = StreamingCsvReader(
        text, request, parse_options := file_options.build_parse_options(request)
    )
    for warning in reader.notes:
        print_warning(f"{reader.name}: {warning}")
    sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]
    writer = csv.writer(sys.stdout, delimiter=separator, lineterminator="\n")

    def write_row(row: Sequence[object]) -> None:
        writer.writerow(map(cells.escape_formula, row))
        sys.stdout.flush()

    probability_columns = [f"p_{name}" for name in model.states] if writes_all_probabilities else []
    write_row(
        deduplicate_column_names([*reader.header, "state", "probability", *probability_columns])
    )
    streams: dict[tuple[str, ...], kk.Stream] = defaultdict(
        partial(model.stream, start=model_options.get("start"))
    )
    n_features, schemas = model.emissions.n_features, get_covariate_schemas(model)
    # With no options, an update takes a faster path.
    options: dict[str, Any] = {"unseen": "missing"} if model_options["unseen"] == "missing" else {}
    options |= (
        {"missing_values": parse_options.missing_values} if file_options.missing_values else {}
    )
    options |= {"time_step": file_options.time_step} if file_options.time_step else {}
    names = model.default_columns or [f"x{i}" for i in range(n_features)]
    for row in reader:
        covariates = iter(row.values[n_features:])
        options |= {
            argument: {name: next(covariates) for name in schema.names}
            for argument, schema in schemas.items()
            if schema.names
        }
        try:
            observation: Observations | None
            observation = row.values[0] if n_features == 1 else row.values[:n_features]
            if row.time is not None:
                observation = dict(zip(names, row.values, strict=False)) | {_TIME_KEY: row.time}
                options |= {"by": None, "time": _TIME_KEY}
            filtered = streams[row.sequence_key].update(observation, **options)
        except ObservationError as error:
            raise InputError(
                error.reason,
                location=Location(file=reader.name, row=row.row_number),
                hint=error.hint,
            ) from None
        probabilities = filtered.reshape(-1).round(cells.PROBABILITY_DECIMALS).tolist()
        state = int(filtered.argmax())
        extra_cells = probabilities if writes_all_probabilities else ()
        write_row([*row.cells, model.states[state], probabilities[state], *extra_cells])
