"""The JSON model file. docs/model-file.md describes the format."""

import inspect
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import msgspec
import numpy as np
lazy from scipy.sparse import coo_array, sparray

from kakure.core import validation
from kakure.core.errors import InputError, Location, format_value
from kakure.core.types import PathName
from kakure.data.time_step import ROWS
from kakure.emissions import FAMILIES, Emissions
from kakure.inference.model_parts import ModelParts
from kakure.io import limits
from kakure.io.files import InputFile, TemporaryStorage, open_output
from kakure.transitions import TRANSITION_MODELS, Logit
from kakure.transitions.edges import is_sparse

VERSION = 2
_MEMORY_PER_FILE_BYTE = 12  # For the parsed Python objects.
_Names = list[str | int | float | bool]


class _Edges(msgspec.Struct, forbid_unknown_fields=True):
    """A sparse matrix in coordinate format: the row, column and value of each entry."""

    sources: list[int]
    targets: list[int]
    probabilities: list[float]
    previous: list[int] | None = None  # For a second order.


class _Header(msgspec.Struct):
    format: Literal["kakure-hmm"] = "kakure-hmm"
    version: int = 1


class _Document(_Header, kw_only=True, forbid_unknown_fields=True):
    columns: list[str] | None = None
    by: str | None = None
    time: str | None = None
    time_step: int | float | str | None = None
    label_column: str | None = None
    missing_values: _Names | None = None
    requires_transitions: bool = False
    states: _Names | None = None
    start: list[float]
    transitions: list[list[float | list[float]]] | dict[str, Any]
    end: list[float | list[float]] | None = None
    emissions: dict[str, Any]
    learned_zeros: dict[str, list[list[int]]] | None = None


_ARGUMENT_NAMES = [
    name for name in _Document.__struct_fields__ if name not in _Header.__struct_fields__
]


def get_fields(model: ModelParts) -> dict[str, object]:
    """Return the arguments of `HMM` that do not have their default values."""
    arguments = model.arguments
    fields = {name: arguments[name] for name in _ARGUMENT_NAMES}
    fields["learned_zeros"] = {
        n: array.tolist() for n, array in model.learned_zeros.items()
    } or None
    if exported := model.chain.export_model(is_sparse(model.transitions)):
        kind = {} if exported.kind == Logit.kind else {"kind": exported.kind}
        fields["transitions"] = kind | exported.arguments
    return {
        name: value for name, value in fields.items() if value is not None and value is not False
    }


def write_model(path: PathName, model: ModelParts) -> None:
    require_replaceable(path)
    document = {"format": _Header().format, "version": VERSION} | get_fields(model)
    with open_output(path) as file:
        file.write(f"{_format_json(document)}\n".encode())


def require_replaceable(path: PathName) -> None:
    """Raise if `path` is a non-empty file that is not a model, which saving would destroy."""
    if not (Path(path).is_file() and Path(path).stat().st_size):
        return
    try:
        content = _parse_json(path)
    except InputError:
        content = None
    is_model = isinstance(content, dict) and content.keys() >= {"start", "transitions", "emissions"}
    if not is_model:
        raise InputError(
            "the file exists, and is not a model file.",
            location=_get_location(path),
            hint="Remove it, or name another.",
        )


def _get_location(path: PathName) -> Location:
    return Location(file=str(path))


def _get_edge_fields(matrix: sparray) -> dict[str, object]:
    entries = matrix.tocoo()
    axes = zip(("previous", "sources", "targets")[-entries.ndim :], entries.coords, strict=True)
    return {**dict(axes), "probabilities": entries.data}


def _format_json(value: object, indent: str = "") -> str:
    """Return JSON in which each row of a matrix is on a separate line."""
    inner_indent = indent + "  "
    if isinstance(value, Emissions):
        value = {"family": value.family} | value.arguments
    if is_sparse(value):
        value = _get_edge_fields(value)
    if isinstance(value, dict):
        pairs = (
            f"{_format_json(key)}: {_format_json(item, inner_indent)}"
            for key, item in value.items()
        )
        brackets, items = "{}", list(pairs)
    elif isinstance(value, list | np.ndarray) and len(value) and _is_multiline_item(value[0]):
        brackets, items = "[]", [_format_json(row, inner_indent) for row in value]
    else:
        return json.dumps(
            value.tolist() if isinstance(value, np.ndarray) else value, ensure_ascii=False
        )
    body = f",\n{inner_indent}".join(items)
    return f"{brackets[0]}\n{inner_indent}{body}\n{indent}{brackets[1]}"


def _is_multiline_item(item: object) -> bool:
    return isinstance(item, np.ndarray | Emissions)


@np.errstate(over="ignore")  # Validation rejects any value that overflows.
def read_model[Model](path: PathName, build: Callable[..., Model]) -> Model:
    """Call `build` with the file's fields, which are named as the arguments of `HMM`."""
    content = _parse_json(path)
    try:
        version = msgspec.convert(content, _Header).version
        if not 1 <= version <= VERSION:
            hint = "Upgrade kakure to open it." if version > VERSION else None
            raise InputError(
                f"the format is version {version}, and this release reads 1 to {VERSION}.",
                hint=hint,
            )
        document = msgspec.convert(content, _Document)
        limits.require_at_most(len(document.start), limits.MAX_STATES, "states", argument="start")
        arguments = {name: getattr(document, name) for name in _ARGUMENT_NAMES}
        if version == 1 and document.time_step is None:
            arguments["time_step"] = ROWS
        arguments["emissions"] = _build_emissions(document.emissions, "emissions")
        if isinstance(transitions := document.transitions, dict):
            arguments["transitions"] = _build_transitions(transitions, len(document.start))
        return build(**arguments)
    except msgspec.ValidationError as error:
        raise InputError(str(error), location=_get_location(path)) from None
    except InputError as error:
        # Here `argument` is a field of the file, not an argument that the caller passed.
        reason = ": ".join(map(str, filter(None, [error.argument, error.location, error.reason])))
        raise InputError(reason, location=_get_location(path), hint=error.hint) from None


def _parse_json(path: PathName) -> object:
    file = InputFile(path, TemporaryStorage())
    limits.require_at_most(
        file.size, limits.MAX_MODEL_BYTES, "bytes", location=Location(file=file.name)
    )
    limits.require_memory(_MEMORY_PER_FILE_BYTE * file.size, f"Loading {file.name}")
    content = file.path.read_bytes()
    try:
        return msgspec.json.decode(text := content.decode(json.detect_encoding(content)))
    except (ValueError, RecursionError) as error:
        reason = str(error)
        if match := re.search(r"\(byte (\d+)\)", reason):
            line = text.encode().count(b"\n", 0, int(match[1])) + 1
            reason = reason.replace(match[0], f"(line {line})")
        raise InputError(
            f"not a model file, as it is not valid JSON: {reason}.", location=_get_location(path)
        ) from None


def _build_transitions(fields: dict[str, object], n_states: int) -> object:
    if not fields.keys() & {"kind", "at_origin", "slopes"}:
        return _build_sparse_matrix(fields, n_states)
    arguments = dict(fields)
    kind = arguments.pop("kind", Logit.kind)
    constructor = TRANSITION_MODELS[
        validation.validate_choice("transitions.kind", kind, TRANSITION_MODELS)
    ]
    if isinstance(at_origin := arguments.get("at_origin"), dict):
        arguments["at_origin"] = _build_sparse_matrix(at_origin, n_states)
    return _build_component(constructor, arguments, "transitions")


def _build_emissions(fields: dict[str, object], field_path: str) -> Emissions:
    constructor = FAMILIES[
        validation.validate_choice(f"{field_path}.family", fields.get("family"), FAMILIES)
    ]
    return _build_component(
        constructor, {name: value for name, value in fields.items() if name != "family"}, field_path
    )


def _build_component[Model](
    constructor: Callable[..., Model], arguments: dict[str, object], field_path: str
) -> Model:
    """Call `constructor`, which validates the values, with the fields as its arguments."""
    parameters = inspect.signature(constructor).parameters
    for name in arguments:
        validation.validate_choice(f"{field_path}: unknown field", name, parameters)
    for name, parameter in parameters.items():
        if parameter.default is parameter.empty and name not in arguments:
            raise InputError(f"the field {format_value(name)} is missing.", argument=field_path)
    if isinstance(symbols := arguments.get("symbols"), list):
        limits.require_at_most(
            len(symbols), limits.MAX_SYMBOLS, "symbols", argument=f"{field_path}.symbols"
        )
    return constructor(
        **{name: _build_field(value, f"{field_path}.{name}") for name, value in arguments.items()}
    )


def _build_field(value: object, field_path: str) -> object:
    """Return a field's value, in which each JSON object is converted to emissions."""
    if field_path.count(".") > limits.MAX_EMISSIONS_DEPTH:
        raise InputError(
            f"emissions may be nested at most {limits.MAX_EMISSIONS_DEPTH} deep.",
            argument=field_path,
        )
    if isinstance(value, list) and value and all(isinstance(item, dict) for item in value):
        return [_build_field(item, f"{field_path}[{i}]") for i, item in enumerate(value)]
    return _build_emissions(value, field_path) if isinstance(value, dict) else value


def _build_sparse_matrix(fields: dict[str, object], n_states: int) -> coo_array:
    try:
        edges = msgspec.convert(fields, _Edges)
        coordinates, shape = [edges.sources, edges.targets], [n_states, n_states]
        if edges.previous is not None:
            coordinates, shape = [edges.previous, *coordinates], [n_states + 1, *shape]
        return coo_array((edges.probabilities, tuple(coordinates)), tuple(shape))
    except (ValueError, OverflowError, TypeError) as error:
        raise InputError(
            f"not a matrix of {n_states} states: {error}.", argument="transitions"
        ) from None
