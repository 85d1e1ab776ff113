"""Every registered transition model, with every combination of end, second order and sparsity."""

import itertools
import pickle

import numpy as np
import pandas as pd
import pytest
from hessians import assert_covariance_inverts_hessian
from numpy.testing import assert_allclose
from scipy import sparse

import kakure as kk
from kakure.data.covariates import Design
from kakure.transitions import TRANSITION_MODELS, TransitionModel

N_STATES = 3
MAX_ITER = 60
EMISSIONS = kk.Gaussian([0.0, 4.0, 8.0], [1.0, 1.0, 1.0])
STRUCTURES = ["dense", "end", "sparse", "second", "end, sparse, second"]


class Persistence(TransitionModel):
    """An example in which the terms change the log odds of leaving and entering each state."""

    kind = "test-persistence"
    parameter_axes = frozendict(exits="source", entries="target", shared="none")

    def __init__(
        self, at_origin, exits, entries, shared, covariates=None, categories=None, origin=None
    ):
        arrays = {"exits": exits, "entries": entries, "shared": shared}
        parameters = {name: np.array(values, float) for name, values in arrays.items()}
        design = Design(len(shared), covariates, categories, origin)
        super().__init__(at_origin, parameters, design)

    @classmethod
    def from_design(cls, at_origin, design):
        shapes = at_origin.shape[:-1], at_origin.shape[-1], len(design.origin)
        return cls(at_origin, *map(np.zeros, shapes), **design.arguments)

    def compute_log_weights(self, edges, inputs):
        *source, target = edges.transition_cells
        exit_effects = inputs[:, :1] * self.parameters["exits"][*source]
        exit_effects = exit_effects + (inputs**2 @ self.parameters["shared"])[:, None]
        log_probabilities = edges.log_probabilities[edges.graph.transition_edges]
        entry_effects = np.sin(3 * inputs[:, :1]) * self.parameters["entries"][target]
        return log_probabilities + exit_effects * (source[-1] != target) + entry_effects

    def build_free_masks(self, edges, is_fixed_edge):
        masks = super().build_free_masks(edges, is_fixed_edge)
        masks["entries"][0] = False  # Adding a constant to every target has no effect.
        return masks


@pytest.fixture(params=TRANSITION_MODELS)
def model_class(request):
    return TRANSITION_MODELS[request.param]


@pytest.fixture(params=STRUCTURES)
def structure(request):
    return request.param


def build_model(model_class, structure, effect_size=0.3):
    rng, n = np.random.default_rng(0), N_STATES
    shape = (n + 1, n) if "second" in structure else (n,)
    # Nearly uniform rows would leave a model that scales their logs weakly identified.
    matrix = rng.uniform(1, 1.5, (*shape, n)) * (1 + 2 * np.eye(n))
    if "sparse" in structure:
        matrix.reshape(-1, n)[[0, 2], [2, 1]] = 0  # Every expanded state remains reachable.
    end = rng.uniform(0.1, 0.2, shape) if "end" in structure else None
    matrix *= (1 if end is None else 1 - end[..., None]) / matrix.sum(axis=-1, keepdims=True)
    matrix = sparse.coo_array(matrix) if "sparse" in structure else matrix
    transitions = model_class.from_design(matrix, Design(1, ["z"], None, [0.5]))
    parameters = transitions.parameters.items()
    changes = {name: v + rng.normal(0, effect_size, v.shape) for name, v in parameters}
    return kk.HMM([0.2, 0.3, 0.5], transitions.with_parameters(**changes), EMISSIONS, end=end)


def sample_frame(model, n_sequences, max_length):
    rng, frames = np.random.default_rng(1), []
    for index in range(n_sequences):
        z = rng.normal(size=max_length)
        x = model.sample(max_length, rng, transition_covariates=z)[0]
        frames.append(pd.DataFrame({"x": x, "z": z[: len(x)], "id": index}))
    return pd.concat(frames, ignore_index=True)


def to_dense(matrix):
    return matrix.toarray() if sparse.issparse(matrix) else matrix


def test_zero_effects_give_the_constant_chain(model_class, structure):
    model = build_model(model_class, structure, effect_size=0)
    assert_allclose(model.transitions_at([-1.0, 2.0]), [to_dense(model.transitions)] * 2)


def test_rows_keep_their_sums_and_zeros(model_class, structure):
    model = build_model(model_class, structure)
    base, matrices = to_dense(model.transitions), model.transitions_at([-1.0, 0.5, 2.0])
    assert_allclose(matrices.sum(axis=-1), [base.sum(axis=-1)] * 3)
    assert ((matrices > 0) == (base > 0)).all()
    assert_allclose(matrices[1], base)
    assert not np.allclose(matrices[0], base)


def test_inference_matches_enumeration(model_class, structure, layout):
    model, n = build_model(model_class, structure), N_STATES
    x, z = np.array([1.0, 5.5, 2.0, 7.0, 3.0]), np.array([0.3, -1.0, 1.5, 0.0, 2.0])
    paths = np.array(list(itertools.product(range(n), repeat=len(x))))
    previous = np.column_stack([np.full(len(paths), n), paths[:, :-1]])
    sources = (previous, paths)[2 - model.order :]
    cells = np.arange(1, len(x)), *(s[:, :-1] for s in sources), paths[:, 1:]
    joint = model.start[paths[:, 0]] * model.transitions_at(z)[cells].prod(axis=1)
    joint *= np.exp(-0.5 * (x - EMISSIONS.means[paths]) ** 2).prod(axis=1) / (2 * np.pi) ** 2.5
    joint *= 1 if model.end is None else model.end[*(s[:, -1] for s in sources)]
    assert model.log_likelihood(x, transition_covariates=z) == pytest.approx(np.log(joint.sum()))
    expected = np.einsum("p,ptk->tk", joint / joint.sum(), np.eye(n)[paths])
    assert_allclose(model.posteriors(x, transition_covariates=z), expected, atol=1e-12)
    path = model.viterbi(x, transition_covariates=z).states
    assert path.tolist() == paths[joint.argmax()].tolist()


def test_saving_pickling_and_reordering_keep_the_posteriors(model_class, structure, tmp_path):
    model = build_model(model_class, structure)
    frame, order = sample_frame(model, 3, 20), [2, 0, 1]
    expected = model.posteriors(frame, by="id")
    model.save(tmp_path / "model.json")
    for copy in kk.load(tmp_path / "model.json"), pickle.loads(pickle.dumps(model)):
        assert_allclose(copy.posteriors(frame, by="id"), expected, atol=1e-14)
        assert sparse.issparse(copy.transitions) == ("sparse" in structure)
        assert str(copy) == str(model)
    assert_allclose(
        model.reordered(order).posteriors(frame, by="id"), expected[:, order], atol=1e-12
    )


def test_transition_model_rebuilds_the_model(model_class, structure):
    model = build_model(model_class, structure).reordered([2, 0, 1])
    assert type(model.transition_model) is model_class
    rebuilt = kk.HMM(model.start, model.transition_model, model.emissions, end=model.end)
    assert_allclose(rebuilt.transitions_at([-1.0, 2.0]), model.transitions_at([-1.0, 2.0]))


def test_transition_model_is_none_for_constant_transitions():
    assert kk.HMM([1, 0, 0], np.eye(N_STATES), EMISSIONS).transition_model is None


def test_target_parameter_needs_one_entry_per_state():
    with pytest.raises(kk.InputError, match=r"entries.*its shape is \(2,\)"):
        Persistence(np.eye(3), np.zeros(3), np.zeros(2), [0])


def test_long_time_gap_equals_missing_steps(model_class, structure, force_matrix_powers):
    model, times = build_model(model_class, structure), [0, 1, 2, 9, 10, 14]
    short = pd.DataFrame({"x": [1.0, 5, 2, 7, 3, 8], "z": [0.3, -1, 1.5, 0, 2, 1]}, times)
    short, full = (f.reset_index(names="t") for f in (short, short.reindex(range(15))))
    expected = model.expected_transitions(full, time="t")
    assert_allclose(
        to_dense(model.expected_transitions(short, time="t")), to_dense(expected), atol=1e-12
    )


def test_fit_reaches_a_maximum_whose_errors_match_the_hessian(model_class, structure):
    model = build_model(model_class, structure)
    frame = sample_frame(model, *((500, 60) if "end" in structure else (200, 12)))
    fit = kk.baum_welch(model, frame, by="id", fixed="emissions", tol=1e-8, max_iter=MAX_ITER)
    assert fit.converged, (
        f"No convergence in {MAX_ITER} updates. If some parameters are not identifiable, "
        "exclude them in build_free_masks."
    )
    assert (np.diff(fit.history) > -1e-9).all()
    assert_covariance_inverts_hessian(fit, lambda model: model.log_likelihood(frame, by="id"))
    assert "transition" in str(fit.intervals())
