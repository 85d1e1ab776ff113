"""kakure fit"""

import re
from contextlib import ExitStack
from dataclasses import dataclass, replace
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Exit, Option

import kakure as kk
from kakure import io
from kakure.cli.options import (
    FileOptions,
    FilesArgument,
    JsonOption,
    OutputOption,
    SeedOption,
    UnseenOption,
)
from kakure.cli.outputs import check_output
from kakure.cli.remote import SEQUENCE_ID_COLUMN, RemoteDataset, read_on_cluster
from kakure.cli.terminal import print_json, print_result, print_warning, show_progress
from kakure.core.errors import InputError, ObservationError, format_value
from kakure.data.values import get_symbols
from kakure.io.formats.table import SqlTable
from kakure.io.limits import require_memory
lazy from kakure.emissions.registry import family_names, normalize_family_name
lazy from kakure.inference.model_parts import get_parts
lazy from kakure.io.serialization.model_file import require_replaceable
lazy from kakure.model.hmm import replace_schema

EXAMPLE = "kakure fit quakes.csv --states 2 --column count:poisson -o m.json"
_FAMILY_NAMES = (
    "gaussian, categorical, poisson, bernoulli, binomial, multinomial, negative-binomial, "
    "exponential, gamma, lognormal, student-t, beta, vonmises, zero-inflated-NAME or NAME-mixture"
)
_JSON_FIELDS = (
    "log_likelihood", "converged", "stop_reason", "n_parameters", "aic", "bic",
    "n_steps", "n_sequences", "n_missing", "unused_states", "collapsed_states",
)  # fmt: skip
_EMISSION_MATRIX_COPIES = 8  # Probabilities, logs and counts, for concurrent restarts.
_SIGINT_EXIT_CODE = 130


@dataclass(frozen=True)
class FitSettings:
    """Options named as in `kk.fit`. None selects the default of that function."""

    covariance: Annotated[
        Literal["diagonal", "full", "spherical", "tied", "tied-diagonal"] | None,
        Option(help="For Gaussian columns. By default it is diagonal."),
    ] = None
    components: Annotated[int | None, Option(min=1, help="Mixture components per state.")] = None
    trials: Annotated[int | None, Option(min=1, help="Trials per binomial observation.")] = None
    lags: Annotated[int, Option(min=0, help="How many earlier values a mean depends on.")] = 0
    topology: Annotated[
        Literal["full", "left-to-right", "banded"] | None,
        Option(help="The allowed transitions. By default, all that the labels permit."),
    ] = None
    band: Annotated[
        int | None, Option(min=1, help="The maximum distance of a transition in --topology.")
    ] = None
    start: Annotated[
        Literal["free", "stationary"],
        Option(help="Estimate the initial distribution, or use the stationary one."),
    ] = "free"
    end: Annotated[bool | None, Option(help="Whether to learn end probabilities.")] = None
    min_duration: Annotated[
        float | None, Option(min=1, help="The minimum mean dwell time of a state, in steps.")
    ] = None
    pseudocounts: Annotated[float | None, Option(min=0, help="Added to every count.")] = None
    order: Annotated[
        int, Option(min=1, max=2, help="The order of the Markov chain. 2 needs --labels.")
    ] = 1
    method: Annotated[
        Literal["baum-welch", "viterbi"], Option(help="Learn from all paths, or the best.")
    ] = "baum-welch"
    max_iter: Annotated[int, Option(min=0, help="The maximum updates per restart.")] = 1000
    seed: SeedOption = 0


def fit(
    files: FilesArgument,
    n_states: Annotated[
        str | None,
        Option(
            "--states",
            "-n",
            metavar="N",
            help="The number of states, or a range to compare, such as 1-6.",
        ),
    ] = None,
    family: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help=f"{_FAMILY_NAMES}. Needed for integer data. For one column: --column NAME:FAMILY.",
        ),
    ] = None,
    *,
    output: OutputOption = None,
    as_json: JsonOption = False,
    file_options: FileOptions,
    settings: FitSettings,
    held_out: Annotated[
        list[str] | None, Option(metavar="FILE", help="Data to score each number of states on.")
    ] = None,
    criterion: Annotated[
        Literal["bic", "aic", "held-out"] | None,
        Option(help="The selection criterion. By default held-out with --held-out, or else bic."),
    ] = None,
    unseen: UnseenOption = "error",
    checkpoint: Annotated[
        Path | None, Option(help="A file from which the same command can resume if it is killed.")
    ] = None,
    scheduler: Annotated[
        str | None, Option(metavar="ADDRESS", help="Read and fit on this Dask cluster's workers.")
    ] = None,
) -> None:
    """Fit a model to files, print a summary and, with -o, save the model."""
    check_output(output, *files, *(held_out or ()))
    if output:
        require_replaceable(output)
    if checkpoint:
        check_output(checkpoint, *files, *(held_out or ()))
        if output and output.resolve() == checkpoint.resolve():
            raise InputError("the path is also that of --output.", argument="--checkpoint")
    state_counts = _parse_state_counts(n_states, file_options.labels)
    with show_progress("Fitting") as progress, ExitStack() as exit_stack:
        columns = _parse_column_families(file_options.columns or [])
        data: io.Dataset | RemoteDataset
        if scheduler is None:
            data = file_options.read_dataset(files, columns=columns, family=family)
            _check_memory(data, max(state_counts, default=1))
        elif held_out:
            raise InputError(
                "this option cannot be combined with --scheduler.",
                argument="--held-out",
                hint="Use kakure score.",
            )
        else:
            arguments = vars(file_options) | {"columns": columns, "family": family}
            data = exit_stack.enter_context(read_on_cluster(scheduler, files, arguments))
        families = dict(
            zip(data.columns, columns.values() or [None] * len(data.columns), strict=True)
        )
        options = {name: value for name, value in vars(settings).items() if value is not None}
        options |= data.options | {"unseen": unseen, "progress": progress, "checkpoint": checkpoint}
        options["family"] = {
            name: column_family or family for name, column_family in families.items()
        }
        selection = held_out_data = None
        if len(state_counts) > 1 or held_out or criterion:
            if held_out and isinstance(data, io.Dataset):
                held_out_data = _read_held_out(data, held_out, file_options)
            selection = _select_model(data, held_out_data, state_counts, criterion, options)
        with data.locate_errors():
            result = selection.best if selection else kk.fit(data.x, *state_counts, **options)
    if result.model.by == SEQUENCE_ID_COLUMN:
        schema = get_parts(result.model).schema._replace(by=None)
        result = replace(result, model=replace_schema(result.model, schema))
    fits = selection.fits if selection else (result,)
    is_interrupted = fits[-1].stop_reason == "interrupted" or len(fits) < len(state_counts)
    _save_model(result.model, output, is_interrupted)
    if as_json:
        print_json(
            _summarize_fit(result)
            | ({"fits": _summarize_selection(selection)} if selection else {})
        )
    else:
        print_result(f"{selection}\n\n{result}" if selection else result)
    if is_interrupted:
        raise Exit(_SIGINT_EXIT_CODE)


def _parse_state_counts(states: str | None, labels: str | None) -> range:
    """Parse --states. The range is empty if the labels determine the number of states."""
    if states is None:
        if not labels:
            raise InputError(
                "give the number of states, a range such as 1-6, or else --labels.",
                argument="--states",
            )
        return range(0)
    match = re.fullmatch(r"([1-9]\d{0,8})(?:-([1-9]\d{0,3}))?", states.strip())
    state_counts = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
    if not state_counts:
        raise InputError(
            f"expected a number, or a range such as 1-6, got {format_value(states)}.",
            argument="--states",
        )
    return state_counts


def _parse_column_families(columns: list[str]) -> dict[str, str | None]:
    families: dict[str, str | None] = {}
    for name, family in map(_parse_column_argument, columns):
        if name in families:
            raise InputError(f"{format_value(name)} is given twice.", argument="--column")
        families[name] = family
    return families


def _parse_column_argument(column: str) -> tuple[str, str | None]:
    """Split NAME:FAMILY. A suffix that resembles no family name is part of the column name."""
    name, colon, family = column.rpartition(":")
    try:
        return (name, normalize_family_name(family)) if colon else (column, None)
    except InputError:
        if get_close_matches(family.lower(), family_names(combined=True), cutoff=0.8):
            raise
        return column, None


def _check_memory(data: io.Dataset, n_states: int) -> None:
    n_symbols = sum(len(get_symbols(data.x[name]) or ()) for name in data.columns)
    if labels := data.options.get("labels"):
        n_states = max(n_states, len(get_symbols(data.x[labels]) or ()))
    operation = f"A fit of {n_states:,} states to {n_symbols:,} symbols"
    require_memory(8 * _EMISSION_MATRIX_COPIES * n_states * n_symbols, operation)


def _read_held_out(data: io.Dataset, files: list[str], file_options: FileOptions) -> io.Dataset:
    """Read the columns of `data` from `files`, with the same numeric or categorical types."""
    families = {
        name: "categorical" if get_symbols(data.x[name]) else "gaussian" for name in data.columns
    }
    has_columns = file_options.columns or isinstance(data.files[0], SqlTable)
    return file_options.read_dataset(files, columns=families if has_columns else None, labels=None)


def _select_model(
    data: io.Dataset | RemoteDataset,
    held_out_data: io.Dataset | None,
    state_counts: range,
    criterion: str | None,
    options: dict[str, Any],
) -> kk.Selection:
    if held_out_data is None:
        with data.locate_errors():
            return kk.select(data.x, state_counts, criterion=criterion, **options)
    names = [name for name in data.x if name != data.options.get("labels")]
    x = dict(zip(names, held_out_data.x.values(), strict=True))  # Headers may differ in case.
    held_out_options: dict[str, Any] = {
        "held_out": x,
        "held_out_lengths": held_out_data.options.get("lengths"),
    }
    try:
        return kk.select(data.x, state_counts, criterion=criterion, **held_out_options, **options)
    except InputError as error:
        is_held_out_error = isinstance(error, ObservationError) and error.argument == "held_out"
        with (held_out_data if is_held_out_error else data).locate_errors():
            raise


def _save_model(model: kk.HMM, output: Path | None, is_interrupted: bool) -> None:
    if output and is_interrupted and output.is_file():
        print_warning(f"Interrupted, so {output} is not overwritten.")
    elif output:
        model.save(output)


def _summarize_fit(result: kk.Fit) -> dict[str, object]:
    model_fields = {"n_states": result.model.n_states, "columns": result.model.columns}
    return {name: getattr(result, name) for name in _JSON_FIELDS} | model_fields


def _summarize_selection(selection: kk.Selection) -> list[dict[str, object]]:
    rows = list(map(_summarize_fit, selection.fits))
    for row, score in zip(rows, selection.held_out or (), strict=False):
        row["held_out"] = score
    return rows
