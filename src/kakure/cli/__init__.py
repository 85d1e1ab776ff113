"""The `kakure` command. Commands use the engine through `kk`, which imports it lazily."""

import atexit
import gc
import logging
import sys
from typing import Annotated, cast

from typer import Exit, Option, Typer
from typer.core import TyperGroup
from typer.main import get_command

import kakure as kk
from kakure.cli import decode, evaluate, explain, fit, report, sample, score
from kakure.cli.messages import format_error
from kakure.cli.options import expand_option_groups
from kakure.cli.terminal import StderrHandler
from kakure.core.errors import InputError

app = Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
for command, example in (
    (fit.fit, fit.EXAMPLE),
    (decode.decode, decode.EXAMPLE),
    (score.score, score.EXAMPLE),
    (evaluate.evaluate, evaluate.EXAMPLE),
    (sample.sample, sample.EXAMPLE),
    (explain.explain, explain.EXAMPLE),
    (report.report, report.EXAMPLE),
):
    app.command(epilog=f"\b\nExample:\n  {example}")(expand_option_groups(command))


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"kakure {kk.__version__}")
        raise Exit


@app.callback()
def parse_global_options(
    version: Annotated[
        bool, Option("--version", callback=_print_version, help="Show the version.")
    ] = False,
) -> None:
    """Hidden Markov models: fit one to a file, then decode, score, sample or explain."""


def _get_options() -> dict[str, str]:
    """Map the running command's parameter names, which match the library's, to its options."""
    commands = cast(TyperGroup, get_command(app)).commands
    parameters = next(
        (commands[argument].params for argument in sys.argv[1:] if argument in commands), []
    )
    return {p.name: p.opts[0] for p in parameters if p.name and p.opts[0][0] == "-"}


def main() -> None:
    """Run a command. Invalid input gives one line on standard error, without a traceback."""
    # Numba allocates so many objects that cycle collection takes a fifth of a short run.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    logger, handler = logging.getLogger("kakure"), StderrHandler()
    logger.addHandler(handler)
    try:
        app(prog_name="kakure")
    except InputError as error:
        sys.exit(f"Error: {format_error(error, _get_options())}")
    except OSError as error:
        sys.exit(
            f"Error: {error.filename}: {error.strerror}." if error.filename else f"Error: {error}"
        )
    except MemoryError as error:
        sys.exit(f"Error: there is not enough memory. {error}")
    finally:
        logger.removeHandler(handler)
