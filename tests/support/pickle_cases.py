"""An instance of every public type, and the results that it gives, through the public API only.

To record the fixture of a release, run this with that release on the path:

    PYTHONPATH=RELEASE/src:tests/support python -c \\
        "import pickle_cases; pickle_cases.record_release('tests/fixtures/released/RELEASE')"
"""

import gzip
import json
import pickle
from pathlib import Path

import numpy as np

import kakure as kk
from kakure import estimators
from kakure.emissions import FAMILIES, POSITIVE

RELEASE_DIRECTORY = Path(__file__).parents[1] / "fixtures" / "released" / "db9436a"
X = np.round(np.sin(np.arange(60) * 2.4) + 4 * (np.arange(60) // 10 % 2), 3)
Z = np.round(np.cos(np.arange(60) * 0.7), 3)
FRAME = {"y": X, "z": Z}
PAIRS = np.column_stack([X, Z])
COUNTS = (X + 1).astype(int)[:, None]
START, TRANSITIONS = [0.6, 0.4], [[0.9, 0.1], [0.2, 0.8]]
ESTIMATOR_DATA = {
    "GaussianHMM": PAIRS,
    "GMMHMM": PAIRS,
    "CategoricalHMM": COUNTS,
    "PoissonHMM": COUNTS,
    "MultinomialHMM": np.hstack([COUNTS, 6 - COUNTS]),
}


class Rayleigh(kk.Family):
    """A user's family, which a pickle names by its own module."""

    family = "pickled-rayleigh"
    domains = {"scales": POSITIVE}  # noqa: RUF012

    def log_density(self, x):
        z = abs(x[:, None]) / self.scales
        return (np.log1p(z) - z**2 / 2).sum(axis=2)

    def estimate(self, x, weights):
        return self.parameters


del FAMILIES[Rayleigh.family]  # Other tests list the registered families.


def load_released_models():
    """Return {name: (model, x)}, with every built-in family."""
    cases = json.loads((RELEASE_DIRECTORY / "expected.json").read_text("utf-8"))["models"]
    return {
        name: (
            kk.load(RELEASE_DIRECTORY / f"{name}.json"),
            x if isinstance(x := case["x"], dict) or isinstance(x[0], str) else np.array(x),
        )
        for name, case in cases.items()
    }


def catch_error(function, *arguments):
    try:
        function(*arguments)
    except kk.InputError as error:
        return error
    raise AssertionError("expected an InputError")


def build_streams_and_forecasts(model, logit_model, second_order_model):
    linear = kk.Linear(model.emissions, [[0.3, 0.5], [-0.2, 0.1]], ["z"], lags=1)
    regression_model = kk.HMM(START, TRANSITIONS, linear, columns=["y"])
    end_model = kk.HMM(START, [[0.8, 0.1], [0.2, 0.7]], model.emissions, end=[0.1, 0.1])
    future, matrices = {"z": Z[:3]}, np.tile([[0.5, 0.5], [0.1, 0.9]], (3, 1, 1))
    objects = {"new stream": model.stream()}
    for name, case_model, x, options in [
        ("plain", model, X, {}),
        ("end", end_model, X, {}),
        ("second-order", second_order_model, X, {}),
        ("per-step", model, X, {"future_transitions": matrices}),
        ("logit", logit_model, FRAME, {"future_transition_covariates": future}),
        ("regression", regression_model, FRAME, {"future_covariates": future}),
    ]:
        stream = objects[f"{name} stream"] = case_model.stream(lag=2)
        stream.update(x)
        forecast = objects[f"{name} forecast"] = stream.forecast(3, **options)
        assert forecast.mean.shape == (3,)  # Fill the cached properties.
    objects["prior forecast"] = model.stream().forecast(3)
    return objects


def build_objects():
    """Return {name: object} for every public type but the estimators."""
    model = kk.HMM(START, TRANSITIONS, kk.Gaussian([0, 4], [1, 2]), ["low", "high"])
    logit = kk.Logit(TRANSITIONS, [[[0], [1.5]], [[-0.5], [0]]], ["z"])
    logit_model = kk.HMM(START, logit, model.emissions, columns=["y"])
    second_order = [TRANSITIONS, [[0.5, 0.5], [0.3, 0.7]], [[0.7, 0.3], [0.4, 0.6]]]
    second_order_model = kk.HMM(START, second_order, model.emissions)
    symbol_model = kk.HMM([1, 0], TRANSITIONS, kk.Categorical([[1, 0], [0, 1]], "ab"))
    fit = kk.fit(X, 2)
    objects = {f"{name} model": pair[0] for name, pair in load_released_models().items()}
    objects |= build_streams_and_forecasts(model, logit_model, second_order_model)
    return objects | {
        "user's model": kk.HMM(START, TRANSITIONS, Rayleigh([1, 5])),
        "second-order model": second_order_model,
        "emissions": kk.Independent([model.emissions, kk.Poisson([1, 4])]),
        "logit": logit,
        "prior": kk.Prior([1, 2], 3),
        "fit": fit,
        "logit fit": kk.baum_welch(logit_model, FRAME, max_iter=3),
        "second-order fit": kk.baum_welch(second_order_model, X, max_iter=3),
        "optimum": fit.optima[0],
        "selection": kk.select(X, [1, 2], held_out=X[:30]),
        "intervals": fit.intervals(),
        "path": model.viterbi(X, [20, 40]),
        "explanation": model.explain(X[:3]),
        "enumeration": model.exhaustive_search(X[:3]),
        "evaluation": kk.evaluate(model, X, labels=np.where(X > 3.5, "high", "low")),
        "argument error": catch_error(kk.Poisson, [-1]),
        "observation error": catch_error(symbol_model.viterbi, "ac"),
        "impossible sequence error": catch_error(symbol_model.viterbi, "b"),
    }


def build_estimators():
    """Return {name: estimator}, with each class fitted, and one that is not."""
    fitted = {
        name: getattr(estimators, name)(2, n_iter=3, random_state=0).fit(x)
        for name, x in ESTIMATOR_DATA.items()
    }
    classifier = estimators.HMMClassifier(estimators.GaussianHMM(2, n_iter=3, random_state=0))
    classifier.fit([PAIRS[:30], PAIRS[30:] + 9], ["a", "b"])
    return fitted | {"HMMClassifier": classifier, "unfitted": estimators.GaussianHMM(3, tol=0.5)}


def compute_results(name, value):
    """Return a list of numeric arrays and strings that depend on the whole state of `value`."""
    match value:
        case kk.HMM():
            x = load_released_models().get(name.removesuffix(" model"), (None, X))[1]
            names = value.states, value.columns, value.by, value.time, value.label_column
            return [value.posteriors(x), repr(names), type(value.transitions).__name__]
        case kk.Stream():
            value.update({"y": X[:4], "z": Z[:4]} if name.startswith(("logit", "reg")) else X[:1])
            return [value.belief, value.smoothed, value.log_likelihood, value.n_steps]
        case kk.Forecast():
            return [value.states, value.survival, value.mean]
        case kk.Independent():
            return list(value.parameters.values())
        case kk.Logit():
            return [value.at_origin, value.slopes, value.intercepts]
        case kk.Prior():
            return [value.value, value.weight]
        case kk.Fit():
            counts = value.n_parameters, value.n_steps, value.n_starts, len(value.optima)
            return [value.history, value.bic, value.occupancy, counts, value.model.transitions]
        case kk.Selection():
            return [value.held_out, value.criterion, value.best.log_likelihood]
        case kk.Intervals():
            means = value["means"]
            return [means.value, means.error, means.low, means.high, value.level, value.method]
        case kk.Path():
            return [repr(value.labels), value.log_probability, value.segments["end"]]
        case kk.Explanation():
            return [value.alpha, value.beta, value.gamma, value.xi, value.delta, value.path.states]
        case kk.Enumeration():
            return [value.paths, value.log_probabilities, value.best.states]
        case kk.Evaluation():
            return [value.confusion, value.accuracy]
        case kk.InputError():
            return [type(value).__name__, str(value), getattr(value, "step", -1)]
        case estimators.HMMClassifier():
            return [repr(value.predict([PAIRS[:9] + 9, PAIRS[:9]]).tolist())]
    if name == "optimum":
        return [value.log_likelihood, value.n_starts, value.model.transitions]
    if name == "unfitted":
        return [value.n_components, value.tol]
    x, monitor = ESTIMATOR_DATA[name], value.monitor_
    return [value.score(x), value.predict_proba(x), list(monitor.history), int(monitor.converged)]


def assert_results_match(actual, expected):
    for actual_item, expected_item in zip(actual, expected, strict=True):
        if isinstance(expected_item, str):
            assert actual_item == expected_item
        else:
            np.testing.assert_allclose(actual_item, expected_item, rtol=1e-10, atol=1e-14)


def record_release(directory):
    """Write the pickles, and then the results of their objects."""
    results = {}
    for file_name, objects in ("objects", build_objects()), ("estimators", build_estimators()):
        Path(directory, f"{file_name}.pickle").write_bytes(pickle.dumps(objects))
        for name, value in objects.items():
            results[name] = [np.asarray(item).tolist() for item in compute_results(name, value)]
    content = gzip.compress(json.dumps(results).encode(), mtime=0)
    Path(directory, "expected_objects.json.gz").write_bytes(content)
