"""kakure report"""

from pathlib import Path
from typing import Annotated

from typer import Option

import kakure as kk
from kakure.cli.options import (
    FileOptions,
    FilesArgument,
    ModelFileArgument,
    StartOption,
    UnseenOption,
    load_model,
    parse_start,
)
from kakure.cli.outputs import check_html_output, check_output
from kakure.cli.terminal import show_progress

EXAMPLE = "kakure report m.json quakes.csv -o report.html"


def report(
    model_file: ModelFileArgument,
    files: FilesArgument,
    *,
    output: Annotated[Path, Option("--output", "-o", help="The HTML file to write.")],
    file_options: FileOptions,
    unseen: UnseenOption = "error",
    start: StartOption = None,
) -> None:
    """Write one HTML page with the summary, plots, intervals, residuals and segments."""
    check_output(output, model_file, *files)
    check_html_output(output)
    with show_progress("Reporting"):
        model = load_model(model_file)
        data = file_options.read_dataset(files, model=model)
        with data.locate_errors():
            kk.report(model, data.x, output, unseen=unseen, **data.options, **parse_start(start))
