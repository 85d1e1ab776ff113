"""Pickles name only stable globals and fields, and restore every public type."""

import copy
import io
import pickle
import subprocess
import sys

import numpy as np
import pytest
from pickle_cases import (
    FRAME,
    START,
    TRANSITIONS,
    X,
    assert_results_match,
    build_estimators,
    build_objects,
    compute_results,
)
from scipy.sparse import csr_array

import kakure as kk
from kakure.core.pickling import PICKLE_VERSION
from kakure.data.parsing.cells import CellError

# Version 1 of the format. Families have their constructors' arguments, as in the model file.
FIELDS = {
    "HMM": "start transitions emissions states end columns by time label_column time_step "
    "missing_values learned_zeros requires_transitions",
    "Fit": "model log_likelihood history stop_reason n_parameters n_steps n_sequences occupancy "
    "collapsed_states n_missing separated_states mean_weight optima n_starts mean_chain length",
    "Optimum": "model log_likelihood n_starts collapsed mean_chain",
    "Selection": "fits held_out criterion",
    "Intervals": "model estimates level method",
    "Estimate": "value error low high status root",
    "Stream": "model lag n_steps log_likelihood log_predictive sequence_name window "
    "past_observations start times covariate_terms lag_state n_observed",
    "Forecast": "steps seed emissions chain transition_inputs terms log_filtered "
    "past_observations lag_state",
    "Path": "states log_probability lengths names rows",
    "Enumeration": "paths log_probabilities log_likelihood best",
    "Explanation": "names observations has_end log_likelihood path psi log_alpha log_beta "
    "log_delta log_gamma log_xi alpha beta gamma xi delta",
    "Evaluation": "names confusion n_unseen n_unseen_right",
    "Prior": "value weight",
    "Logit": "at_origin slopes covariates origin",
    "InputError": "reason argument location hint",
    "ObservationError": "reason argument location hint step feature",
    "ImpossibleSequenceError": "reason argument location hint step feature",
    "Location": "file record line row group sequence position position_unit column feature",
    "sparse array": "values indices shape",
}


class RecordingUnpickler(pickle.Unpickler):
    """Records the globals that a pickle names, and the fields of each of kakure's types."""

    def __init__(self, value):
        super().__init__(io.BytesIO(pickle.dumps(value)))
        self.globals, self.fields = set(), {}
        self.load()

    def find_class(self, module, name):
        if not module.startswith("numpy"):
            self.globals.add(f"{module}.{name}")
        return self.restore if name == "restore_object" else super().find_class(module, name)

    def restore(self, version, object_type, fields):
        self.fields.setdefault(object_type, set()).update(fields)
        return kk.restore_object(version, object_type, fields)


class NamedModel(kk.HMM):
    def __init__(self, name):
        super().__init__(START, TRANSITIONS, kk.Poisson([1, 5]))
        self.name = name


def round_trip(value):
    return pickle.loads(pickle.dumps(value))


@pytest.fixture(scope="module")
def objects():
    return build_objects()


def test_pickle_names_only_the_restore_function_and_user_classes(objects):
    # Once Dask is imported, tblib pickles every exception with its traceback.
    names = {name for name in RecordingUnpickler(objects).globals if not name.startswith("tblib.")}
    assert names == {"kakure.restore_object", "pickle_cases.Rayleigh"}


def test_estimator_pickle_names_only_estimator_classes():
    names = {name for name in RecordingUnpickler(build_estimators()).globals if "kakure" in name}
    assert {name.rpartition(".")[0] for name in names} == {
        f"kakure.estimators.{module}"
        for module in ("gaussian", "discrete", "classifier", "monitor")
    }


def test_fields_are_those_of_the_format_version(objects):
    fields = RecordingUnpickler(objects).fields
    assert PICKLE_VERSION == 1
    assert {name: fields[name] for name in FIELDS} == {
        name: set(text.split()) for name, text in FIELDS.items()
    }
    for name in fields.keys() - FIELDS:
        assert issubclass(
            getattr(kk, name) if isinstance(name, str) else name, kk.emissions.Emissions
        )


@pytest.mark.parametrize("duplicate", [round_trip, copy.copy, copy.deepcopy])
def test_duplicate_gives_the_same_results_and_text(objects, duplicate, subtests):
    for name, value in objects.items():
        with subtests.test(name):
            actual = duplicate(value)
            assert (type(actual), repr(actual)) == (type(value), repr(value))
            # Computing a stream's results updates it, so `actual` must not share its state.
            assert_results_match(compute_results(name, actual), compute_results(name, value))


def test_each_type_is_restored_before_its_module_is_imported(objects, tmp_path):
    paths = [tmp_path / name for name in ("optimum", "observation error", "explanation")]
    for path in paths:
        path.write_bytes(pickle.dumps(objects[path.name]))
    code = "import pickle, sys; print(type(pickle.load(open(sys.argv[1], 'rb'))).__name__)"
    names = [subprocess.check_output([sys.executable, "-c", code, p], text=True) for p in paths]
    assert names == ["Optimum\n", "ObservationError\n", "Explanation\n"]


def test_sparse_logit_with_missing_lag_round_trips():
    logit = kk.Logit(csr_array([[0.9, 0.1], [0, 1]]), [[[0], [1.5]], [[0], [0]]], ["z"])
    emissions = kk.Linear(kk.Gaussian([0, 4], [1, 2]), [[0.5], [0.1]], lags=1)
    stream = kk.HMM(START, logit, emissions, columns=["y"]).stream(lag=2)
    stream.update({"y": np.r_[X[:-1], np.nan], "z": FRAME["z"]})
    options = {"future_transition_covariates": {"z": [0.5, 1]}}
    expected = stream.forecast(2, **options)
    assert RecordingUnpickler([stream, expected]).globals == {"kakure.restore_object"}
    for actual in round_trip(stream).forecast(2, **options), round_trip(expected):
        np.testing.assert_array_equal(actual.mean, expected.mean)


def test_model_subclass_keeps_its_type_and_attributes():
    model = round_trip(NamedModel("counts"))
    assert (type(model), model.name, model.n_states) == (NamedModel, "counts", 2)


def test_internal_error_class_is_restored_as_input_error():
    error = round_trip(CellError(0, "x", "is not a number."))
    assert (type(error), str(error)) == (kk.InputError, '"x" is not a number.')


@pytest.mark.parametrize(("version", "type_name"), [(PICKLE_VERSION + 1, "Prior"), (1, "Unknown")])
def test_pickle_of_a_newer_release_asks_for_an_upgrade(version, type_name):
    with pytest.raises(pickle.UnpicklingError, match="Upgrade kakure"):
        kk.restore_object(version, type_name, {})


def test_read_pickle_opens_a_current_pickle(objects, tmp_path):
    (tmp_path / "fit.pickle").write_bytes(pickle.dumps([objects["fit"]]))
    assert repr(kk.io.read_pickle(tmp_path / "fit.pickle")) == repr([objects["fit"]])
