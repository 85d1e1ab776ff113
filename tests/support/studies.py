"""Random fitting problems, as data frames with the options for `kk.fit`."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

import kakure as kk

SAMPLERS = {
    "gaussian": lambda rng, state: rng.normal(3 * state),
    "poisson": lambda rng, state: rng.poisson(0.3 + 5 * state),
    "bernoulli": lambda rng, state: rng.binomial(1, 0.15 + 0.35 * state),
    "categorical": lambda rng, state: np.array(["up", "down", "flat"])[
        (state + (rng.random(len(state)) < 0.3)) % 3
    ],
    "binomial": lambda rng, state: rng.binomial(6, 0.15 + 0.35 * state),
    "negative-binomial": lambda rng, state: rng.negative_binomial(2, 1 / (2 + 6 * state)),
    "exponential": lambda rng, state: rng.exponential(6.0**state),
    "gamma": lambda rng, state: rng.gamma(3, 4.0**state),
    "lognormal": lambda rng, state: rng.lognormal(2 * state),
    "student-t": lambda rng, state: 4 * state + rng.standard_t(3, len(state)),
    "beta": lambda rng, state: rng.beta(2 + 5 * state, 5),
    "vonmises": lambda rng, state: rng.vonmises(2 * state, 3),
    "multinomial": lambda rng, state: rng.poisson(1 + rng.integers(4) * state) + 1,
}
NESTINGS = ["plain", "plain", "independent", "mixture", "zero-inflated"]
TOPOLOGIES = ["full", "full", "left-to-right", "banded", "matrix", "stationary", "end"]
TIME_KINDS = ["none", "integers", "fractions", "days", "months", "index"]
LABEL_COVERAGES = ["none", "none", "some", "all"]
STAGES = np.array(["new", "worn", "failed"], object)  # Not in sorted order.


@dataclass(frozen=True)
class StudyDesign:
    family: str
    nesting: str
    n_columns: int
    n_states: int
    n_sequences: int
    topology: str
    time: str
    labels: str
    lags: int
    has_missing: bool
    has_covariates: bool
    has_transition_covariates: bool
    has_weights: bool
    has_full_covariance: bool


def sample_design(rng):
    def sample_option(options):
        return options[rng.integers(len(options))]

    family = sample_option([*SAMPLERS, *["gaussian"] * 6, "poisson", "categorical"])
    nesting, topology = sample_option(NESTINGS), sample_option(TOPOLOGIES)
    if nesting == "mixture" and family in ("categorical", "bernoulli"):
        nesting = "plain"
    if nesting == "zero-inflated" and family not in ("poisson", "gamma", "negative-binomial"):
        nesting = "plain"
    if family == "multinomial":
        nesting = "plain"
    is_regression = nesting == "plain" and family in (
        "gaussian",
        "poisson",
        "bernoulli",
        "categorical",
    )
    is_gaussian = family == "gaussian" and nesting == "plain"
    n_columns = 2 if nesting == "independent" or family == "multinomial" else sample_option([1, 2])
    return StudyDesign(
        family,
        nesting,
        1 if family == "categorical" and nesting == "plain" else n_columns,
        sample_option([1, 2, 2, 2, 3]),
        sample_option([1, 2, 3]),
        topology,
        sample_option(TIME_KINDS),
        sample_option(LABEL_COVERAGES),
        sample_option([0, 1, 2]) * is_gaussian,
        rng.random() < 0.6,
        is_regression and rng.random() < 0.4,
        topology not in ("stationary", "end") and rng.random() < 0.25,
        rng.random() < 0.3,
        is_gaussian and rng.random() < 0.4,
    )


@dataclass
class Study:
    """A fitting problem. `frame` has one row per step.

    The rows where `is_blank` is true have only an id and a time.
    """

    design: StudyDesign
    frame: pd.DataFrame
    columns: list
    is_blank: np.ndarray
    options: dict  # For `kk.fit`.

    @property
    def lengths(self):
        return self.frame.groupby("id", sort=False).size().to_numpy()

    @property
    def input_options(self):
        """The input options that a fitted model does not store."""
        return {"labels": "stage"} if "stage" in self.frame else {}

    @property
    def constraint_options(self):
        """The options that both `kk.baum_welch` and `kk.fit` accept."""
        names = "weights", "start", "pseudocounts", "labels"
        return {name: self.options[name] for name in names if name in self.options}

    def fit(self, x, **overrides):
        return kk.fit(x, self.design.n_states, **self.options | overrides)


def sample_study(seed):
    rng = np.random.default_rng([seed, 2])
    design = sample_design(rng)
    lengths = rng.integers(60, 90, design.n_sequences) // design.n_sequences + 10
    path = np.concatenate([sample_state_path(design, length, rng) for length in lengths])
    families = [design.family, "gamma" if design.nesting == "independent" else design.family]
    columns = ["u", "v"][: design.n_columns]
    frame = pd.DataFrame(
        {
            column: SAMPLERS[family](rng, path)
            for column, family in zip(columns, families, strict=False)
        }
    )
    if design.nesting == "zero-inflated":
        frame *= rng.random(frame.shape) < 0.7
    nested_names = {
        "mixture": f"{design.family}-mixture",
        "zero-inflated": f"zero-inflated-{design.family}",
    }
    families = [nested_names.get(design.nesting, family) for family in families]
    options = {"family": dict(zip(columns, families, strict=False)), "by": "id"}
    options |= {"trials": 6} if design.family == "binomial" else {}
    options |= {"lags": design.lags} if design.lags else {}
    options |= {"covariance": "full"} if design.has_full_covariance else {}
    options |= build_topology_options(design)
    if design.has_missing:
        frame = frame.mask(rng.random(frame.shape) < 0.08)
    if design.has_covariates:
        frame["w"], options["covariates"] = rng.normal(5, 1, len(path)), ["w"]
        if rng.random() < 0.3:
            frame["kind"] = rng.choice(["a", "b"], len(path))
            options["covariates"] = ["w", "kind"]
    if design.has_transition_covariates:
        frame["z"], options["transition_covariates"] = rng.normal(size=len(path)), ["z"]
    if design.labels != "none":
        is_labeled = rng.random(len(path)) < (0.3 if design.labels == "some" else 1)
        is_labeled[np.unique(path, return_index=True)[1]] = True
        frame["stage"] = np.where(is_labeled, STAGES[path], None)
        # With no topology, transitions that labels rule out would not count as parameters.
        options = {"topology": "full"} | options | {"labels": "stage", "pseudocounts": 0}
    ids = np.array(["r", "q", "p"][: len(lengths)])
    if design.has_weights:
        options["weights"] = dict(zip(ids.tolist(), rng.uniform(0.5, 3, len(ids)), strict=True))
    positions = np.concatenate(list(map(np.arange, lengths)))
    is_blank = (rng.random(len(path)) < 0.12) & design.has_missing
    is_blank[(positions == 0) | (np.roll(positions, -1) == 0)] = False
    is_blank[np.unique(path, return_index=True)[1]] = False
    frame = frame.mask(np.broadcast_to(is_blank[:, None], frame.shape))
    frame["id"] = ids.repeat(lengths)
    if design.time == "index":
        frame.index = pd.DatetimeIndex(build_times("days", positions))
    elif design.time != "none":
        frame["t"], options["time"] = build_times(design.time, positions), "t"
    return Study(design, frame, columns, is_blank, options)


def sample_state_path(design, length, rng):
    """Return a state path that `design.topology` allows."""
    n = design.n_states
    if design.topology in ("left-to-right", "matrix"):
        return np.arange(length) * n // length
    visits = np.resize([*range(n), *range(n - 2, 0, -1)], length)
    return visits.repeat(rng.integers(3, 9, length))[:length]


def build_topology_options(design):
    n = design.n_states
    matrix = np.ones((n, n), bool)
    matrix[-1, 0] = n < 3 or design.labels != "none"
    return {
        "full": {},
        "stationary": {"start": "stationary", "topology": "full"},
        "end": {"end": True},
        "matrix": {"topology": matrix},
    }.get(design.topology, {"topology": design.topology})


def build_times(time_kind, positions):
    if time_kind == "months":
        return (np.datetime64("1999-11") + positions).astype("M8[s]")
    if time_kind == "days":
        return (np.datetime64("2024-02-20") + positions).astype("M8[s]")
    return 1990 + 5 * positions if time_kind == "integers" else 2.5 + 0.1 * positions
