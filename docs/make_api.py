"""Generate docs/api.md from the signatures and NumPy-style docstrings. `make api` runs this."""

import annotationlib
import inspect
import re
import textwrap
from collections import Counter
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import griffe

import kakure as kk
from kakure import emissions, estimators, io
from kakure.estimators.base import Estimator
from kakure.fitting.result import Optimum
from kakure.fitting.uncertainty.intervals import Estimate
from kakure.transitions import TransitionModel

PAGE_PATH = Path(__file__).with_name("api.md")
# Static analysis provides what runtime objects lack: attribute docstrings and source annotations.
PACKAGE = griffe.load("kakure", search_paths=[Path(kk.__file__).parents[1]], allow_inspection=False)
INTRODUCTION = """\
<!-- `make api` writes this page. To change it, edit the docstrings. -->

# API reference

`kk` is `import kakure as kk`, and `io` and `estimators` are imported from `kakure`. A name without
one of those is a result or a base class, which you need not import. The arguments of `HMM`, and the
parameters of a family, are also read-only attributes of the same names. The estimators' arguments
are [hmmlearn's](from-hmmlearn.md)."""

# The members of these base classes are listed once, not under each subclass.
BASE_CLASSES = {"Emissions": emissions.Emissions, "Estimator": Estimator}
# Users do not instantiate these classes, so their constructors are omitted.
CLASSES_WITHOUT_CONSTRUCTOR = {
    *BASE_CLASSES,
    *("Dataset", "Enumeration", "Estimate", "Evaluation", "Explanation", "Fit", "Forecast"),
    *("ImpossibleSequenceError", "InputError", "Intervals", "Optimum", "Path", "Selection"),
    "Stream",
}
# A family's members are internal, except for these and its parameters.
PUBLIC_FAMILY_MEMBERS = {
    *("cdf", "covariances", "encode", "expected", "expected_under", "intercepts", "n_features"),
    *("n_states", "parameters", "sample", "terms", "variances"),
    *("estimate", "log_density", "marginalizes", "statistics"),
}
INTERNAL_MEMBERS = {
    *("Dataset.build_time_relation", "Dataset.locate_errors", "Dataset.sequences"),
    *("Dataset.to_relation", "Enumeration.from_trellis", "Estimate.from_covariance_factor"),
    *("Intervals.build_sections", "CategoricalHMM.get_params"),
    *("InputError.with_argument", "InputError.with_hint", "InputError.with_location"),
    *("ImpossibleSequenceError.with_step", "Logit.find_compared_transitions"),
    *(f"TransitionModel.{name}" for name in {*vars(TransitionModel), "kind"}),
}


class Member(NamedTuple):
    name: str
    signature: str | None
    """None for an attribute."""
    type_name: str
    docstring: str


def collect_sections():
    """Return {heading: {name: object}}. The last section has the rest of `kakure.__all__`."""
    remaining = {name: getattr(kk, name) for name in kk.__all__ if name != "plot"}

    def pop_names(names):
        return {f"kk.{name}": remaining.pop(name) for name in names.split()}

    def get_exports(prefix, module):
        return {f"{prefix}.{name}": getattr(module, name) for name in sorted(module.__all__)}

    families = " ".join(name for name, value in remaining.items() if is_family(value))
    return {
        "Models": pop_names("HMM load Logit"),
        "Inference results": pop_names("Path Stream Forecast Explanation Enumeration"),
        "Fitting": pop_names("fit baum_welch select Prior Fit Selection") | {"Optimum": Optimum},
        "Families": {"Emissions": emissions.Emissions}
        | pop_names(f"{families} family_names check_family"),
        "Diagnostics": pop_names("evaluate Evaluation residuals report Intervals")
        | {"Estimate": Estimate},
        "Plots": {"kk.plot": kk.plot} | get_exports("kk.plot", kk.plot),
        "Files": get_exports("io", io),
        "Estimators": {"Estimator": Estimator} | get_exports("estimators", estimators),
        "Errors and settings": pop_names(" ".join(remaining)),
    }


def is_family(value):
    return inspect.isclass(value) and issubclass(value, emissions.Emissions)


def has_constructor(cls):
    return cls.__name__ not in CLASSES_WITHOUT_CONSTRUCTOR


def get_base_classes(cls):
    return [base for base in BASE_CLASSES.values() if base in cls.__mro__[1:]]


def get_definition(value):
    """Return Griffe's model of a module, class or function."""
    path = value.__name__ if inspect.ismodule(value) else f"{value.__module__}.{value.__name__}"
    return PACKAGE.modules_collection[path]


def get_docstring(definition):
    return definition.docstring.value if definition.docstring else ""


def parse_docstring(docstring):
    """Return the docstring's sections. Without a parent, types are only those that it states."""
    return griffe.Docstring(docstring).parse("numpy", warnings=False) if docstring else []


def get_parameters(value):
    return inspect.signature(value, annotation_format=annotationlib.Format.STRING).parameters


def format_signature(name, value):
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in get_parameters(value).values()
        if parameter.name not in ("self", "cls")
    ]
    return f"{name}{inspect.Signature(parameters)}"


def format_type(annotation):
    """Return an annotation with array aliases expanded, or "" if it is uninformative."""
    text = str(annotation).replace("'", "")
    text = re.sub(r"\b(Array|Floats|Integers|Mask)\b|(NDArray|np\.recarray)\[.*?\]", "array", text)
    return "" if text in ("Any", "None", "object") else text


def iterate_declared_members(cls):
    """Yield the methods, properties and annotated attributes in the body of `cls`."""
    annotations = annotationlib.get_annotations(cls, format=annotationlib.Format.STRING)
    for name, member in get_definition(cls).members.items():
        if member.is_alias or name.startswith("_"):
            continue
        if member.is_function:
            value = getattr(cls, name)
            signature = format_signature(name, value) if callable(value) else None
            yield Member(name, signature, format_type(member.returns), get_docstring(member))
        elif name in annotations or "property" in member.labels:
            yield Member(name, None, format_type(member.annotation), get_docstring(member))


def collect_members(cls):
    """Return the members to list: those not covered by a constructor, docstring or base class."""
    members = {}
    for owner in cls.__mro__:
        for member in (
            iterate_declared_members(owner) if owner.__module__.startswith("kakure") else ()
        ):
            override = members.setdefault(member.name, member)
            members[member.name] = override._replace(
                docstring=override.docstring or member.docstring
            )
    inherited = {member.name for base in get_base_classes(cls) for member in collect_members(base)}
    docstring = get_docstring(get_definition(cls))
    documented = set(re.findall(r"`(\w+)`", docstring))
    for section in parse_docstring(docstring):
        if isinstance(section, griffe.DocstringSectionAttributes):
            documented |= {name for entry in section.value for name in entry.name.split(", ")}
    if cls is Estimator or has_constructor(cls):
        documented |= get_parameters(estimators.GaussianHMM if cls is Estimator else cls).keys()
    return [
        member
        for name, member in members.items()
        if name not in inherited
        and INTERNAL_MEMBERS.isdisjoint(f"{owner.__name__}.{name}" for owner in cls.__mro__)
        and (name in PUBLIC_FAMILY_MEMBERS or not is_family(cls))
        and (member.docstring or member.signature or name not in documented)
    ]


def format_prose(text):
    """Return one line of Markdown, with formula characters escaped outside backticks."""
    parts = " ".join(text.split()).split("`")
    for i in range(0, len(parts), 2):
        escaped = re.sub(r"[*|]|<(?=\w)", r"\\\g<0>", parts[i])
        parts[i] = re.sub(r"docs/([\w/-]+\.md)", r"[\1](\1)", escaped)
    return "`".join(parts)


def render_text(text):
    """Yield a Markdown block for each paragraph, bullet list or code block of `text`."""
    for block in text.split("\n\n"):
        body = textwrap.dedent(block)
        if body.startswith("- "):
            yield "\n".join(map(format_prose, re.split(r"\n(?=- )", body)))
        elif body != block or body.startswith(">>>"):
            yield f"```text\n{body}\n```"
        elif body:
            yield format_prose(body)


def render_entries(entries):
    """Return a Markdown list of a section's parameters, attributes, return values or errors."""
    lines = []
    # Griffe splits "a, b : type" into one entry per name.
    for (annotation, description), group in groupby(
        entries, lambda entry: (entry.annotation, entry.description)
    ):
        names = [name for entry in group for name in getattr(entry, "name", "").split(", ") if name]
        label, type_name = ", ".join(f"`{name}`" for name in names), format_prose(annotation or "")
        label = f"{label} ({type_name})" if label and type_name else label or type_name
        lines.append("- " + ": ".join(filter(None, [label, format_prose(description)])))
    return "\n".join(lines)


def render_docstring(docstring):
    """Yield the Markdown blocks of a NumPy-style docstring."""
    for section in parse_docstring(docstring):
        if isinstance(section, griffe.DocstringSectionText):
            yield from render_text(section.value)
            continue
        yield f"{(section.title or section.kind.value).capitalize()}:"
        if isinstance(section, griffe.DocstringSectionAdmonition):
            yield from render_text(section.value.description)
        elif isinstance(section, griffe.DocstringSectionExamples):
            for _, text in section.value:
                yield from render_text(text)
        else:
            yield render_entries(section.value)


def render_signature(signature, return_type):
    return f"`{signature}`" + (f" → `{return_type}`" if return_type else "")


def render_attribute_table(attributes):
    rows = [
        (f"`{name}`", type_name and f"`{type_name}`", format_prose(docstring))
        for name, _, type_name, docstring in attributes
    ]
    cells = [[re.sub(r"(?<!\\)\|", r"\\|", cell) for cell in row] for row in rows]
    table = [["Attribute", "Type", "Description"], ["---"] * 3, *cells]
    return "\n".join(f"| {' | '.join(row)} |" for row in table)


def render_object(name, value):
    """Yield the Markdown blocks for one module, class or function."""
    yield f"### {name}"
    definition = get_definition(value)
    if inspect.isfunction(value):
        yield render_signature(format_signature(name, value), format_type(definition.returns))
    elif inspect.isclass(value) and has_constructor(value):
        yield f"`{format_signature(name, value)}`"
    yield from render_docstring(get_docstring(definition))
    if not inspect.isclass(value):
        return
    if Estimator in get_base_classes(value):
        yield "It has the members of [Estimator](#estimator)."
    members = collect_members(value)
    if attributes := [member for member in members if not member.signature]:
        yield render_attribute_table(attributes)
    for method in (member for member in members if member.signature):
        yield f"#### {value.__name__}.{method.name}"
        yield render_signature(method.signature, method.type_name)
        yield from render_docstring(method.docstring)


def render_link(name, anchor_counts):
    """Return a link to a heading. As on GitHub, duplicates (`kk.fit`, `kk.Fit`) are numbered."""
    anchor = name.replace(".", "").lower()
    number = anchor_counts[anchor]
    anchor_counts[anchor] += 1
    return f"[{name.split('.')[-1]}](#{anchor}{f'-{number}' if number else ''})"


def render_page():
    contents, body, anchor_counts = ["| Section | Names |", "|---|---|"], [], Counter()
    for heading, objects in collect_sections().items():
        links = (render_link(name, anchor_counts) for name in objects)
        contents.append(f"| {heading} | {', '.join(links)} |")
        body.append(f"## {heading}")
        for name, value in objects.items():
            body += render_object(name, value)
    return "\n\n".join([INTRODUCTION, "\n".join(contents), *body]) + "\n"


if __name__ == "__main__":
    PAGE_PATH.write_text(render_page(), encoding="utf-8", newline="\n")
