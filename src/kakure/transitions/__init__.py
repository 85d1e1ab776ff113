"""The hidden Markov chain: a graph, a state expansion and a transition model, which compose."""

from kakure.transitions.chain import Chain
from kakure.transitions.constraints import ChainConstraints
from kakure.transitions.edges import EdgeProbabilities
from kakure.transitions.graph import Graph
from kakure.transitions.model import TRANSITION_MODELS, TransitionModel
from kakure.transitions.models.logit import Logit

__all__ = [
    "TRANSITION_MODELS",
    "Chain",
    "ChainConstraints",
    "EdgeProbabilities",
    "Graph",
    "Logit",
    "TransitionModel",
]
