"""The validated components of a model, which the packages below `HMM` receive in its place."""

from collections.abc import Callable, Mapping
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray

from kakure.backends.protocol import Problem, SupportError
from kakure.backends.selection import get_backend
from kakure.core import validation
from kakure.core.errors import InputError
from kakure.core.types import Name, Observations
from kakure.data.inputs import InputOptions, fill_time_gaps, read_sequences, split_strings
from kakure.data.labels import StateLabels
from kakure.data.sequences import ColumnSchema, Sequences, compute_offsets
from kakure.emissions import Emissions
from kakure.inference import binding
from kakure.transitions import Chain, Logit
from kakure.transitions.edges import TransitionMatrix
from kakure.transitions.models.logit import select_logit

_NO_OPTIONS: InputOptions = {}


class ModelParts(NamedTuple):
    """All the state of an `HMM`, and the methods that bind it to data."""

    chain: Chain
    emissions: Emissions
    states: tuple[Name, ...]
    schema: ColumnSchema = ColumnSchema()
    """Set it with `with_schema`, which derives some of its fields."""
    learned_zeros: Mapping[str, NDArray[np.intp]] = frozendict()
    is_sparse: bool = False
    """Whether transition matrices are returned as SciPy sparse arrays."""

    @property
    def n_states(self) -> int:
        return len(self.states)

    @property
    def transitions(self) -> TransitionMatrix:
        """The read-only (from, to) matrix."""
        matrix = self.chain.to_matrix(self.chain.probabilities, self.is_sparse)
        validation.freeze_array(matrix if isinstance(matrix, np.ndarray) else matrix.data)
        return matrix

    @property
    def logit(self) -> Logit | None:
        return select_logit(self.chain.export_model(self.is_sparse))

    @property
    def default_columns(self) -> tuple[str, ...] | None:
        """The columns to read if a table has them: `columns`, or the states' score columns."""
        return self.schema.columns or tuple(map(str, self.schema.state_columns or ())) or None

    @property
    def arguments(self) -> dict[str, object]:
        """The keyword arguments of `HMM` that rebuild the model."""
        schema = self.schema
        return {
            "start": self.chain.start,
            "transitions": self.chain.export_model(self.is_sparse) or self.transitions,
            "emissions": self.emissions,
            "states": self.states,
            "end": self.chain.end,
            "columns": schema.columns,
            "by": schema.by,
            "time": schema.time,
            "label_column": schema.label_column,
            "time_step": schema.time_step,
            "missing_values": schema.missing_values,
            "learned_zeros": dict(self.learned_zeros),
            "requires_transitions": schema.requires_transitions,
        }

    def with_parameters(
        self,
        chain: Chain,
        emissions: Emissions,
        learned_zeros: Mapping[str, NDArray[np.intp]] | None = None,
    ) -> ModelParts:
        """Return a copy with other parameters. `chain` may be one that was bound to data."""
        zeros = self.learned_zeros if learned_zeros is None else learned_zeros
        return ModelParts(
            chain.model_chain, emissions, self.states, self.schema, zeros, self.is_sparse
        )

    def with_schema(self, schema: ColumnSchema) -> ModelParts:
        """Return a copy with `schema`, and with the names that follow from its columns."""
        emissions, zeros = self.emissions.name_parts(schema.columns), self.learned_zeros
        if zeros:
            names = dict(zip(self.emissions.domains, emissions.domains, strict=True))
            zeros = frozendict({names.get(name, name): indices for name, indices in zeros.items()})
        schema = schema.drop_data()._replace(
            covariates=emissions.inputs.covariate_names,
            transition_covariates=self.chain.covariate_names,
            state_columns=self.states if emissions.has_state_features else None,
        )
        return self._replace(emissions=emissions, schema=schema, learned_zeros=zeros)

    def build_problem(
        self, x: Observations, lengths: ArrayLike | None, options: InputOptions = _NO_OPTIONS
    ) -> Problem:
        """Read, validate and encode `x`, and bind the model to it."""
        if options:
            validation.validate_keywords(options, InputOptions)
        if type(x) in (list, tuple) and lengths is None:
            x = split_strings(x, self.emissions.characters)
        raw, labels = read_sequences(x, lengths, self.emissions.n_features, self.schema, options)
        return self.build_problem_from_sequences(raw, labels, options)

    def run_query[Result](
        self,
        query: Callable[[Problem], Result],
        x: Observations,
        lengths: ArrayLike | None,
        options: InputOptions,
    ) -> tuple[Result, Sequences]:
        """Return `query` of `build_problem`, and its data. `query` must only call the back end.

        If possible, the back end checks the values as it reads them, which saves a pass.
        """
        chain, emissions, _, schema = self[:4]
        if (
            type(x) is np.ndarray
            and not (options or chain.is_time_varying)
            and not (schema.missing_values or schema.requires_transitions)
            and 0 < x.ndim < 3
            and x.size == len(x) * emissions.n_features > 0
            and x.flags.c_contiguous
            and x.flags.aligned
            and (support := emissions.get_plain_support(x.dtype))
            and get_backend().checks_support
        ):
            data = Sequences(x.reshape(len(x), -1), compute_offsets(lengths, len(x)))
            data.unchecked_support = support[:3]
            try:
                return query(Problem(chain, emissions, data)), data
            except SupportError:
                pass  # `build_problem` describes the invalid value.
        problem = self.build_problem(x, lengths, options)
        return query(problem), problem.data

    def build_problem_from_sequences(
        self, raw: Sequences, labels: StateLabels | None, options: InputOptions
    ) -> Problem:
        """Return the problem for the result of `read_sequences`."""
        if options or raw.schema:
            raw, labels = fill_time_gaps(raw, labels, self.schema, options, self.chain.n_states)
        chain, emissions, data = self.encode_sequences(raw, labels, options)
        return binding.build_problem(chain, emissions, data, options)

    def encode_sequences(
        self, raw: Sequences, labels: StateLabels | None, options: InputOptions
    ) -> Problem:
        """Return the chain with its start, and the encoded steps without their covariates."""
        emissions, data = binding.encode_observations(self.emissions, raw, options)
        if labels is not None:
            data.state_mask = labels.to_state_mask(self.states, data)
        if not (options or self.schema.requires_transitions):
            return Problem(self.chain, emissions, data)
        chain, data = self.apply_chain_options(data, options)
        return Problem(chain, emissions, data)

    def apply_chain_options(
        self, data: Sequences, options: InputOptions
    ) -> tuple[Chain, Sequences]:
        """Return the chain and the data for the option `start`, and check `transitions`."""
        if self.schema.requires_transitions and options.get("transitions") is None:
            raise InputError(
                "the model was fitted with a matrix for each step, so it needs them.",
                argument="transitions",
                hint="kk.HMM(model.start, model.transitions, model.emissions) has a constant one.",
            )
        if (start := options.get("start")) is None:
            return self.chain, data
        return binding.apply_start(start, self.chain, self.states, data)

    def bind_unobserved_steps(
        self, n: int, options: InputOptions, is_resumed: bool = False
    ) -> tuple[Chain, Sequences]:
        """Return the chain, and n missing steps with the covariates in `options`."""
        validation.validate_keywords(options, InputOptions)
        data, _ = read_sequences(np.broadcast_to(np.nan, n), None, 1, self.schema, options)
        data.previous_terms = {} if is_resumed else None
        return binding.bind_transition_inputs(*self.apply_chain_options(data, options), options)


class PartsOwner(Protocol):
    """An `HMM`, as the packages below it can name its type."""

    @property
    def _parts(self) -> ModelParts: ...


def get_parts(model: PartsOwner) -> ModelParts:
    """Return the components of an `HMM`, which are not part of its public interface."""
    return model._parts
