"""When a round may end although some sites are still working.

A slow site's control stays in c, so the others go on descending its loss too. That holds only
while the control is fairly fresh, and so the sites' lateness, by weight, has a bound.
"""

import math
from collections.abc import Mapping

_ROUNDING = 1e-9


def needed(quorum: float, cohort: int) -> int:
    """How many usable replies make a quorum."""
    return max(math.ceil(quorum * cohort - _ROUNDING), 1)


def is_too_late(busy: Mapping[str, int], shares: Mapping[str, float], next_round: int) -> bool:
    """Whether Σ (w_i / Σ w) × (rounds late) would pass 1, given when each busy site was asked.

    So a site with a tenth of the weight may be ten rounds late, and one with most of it, one.
    """
    lateness = math.fsum(shares[site] * (next_round - asked) for site, asked in busy.items())
    return lateness > 1 + _ROUNDING
