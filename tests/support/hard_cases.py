"""Models and observations on which scaled arithmetic underflows."""

import numpy as np
from oracle import load_json_fixture

import kakure as kk
from kakure.emissions import FAMILIES

HARD_CASES = load_json_fixture("hard_cases.json")


def expand_run_lengths(runs):
    values, repeats = zip(*runs, strict=True)
    return np.repeat(np.array(values), repeats, axis=0)


def build_hard_case(case):
    parameters = dict(case["emissions"])
    emissions = FAMILIES[parameters.pop("family")](**parameters)
    model = kk.HMM(case["start"], case["transitions"], emissions, end=case.get("end"))
    return model, expand_run_lengths(case["observations"])
