"""How much each reply counts. These are pure functions of the sites' latest replies.

Corrected updates agree, and vanish at the optimum, so shortening one never moves that optimum.
With L the `outlier_limit`:

    sizes   ‖y − x‖ / max(1, K / median K);   ‖c_i‖;   the norm of the change in the buffers
    usual   for each size, the median over the members that have a vote, but at least a floor
    ratio   the largest size / usual, times min(1, w_i / median w): a small site can do less harm
    trust   clip(2 − ratio / L, 0, 1)
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from statistics import median

from ..stored.ledger import Entry, Sizes

NO_SIZES = Sizes(0.0, 0.0, 0.0)
FEWEST_SITES = 3  # of two, neither is the usual one
_LONGEST = 1.5  # times the usual update
_TINY = 1e-3  # a change, as a share of the arrays that it changes


@dataclass(frozen=True)
class Candidate:
    """A reply that is to be scored."""

    entry: Entry  # with the trust that its site had before
    is_first: bool  # its site's first, or the first since the site lost its control
    usual_when_asked: Sizes = NO_SIZES  # of a late reply
    starting_norms: Sizes = NO_SIZES  # the norms of the arrays that it has changed


@dataclass(frozen=True)
class Score:
    """How a reply compares with the others, and what it counts for."""

    ratio: float = 0.0
    trust: float = 1.0  # the share of its weight
    scale: float = 1.0  # of its y − x
    excess: float = 0.0  # with no limit: its ratio, but over the first rounds' sizes at least


def weigh(
    replies: Mapping[str, Candidate], members: Mapping[str, Entry], limit: float | None
) -> tuple[dict[str, Score], Sizes]:
    """A score for each reply that has enough others to compare with, and the usual sizes.

    `members` has each site's latest entry, with those of the `replies`.
    """
    voters = _voters(members)
    if len(voters) < FEWEST_SITES - 1:
        return {}, NO_SIZES
    steps = median(entry.steps for entry in voters.values()) or 1
    weight = median(entry.weight for entry in voters.values())

    def sizes(entry: Entry) -> Sizes:
        return entry.sizes._replace(move=entry.move / max(1, entry.steps / steps))

    first = _medians(entry.first_sizes or sizes(entry) for entry in voters.values())
    usual = _with_floor(_medians(map(sizes, voters.values())), first)

    def ratio(entry: Entry, units: Iterable[float]) -> float:
        ratios = (size / unit for size, unit in zip(sizes(entry), units, strict=True) if unit)
        return max(ratios, default=0.0) * min(1, entry.weight / weight)

    def score(reply: Candidate) -> Score:
        # Sizes shrink as a run settles. So compare a late reply with the round that requested it,
        # and a first one with the other sites' first rounds.
        units = _largest(usual, reply.usual_when_asked, first if reply.is_first else NO_SIZES)
        if limit is None:
            return Score(
                ratio(reply.entry, units), excess=ratio(reply.entry, _largest(units, first))
            )
        move, longest = sizes(reply.entry).move, _LONGEST * units.move
        # Where the others change nothing, only a change that is tiny beside the array is usual.
        pairs = zip(units, reply.starting_norms, strict=True)
        found = ratio(reply.entry, (unit or _TINY * array for unit, array in pairs))
        trust = min(max(2 - found / limit, 0.0), 1.0)
        return Score(found, trust, scale=longest / move if move > longest > 0 else 1.0)

    def has_enough_peers(site: str) -> bool:
        return len(voters) - (site in voters) >= FEWEST_SITES - 1

    return {site: score(reply) for site, reply in replies.items() if has_enough_peers(site)}, usual


def balance(members: Mapping[str, Entry], guard_factor: float) -> dict[str, float]:
    """The factor r^(1 − t) on each site's weight in c, where t is the guard's mean factor.

    On a network a site that takes few steps has a far larger control than one that has fitted its
    data, and would dominate c. So r is its steps over the usual, or its epochs if that is nearer 1.
    """
    steps = median(entry.steps for entry in members.values())
    epochs = median(entry.steps / entry.examples for entry in members.values())

    def r(entry: Entry) -> float:
        return median([entry.steps / steps, entry.steps / entry.examples / epochs, 1])

    return {site: r(entry) ** (1 - guard_factor) for site, entry in members.items()}


def _voters(members: Mapping[str, Entry]) -> dict[str, Entry]:
    """The sites that say what is usual. Those that are left out do so only as a majority."""
    is_majority = 2 * sum(not entry.trust for entry in members.values()) > len(members)
    awake = {site: entry for site, entry in members.items() if entry.counted}
    return {site: entry for site, entry in awake.items() if entry.trust or is_majority}


def _with_floor(now: Sizes, first: Sizes) -> Sizes:
    """In a settled run the medians are tiny, so a tenth of the first rounds' sizes is a floor.

    A later accident cannot raise it. In case the first round itself was one, the controls' floor
    stays within ten times their median, which does not vanish where the sites differ.
    """
    floor = Sizes(*(size / 10 for size in first))
    highest = max(10 * now.control, _TINY**2 * first.control)
    return _largest(now, floor._replace(control=min(floor.control, highest)))


def _medians(sizes: Iterable[Sizes]) -> Sizes:
    return Sizes(*map(median, zip(*sizes, strict=True)))


def _largest(*sizes: Sizes) -> Sizes:
    return Sizes(*map(max, *sizes))
