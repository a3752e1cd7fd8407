"""What becomes of a site that gives no usable reply.

Its control stays in c, and speaks for it for a while. But a control that is never renewed would
push the model for ever, so in the end the site goes *dormant*, and its control leaves c.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Literal

from .._core.errors import logger, naming
from .members import Backoff, Member, Members

# An "absent" site is offline or gives no answer. A "failing" one answers with an error or with a
# reply that is rejected.
Silence = Literal["absent", "failing"]

_PATIENCE = 10  # silent rounds before a site goes dormant, at the least
_WARN_AFTER = 5  # silent rounds
_WARNINGS: dict[Silence, str] = {
    "absent": "Silent for %d rounds: %s. An old control pulls the model until its site answers or "
    "goes dormant. Retire a site that has left.",
    "failing": "Only errors or rejected replies for %d rounds: %s. An old control pulls the model "
    "until its site is mended or goes dormant. The cause is further up in the log.",
}
_DORMANT: dict[Silence, str] = {
    "absent": "Dormant after %d silent rounds: %s.",
    "failing": "Dormant after %d rounds of errors or rejected replies: %s.",
}
_WHAT_NOW = " The model now fits the other sites alone. A site counts again with its next reply."


def count(
    members: Members, server_round: int, asked: Mapping[str, Silence], busy: set[str]
) -> list[str]:
    """End a round in which these sites were `asked` in vain. Return those that go dormant."""
    present = set(members.present())
    to_warn_of: dict[Silence, list[str]] = defaultdict(list)
    now_dormant: dict[Silence, list[str]] = defaultdict(list)
    for site, member in sorted(members.sites.items()):
        was_not_sampled = site in present and site not in asked and not member.backoff
        if member.last_heard == server_round or site in busy or was_not_sampled:
            continue
        silence = asked.get(site, "absent")
        member.silent += 1
        if not member.dormant and member.silent == _WARN_AFTER:
            to_warn_of[silence].append(site)
        if not member.dormant and member.silent >= max(_PATIENCE, 3 * member.longest_silence):
            member.dormant = True
            now_dormant[silence].append(site)
        if member.dormant and site in asked:
            member.backoff = member.backoff or Backoff()
            member.backoff.postpone(server_round)
    for silence, sites in now_dormant.items():
        rounds = min(members.sites[site].silent for site in sites)
        logger.warning(_DORMANT[silence] + _WHAT_NOW, rounds, naming(sites))
    for silence, sites in to_warn_of.items():
        logger.warning(_WARNINGS[silence], _WARN_AFTER, naming(sites))
    return [site for sites in now_dormant.values() for site in sites]


def with_stale_controls(members: Members, server_round: int, sites: Collection[str]) -> list[str]:
    """Of some sites that had no part in this round by no fault, those whose control is too old."""
    stale = []
    for site in sorted(sites):
        member = members.sites[site]
        if server_round - member.last_heard >= max(_PATIENCE, 3 * member.longest_gap):
            stale.append(site)
    if stale:
        logger.info("Dormant after many rounds without training: %s.%s", naming(stale), _WHAT_NOW)
    return stale


def hang(members: Members, sites: Collection[str]) -> list[str]:
    """Let sites go dormant at once. Return those that were awake."""
    hung = sorted(site for site in sites if not members.sites[site].dormant)
    for site in hung:
        members.sites[site].dormant = True
    if hung:
        logger.warning(
            "Dormant, as a reply is long overdue: %s.%s Check whether it hangs.",
            naming(hung),
            _WHAT_NOW,
        )
    return hung


def expire(members: Members, limit: int) -> list[str]:
    """Apply `retire_after`. Return the sites that are members no more."""
    expired = sorted(site for site, member in members.sites.items() if member.silent >= limit)
    if expired:
        logger.warning("Retired %s after %d silent rounds.", naming(expired), limit)
    for site in expired:
        members.expire(site)
    return expired


def last_round_to_wait(member: Member, server_round: int) -> int:
    """Until which round a request to a dormant site stays open, before it is asked anew.

    A node that restarts under its old id has forgotten the request, and nothing tells the server.
    The wait doubles with each try, so a site that is merely slow gets through in the end.
    """
    return server_round + max(_PATIENCE, server_round - member.last_heard)


def brake(share: float, silent: int, sites: float) -> float:
    """The factor that shortens the server's step while a large one of some `sites` is silent.

    With s its share of the weight and n its silent rounds, it is min(1, (1 − s) / (s·n)). So the
    site's old control cannot outweigh the others, and the optimum stays where it is.
    """
    is_large = 2 / max(sites, 3) < share < 1  # twice the mean share; of two, twice the other's
    return min(1, (1 - share) / (share * silent)) if silent and is_large else 1.0
