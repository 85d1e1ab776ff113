"""kakure sample"""

from typing import Annotated, Literal

import numpy as np
from typer import Option

from kakure.cli.options import (
    OUTPUT_FORMAT_HELP,
    ModelFileArgument,
    OutputOption,
    SeedOption,
    StartOption,
    load_model,
    parse_start,
)
from kakure.cli.outputs import check_output
from kakure.cli.terminal import resolve_output_format, show_progress
from kakure.core.errors import InputError, Location
from kakure.core.types import Array
from kakure.data.grouping import split_column_names
from kakure.data.values import attach_symbols, factorize_column
from kakure.io.columns import get_covariate_schemas
from kakure.io.database import Database, NamedArrays
from kakure.io.files import TemporaryStorage
from kakure.io.limits import require_memory
from kakure.io.writing import TABLE_FORMATS, write_table
lazy from kakure.data.time_grid import build_sample_times

EXAMPLE = "kakure sample m.json --steps 500 -o simulated.csv"


def sample(
    model_file: ModelFileArgument,
    n_steps: Annotated[int, Option("--steps", min=1, help="The sequence's length.")] = 100,
    seed: SeedOption = 0,
    start: StartOption = None,
    to: Annotated[Literal["csv", "tsv", "parquet"] | None, Option(help=OUTPUT_FORMAT_HELP)] = None,
    output: OutputOption = None,
) -> None:
    """Draw a sequence from a model, with its states."""
    check_output(output, model_file)
    output_format = resolve_output_format(output, to, TABLE_FORMATS)
    with show_progress("Sampling"):
        model = load_model(model_file)
        if any(schema.names for schema in get_covariate_schemas(model).values()):
            raise InputError(
                "the model needs covariates.",
                location=Location(file=model_file),
                hint="In Python, pass them to model.sample.",
            )
        n_features = model.emissions.n_features
        require_memory(8 * n_steps * (2 + 3 * n_features), f"Sampling {n_steps:,} steps")
        x, states = model.sample(n_steps, seed, **parse_start(start))
    names = model.default_columns or (
        [f"x{i}" for i in range(n_features)] if n_features > 1 else ["x"]
    )
    # Write the model's key and time columns too, so that the model can read the output.
    key_columns = split_column_names(model.by) if model.by else []
    columns: NamedArrays = [(name, np.ones(len(x), int)) for name in key_columns]
    if model.time:
        columns += [(model.time, build_sample_times(model.time_step, len(x)))]
    columns += zip(names, map(_to_output_column, x.reshape(len(x), -1).T), strict=True)
    columns += [("state", attach_symbols(states, model.states))]
    database = Database(TemporaryStorage())
    write_table(output, output_format, database, database.register_arrays(columns))


def _to_output_column(values: Array) -> Array:
    """Return a numeric or categorical column. In a mixed sample, numbers have dtype object."""
    numbers = np.array(values.tolist()) if values.dtype == object else values
    if numbers.dtype.kind in "iuf":
        return numbers
    symbols, codes = factorize_column(values.astype(object))
    return attach_symbols(codes, symbols)
