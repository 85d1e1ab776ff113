"""Imports, kernel compilation and the kernel cache in a new process."""

import os
import subprocess
import sys

import pytest

FIT_SCRIPT = """
from numba.core import event
import kakure as kk

with event.install_recorder("numba:compile") as compilations:
    x = [0.1 * i + 0.05 for i in range(50)]
    kk.fit(x, 2).model.viterbi(x)
print(len(compilations.buffer))
"""


def run_python(code, **environment):
    command = [sys.executable, "-c", code]
    return subprocess.check_output(command, text=True, env=os.environ | environment)


def test_help_does_not_load_numba():
    code = """
import sys, kakure.cli
sys.argv = ["kakure", "fit", "--help"]
try:
    kakure.cli.main()
finally:
    print("numba" in sys.modules)
"""
    output = run_python(code)
    assert "Usage" in output
    assert output.endswith("False\n")


def test_second_process_compiles_no_kernels():
    run_python(FIT_SCRIPT)
    assert run_python(FIT_SCRIPT) == "0\n"


def test_cache_file_with_wrong_signature_is_ignored(tmp_path):
    code = """
import numpy as np
from kakure.kernels.emissions.missing_values import is_in_support
print([is_in_support(np.array([-1], kind), 0.0, 1.0, False, False) for kind in (int, float)])
print([is_in_support(np.array([1], kind), 0.5, 1.0, False, False) for kind in (int, float)])
"""
    expected = "[False, False]\n[True, True]\n"
    assert run_python(code, NUMBA_CACHE_DIR=str(tmp_path)) == expected
    first, second = tmp_path.rglob("*.nbc")
    swapped = {first: second.read_bytes(), second: first.read_bytes()}
    for path, content in swapped.items():
        path.write_bytes(content)
    assert run_python(code, NUMBA_CACHE_DIR=str(tmp_path)) == expected


def test_kernels_run_without_writable_cache_directory():
    # File permissions do not apply to root, so remove all of Numba's cache locators instead.
    code = """
from numba.core import caching
caching.CacheImpl._locator_classes = []
import kakure as kk
print(kk.HMM([1], [[1]], kk.Categorical([[1]])).sample(2)[1])
"""
    assert run_python(code) == "[0 0]\n"


SINGLE_KERNEL_SCRIPT = """
import numpy as np
from kakure.kernels.emissions.missing_values import is_in_support
print(is_in_support(np.array([0.5]), 0.0, 1.0, False, False), len(is_in_support.stats.cache_hits))
"""


@pytest.mark.parametrize("pattern", ["*.nbi", "*.nbc"])
def test_truncated_cache_file_is_a_miss_and_is_rewritten(tmp_path, pattern):
    run_python(SINGLE_KERNEL_SCRIPT, NUMBA_CACHE_DIR=str(tmp_path))
    (path,) = tmp_path.rglob(pattern)
    os.truncate(path, path.stat().st_size // 2)
    outputs = [run_python(SINGLE_KERNEL_SCRIPT, NUMBA_CACHE_DIR=str(tmp_path)) for _ in range(2)]
    assert outputs == ["True 0\n", "True 1\n"]


def test_kernel_runs_uncached_when_cache_write_fails(tmp_path):
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))"
    assert run_python(limit + SINGLE_KERNEL_SCRIPT, NUMBA_CACHE_DIR=str(tmp_path)) == "True 0\n"
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]
