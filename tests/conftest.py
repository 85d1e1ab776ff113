import os
import shlex
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
from cpu_layouts import LAYOUT_CONFIGS, use_cpu_backend

import kakure as kk
from kakure.backends.reference import ReferenceBackend
from kakure.backends.selection import use_backend
from kakure.cli import main
from kakure.data import time_grid

SHARED_DATA_DIRECTORY = Path(__file__).parents[2] / "shared" / "data"


@pytest.fixture
def shared_data_directory():
    """Return the directory of public data sets whose licenses exclude them from this repository."""
    if not SHARED_DATA_DIRECTORY.is_dir() and not os.environ.get("CI"):
        pytest.skip("the reference data are not in ../shared/data")
    return SHARED_DATA_DIRECTORY


@pytest.fixture
def select_cpu_backend():
    """Return a function that enters `use_cpu_backend` for the rest of the test."""
    with ExitStack() as stack:
        yield lambda *arguments, **options: stack.enter_context(
            use_cpu_backend(*arguments, **options)
        )


@pytest.fixture(params=LAYOUT_CONFIGS)
def layout(request, select_cpu_backend):
    """Select each `PlanConfig` in turn and return it. A test may also ask for "reference"."""
    if request.param == "reference":
        with use_backend(ReferenceBackend()):
            yield None
    else:
        select_cpu_backend(LAYOUT_CONFIGS[request.param])
        yield LAYOUT_CONFIGS[request.param]


@pytest.fixture
def fraction_model():
    """Return a two-state categorical model whose results are simple fractions."""
    emissions = kk.Categorical([[3 / 4, 1 / 4], [1 / 4, 3 / 4]])
    return kk.HMM([1 / 2, 1 / 2], [[3 / 4, 1 / 4], [1 / 8, 7 / 8]], emissions)


@pytest.fixture
def run_cli(tmp_path, monkeypatch, capsys):
    """Return a function that runs a kakure command in an empty working directory.

    The function returns the command's stdout, or raises SystemExit if the exit code is nonzero.
    """
    monkeypatch.chdir(tmp_path)

    def run_command(command):
        monkeypatch.setattr(sys, "argv", ["kakure", *shlex.split(command)])
        try:
            main()
        except SystemExit as exit_error:
            if exit_error.code:
                raise
        return capsys.readouterr().out

    return run_command


@pytest.fixture
def force_matrix_powers(monkeypatch):
    monkeypatch.setattr(time_grid, "_MIN_INSERTED", 0)
    monkeypatch.setattr(time_grid, "_INSERTED_PER_ROW", 0)
