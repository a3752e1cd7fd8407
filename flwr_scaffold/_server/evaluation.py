"""Which nodes evaluate. As under FedAvg, a site does so whatever became of its training."""

import math
from collections.abc import Callable, Collection
from typing import Any

from .members import sample
from .reported.log import Log
from .rounds.link import Link
from .state import State

_WAITS = (
    "Evaluation waits for busy sites, as no idle one has examples for it. To keep the quorum's "
    "speed, set fraction_evaluate=0 and evaluate centrally."
)


def choose_nodes(
    state: State[Any], link: Link, size: Callable[[int], int], log: Log, *, is_last: bool
) -> list[int]:
    """A sample of the connected nodes. Under a quorum, of those most likely to answer in time."""
    members, has_quorum = state.members, state.settings.quorum < 1
    members.refresh(link.nodes())
    busy = {request.node for request in link.pending()}
    nodes = {f"node {node}": node for node in members.failed_to_enrol & members.unenrolled()}
    for site in members.present():
        member = members.sites[site]
        is_hung = member.dormant and (member.node in busy or member.unanswered)
        if state.trust(site) and not (has_quorum and is_hung):
            nodes[site] = member.node

    def drawbacks(site: str) -> tuple[bool, ...]:
        """The weightiest comes first."""
        is_behind = site in members.connections and members.connections[site].is_behind
        # A slow site that evaluated in every round would never be idle to train.
        is_starved = is_behind and members.sites[site].last_heard < state.round
        return nodes[site] in members.lacking_examples, nodes[site] in busy, is_behind, is_starved

    if has_quorum and nodes and not is_last:
        fewest = min(map(drawbacks, nodes))
        nodes = {site: node for site, node in nodes.items() if drawbacks(site) == fewest}
        if busy.intersection(nodes.values()):
            log.warn_once(_WAITS)
    sites = sample(list(nodes), size(len(nodes)), f"{state.seed}/{state.round}/evaluate")
    return [nodes[site] for site in sites]


def share_of(state: State[Any], nodes: Collection[int]) -> float:
    """The part of the members' weight, dormant ones aside, that these nodes speak for."""
    members = state.members
    covered = {*nodes, *members.lacking_examples}  # those have nothing to add
    shares = state.shares().items()
    return math.fsum(share for site, share in shares if members.sites[site].node in covered)
