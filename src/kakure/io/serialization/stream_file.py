"""The state of a stream, and its JSON file. docs/live.md describes the format."""

import hashlib
import re
from typing import Annotated, Literal, NamedTuple

import msgspec
import numpy as np

from kakure.core.errors import InputError, Location
from kakure.core.logarithms import logsumexp
from kakure.core.pickling import Fields
from kakure.core.types import Array, Floats, Integers, PathName
from kakure.core.validation import MAX_MAGNITUDE
from kakure.emissions.inputs import LagState
from kakure.inference.model_parts import ModelParts
from kakure.io.files import InputFile, TemporaryStorage, open_output
from kakure.io.serialization.fingerprint import compute_digest
from kakure.io.serialization.model_file import get_fields
from kakure.transitions import Chain

MAX_LAG = 1_000_000


class WindowStep(NamedTuple):
    """A recent step, as fixed-lag smoothing needs it."""

    log_filtered: Floats
    log_densities: Floats
    transition_inputs: Floats | None
    log_factors: Floats | None = None  # (previous state, state), where a lag may be missing.


class StreamState(NamedTuple):
    lag: int
    n_steps: int
    log_likelihood: float
    log_predictive: float | None
    sequence_name: str | None  # The value of `by` in the rows so far.
    window: list[WindowStep]
    past_observations: Floats  # (lags, features), oldest first, with NaN for missing values.
    start: Floats | None = None  # Overrides the model's start probabilities.
    times: Array | None = None  # The times of the latest rows.
    covariate_terms: Floats | None = None  # The emissions' design row at the latest step.
    lag_state: LagState | None = None  # Set only while `past_observations` has a NaN.
    n_observed: Integers | None = None  # The count per feature, up to the number of lags.

    def to_fields(self) -> Fields:
        """Return the state as built-in values and arrays, for a pickle."""
        window, lag_state = list(map(tuple, self.window)), self.lag_state and tuple(self.lag_state)
        return self._asdict() | {"window": window, "lag_state": lag_state}

    @classmethod
    def from_fields(cls, fields: Fields) -> StreamState:
        """Invert `to_fields`. An optional field may be absent, and any other key is ignored."""
        state = cls(**{name: fields[name] for name in cls._fields if name in fields})
        lag_state = LagState(*state.lag_state) if state.lag_state else None
        return state._replace(
            window=[WindowStep(*step) for step in state.window], lag_state=lag_state
        )


class _Document(msgspec.Struct, forbid_unknown_fields=True):
    """JSON has no -inf and no NaN, so both are null."""

    format: Literal["kakure-stream"]
    version: Literal[1, 2]
    model: str
    lag: Annotated[int, msgspec.Meta(ge=0, le=MAX_LAG)]
    n_steps: Annotated[int, msgspec.Meta(ge=0)]
    log_likelihood: float | None
    predictive: float | None
    sequence: str | None
    log_beliefs: list[list[float | None]]
    log_densities: list[list[float | None]]
    drivers: list[list[float] | None]
    past: list[list[float | None]]
    start: list[float] | None = None
    times: list[int | float] | None = None
    time_type: str | None = None  # A NumPy dtype.
    terms: list[float] | None = None
    n_observed: list[Annotated[int, msgspec.Meta(ge=0, le=MAX_LAG)]] | None = None
    log_factors: list[list[float | None]] | None = None
    lag_means: list[list[float | None]] | None = None
    lag_covariances: list[list[float | None]] | None = None


def write_stream(path: PathName, state: StreamState, model: ModelParts) -> None:
    window = state.window
    document = _Document(
        "kakure-stream", 2, _compute_fingerprint(model), *state[:5],
        [step.log_filtered.tolist() for step in window],
        [step.log_densities.tolist() for step in window],
        [None if s.transition_inputs is None else s.transition_inputs.tolist() for s in window],
        state.past_observations.tolist(),
    )  # fmt: skip
    if state.start is not None:
        document.start = state.start.tolist()
    if (times := state.times) is not None:
        numbers = times.view(np.int64) if times.dtype.kind in "mM" else times
        document.times, document.time_type = numbers.tolist(), times.dtype.name
    if state.n_observed is not None:
        document.n_observed = state.n_observed.tolist()
    if state.covariate_terms is not None:
        document.terms = state.covariate_terms.tolist()
    if any(step.log_factors is not None for step in window):
        zeros = np.zeros(model.n_states**2)
        rows = (zeros if s.log_factors is None else s.log_factors.ravel() for s in window)
        document.log_factors = _to_rows(np.array(list(rows)))
    if state.lag_state is not None:
        document.lag_means, document.lag_covariances = map(_to_rows, state.lag_state)
    with open_output(path) as file:
        file.write(msgspec.json.encode(document) + b"\n")


def _to_rows(array: Array) -> list[list[float | None]]:
    """Return `array` as nested lists, with all axes but the first flattened."""
    rows: list[list[float | None]] = array.reshape(len(array), -1).tolist()
    return rows


def read_stream(path: PathName, model: ModelParts) -> StreamState:
    chain, emissions = model.chain, model.emissions
    file = InputFile(path, TemporaryStorage())
    content, location = file.path.read_bytes(), Location(file=str(path))
    try:
        document = msgspec.json.decode(content, type=_Document)
    except ValueError as error:
        raise InputError(f"not a saved stream: {error}.", location=location) from None
    fingerprint = (
        _compute_version_1_fingerprint(model)
        if document.version == 1
        else _compute_fingerprint(model)
    )
    if document.model != fingerprint:
        raise InputError(
            "this stream was saved from a model with other parameters, names or settings.",
            location=location,
        )
    n_expanded_states, window_size = chain.n_states, min(document.n_steps, document.lag + 1)
    design = chain.model.design
    valid_widths = {len(design.origin)} if design else {None, n_expanded_states**2}

    def require_valid(name: str, is_valid: bool) -> None:
        if not is_valid:
            raise InputError(f"its {name} are damaged.", location=location)

    def read_matrix(name: str, n_rows: int, width: int, null_value: float) -> Floats:
        rows = getattr(document, name) or []
        require_valid(name, [len(row) for row in rows] == [width] * n_rows)
        array = np.array(rows, np.float64).reshape(n_rows, width)
        return np.where(np.isnan(array), null_value, array)

    log_filtered = read_matrix("log_beliefs", window_size, n_expanded_states, -np.inf)
    log_densities = read_matrix("log_densities", window_size, n_expanded_states, -np.inf)
    past = read_matrix("past", emissions.lags, emissions.n_features, np.nan)
    require_valid("log_beliefs", bool((abs(logsumexp(log_filtered, axis=1)) < 1e-6).all()))
    require_valid("past", not (abs(past) > MAX_MAGNITUDE).any())
    input_widths = [None if row is None else len(row) for row in document.drivers]
    require_valid("drivers", len(input_widths) == window_size and set(input_widths) <= valid_widths)
    transition_inputs = [None if row is None else np.array(row) for row in document.drivers]
    minimum, maximum = (-2 * MAX_MAGNITUDE, 2 * MAX_MAGNITUDE) if design else (0, 1 + 1e-6)
    require_valid(
        "drivers",
        all(minimum <= min(row) and max(row) <= maximum for row in document.drivers if row),
    )
    log_likelihood = -np.inf if document.log_likelihood is None else document.log_likelihood
    window = list(map(WindowStep, log_filtered, log_densities, transition_inputs, strict=True))
    if document.log_factors is not None:
        factors = read_matrix("log_factors", window_size, model.n_states**2, -np.inf)
        require_valid("log_factors", bool((factors <= 0).all()))
        pairs = zip(
            window, factors.reshape(window_size, model.n_states, model.n_states), strict=True
        )
        window = [step._replace(log_factors=log_factors) for step, log_factors in pairs]
    start = None if document.start is None else np.array(document.start)
    require_valid("start probabilities", start is None or _is_distribution(start, model.n_states))
    terms = None if document.terms is None else np.array(document.terms, np.float64)
    n_terms = emissions.inputs.n_terms if emissions.n_inputs else None
    require_valid(
        "terms",
        terms is None
        or (len(terms) == n_terms and max(map(abs, terms), default=0) <= 2 * MAX_MAGNITUDE),
    )
    n_observed = None if document.n_observed is None else np.array(document.n_observed, np.int64)
    require_valid("n_observed", n_observed is None or len(n_observed) == emissions.n_features)
    lag_state, lag_count = None, past.size
    if document.lag_means is not None:
        require_valid("lag_means", bool(np.isnan(past).any()))
        covariances = read_matrix("lag_covariances", model.n_states, lag_count**2, np.nan).reshape(
            -1, lag_count, lag_count
        )
        lag_state = LagState(
            read_matrix("lag_means", model.n_states, lag_count, np.nan), covariances
        )
    try:
        times = _decode_times(document)
    except TypeError, ValueError, OverflowError:
        raise InputError("its times are damaged.", location=location) from None
    return StreamState(
        document.lag, document.n_steps, log_likelihood, document.predictive, document.sequence,
        window, past, start, times, terms, lag_state, n_observed,
    )  # fmt: skip


def _is_distribution(values: Floats, size: int) -> bool:
    return len(values) == size and bool(values.min() >= 0 and abs(values.sum() - 1) < 1e-6)


def _decode_times(document: _Document) -> Array | None:
    if not document.times:
        return None
    if not re.fullmatch(
        r"(u?int|float)\d+|(datetime|timedelta)64\[\w+\]", document.time_type or ""
    ):
        raise ValueError
    dtype = np.dtype(document.time_type)
    return np.array(document.times, np.int64 if dtype.kind in "mM" else dtype).view(dtype)


def _list_edges(chain: Chain) -> list[Array]:
    # A transition of probability 0 may or may not have an edge.
    edges = chain.graph.sources, chain.graph.targets, chain.probabilities
    return [array[chain.probabilities > 0] for array in edges]


def _compute_fingerprint(model: ModelParts) -> str:
    """Return a digest of the model file's fields, apart from those that only a fit reads."""
    fields = get_fields(model) | dict.fromkeys(("start", "end", "learned_zeros"), None)
    exported = model.chain.export_model()
    fields["transitions"] = [_list_edges(model.chain), exported and exported.arguments]
    return compute_digest(fields).hex()


def _compute_version_1_fingerprint(model: ModelParts) -> str:
    """Return the digest that version 1 of the format stores."""
    arrays = [*_list_edges(model.chain), *model.emissions.parameters.values()]
    arrays += model.chain.model.parameters.values()
    return hashlib.sha256(b"".join((a + 0.0).astype("<f8").tobytes() for a in arrays)).hexdigest()
