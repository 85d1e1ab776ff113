"""kakure evaluate"""

import kakure as kk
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
from kakure.cli.terminal import print_json, print_result, show_progress
from kakure.core.errors import InputError

EXAMPLE = "kakure evaluate tagger.json dev.conllu"
_JSON_FIELDS = "accuracy", "known_accuracy", "unseen_accuracy", "n_steps", "n_unseen"


def evaluate(
    model_file: ModelFileArgument,
    files: FilesArgument,
    *,
    as_json: JsonOption = False,
    file_options: FileOptions,
    unseen: UnseenOption = "error",
    start: StartOption = None,
) -> None:
    """Decode labelled files without their labels, and print the accuracy and confusion matrix."""
    with show_progress("Evaluating"):
        model = load_model(model_file)
        if not (labels := file_options.labels or model.label_column):
            raise InputError("name the column that holds the true states.", argument="--labels")
        data = file_options.read_dataset(files, model=model, labels=labels)
        with data.locate_errors():
            result = kk.evaluate(model, data.x, unseen=unseen, **data.options, **parse_start(start))
    if as_json:
        print_json({name: getattr(result, name) for name in _JSON_FIELDS})
    else:
        print_result(result)
