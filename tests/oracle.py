"""What a storm must leave behind, by the sites' own account. It shares no code with the package."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from itertools import combinations

import numpy as np


@dataclass
class Trained:
    """What a site's handler has done for one instruction."""

    round: int
    control: np.ndarray  # the mean of the gradients that it took
    weight: float
    count: int | None = None  # of the site's rounds, by its own state. A warm start counts none.
    starts_from_c: bool = False  # it had no control of its own
    arrives: bool = True
    rounding: float = 0.0  # by which `bits` may have moved the control


class Oracle:
    def __init__(self, bits):
        self.levels = 2 ** (bits - 1) - 1 if bits else np.inf
        self.history = defaultdict(list)
        self.released = Counter()  # each site's rounds whose reply has left it
        self.undercounted = set()
        self.largest = 0.0  # value in any control so far

    def record(self, site, trained):
        """A reply has left a site."""
        self.largest = max(self.largest, np.abs(trained.control).max())
        if trained.count is not None:
            self.released[site] += 1
            if trained.count < self.released[site]:
                self.undercounted.add(site)
        # Only the change of a control is rounded, from one of the site's last few or from c.
        change = 3 * self.largest
        if self.history[site] and not trained.starts_from_c:
            earlier = self.history[site][-12:]
            change = max(np.abs(trained.control - k.control).max() + k.rounding for k in earlier)
        trained.rounding = change / self.levels
        self.history[site].append(trained)

    def counted(self, site, last_heard):
        """The training that the server says it has counted."""
        trained = [each for each in self.history[site] if each.round <= last_heard][-1]
        assert trained.arrives, f"The server counts a reply of site {site} that never arrived."
        return trained

    def check_c(self, c, members):
        """c is the weighted mean of the controls of the members that are awake (L5)."""
        parts = [
            (self.counted(int(site), member.last_heard), member.trust)
            for site, member in members.items()
            if member.weight and member.trust and not member.dormant
        ]
        if parts:
            rounding = max(trained.rounding for trained, _ in parts) + 1e-11 * self.largest
            assert np.abs(c - _mean(parts)).max() <= rounding

    def check_secure_c(self, c, members):
        """The sums hide who is in c, but it must be the mean of three sites or more."""
        heard = {int(site): member.last_heard for site, member in members.items()}
        latest = [
            [each for each in trainings if each.round <= heard.get(site, np.inf) and each.arrives]
            for site, trainings in self.history.items()
        ]
        parts = [(each[-1], 1) for each in latest if each]
        groups = (group for size in range(3, 8) for group in combinations(parts, size))
        assert any(np.abs(c - _mean(group)).max() < 1e-6 * self.largest for group in groups)

    def check_counts(self, warnings):
        """No site's own counter is too low, unless the server has said so."""
        said = " ".join(each for each in warnings if each.startswith("The own state of"))
        assert not [site for site in self.undercounted if f"'{site}'" not in said]


def optimum(curvatures, centres, weights):
    """Of Σ w_i h_i ‖x − a_i‖² / 2."""
    return np.average(centres, 0, np.multiply(weights, curvatures))


def best_round(losses):
    """The first round with the least loss, of a dict from rounds to their losses and models."""
    return min(sorted(losses), key=lambda number: losses[number][0])


def _mean(parts):
    weights = [trained.weight * trust for trained, trust in parts]
    return np.average([trained.control for trained, _ in parts], 0, weights)
