"""Run the installed hmmlearn's tests against kakure's estimators, and write their outcomes.

    python tests/support/hmmlearn_suite.py outcomes.json

This needs a separate process, because it replaces hmmlearn's classes, and those tests change
NumPy's error handling.
"""

import json
import os
import random
import sys
from pathlib import Path

import hmmlearn.hmm
import numpy as np
import pytest

from kakure import estimators

CLASS_NAMES = "CategoricalHMM", "GaussianHMM", "GMMHMM", "MultinomialHMM", "PoissonHMM"
PACKAGE_DIRECTORY = Path(hmmlearn.__file__).parent
TEST_FILES = sorted((PACKAGE_DIRECTORY / "tests").glob("test_*_hmm*.py"))


class OutcomeRecorder:
    def __init__(self):
        self.outcomes = {}

    def pytest_runtest_setup(self):
        np.random.seed(0)
        random.seed(0)

    def pytest_runtest_makereport(self, item, call):
        if call.when == "call" or call.excinfo:
            self.outcomes[item.nodeid.removeprefix("tests/")] = {
                "error": call.excinfo and call.excinfo.exconly(),
                "xfail": item.get_closest_marker("xfail") is not None,
            }


if __name__ == "__main__":
    for name in CLASS_NAMES:
        setattr(hmmlearn.hmm, name, getattr(estimators, name))
    recorder = OutcomeRecorder()
    options = [
        "-q",
        "--tb=no",
        "-p",
        "no:cacheprovider",
        f"--rootdir={PACKAGE_DIRECTORY}",
        *sys.argv[2:],
    ]
    # Ignore this project's pytest settings, which would apply to an environment inside it.
    options += ["-c", os.devnull]
    pytest.main([*options, *map(str, TEST_FILES)], plugins=[recorder])
    Path(sys.argv[1]).write_text(json.dumps(recorder.outcomes), encoding="utf-8")
