"""The chain of a fit or a forecast as plain data, for pickles."""

from kakure.core.pickling import Fields
from kakure.transitions import Chain, Graph
from kakure.transitions.edges import is_sparse
from kakure.transitions.expansions import SecondOrderExpansion
from kakure.transitions.per_step import build_per_step_chain


def encode_chain(chain: Chain) -> Fields:
    """Return the fields of `chain`.

    `probabilities` has an entry for each edge, sorted by source and then by target. The edges are
    the transitions `sources` -> `targets`, and those from and to the boundary state `n_states`.
    """
    is_per_step, chain = not chain.learns_transitions, chain.model_chain
    sources, targets = chain.graph.transition_pairs
    return {
        "n_states": chain.n_states,
        "sources": sources,
        "targets": targets,
        "probabilities": chain.probabilities,
        "has_end": chain.has_end,
        "order": chain.order,
        "model": chain.export_model(is_sparse(getattr(chain.model, "at_origin", None))),
        "is_per_step": is_per_step,
    }


def decode_chain(fields: Fields) -> Chain:
    """Invert `encode_chain`."""
    graph = Graph(fields["n_states"], fields["sources"], fields["targets"])
    # A second order expands n model states into n * (n + 1).
    expansion = SecondOrderExpansion(int(graph.n_states**0.5)) if fields["order"] == 2 else None
    chain = Chain(graph, fields["probabilities"], fields["has_end"], expansion)
    if fields["model"] is not None:
        chain = chain.with_model(fields["model"])
    return build_per_step_chain(chain) if fields["is_per_step"] else chain
