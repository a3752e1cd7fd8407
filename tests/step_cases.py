"""One table of cases for the rule of a step, which stands in NumPy, in torch and in Keras.

In each case two sites see these gradients for the arrays a and b, whatever the weights. So the
controls are known, and so is every gradient that an optimiser must be given in the second round.
"""

from dataclasses import dataclass

import numpy as np
from numpy.testing import assert_allclose

from flwr_scaffold.clientapp import ScaffoldMod

from .fedavg import fedavg_app
from .federation import Federation, train

# Round 1 gives c_0 = (2, 0 | 0), c_1 = (0, 2 | 4), so that site 0's c − c_i is (−1, 1 | 2).
FIRST = [[([1, 1], [1]), ([3, -1], [-1])], [([0, 2], [4])]]


@dataclass(frozen=True)
class Case:
    draws: list  # site 0's in round 2
    total: list  # the sum of the gradients that it steps by, a and b together
    control: list  # its new control
    guard: bool = True
    kept: float | None = None  # its mean t


CASES = {
    "unguarded": Case([([-2, 5], [1])], [-3, 6, 3], [-2, 5, 1], guard=False),
    "borne out": Case([([6, 5], [1])], [5, 6, 3], [6, 5, 1], kept=1),
    "half borne out": Case([([1, 5], [1])], [0.5, 5.5, 2], [1, 5, 1], kept=0.5),
    "contradicted": Case([([-2, 5], [1])], [-2, 5, 1], [-2, 5, 1], kept=0),
    "a gate for each step": Case([([2, 0], [0]), ([-4, 2], [2])], [-3, 3, 4], [-1, 1, 1], kept=0.5),
    "a missing gradient": Case([([2, 0], None), ([2, 2], [6])], [2, 4, 10], [2, 1, 3], kept=1),
}


def check(case, descend):
    """`descend(a, b, draws)` takes a step of size 1 on each draw, and returns the new a and b."""
    moves = {}

    def fit(site, number, arrays):
        draws = case.draws if (site, number) == (0, 2) else FIRST[site]
        floats = [[None if g is None else np.float32(g) for g in draw] for draw in draws]
        a, b = descend(*arrays, floats)
        moves[site, number] = np.concatenate(arrays) - np.r_[a, b]
        return {"a": a, "b": b}, 1

    start = {"a": np.float32([0.5, 0.25]), "b": np.float32([0.75])}
    federation = Federation(fedavg_app(fit, mods=[ScaffoldMod()]), 2)
    run = train("message", federation, start, 2, guard=case.guard)
    assert_allclose(moves[0, 1], [4, 0, 0], atol=1e-5)  # a first round has no correction
    assert_allclose(moves[0, 2], case.total, atol=1e-5)
    mean = np.concatenate(list(map(run.strategy.control.get, "ab")))
    assert_allclose(2 * mean - [0, 2, 4], case.control, atol=1e-5)
    if case.guard:  # site 1 sees its control again, and so keeps all of its correction
        assert_allclose(2 * run.metrics[2]["scaffold/correction-kept"] - 1, case.kept, atol=1e-5)


def check_with_no_control_yet(descend):
    """Site 0 first trains b in round 2, so its c_i for b is c. In round 1 `descend` gets no b.

    Then c_0 = (2, 0 | 4) and c − c_0 = (−1, 1 | 0), and t = ⟨γ, c_0⟩ / 20 = 0.3.
    """
    moves = {}

    def fit(site, number, arrays):
        a, b = arrays
        if (site, number) == (0, 1):
            (new_a,), new_b = descend(a, None, [[np.float32([2, 0])]]), b
        else:
            draw = ([0, 2], [8]) if site else ([1, 0], [1])
            new_a, new_b = descend(a, b, [list(map(np.float32, draw))])
        moves[site, number] = np.r_[a - new_a, b - new_b]
        return {"a": new_a, "b": new_b}, 1

    start = {"a": np.float32([0.5, 0.25]), "b": np.float32([0.75])}
    train("message", Federation(fedavg_app(fit, mods=[ScaffoldMod()]), 2), start, 2, guard=True)
    assert_allclose(moves[0, 2], [0.7, 0.3, 1], atol=1e-5)
