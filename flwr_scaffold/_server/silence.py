"""What becomes of a site that gives no usable reply.

Its control stays in c, and speaks for it for a while. But a control that is never renewed would
push the model for ever, so in the end the site goes *dormant*, and its control leaves c.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Literal

from .._core.errors import logger, naming
from .members import Backoff, Member, Members
from .stored.ledger import Entry

# An "absent" site is offline or gives no answer. A "failing" one answers with an error or with a
# reply that is rejected. An "untrained" one has nothing to train, or a subclass did not choose it.
Silence = Literal["absent", "failing", "untrained"]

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
    "untrained": "Dormant after %d rounds without training: %s.",
}
_WHAT_NOW = " The model now fits the other sites alone. A site counts again with its next reply."


def count(
    members: Members, server_round: int, asked: Mapping[str, Silence], busy: set[str]
) -> dict[str, Silence]:
    """Count a silent round for the sites that were `asked` in vain or are away. Return those."""
    present, silent = set(members.present()), {}
    for site, member in sorted(members.sites.items()):
        was_not_sampled = site in present and site not in asked and not member.backoff
        if not (member.last_heard == server_round or site in busy or was_not_sampled):
            member.silent += 1
            silent[site] = asked.get(site, "absent")
    return silent


def make_dormant(
    members: Members, server_round: int, asked: Collection[str], silent: Mapping[str, Silence]
) -> list[str]:
    """Warn of the sites that have long been silent. Return those that now go dormant."""
    to_warn_of: dict[Silence, list[str]] = defaultdict(list)
    now_dormant: dict[Silence, list[str]] = defaultdict(list)
    for site, silence in silent.items():
        member = members.sites[site]
        if not member.dormant and member.silent == _WARN_AFTER and silence != "untrained":
            to_warn_of[silence].append(site)
        if not member.dormant and member.silent >= max(_PATIENCE, 3 * member.longest_silence):
            member.dormant = True
            now_dormant[silence].append(site)
        if member.dormant and site in asked and silence != "untrained":
            member.backoff = member.backoff or Backoff()
            member.backoff.postpone(server_round)
    for silence, sites in now_dormant.items():
        log = logger.info if silence == "untrained" else logger.warning
        rounds = min(members.sites[site].silent for site in sites)
        log(_DORMANT[silence] + _WHAT_NOW, rounds, naming(sites))
    for silence, sites in to_warn_of.items():
        logger.warning(_WARNINGS[silence], _WARN_AFTER, naming(sites))
    return [site for sites in now_dormant.values() for site in sites]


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


def expire(members: Members, silent: Mapping[str, Silence], limit: int) -> list[str]:
    """Apply `retire_after`. Return the sites that are members no more."""
    at_fault = [site for site, silence in silent.items() if silence != "untrained"]
    expired = [site for site in at_fault if members.sites[site].silent >= limit]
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


def brake(members: Members, counted: Mapping[str, Entry]) -> float:
    """The factor that shortens the server's step while a large site is silent.

    With s the site's share of the weight and n its silent rounds, it is min(1, (1 − s) / (s·n)).
    So the site's old control cannot outweigh the others, and the optimum stays where it is.
    """
    total = sum(entry.share for entry in counted.values())
    factor = 1.0
    for site, entry in counted.items():
        silent, others = members.sites[site].silent, total - entry.share
        # Large is twice the mean share. Of two sites, it is twice the other's.
        if silent and others > 0 and entry.share > 2 * total / max(len(counted), 3):
            factor = min(factor, others / (entry.share * silent))
    return factor
