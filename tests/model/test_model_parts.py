"""`ModelParts` holds all of a model's state, and its tables hold values."""

import inspect

import numpy as np
import pytest
from model_cases import MODEL_KINDS, build_enumeration_case
from numpy.testing import assert_allclose

import kakure as kk
from kakure.inference.model_parts import get_parts
from kakure.model.description import build_parameter_tables


@pytest.mark.parametrize("kind", MODEL_KINDS)
def test_arguments_rebuild_an_equal_model(kind):
    case = build_enumeration_case(kind)
    arguments = get_parts(case.model).arguments
    assert arguments.keys() == inspect.signature(kk.HMM).parameters.keys()
    actual, expected = (
        model.log_likelihood(case.x, **case.get_options())
        for model in (kk.HMM(**arguments), case.model)
    )
    assert actual == pytest.approx(expected, rel=1e-12)


def test_renamed_and_reordered_keep_the_subclass():
    class CustomHMM(kk.HMM):
        pass

    model = CustomHMM([1, 0], np.eye(2), kk.Poisson([1, 2]))
    assert type(model.renamed("ab").reordered("ba")) is CustomHMM


def test_parameter_tables_hold_unrounded_values():
    model = kk.HMM([1 / 3, 2 / 3], [[6 / 7, 1 / 7], [0, 1]], kk.Poisson([np.pi, 2]), ["a", "b"])
    states, parameters, transitions = (
        table.to_columns() for table in build_parameter_tables(get_parts(model))
    )
    assert_allclose(states["start"], [1 / 3, 2 / 3], rtol=1e-15)
    assert_allclose(states["mean stay"], [7, np.inf])
    assert parameters["rates"].tolist() == [np.pi, 2]
    assert_allclose(transitions["b"], [1 / 7, 1], rtol=1e-15)
