"""The text and tables that describe a model."""

from collections.abc import Iterable, Sequence

import numpy as np

from kakure.backends.protocol import Problem
from kakure.core.display import DisplayTable, FormattedValue, escape_unprintable
from kakure.core.types import Floats, Name
from kakure.data.time_step import ROWS
from kakure.emissions import Categorical, Emissions, Independent, Mixture
from kakure.emissions.composite.nesting import get_nested_families
from kakure.inference import smoothing
from kakure.inference.model_parts import ModelParts
from kakure.transitions import Chain, Logit
from kakure.transitions.chain import PARAMETER_PREFIX, prefix_names

MAX_TABLE_COLUMNS, _MAX_TABLE_ROWS = 12, 40
_MAX_DWELL_TIME = 1e16  # Exceeds the mean dwell time of any self-transition below 1.


def format_count(n: float, noun: str) -> str:
    return f"{n:,.0f} {noun}{'' if n == 1 else 's'}"


def describe_model(model: ModelParts) -> list[DisplayTable | str]:
    return [
        "\n".join([format_title(model), *describe_time_step(model)]),
        *build_parameter_tables(model),
    ]


def format_title(model: ModelParts) -> str:
    return format_model_type(model) + format_columns(model, ", for")


def describe_time_step(model: ModelParts) -> list[str]:
    """Return a line that states the model's `time_step`, if it applies to some times."""
    step, time = model.schema.time_step, model.schema.time
    if step is None or (step == ROWS and time is None):
        return []
    if step == ROWS:
        return [f"Time step: rows. Each is one step, in order of {escape_unprintable(time)}."]
    return [f"Time step: {step}. A row that is absent from that grid is a missing step."]


def format_model_type(model: ModelParts) -> str:
    is_mixed = isinstance(model.emissions, Independent)
    name = "HMM" if is_mixed else f"{model.emissions.display_name.capitalize()} HMM"
    order = " of second order" * (model.chain.order > 1)
    return f"{name}{order} with {format_count(model.n_states, 'state')}"


def format_columns(model: ModelParts, prefix: str = " of") -> str:
    columns = model.schema.columns
    return f"{prefix} {', '.join(map(escape_unprintable, columns))}" if columns else ""


def get_feature_names(model: ModelParts) -> Sequence[str]:
    return model.schema.columns or [f"x{i}" for i in range(model.emissions.n_features)]


def describe_entry(model: ModelParts, name: str, index: tuple[int, ...]) -> tuple[str, Name, str]:
    """Return the parameter name, the state and the other axes' labels for one entry."""
    states = model.states
    chain = model.chain
    if name not in chain.parameter_layouts and (
        "." in name or not name.startswith(PARAMETER_PREFIX)
    ):
        labels = _label_emission_entry(model.emissions, get_feature_names(model), name, index[1:])
        return name, states[index[0]], ", ".join(map(str, labels))
    if name == "transitions" and len(index) == 1:  # A sparse matrix is indexed by edge.
        index = tuple(int(cells[index[0]]) for cells in chain.transition_cells)
    axes = chain.model.parameter_axes.get(name.removeprefix(PARAMETER_PREFIX), "transition")
    state: Name = ""
    labels = []
    if axes in ("transition", "source"):
        if model.chain.order > 1 and name != "start":
            labels, index = [f"after {_get_previous_state(model, index[0])}"], index[1:]
        state, index = states[index[0]], index[1:]
    if axes in ("transition", "target") and index:
        labels, index = [*labels, f"to {states[index[0]]}"], index[1:]
    terms = chain.model.design.term_names if chain.model.design else []
    is_by_term = len(index) == 1 and _get_last_size(chain, name) == len(terms)
    labels += [terms[index[0]]] if is_by_term else list(index)
    return name, state, ", ".join(map(str, labels))


def _get_previous_state(model: ModelParts, index: int) -> Name:
    return (*model.states, "the start")[index]


def _get_last_size(chain: Chain, name: str) -> int:
    return int(chain.model.parameters[name.removeprefix(PARAMETER_PREFIX)].shape[-1])


def _label_emission_entry(
    emissions: Emissions,
    features: Sequence[str],
    name: str,
    index: tuple[int, ...],
    labels_single_feature: bool = False,
) -> list[Name]:
    """Return a label for each axis of parameter `name` after the state axis."""
    if isinstance(emissions, Independent):
        part_index, name = emissions.split_name(name)
        part, features = emissions.parts[part_index], features[emissions.column_slices[part_index]]
        return _label_emission_entry(part, features, name, index, labels_single_feature)
    if isinstance(emissions, Mixture):
        if name == "weights":
            return [f"component {index[0]}"]
        labels = _label_emission_entry(
            emissions.components, features, name, index[1:], labels_single_feature
        )
        return [f"component {index[0]}", *labels]
    for derived in emissions.derived_parameters.values():
        if name == derived.slopes_name:
            labels = _label_emission_entry(emissions, features, derived.base_name, index[:-1])
            return [*labels, derived.term_names[index[-1]]]
    family = get_nested_families(emissions, 0)[-1]
    names = family.symbols if isinstance(family, Categorical) else features
    return [names[i] for i in index] if len(names) > 1 else [names[0]] * labels_single_feature


def compute_mean_chain(problem: Problem) -> Chain | None:
    """Return the constant first-order chain with the problem's expected transition counts.

    Return None if the problem's chain is already constant and of first order.
    """
    chain = problem.chain
    if chain.order == 1 and not chain.is_time_varying:
        return None
    return chain.build_mean_chain(smoothing.compute_expected_statistics(problem).counts)


def build_parameter_tables(
    model: ModelParts,
    occupancy: Floats | None = None,
    n_steps: float = _MAX_DWELL_TIME,
    mean: Chain | None = None,
) -> list[DisplayTable]:
    """Return tables of the parameters.

    `occupancy` is the expected number of steps in each state, for data of `n_steps` steps. `mean`
    is the result of `compute_mean_chain` for those data.
    """
    chain = model.chain
    columns: list[tuple[str, Iterable[object], str]] = [("state", model.states, "")]
    if occupancy is not None:
        columns.append(("fraction of steps", occupancy / occupancy.sum(), ".1%"))
    condition = " at the origin" * chain.is_time_varying + " after two steps" * (chain.order > 1)
    dwell_times = build_dwell_time_cells(mean or chain, n_steps)
    columns.append((f"mean stay{condition * (mean is None)}", dwell_times, ""))
    columns.append(("start", chain.start, ".4f"))
    header, values, formats = zip(*columns, strict=True)
    rows = list(map(list, zip(*values, strict=True)))
    weights = np.ones(model.n_states) if occupancy is None else occupancy
    return [
        DisplayTable("States", header, _truncate_rows(rows), formats=formats),
        *_build_emission_tables(model, model.emissions, get_feature_names(model), weights),
        *([_build_transition_table(model, mean)] if model.chain.order == 1 else []),
        *_build_transition_model_tables(model),
    ]


def build_dwell_time_cells(chain: Chain, n_steps: float) -> list[FormattedValue]:
    """Return each state's mean dwell time, displayed as a bound if it exceeds `n_steps`."""
    return list(
        map(FormattedValue, chain.durations, format_dwell_times(chain, n_steps), strict=True)
    )


def format_dwell_times(chain: Chain, n_steps: float) -> list[str]:
    overflow_text = "infinite" if n_steps == _MAX_DWELL_TIME else f"over {n_steps:,.0f}"
    return [f"{d:,.1f}" if d <= n_steps else overflow_text for d in chain.durations]


def _truncate_rows(rows: list[list[object]]) -> list[list[object]]:
    return (
        rows if len(rows) <= _MAX_TABLE_ROWS else [*rows[:_MAX_TABLE_ROWS], ["..."] * len(rows[0])]
    )


def _build_state_table(
    model: ModelParts, title: str, header: Sequence[object], table: Floats, number_format: str
) -> DisplayTable:
    ellipsis = ["..."] * (len(header) > MAX_TABLE_COLUMNS)
    rows: list[list[object]] = [
        [name, *row[:MAX_TABLE_COLUMNS], *ellipsis]
        for name, row in zip(model.states, table[: _MAX_TABLE_ROWS + 1], strict=False)
    ]
    header = ["state", *header[:MAX_TABLE_COLUMNS], *ellipsis]
    formats = ["", *[number_format] * (len(header) - 1)]
    return DisplayTable(title, header, _truncate_rows(rows), formats=formats)


def _build_emission_tables(
    model: ModelParts,
    emissions: Emissions,
    names: Sequence[str],
    occupancy: Floats,
    prefix: str = "",
) -> list[DisplayTable]:
    if isinstance(emissions, Independent):
        tables = []
        for part, part_columns, name in zip(
            emissions.parts, emissions.column_slices, emissions.prefixes, strict=True
        ):
            features = names[part_columns]
            title = f"{', '.join(map(escape_unprintable, features))} ({part.display_name})"
            part_tables = _build_emission_tables(
                model, part, features, occupancy, f"{prefix}{name}."
            )
            tables += [table._replace(title=f"{title}: {table.title}") for table in part_tables]
        return tables
    if not emissions.n_inputs:
        return _build_family_tables(model, emissions, names, occupancy, prefix)
    return [
        *(
            _build_regression_table(model, emissions, names, name)
            for name in emissions.derived_parameters
        ),
        *(
            table._replace(title=f"{table.title}, at the origin of the terms")
            for table in _build_family_tables(
                model, emissions.map_families(lambda family, _: family), names, occupancy, prefix
            )
        ),
    ]


def _build_family_tables(
    model: ModelParts, emissions: Emissions, names: Sequence[str], occupancy: Floats, prefix: str
) -> list[DisplayTable]:
    if isinstance(emissions, Categorical):
        order = np.arange(len(emissions.symbols))
        if len(order) > MAX_TABLE_COLUMNS:
            order = np.argsort(-occupancy @ emissions.probabilities, kind="stable")
            order = order[: MAX_TABLE_COLUMNS + 1]
        symbols, table = [emissions.symbols[i] for i in order], emissions.probabilities[:, order]
        return [_build_state_table(model, "Symbol probabilities", symbols, table, ".4f")]
    header: list[str] = []
    columns = []
    for name, array in emissions.parameters.items():
        if name.endswith("covariances"):
            name, array = name.replace("covariances", "variances"), np.diagonal(array, 0, -2, -1)
        for index in np.ndindex(array.shape[1:]):
            labels = list(map(str, index))
            if index and array.shape[-1] == len(names) and not name.endswith("weights"):
                labels[-1:] = [names[index[-1]]] * (len(names) > 1)
            header.append(prefix + (f"{name}[{', '.join(labels)}]" if labels else name))
        columns.append(array.reshape(len(array), -1))
    if not columns:
        return []
    if len(header) <= MAX_TABLE_COLUMNS:
        return [_build_state_table(model, "Parameters", header, np.hstack(columns), ".6g")]
    offsets = np.cumsum([0] + [table.shape[1] for table in columns]).tolist()
    return [
        _build_state_table(model, "Parameters", header[start:stop], table, ".6g")
        for start, stop, table in zip(offsets, offsets[1:], columns, strict=False)
    ]


def _build_coefficient_table(
    title: str, header: list[str], rows: list[tuple[object, object, Floats]]
) -> DisplayTable:
    cells: list[list[object]] = [[*labels, *values] for *labels, values in rows]
    formats = ["", "", *[".6g"] * (len(header) - 2)]
    return DisplayTable(title, header, _truncate_rows(cells), formats=formats)


def _build_regression_table(
    model: ModelParts, emissions: Emissions, names: Sequence[str], name: str
) -> DisplayTable:
    """Return the coefficients of the regression whose intercepts are called `name`."""
    derived = emissions.derived_parameters[name]
    slopes = emissions.parameters[derived.slopes_name]
    rows: list[tuple[object, object, Floats]] = []
    for index in np.ndindex(derived.values.shape):
        labels = _label_emission_entry(
            emissions, names, name, index[1:], labels_single_feature=True
        )
        coefficients = np.append(derived.values[index], slopes[index])
        rows.append((model.states[index[0]], ", ".join(map(str, labels)), coefficients))
    scale = {"means": "Mean", "rates": "Log rate"}.get(
        derived.base_name.rpartition(".")[2], "Log odds"
    )
    return _build_coefficient_table(scale, ["state", "of", "intercept", *derived.term_names], rows)


def _build_transition_model_tables(model: ModelParts) -> list[DisplayTable]:
    if logit := model.logit:
        return [_build_log_odds_table(model, logit)]
    rows: list[list[object]] = [
        [*describe_entry(model, name, index), value]
        for name, values in prefix_names(model.chain.model.parameters).items()
        for index, value in np.ndenumerate(values)
    ]
    header = ["parameter", "state", "entry", "value"]
    formats = ["", "", "", ".6g"]
    return (
        [DisplayTable("Transition model", header, _truncate_rows(rows), formats=formats)]
        if rows
        else []
    )


def _build_log_odds_table(model: ModelParts, logit: Logit) -> DisplayTable:
    table, names = np.concatenate([logit.intercepts[..., None], logit.slopes], -1), model.states
    rows: list[tuple[object, object, Floats]] = []
    for *previous, i, j in logit.find_compared_transitions()[: _MAX_TABLE_ROWS + 1]:
        source = (
            f"{names[i]} after {_get_previous_state(model, *previous)}" if previous else names[i]
        )
        rows.append((source, names[j], table[*previous, i, j]))
    return _build_coefficient_table(
        "Log odds of each transition", ["from", "to", "intercept", *logit.design.term_names], rows
    )


def _build_transition_table(model: ModelParts, mean: Chain | None) -> DisplayTable:
    targets: list[object] = list(model.states)
    matrix = model.transitions if mean is None else mean.to_matrix(mean.probabilities)
    matrix = matrix[: _MAX_TABLE_ROWS + 1]
    matrix = matrix if isinstance(matrix, np.ndarray) else matrix.toarray()
    if model.chain.end is not None:
        targets, matrix = (
            [*targets, "end"],
            np.column_stack([matrix, model.chain.end[: len(matrix)]]),
        )
    title = "Transitions, from row to column"
    if mean is not None:
        title += ", averaged over the data"
    elif model.chain.is_time_varying:
        title += ", at the origin of the terms"
    elif model.schema.requires_transitions:
        title += ", replaced by the per-step matrices"
    return _build_state_table(model, title, targets, matrix, ".6f")
