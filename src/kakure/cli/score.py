"""kakure score"""

from kakure.cli.options import (
    FileOptions,
    FilesArgument,
    JsonOption,
    ModelFileArgument,
    StartOption,
    UnseenOption,
    load_model,
    parse_start,
)
from kakure.cli.outputs import check_output
from kakure.cli.terminal import print_json, print_result, show_progress
from kakure.core.display import DisplayTable

EXAMPLE = "kakure score m.json quakes.csv"


def score(
    model_file: ModelFileArgument,
    files: FilesArgument,
    *,
    as_json: JsonOption = False,
    file_options: FileOptions,
    unseen: UnseenOption = "error",
    start: StartOption = None,
) -> None:
    """Print the log-likelihood of files, and of each of their sequences."""
    check_output(None, model_file, *files)
    with show_progress("Scoring"):
        model = load_model(model_file)
        data = file_options.read_dataset(files, model=model)
        with data.locate_errors():
            scores = model.log_likelihoods(
                data.x, unseen=unseen, **data.options, **parse_start(start)
            )
    total, n_steps, (names, lengths) = float(scores.sum()), data.n_steps, data.sequences
    rows = list(zip(map(str, names), lengths.tolist(), scores.tolist(), strict=True))
    if as_json:
        sequences = [
            {"name": name, "n_steps": length, "log_likelihood": value}
            for name, length, value in rows
        ]
        print_json({"log_likelihood": total, "n_steps": n_steps, "sequences": sequences})
        return
    print_result(
        f"Log-likelihood {total:.4f}, or {total / n_steps:.6g} for each of {n_steps:,} steps"
    )
    if len(rows) > 1:
        header = ["sequence", "steps", "log-likelihood"]
        print_result(DisplayTable("", header, rows, formats=["", "", ".4f"]).to_text())
