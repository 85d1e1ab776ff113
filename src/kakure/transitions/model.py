"""The interface of transition models, which make a chain's transitions depend on the step.

Row t of the inputs governs the transition into step t. A model gives the distribution of the next
state if the sequence continues, so the start and end probabilities remain constant.
"""

import copy
from collections.abc import Mapping
from typing import ClassVar, Literal, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from kakure.core import validation
from kakure.core.errors import InputError
from kakure.core.logarithms import compute_log
from kakure.core.pickling import Fields, Picklable
from kakure.core.types import Floats, Integers, Mask
from kakure.core.validation import MAX_MAGNITUDE, freeze_array
from kakure.data.covariates import Design
from kakure.data.sequences import Sequences
from kakure.parameters.statistics import Statistics, WeightedSample
from kakure.transitions.edges import EdgeProbabilities, TransitionMatrix, is_sparse
from kakure.transitions.numerical import NumericalObjective, StepCounts

type LeadingAxes = Literal["transition", "source", "target", "none"]
"""Whether a parameter's shape begins with that of `transitions`, of `end`, of `start`, or none.

Its other axes must not index states, because reordering the states does not permute them.
"""

TRANSITION_MODELS: dict[str, type[TransitionModel]] = {}
"""Every model that has a `kind`, which is its name in a model file."""

MATRIX_SHAPES = frozendict({2: "(states, states)", 3: "(states + 1, states, states)"})
_MATRIX_AXES = frozendict(
    transition=slice(None), source=slice(-1), target=slice(-1, None), none=slice(0)
)


class ReducedStatistics(NamedTuple):
    """The E-step's results in terms of the model's own chain."""

    counts: Floats  # For each edge.
    statistics: Statistics | None
    pair_counts: Floats | None = None  # (factors, from, to), for a model with pair factors.
    are_counts_approximate: bool = False  # Whether they only match the gradient.


class TransitionModel(Picklable):
    """Implement `from_design` and `compute_log_weights`. Every other method has a default.

    The constructor of a subclass takes `at_origin`, each parameter by its name, and then
    `covariates`, `categories` and `origin`. Parameters are unconstrained real arrays. The default
    M-step and gradient are numerical, and retain every step's counts. An M-step takes several
    gradients. Each calls `compute_log_weights` on all steps twice per free entry of one source
    state, and twice per "target" or "none" entry. A weakly identified model needs many M-steps.
    """

    kind: ClassVar[str]
    parameter_axes: ClassVar[Mapping[str, LeadingAxes]] = frozendict()
    is_time_varying = True
    replaced_edges: EdgeProbabilities | None = None
    """The transitions that an `HMM` keeps, if the inputs replace them in one call."""
    has_pair_factors = False
    """Whether the weights include emission factors that depend on both states."""

    at_origin: TransitionMatrix
    parameters: Mapping[str, Floats] = frozendict()
    design: Design | None = None

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "kind" in vars(cls):
            TRANSITION_MODELS[cls.kind] = cls

    def __init__(
        self, at_origin: ArrayLike, parameters: Mapping[str, Floats], design: Design
    ) -> None:
        """Store the transitions where every term is at its origin, and validated `parameters`."""
        self.set_origin_matrix(at_origin)
        self.design = design
        self.parameters = frozendict({n: freeze_array(v) for n, v in parameters.items()})
        for name, values in parameters.items():
            is_valid = abs(values) <= MAX_MAGNITUDE
            validation.validate_entries(name, values, is_valid, f"the limit is ±{MAX_MAGNITUDE:g}")
            expected = self.at_origin.shape[_MATRIX_AXES[self.parameter_axes[name]]]
            if values.shape[: len(expected)] != expected:
                reason = f"its shape is {values.shape}, but that of at_origin is "
                raise InputError(f"{reason}{self.at_origin.shape}.", argument=name)

    def set_origin_matrix(self, at_origin: ArrayLike) -> None:
        """Set `at_origin`. Inside a chain it is not current: `EdgeProbabilities` is."""
        self.at_origin = (
            at_origin.copy()
            if is_sparse(at_origin)
            else freeze_array(validation.validate_array("at_origin", at_origin, MATRIX_SHAPES))
        )

    @classmethod
    def from_design(cls, at_origin: TransitionMatrix, design: Design) -> Self:
        """Return a model in which the terms of `design` have no effect."""
        raise NotImplementedError

    def compute_log_weights(self, edges: EdgeProbabilities, inputs: Floats) -> Floats:
        """Return (steps, transitions) log weights, up to a constant for each step and source.

        `inputs` is (steps, terms), measured from the origin. The transitions are those of
        `edges.graph.transition_edges`. Read their probabilities at the origin from `edges`.
        """
        raise NotImplementedError

    @property
    def arguments(self) -> dict[str, object]:
        """The constructor's arguments."""
        design = self.design.arguments if self.design else {}
        return {"at_origin": self.at_origin, **self.parameters, **design}

    def __copy__(self) -> Self:
        model = object.__new__(type(self))
        vars(model).update(vars(self))
        return model

    def _to_fields(self) -> Fields:
        return self.arguments

    @classmethod
    def _from_fields(cls, fields: Fields) -> Self:
        return cls(**fields)

    @property
    def derived_parameters(self) -> dict[str, Floats]:
        """Functions of the parameters that intervals report too."""
        return {}

    def with_parameters(self, **values: Floats) -> Self:
        """Return a copy with new parameters, which are not validated."""
        model = copy.copy(self)
        model.parameters = frozendict({**self.parameters, **values})
        return model

    def get_entry_states(self, n_states: int) -> Integers:
        """Return the source state of each entry of the parameters, or `n_states` if shared."""
        states = (
            np.full(values.size, n_states)
            if self.parameter_axes[name] in ("target", "none")
            else np.arange(n_states).repeat(values.size // n_states)
            for name, values in self.parameters.items()
        )
        return np.concatenate([np.empty(0, np.int64), *states])

    def build_support_model(self) -> TransitionModel:
        """Return a model with weight 1 wherever this one's is positive, given edges of 0 and 1."""
        return CONSTANT

    def get_underflow_threshold(self, edges: EdgeProbabilities, data: Sequences) -> float | None:
        """Return the `EdgeProbabilities.underflow_threshold` that holds at every step."""
        return -1.0

    def compute_weights(
        self, edges: EdgeProbabilities, inputs: Floats, is_log_space: bool
    ) -> Floats:
        """Return a new array of each step's probabilities, as (steps, states, row width).

        `Graph.to_rows` describes the last two axes.
        """
        log_rows = self._compute_log_conditionals(edges, inputs)
        if edges.continuation is not None:
            log_rows += compute_log(edges.continuation)[:, None]
        return log_rows if is_log_space else np.exp(log_rows)

    def compute_statistics(
        self, edges: EdgeProbabilities, inputs: Floats, weights: Floats, xi: Floats
    ) -> Statistics | None:
        """Return the statistics of some steps. `xi` has the expected counts of the `weights`."""
        return StepCounts([WeightedSample(inputs, xi)])

    def reduce_statistics(
        self, counts: Floats, statistics: Statistics | None, is_for_update: bool
    ) -> ReducedStatistics:
        """Convert the sums of an E-step, if this model modifies another chain."""
        return ReducedStatistics(counts, statistics)

    def build_free_masks(self, edges: EdgeProbabilities, is_fixed_edge: Mask) -> dict[str, Mask]:
        """Return the identifiable entries of each parameter, given the edges that a user fixed."""
        return {name: np.ones(values.shape, bool) for name, values in self.parameters.items()}

    def compute_unit_information(self, edges: EdgeProbabilities) -> dict[str, Floats]:
        """Return each entry's approximate Fisher information in one transition from its state."""
        return {name: np.ones(values.shape) for name, values in self.parameters.items()}

    def find_separated_states(
        self,
        edges: EdgeProbabilities,
        statistics: Statistics,
        free_edges: Mask,
        free: Mapping[str, Mask],
    ) -> Mask:
        """Return a mask of the expanded states for which no finite parameters are best."""
        return np.zeros(edges.n_states, bool)

    def compute_gradients(
        self, edges: EdgeProbabilities, statistics: Statistics
    ) -> tuple[Floats, dict[str, Floats]]:
        """Return the derivatives of the expected log of the conditional transitions.

        The first is by the logs of `edges.conditional_rows`, and the others by each parameter.
        """
        rows, *others = self._build_objective(edges, statistics, None).compute_gradients()
        return rows, dict(zip(self.parameters, others, strict=True))

    def update_parameters(
        self,
        edges: EdgeProbabilities,
        statistics: Statistics,
        free_edges: Mask,
        free: Mapping[str, Mask],
        pseudocounts: Floats | None,
        step_size: float,
    ) -> tuple[Floats, Self]:
        """Return new `conditional_rows` and parameters. `step_size` is below 1 on a retry."""
        objective = self._build_objective(edges, statistics, pseudocounts)
        rows, parameters = objective.maximize(
            [edges.to_rows(free_edges), *free.values()], step_size
        )
        return rows, self.with_parameters(**parameters)

    def _compute_log_conditionals(self, edges: EdgeProbabilities, inputs: Floats) -> Floats:
        """Return (steps, states, row width) log probabilities, given that the chain continues."""
        rows = np.moveaxis(edges.graph.to_rows(self.compute_log_weights(edges, inputs).T), 2, 0)
        rows = np.where(edges.conditional_rows > 0, rows, -np.inf)
        rows -= rows.max(axis=2, keepdims=True).clip(-1e308)
        return np.asarray(rows - np.log(np.exp(rows).sum(axis=2, keepdims=True).clip(1)))

    def _build_objective(
        self,
        edges: EdgeProbabilities,
        statistics: Statistics,
        pseudocounts: Floats | None,
    ) -> NumericalObjective:
        assert isinstance(statistics, StepCounts)
        return NumericalObjective(
            lambda edges, values, inputs: self.with_parameters(**values)._compute_log_conditionals(
                edges, inputs
            ),
            edges, self.parameters, self.get_entry_states(edges.n_states), statistics, pseudocounts,
        )  # fmt: skip


class _ConstantModel(TransitionModel):
    is_time_varying = False

    def __init__(self) -> None:
        pass

    def __reduce_ex__(self, protocol: object) -> str:
        return "CONSTANT"

    def get_underflow_threshold(self, edges: EdgeProbabilities, data: Sequences) -> float | None:
        return edges.underflow_threshold

    def compute_weights(
        self, edges: EdgeProbabilities, inputs: Floats, is_log_space: bool
    ) -> Floats:
        rows = edges.to_rows(edges.probabilities)[None]
        return (compute_log(rows) if is_log_space else rows).repeat(len(inputs), axis=0)

    def compute_statistics(
        self, edges: EdgeProbabilities, inputs: Floats, weights: Floats, xi: Floats
    ) -> None:
        return None


CONSTANT = _ConstantModel()
