"""hmmlearn's own tests pass with these estimators, except for those listed here."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

# Test names, and the text that their errors must contain.
PRIVATE_NAME = {
    "test_attributes": "'_check'",
    "test_bad_covariance_type": "'_check'",
    "test_check_bad_covariance_type": "'_check'",
    "test_check_good_covariance_type": "'_check'",
    "test_covar_is_writeable": "'_init'",
    "test_fit_sparse_data": "'_init'",
    "test_fit_too_little_data": "'_init'",
    "test_fit_with_init": "'_init'",
    "test_init": "'_init'",
    "test_fit_with_priors": "'_covars_'",
    "test__check_and_set_": "'_check_and_set_n_features'",
    "test_gaussian_hmm.py test_score_samples_and_decode": "'_init'",
}
LOG_TEXT = {"test_fit_ignored_init_warns": "expected warning message"}
LISTED_DIFFERENCE = {"test_underflow_from_scaling[scaling]": "DID NOT RAISE"}
EXPECTED_FAILURES = PRIVATE_NAME | LOG_TEXT | LISTED_DIFFERENCE

# These fit more components than the data have, twice or more, and ask for the same optimum. The
# search's initial models depend on the order and boundaries of the sequences, so optima can differ.
# They are not expected failures: they count toward the allowed fraction of failures.
MAY_FAIL = "test_gmmhmm_multi_sequence_fit_invariant_to_sequence_ordering", "test_chunked"


@pytest.fixture(scope="module")
def errors(tmp_path_factory):
    """Each test's file and name, with its error or None. hmmlearn's xfail tests are excluded."""
    directory = tmp_path_factory.mktemp("suite")
    script = Path(__file__).parents[1] / "support" / "hmmlearn_suite.py"
    # `implementation` changes nothing here, so the slowest tests need not run for both.
    command = [sys.executable, "-B", script, "outcomes.json", "-k", "not (criterion and scaling)"]
    subprocess.run(command, cwd=directory, check=True, stdout=subprocess.DEVNULL)
    outcomes = json.loads((directory / "outcomes.json").read_text(encoding="utf-8"))
    return [
        (f"{node.split('::')[0]} {node.split('::')[-1]}", outcome["error"])
        for node, outcome in outcomes.items()
        if not outcome["xfail"]
    ]


@pytest.mark.parametrize("name", EXPECTED_FAILURES)
def test_expected_failure_has_expected_error(errors, name):
    messages = [error for test, error in errors if name in test]
    assert messages
    assert all(EXPECTED_FAILURES[name] in (error or "") for error in messages), messages


def test_remaining_tests_pass(errors):
    remaining = [
        (test, error)
        for test, error in errors
        if not any(name in test for name in EXPECTED_FAILURES)
    ]
    failed = [(test, error) for test, error in remaining if error]
    assert len(remaining) > 120
    assert all(any(name in test for name in MAY_FAIL) for test, _ in failed), failed
    assert len(failed) <= 0.05 * len(remaining), failed
