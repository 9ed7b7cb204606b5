"""The paper's codebooks, ABSA-1 and ABSA-2, and its rival SAIC. All start from the centralised solution."""

import numpy as np

from gotl_models.codebook.mdp import Array, Mdp

# k-median is exact for this many distinct points, and rounds them to as many levels beyond it.
_MAX_POINTS = 512
# States that the policy never visits still need a label, so each counts this much.
_UNVISITED = 1e-12


def absa1(mdp: Mdp, policy: Array) -> tuple[list[int], list[int]]:
    """The symbol of each joint state and the joint action of each symbol. States share one if they act alike."""
    actions, symbols = np.unique(policy[~mdp.ended], return_inverse=True)
    table = np.zeros(mdp.states, int)
    table[~mdp.ended] = symbols
    return table.tolist(), actions.tolist()


def absa2(mdp: Mdp, policy: Array, visits: Array, agents: list[int], symbols: int) -> list[int]:
    """One table for `agents`: label each observation with its most frequent optimal action, and cluster those."""
    own = np.array(np.unravel_index(policy, mdp.agent_actions))[agents][:, ~mdp.ended]
    seen, inverse, weights = _observed(mdp, visits, agents)
    counts = np.zeros((len(seen), own.max() + 1))
    np.add.at(counts, (inverse, own.ravel()), weights)
    labels = (counts >= counts.max(1, keepdims=True) * (1 - 1e-9)).argmax(1)
    return _table(mdp, agents, seen, k_median(labels, counts.sum(1), symbols))


def saic(mdp: Mdp, values: Array, visits: Array, agents: list[int], symbols: int) -> list[int]:
    """The same with the observation's optimal value as its label, averaged over what the others observe."""
    seen, inverse, weights = _observed(mdp, visits, agents)
    labels = np.bincount(inverse, np.tile(values[~mdp.ended], len(agents))) / np.bincount(inverse)
    labels = (labels / mdp.scale).round(6)
    return _table(mdp, agents, seen, k_median(labels, np.bincount(inverse, weights), symbols))


def random_table(mdp: Mdp, agents: list[int], symbols: int, random: np.random.Generator) -> list[int]:
    seen = np.unique(mdp.observations[agents][:, ~mdp.ended])
    return _table(mdp, agents, seen, random.integers(symbols, size=len(seen)))


def _observed(mdp: Mdp, visits: Array, agents: list[int]) -> tuple[Array, Array, Array]:
    """The distinct observations; then, for each agent and running state, which it is and how often."""
    seen, inverse = np.unique(mdp.observations[agents][:, ~mdp.ended].ravel(), return_inverse=True)
    return seen, inverse, np.tile(visits[~mdp.ended] + _UNVISITED, len(agents))


def _table(mdp: Mdp, agents: list[int], seen: Array, symbols: Array) -> list[int]:
    table = np.full(mdp.observations[agents].max() + 1, -1)
    table[mdp.observations[agents]] = 0
    table[seen] = symbols
    return [int(symbol) for symbol in table]


def k_median(labels: Array, weights: Array, clusters: int) -> Array:
    """The cluster of each label, with the least weighted distance to the clusters' medians.

    On a line the clusters are intervals, so dynamic programming finds the best. Ties go to the earliest cut.
    """
    if len(np.unique(labels)) > _MAX_POINTS:
        spacing = np.ptp(labels) / (_MAX_POINTS - 1)
        labels = np.round((labels - labels.min()) / spacing) * spacing
    points, inverse = np.unique(labels, return_inverse=True)
    weights = np.bincount(inverse, weights)
    mass, moment = (np.append(0, np.cumsum(terms)) for terms in (weights, weights * points))
    first, end = np.triu_indices(len(points) + 1, 1)
    median = np.clip(np.searchsorted(mass, (mass[first] + mass[end]) / 2) - 1, first, end - 1)
    cost = np.full((len(mass), len(mass)), np.inf)
    cost[first, end] = (moment[end] + moment[first] - 2 * moment[median]) - points[median] * (
        mass[end] + mass[first] - 2 * mass[median]
    )
    best, cuts = cost[0], []
    for _ in range(min(clusters, len(points)) - 1):
        totals = best[:, None] + cost
        best = totals.min(0)
        cuts.append((totals <= best + 1e-12 * np.abs(moment).max()).argmax(0))
    cluster, edge = np.zeros(len(points), int), len(points)
    for cut in reversed(cuts):
        edge = cut[edge]
        cluster[edge:] += 1
    return cluster[inverse]
