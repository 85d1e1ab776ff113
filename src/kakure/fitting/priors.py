"""Pseudocounts and conjugate priors, as pseudo-observations."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from kakure.core import validation
from kakure.core.errors import InputError, format_value
from kakure.core.pickling import Picklable
from kakure.core.types import Floats
from kakure.emissions import Emissions, Words
from kakure.emissions.constraints import PriorStatistics
from kakure.fitting.entries import broadcast_argument, gather_edge_values, validate_nonnegative
from kakure.parameters.domains import ANGLE, COVARIANCE, REAL, SIMPLEX
from kakure.transitions import Chain


@dataclass(frozen=True)
class Prior(Picklable):
    """A conjugate prior, equivalent to `weight` pseudo-observations with the estimate `value`.

    Parameters
    ----------
    value : array_like
        The prior estimate. It broadcasts to the shape of the parameter.
    weight : array_like
        The number of pseudo-observations in each state. It broadcasts to the shape of the
        parameter. For covariances it is one number, or has shape (states,).
    """

    value: ArrayLike
    weight: ArrayLike = 1.0


def build_prior_statistics(
    pseudocounts: object, priors: object, chain: Chain, emissions: Emissions
) -> tuple[Floats | None, dict[str, PriorStatistics]]:
    """Return the (edges,) pseudocounts, and the prior statistics of each emission parameter."""
    counts, statistics = _parse_pseudocounts(pseudocounts, chain, emissions)
    statistics |= _parse_priors(priors, emissions)
    if isinstance(emissions, Words) and "probabilities" not in statistics:
        # About half of a corpus's words occur once, so this approximates its token counts.
        token_counts = len(emissions.symbols) / 2 / np.maximum(emissions.settings["unseen"], 1e-9)
        total = emissions.probabilities * token_counts[:, None]
        statistics["probabilities"] = PriorStatistics(total, np.zeros(total.shape))
    return counts, statistics


def _parse_pseudocounts(
    option: object, chain: Chain, emissions: Emissions
) -> tuple[Floats | None, dict[str, PriorStatistics]]:
    if option is None:
        return None, {}
    layouts, parameters = chain.parameter_layouts, emissions.parameters
    simplex_names = [
        n
        for n in parameters
        if n in emissions.prior_parameter_names and emissions.domains[n] is SIMPLEX
    ]
    if not isinstance(option, Mapping):
        option = dict.fromkeys(
            [*layouts, *simplex_names], validation.validate_float("pseudocounts", option, 0)
        )
    counts, priors = np.zeros(chain.graph.n_edges), {}
    for name, values in option.items():
        validation.validate_choice(
            "pseudocounts", name, [*layouts, *["emissions"] * bool(simplex_names), *simplex_names]
        )
        argument = f"pseudocounts: {name}"
        if name in layouts:
            counts[layouts[name].edges] = validate_nonnegative(
                argument, gather_edge_values(argument, values, layouts[name])
            )
            continue
        for parameter_name in simplex_names if name == "emissions" else [name]:
            probabilities = parameters[parameter_name]
            total = validate_nonnegative(
                argument, broadcast_argument(argument, values, probabilities.shape)
            )
            total = total * (probabilities > 0)
            priors[parameter_name] = PriorStatistics(total, np.zeros(probabilities.shape))
    return counts, priors


def _parse_priors(option: object, emissions: Emissions) -> dict[str, PriorStatistics]:
    if option is None:
        return {}
    parameters, priors = emissions.parameters, {}
    if not (isinstance(option, Mapping) and all(isinstance(p, Prior) for p in option.values())):
        raise InputError(
            f'expected {{"name": kk.Prior(value, weight)}}, got {format_value(option)}.',
            argument="priors",
        )
    for name, prior in option.items():
        domain, argument = emissions.domains.get(name), f"priors: {name}"
        if name in ("start", "transitions", "end") or domain is SIMPLEX:
            raise InputError("probabilities take pseudocounts= instead.", argument=argument)
        validation.validate_choice(
            "priors", name, [n for n in parameters if n in emissions.prior_parameter_names]
        )
        values = parameters[name]
        weight = validate_nonnegative(
            f"{argument}: weight",
            broadcast_argument(f"{argument}: weight", prior.weight, values.shape),
        )
        value = _validate_prior_value(argument, prior.value, values.shape, domain is COVARIANCE)
        if domain not in (REAL, ANGLE, COVARIANCE):
            validate_nonnegative(argument, value)
        weight = weight * emissions.domains[name].get_interior_mask(values)
        priors[name] = PriorStatistics(value * weight, weight)
    return priors


def _validate_prior_value(
    argument: str, raw_value: object, shape: tuple[int, ...], is_matrix: bool
) -> Floats:
    is_scalar = np.isscalar(raw_value)
    value = broadcast_argument(argument, raw_value, shape)
    validation.validate_entries(argument, value, np.isfinite(value), "it must be a finite number")
    if not is_matrix:
        return value
    value = value * np.eye(shape[-1]) if is_scalar else value
    if not np.allclose(value, value.mT) or np.linalg.eigvalsh(value).min() <= 0:
        raise InputError("expected a variance, or a positive definite matrix.", argument=argument)
    return value
