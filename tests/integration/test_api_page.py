"""The API reference is current and complete."""

import inspect
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest

import kakure as kk
from kakure import estimators, io

DOCS = Path(__file__).parents[2] / "docs"
PAGE = (DOCS / "api.md").read_text(encoding="utf-8")
MODULES = {"kk": kk, "kk.plot": kk.plot, "io": io, "estimators": estimators}


@pytest.fixture(scope="module")
def generator():
    return SimpleNamespace(**runpy.run_path(str(DOCS / "make_api.py")))


def get_section(name):
    _, heading, remainder = PAGE.partition(f"\n### {name}\n")
    assert heading, f"{name} is not on the page"
    return remainder.partition("\n### ")[0]


def test_api_page_matches_generated_text(generator):
    is_current = generator.render_page() == PAGE
    assert is_current, "run `make api`"


@pytest.mark.parametrize("prefix", MODULES)
def test_api_page_lists_every_exported_name(prefix):
    for name in MODULES[prefix].__all__:
        get_section(f"{prefix}.{name}")


@pytest.mark.parametrize("cls", [kk.HMM, kk.Fit, kk.Path, kk.Stream, kk.Forecast, kk.Selection])
def test_api_page_lists_every_public_member(cls):
    text = get_section(f"kk.{cls.__name__}")
    for name in {*dir(cls), *inspect.get_annotations(cls)}:
        assert name.startswith("_") or f"`{name}`" in text or f"`{name}(" in text, name


def test_every_listed_object_has_docstring(generator):
    undocumented = set()
    for values in generator.collect_sections().values():
        for name, value in values.items():
            if not generator.get_docstring(generator.get_definition(value)):
                undocumented.add(name)
            members = generator.collect_members(value) if inspect.isclass(value) else []
            undocumented |= {f"{name}.{member.name}" for member in members if not member.docstring}
    assert not undocumented
