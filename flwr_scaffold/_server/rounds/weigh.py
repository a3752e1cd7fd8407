"""How much each reply counts. These are pure functions of the replies' sizes.

Corrected updates agree, and vanish at the optimum, so shortening one never moves that optimum.
With L the `outlier_limit`:

    sizes   ‖y − x‖ / max(1, K / median K);   ‖c_i‖;   the norm of the change in the buffers
    usual   for each size, the round's median, but at least a tenth of the largest so far
    ratio   the largest size / usual, times min(1, w_i / median w): a small site can do less harm
    trust   clip(2 − ratio / L, 0, 1)
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import median

from ..stored.ledger import Entry

Sizes = Sequence[float]  # of an update, a control and a change in the buffers

NO_SIZES = 0.0, 0.0, 0.0
FEWEST_SITES = 3  # of two, neither is the usual one
_ENOUGH = 5  # replies for a median
_LONGEST = 1.5  # times the usual update


@dataclass(frozen=True)
class Score:
    """How a reply compares with the others, and what it counts for."""

    ratio: float = 0.0
    trust: float = 1.0  # the share of its weight
    scale: float = 1.0  # of its y − x
    excess: float = 0.0  # with no limit: the ratio to the largest medians so far


def weigh(
    replies: Mapping[str, Entry],
    earlier: Sequence[Entry],
    largest: Sizes,
    limit: float | None,
    when_asked: Mapping[str, Sizes],
) -> tuple[dict[str, Score], Sizes, Sizes]:
    """Each reply's score, this round's usual sizes, and the `largest` medians after it.

    The other sites' `earlier` replies, latest first, fill up a small round. A late reply may be as
    large as was usual `when_asked`, since sizes shrink as a run settles.
    """
    peers = [*replies.values(), *earlier[: max(_ENOUGH - len(replies), 0)]]
    if len(peers) < FEWEST_SITES or not replies:
        return {}, NO_SIZES, largest
    steps = median(each.steps for each in peers) or 1
    weight = median(each.weight for each in peers)

    def sizes(entry: Entry) -> list[float]:
        return [entry.move / max(1, entry.steps / steps), entry.squared_norm**0.5, entry.buffers]

    medians = [median(column) for column in zip(*map(sizes, peers), strict=True)]
    largest = [max(pair) for pair in zip(medians, largest, strict=True)]
    usual = [max(now, most / 10) for now, most in zip(medians, largest, strict=True)]

    def ratio(entry: Entry, units: Sizes) -> float:
        ratios = (size / unit for size, unit in zip(sizes(entry), units, strict=True) if unit)
        return max(ratios, default=0.0) * min(1, entry.weight / weight)

    def score(site: str, entry: Entry) -> Score:
        units = list(map(max, usual, when_asked.get(site, NO_SIZES)))
        found = ratio(entry, units)
        if limit is None:
            return Score(found, excess=ratio(entry, largest))
        move, longest = sizes(entry)[0], _LONGEST * units[0]
        scale = longest / move if move > longest > 0 else 1.0
        return Score(found, trust=min(max(2 - found / limit, 0.0), 1.0), scale=scale)

    return {site: score(site, entry) for site, entry in replies.items()}, usual, largest


def balance(members: Mapping[str, Entry], kept: float) -> dict[str, float]:
    """The factor r^(1 − t) on each site's weight in c, where t is the share that the guard `kept`.

    On a network a site that takes few steps has a far larger control than one that has fitted its
    data, and would dominate c. So r is its steps over the usual, or its epochs if that is nearer 1.
    """
    steps = median(each.steps for each in members.values())
    epochs = median(each.steps / each.examples for each in members.values())
    return {
        site: median([each.steps / steps, each.steps / each.examples / epochs, 1]) ** (1 - kept)
        for site, each in members.items()
    }
