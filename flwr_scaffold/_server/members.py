"""Who is who, who is due, who is dormant and who is in step."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass

import xxhash

from .._core.errors import listed, logger

_LONGEST_WAIT = 32  # rounds between tries


@dataclass(slots=True)
class Backoff:
    """When to try a silent node again. The waits grow, as each try can cost a whole timeout."""

    next_round: int = 0
    wait: int = 1

    def postpone(self, server_round: int, longest: int = _LONGEST_WAIT) -> None:
        self.next_round, self.wait = server_round + self.wait, min(2 * self.wait, longest)


@dataclass(slots=True)
class Member:
    """What a run remembers of a site that has enrolled."""

    node: int  # the last that spoke for it
    last_heard: int  # the round of its last accepted reply
    silent: int = 0  # rounds since then in which it was offline, or was asked in vain
    longest_silence: int = 0  # that it has come back from
    longest_gap: int = 0  # in rounds, between two accepted replies
    dormant: bool = False
    is_untrained: bool = False  # it had nothing to train when it last answered
    backoff: Backoff | None = None  # between the tries of a dormant site
    own_counter: int = 0  # of its own state, as it last reported it
    own_first_round: int = 0  # in which that state was begun
    unanswered: int = 0  # the last round whose request it left unanswered, if it is silent since


@dataclass(slots=True)
class Connection:
    """The node through which a member takes part in this run. A resume starts without any."""

    node: int
    in_step: bool  # as far as the server knows, the site holds the control that it has counted
    whole_model: bool
    is_behind: bool = False  # it was busy when a round began, and has not trained in time since


class Members:
    """The sites of a run, and the nodes that speak for them."""

    def __init__(
        self, sites: dict[str, Member], retired: Iterable[str] = (), expired: Iterable[str] = ()
    ) -> None:
        self.sites = sites
        self.retired = set(retired)  # for good
        self.expired = set(expired)  # dropped by `retire_after`, and not heard since
        self.connections: dict[str, Connection] = {}
        self.online: set[int] = set()
        self.lacking_examples: set[int] = set()  # nodes that had none to evaluate on
        self.failed_to_enrol: set[int] = set()  # nodes whose own code raised. They may evaluate.
        self.newcomers = Backoff()  # for all unknown nodes, while one keeps changing its id
        self._backoff: defaultdict[int, Backoff] = defaultdict(Backoff)
        self._sites_at: dict[int, str] = {}  # every node that has enrolled
        self._dismissed: set[int] = set()  # nodes of retired sites
        self._rivals: dict[int, set[int]] = {}  # refused node → the others that claim its site

    def refresh(self, nodes: Iterable[int]) -> None:
        """Take note of which nodes are connected now."""
        self.online = set(nodes)
        for connection in self.connections.values():
            connection.in_step &= connection.node in self.online  # it may come back restarted
        for node in [node for node, rivals in self._rivals.items() if rivals - self.online]:
            del self._rivals[node]
            self._backoff.pop(node, None)  # its site may have come free

    def present(self) -> list[str]:
        """The members whose node is connected."""
        connections = self.connections.items()
        return sorted(site for site, connection in connections if connection.node in self.online)

    def awake(self) -> list[str]:
        """The members that are present and not dormant."""
        return [site for site in self.present() if not self.sites[site].dormant]

    def able(self) -> set[str]:
        """The members that a run can go on with: they are awake, and have something to train."""
        return {site for site in self.awake() if not self.sites[site].is_untrained}

    def dormant(self) -> set[str]:
        return {site for site, member in self.sites.items() if member.dormant}

    def site_at(self, node: int) -> str | None:
        """The member that a node speaks for, or did until another took its place."""
        site = self._sites_at.get(node)
        return site if site in self.sites else None

    def due(self, server_round: int) -> list[str]:
        """The sites that may be asked to train. A dormant one waits for its next try."""
        present = self.present()
        due = [
            site
            for site in present
            if not (backoff := self.sites[site].backoff) or backoff.next_round <= server_round
        ]
        return due or present

    def fall_behind(self, sites: set[str]) -> None:
        """Mark the sites that are still busy when a round begins."""
        for site in sites & self.connections.keys():
            self.connections[site].is_behind = True

    def enrolled_nodes(self) -> set[int]:
        return {connection.node for connection in self.connections.values()}

    def unenrolled(self, server_round: int | None = None) -> set[int]:
        """The nodes that may yet enrol, or those of them to ask in a given round."""
        candidates = self.online - self.enrolled_nodes() - self._dismissed
        if server_round is None:
            return candidates
        if server_round < self.newcomers.next_round:
            return set()
        return {node for node in candidates if self._is_due(node, server_round)}

    def postpone(self, node: int, server_round: int) -> None:
        self._backoff[node].postpone(server_round)

    def refuse(self, site: str, node: int, claimants: Collection[int], bind: bool) -> str | None:
        """Why the node may not speak for the site, if it may not."""
        member, current = self.sites.get(site), self.connections.get(site)
        if site in self.retired:
            self._dismissed.add(node)
            return "The site was retired. To join again, it needs a new site-id."
        if member and bind:
            if member.node == node:
                return None
            return (
                f"The site is bound to node {member.node}. Start it with that node's key, "
                "or retire the site and give this node a new site-id."
            )
        if rivals := {*claimants, current.node if current else node} & self.online - {node}:
            self._rivals[node] = rivals
            nodes = listed(sorted({node, *rivals}))
            return f"Another live node claims this site. Nodes {nodes} each need their own site-id."
        return None

    def admit(self, site: str, connection: Connection, server_round: int) -> None:
        """Connect an enrolled node to its site, which may be a new member."""
        if member := self.sites.get(site):
            if site in self.connections:  # it has restarted, which may have mended it
                member.backoff = None
            member.node = connection.node
        else:
            dormant = site in self.expired  # that it can enrol does not show that it will answer
            member = self.sites[site] = Member(connection.node, server_round - 1, dormant=dormant)
            member.backoff = self._backoff[connection.node] if dormant else None
        self.connections[site], self._sites_at[connection.node] = connection, site

    def disconnect(self, site: str) -> None:
        """Forget the site's node, which must then enrol again."""
        self.connections.pop(site, None)

    def heard(self, site: str, server_round: int, *, in_step: bool) -> None:
        """Note that the site's reply was accepted in this round."""
        member = self.sites[site]
        if member.dormant:
            logger.info("Site %r answers again, and is back in the global control.", site)
        member.longest_silence = max(member.longest_silence, member.silent)
        member.longest_gap = max(member.longest_gap, server_round - member.last_heard)
        member.last_heard, member.silent, member.dormant = server_round, 0, False
        member.unanswered, member.is_untrained = 0, False
        self.connections[site].in_step = in_step
        self.expired.discard(site)
        member.backoff = None
        self._backoff.pop(member.node, None)

    def had_nothing_to_train(self, site: str) -> None:
        """Note a reply without a step. The site is sound, so to ask it again costs no timeout."""
        member = self.sites[site]
        member.is_untrained, member.silent, member.unanswered, member.backoff = True, 0, 0, None

    def missed(self, site: str) -> None:
        """Record a missing reply. The site may have moved on, so it is sent the ledger's c_i."""
        if connection := self.connections.get(site):
            connection.in_step = False

    def expire(self, site: str) -> None:
        """Forget a site, which may join again."""
        del self.sites[site]
        self.disconnect(site)
        self.expired.add(site)

    def retire(self, site: str) -> None:
        logger.info("Retired site %r.", site)
        self.retired.add(site)
        self.expired.discard(site)
        self.sites.pop(site, None)
        if connection := self.connections.pop(site, None):
            self._dismissed.add(connection.node)

    def _is_due(self, node: int, server_round: int) -> bool:
        return node not in self._backoff or self._backoff[node].next_round <= server_round


def sample(sites: list[str], count: int, seed: str) -> list[str]:
    """A uniform cohort that depends on the seed and on site ids, never on node ids."""
    shuffled = sorted(sites, key=lambda site: xxhash.xxh3_64_intdigest(f"{seed}/{site}".encode()))
    return sorted(shuffled[: max(count, 1)])
