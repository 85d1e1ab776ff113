"""The examples in the docs produce their documented output, and the links resolve."""

import doctest
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import kakure as kk

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def collect_code_blocks(language):
    pattern = re.compile(rf"^```{language}\n(.*?)^```", re.DOTALL | re.MULTILINE)
    blocks_by_page = {
        page.name: pattern.findall(page.read_text(encoding="utf-8")) for page in PAGES
    }
    return [pytest.param(blocks, id=name) for name, blocks in blocks_by_page.items() if blocks]


@pytest.fixture(autouse=True)
def _copy_example_files(run_cli):
    shutil.copytree(ROOT / "examples", "examples")


@pytest.mark.parametrize("blocks", collect_code_blocks("pycon"))
def test_python_examples_match_documented_output(blocks):
    test = doctest.DocTestParser().get_doctest("\n".join(blocks), {}, "docs", None, 0)
    result = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(test)
    assert result.attempted
    assert not result.failed


@pytest.mark.parametrize("blocks", collect_code_blocks("console"))
def test_cli_examples_match_documented_output(blocks, run_cli):
    for example in "".join(blocks).split("$ kakure ")[1:]:
        command, _, expected = example.partition("\n")
        output = run_cli(command)
        assert doctest.OutputChecker().check_output(expected, output, doctest.ELLIPSIS), output


@pytest.mark.parametrize("blocks", collect_code_blocks("json"))
def test_json_examples_load_as_models(blocks):
    for block in blocks:
        Path("m.json").write_text(block)
        assert kk.load("m.json").n_states > 1


def test_dask_example_runs_as_script():
    page = (ROOT / "docs" / "large-data.md").read_text(encoding="utf-8")
    Path("script.py").write_text(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1])
    Path("tracks").mkdir()
    states = np.repeat([0, 1, 2], 20)
    for i, name in enumerate(["ada", "bo"]):
        speed = np.random.default_rng(i).normal(10 * states)
        pd.DataFrame({"animal": name, "speed": speed}).to_parquet(f"tracks/{name}.parquet")
    subprocess.run([sys.executable, "script.py"], check=True, timeout=300)
    assert pd.read_parquet("decoded")["state"].tolist() == 2 * states.tolist()


def get_anchors(page):
    """Return the anchors that GitHub generates from a page's headings, with duplicates numbered."""
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    slugs = [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
    return {*slugs, *(f"{text}-{n}" for text in slugs for n in range(1, slugs.count(text)))}


def get_links(page):
    """Return (file, anchor) for each relative link in `page`."""
    matches = re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text(encoding="utf-8"))
    return [((page.parent / file).resolve() if file else page, anchor) for file, anchor in matches]


def test_every_relative_link_resolves():
    for page in PAGES:
        for file, anchor in get_links(page):
            assert file.exists(), f"{page.name} links to {file}"
            assert not anchor or anchor in get_anchors(file), f"{page.name} links to #{anchor}"


def test_readme_links_to_every_page():
    readme, *others = (page.resolve() for page in PAGES)
    assert set(others) <= {file for file, _ in get_links(readme)}
