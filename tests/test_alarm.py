"""The warning that training diverges."""

import pytest

from .federation import after, train
from .problems import Quadratic, Regression


def warnings(caplog):
    return [line for line in caplog.messages if "diverging" in line]


@pytest.mark.parametrize("guard", [False, True])
def test_too_large_a_step_is_reported_early_and_once(api, guard, caplog):
    problem = Quadratic(rate=0.32)  # site 3 is unstable from 0.25 on
    train(api, problem.federation(api), problem.initial(), 6, guard=guard)
    (warning,) = warnings(caplog)
    assert "smaller learning rate" in warning and ("guard=True" in warning) != guard


def test_a_healthy_run_is_quiet_through_changes_of_step_and_membership(api, caplog):
    problem = Regression(shuffle=True, rate=1e-3)
    federation = problem.federation(api, sites=4)
    events = {
        5: lambda _: setattr(problem, "rate", 0.02),
        30: lambda _: [federation.connect(site) for site in (4, 5)],
    }
    train(api, federation, problem.initial(), 40, after(events), fraction=0.5, seed=0)
    assert not warnings(caplog)
