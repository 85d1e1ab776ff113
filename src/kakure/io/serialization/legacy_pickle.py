"""Pickles of the first release, which name its internal modules, classes and attributes.

Each old class is replaced by a function or a placeholder that converts its state to the fields of
version 1 of the present pickle format. The old names appear nowhere else.
"""

import pickle
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from kakure.core.errors import Location
from kakure.core.pickling import Fields, restore_object
from kakure.core.types import Floats, Integers, PathName
from kakure.data.time_step import ROWS
from kakure.io.serialization.chain_fields import decode_chain

_restore = partial(restore_object, 1)


class _Record:
    """An internal object of the first release: its constructor's arguments and its attributes."""

    arguments: tuple[Any, ...]

    def __new__(cls, *arguments: object) -> _Record:
        record = super().__new__(cls)
        record.arguments = arguments
        return record


class _Graph(NamedTuple):
    n_states: int
    sources: Integers
    targets: Integers


def _convert_chain(
    graph: _Graph, probabilities: Floats, has_end: bool, order: int = 1, is_per_step: bool = False
) -> Fields:
    fields = {"probabilities": probabilities, "has_end": has_end, "order": order, "model": None}
    return graph._asdict() | fields | {"is_per_step": is_per_step}


def _build_logit(at_origin: object, slopes: Floats, design: _Record) -> object:
    names, categories, origin = (vars(design)[key] for key in ("names", "categories", "origin"))
    fields = {"covariates": names, "categories": categories, "origin": origin}
    return _restore("Logit", {"at_origin": at_origin, "slopes": slopes} | fields)


class _LogitChain:
    @staticmethod
    def over(fields: Fields, slopes: Floats, design: _Record) -> Fields:
        """Replace the classmethod of this name, which the pickle calls."""
        chain = decode_chain(fields)
        model = _build_logit(chain.to_matrix(chain.probabilities), slopes, design)
        return {**fields, "model": model}


def _convert_logit(state: Fields) -> object:
    return _build_logit(state["at_origin"], state["slopes"], state["design"])


def _convert_model(state: Fields) -> object:
    chain, is_sparse = decode_chain(state["_chain"]), state["_is_sparse"]
    transitions = chain.export_model(is_sparse) or chain.to_matrix(chain.probabilities, is_sparse)
    roles = zip(("columns", "by", "time", "label_column"), state["_source"].arguments, strict=False)
    fields = {"start": chain.start, "transitions": transitions, "end": chain.end}
    fields |= {"emissions": state["_emissions"], "states": state["_states"]}
    # The first release treated each row as one step.
    return _restore("HMM", fields | dict(roles) | {"time_step": ROWS})


def _convert_fit(state: Fields) -> object:
    fields = {name: value for name, value in state.items() if name != "_task"}
    length = round(state["n_steps"] / state["mean_weight"])
    return _restore("Fit", fields | {"mean_chain": None, "length": length})


def _convert_optimum(state: Fields) -> object:
    return _restore("Optimum", {**state, "mean_chain": None})


def _convert_stream(state: tuple[object, _Record]) -> object:
    model, record = state
    names = "lag", "n_steps", "log_likelihood", "log_predictive", "sequence_name", "window"
    fields = dict(zip((*names, "past_observations"), record.arguments, strict=True))
    window = [step.arguments for step in fields["window"]]
    return _restore("Stream", fields | {"model": model, "window": window})


def _convert_attributes(type_name: str, *names: str, **renamed: str) -> Callable[[Fields], object]:
    """Return a converter for the attributes `names`, and `renamed` ones by their new names.

    Any other attribute is a cached property.
    """
    old_names = {name.removeprefix("_"): name for name in names} | renamed
    return lambda state: _restore(type_name, {new: state[old] for new, old in old_names.items()})


def _convert_forecast(state: Fields) -> object:
    convert = _convert_attributes(
        "Forecast", "_steps", "_seed", "_emissions", "_chain", "_terms", "_lag_state",
        log_filtered="_belief", past_observations="_past", transition_inputs="_drivers",
    )  # fmt: skip
    return convert({**state, "_lag_state": None})


def _convert_error(type_name: str, state: Fields) -> object:
    # The location was only text, which the field `file` displays unchanged.
    fields = {"reason": state["problem"], "location": Location(file=state["place"])}
    fields |= {name: state[name] for name in ("step", "feature", "__notes__") if name in state}
    return _restore(type_name, fields | {"argument": state.get("argument", "x"), "hint": None})


class _Placeholder:
    """An empty object, which becomes the converted one once the pickle sets its state.

    It changes in place, because containers and other objects already refer to it.
    """

    convert: ClassVar[Callable[[Any], object]]

    def __setstate__(self, state: object) -> None:
        converted = type(self).convert(state)
        vars(self).update(vars(converted))
        self.__class__ = type(converted)  # type: ignore[assignment]


_CONVERTERS: frozendict[str, Callable[[Any], object]] = frozendict(
    HMM=_convert_model,
    Logit=_convert_logit,
    Fit=_convert_fit,
    Optimum=_convert_optimum,
    Stream=_convert_stream,
    Forecast=_convert_forecast,
    Selection=_convert_attributes("Selection", "fits", "held_out", "criterion"),
    Intervals=_convert_attributes("Intervals", "model", "_estimates", "level", "method"),
    Estimate=_convert_attributes("Estimate", "value", "error", "low", "high", "status", "root"),
    Prior=_convert_attributes("Prior", "value", "weight"),
    Path=_convert_attributes("Path", "states", "log_probability", "lengths", "names", "rows"),
    Enumeration=_convert_attributes(
        "Enumeration", "paths", "log_probabilities", "log_likelihood", "best"
    ),
    Evaluation=_convert_attributes(
        "Evaluation", "names", "confusion", "n_unseen", "n_unseen_right"
    ),
    Explanation=_convert_attributes(
        "Explanation",
        *("_names", "_observations", "log_likelihood", "path", "psi", "log_alpha", "log_beta"),
        *("log_delta", "_log_gamma", "_log_xi", "alpha", "beta", "gamma", "xi", "delta"),
        has_end="_ends",
    ),
)
_REPLACEMENTS: frozendict[str, object] = frozendict(
    {
        "kakure.emissions.base._rebuild": lambda family, arguments: family(**arguments),
        "kakure.transitions.graph.Graph": _Graph,
        "kakure.transitions.chain.Chain": _convert_chain,
        "kakure.transitions.pairs.PairChain": partial(_convert_chain, order=2),
        "kakure.transitions.varying.GivenChain": partial(_convert_chain, is_per_step=True),
        "kakure.transitions.varying.LogitChain": _LogitChain,
        "kakure.covariates.Design": _Record,
        "kakure.sequences.Source": _Record,
        "kakure.io.stream_file.State": _Record,
        "kakure.io.stream_file.Step": _Record,
        "kakure.live.predictive.Predictive": _Record,
    }
)


class _LegacyUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> object:
        package = sys.modules["kakure"]
        if not module.startswith("kakure.") or module.startswith("kakure.estimators"):
            return super().find_class(module, name)
        if replacement := _REPLACEMENTS.get(f"{module}.{name}"):
            return replacement
        if module == "kakure.errors" and name != "InputError":
            convert = staticmethod(partial(_convert_error, name))
            return type(name, (_Placeholder, ValueError), {"convert": convert})
        if name in _CONVERTERS:
            return type(name, (_Placeholder,), {"convert": staticmethod(_CONVERTERS[name])})
        if name in package.__all__:  # A family, a function or `InputError`.
            return getattr(package, name)
        return super().find_class(module, name)


def load_pickle(path: PathName) -> object:
    with Path(path).open("rb") as file:
        return _LegacyUnpickler(file).load()
