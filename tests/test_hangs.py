"""Sites that stay connected and never answer, and the time that they cost a run with a quorum."""

import random

import numpy as np
import pytest

from flwr_scaffold._report.stored import StoredRun

from .clocked import Q, hang, run, series, timed, with_statistics
from .federation import Federation, after, header, train, warnings_in
from .problems import Quadratic

HOUR = {"timeout": 3600}


@pytest.mark.parametrize(
    ("options", "seconds"),
    [({}, 62), ({"fraction_evaluate": 1.0}, 124), ({"fraction": 0.25}, 69)],
    ids=str,
)
def test_a_hung_site_costs_a_few_rounds_once(options, seconds, caplog):
    federation = timed(1)
    hang(federation, lambda site, _: site == 3 and federation.clock.now() > 20)
    done = run(federation, 60, **HOUR | options)
    assert federation.clock.now() <= seconds and done.strategy.members["3"].dormant
    assert caplog.text.count("long overdue: site '3'") == 1
    if "fraction" not in options:
        assert len(warnings_in(caplog)) == 1 and done.strategy.check_control() < 1e-12
        assert done.final["x"] == pytest.approx(Q.optimum([0, 1, 2]), abs=1e-3)


def test_the_report_does_not_count_evaluations_without_a_dormant_site(tmp_path):
    federation = hang(timed(1), lambda site, sent: site == 3 and header(sent).get("round") == 3)
    run(federation, 9, fraction_evaluate=1.0, state_dir=tmp_path, **HOUR)
    assert StoredRun.read(tmp_path).partial_evaluations("federated") >= set(range(3, 10))


def test_a_site_that_never_answered_costs_one_timeout():
    federation = hang(timed(1), lambda site, sent: site == 3 and header(sent)["task"] == "train")
    run(federation, 60, timeout=20)
    assert federation.clock.now() <= 20 + 60 and len(federation.asked(3, "train")) > 2


def test_the_last_round_does_not_wait_for_a_hung_site():
    federation = hang(timed(1), lambda site, sent: site == 3 and header(sent)["round"] == 5)
    assert series(run(federation, 5, **HOUR), "seconds") == [1, 1, 1, 1, 3]


def test_a_slow_site_may_hang_in_its_first_evaluation():
    federation = timed({3: 10})
    hang(federation, lambda site, sent: site == 3 and sent.metadata.message_type == "evaluate")
    done = run(federation, 4, fraction_evaluate=1.0, **HOUR)
    assert federation.clock.now() == done.total("seconds") + 3 * 10


def test_a_reply_that_comes_after_all_gives_its_control_and_no_update():
    problem = Quadratic(sites=2, centres=(4, -2), curvatures=(1, 3))
    federation = timed(lambda site: 7 if site and federation.clock.now() == 1 else 1, problem)
    done = run(federation, 9, problem=problem, quorum=0.5, controls=False, **HOUR)
    assert series(done, "dormant") == [0, 0, 0, 1, 1, 0, 0, 0, 0] and series(done, "late")[5] == 1
    before = done.models[5]["x"]
    assert done.models[6]["x"] == pytest.approx(4 + (before - 4) * 0.98**10)


def test_nobody_is_hung_when_all_have_more_to_do(caplog):
    federation = timed(lambda site: (1 + site / 10) * (9 if federation.clock.now() > 4 else 1))
    assert not run(federation, 10, **HOUR).total("dormant") and not warnings_in(caplog)


@pytest.mark.parametrize("joins_after", [None, 2])
def test_no_round_waits_for_a_node_that_hangs_while_it_enrols(joins_after, caplog):
    federation = hang(timed(1), lambda site, _: site == 3)
    if joins_after:
        federation.disconnect(3)
    run(federation, 8, after({joins_after: lambda _: federation.connect(3)}), **HOUR)
    assert federation.clock.now() == 8 and len(federation.asked(3, "enrol")) == 1
    assert "Still enrolling in the last round" in warnings_in(caplog)[-1]


def test_a_slow_newcomer_gives_its_first_control_while_the_rounds_go_on():
    federation = Federation(Q.app("message"), 4, seconds={3: 3})
    federation.disconnect(3)
    done = run(federation, 8, after({1: lambda _: federation.connect(3)}), quorum=0.6, **HOUR)
    assert series(done, "seconds")[1:7] == [1] * 6 and federation.asked(3, "train") == [5, 8]
    assert done.strategy.check_control() < 1e-12 and not done.total("rejected")


def test_a_node_skips_the_instructions_that_were_given_up_on():
    federation = timed(lambda site: 305 if site == 3 and not federation.clock.now() else 10)
    run(federation, 9, quorum=1.0, timeout=50)
    assert federation.asked(3, "train") == [1, 6, 7, 8, 9]


@pytest.mark.parametrize("seed", range(8))
def test_a_storm_of_departures_and_hangs_ends_at_the_others_optimum_in_time(seed):
    """Six sites of any weight and speed. One leaves, one hangs for good, and one for a while."""
    draw, rounds = random.Random(seed), 130
    examples = [draw.choice([1, 2, 5, 40]) for _ in range(6)]
    curvatures, centres = [1, 2, 4, 8, 3, 5], [-3, 1, 2, 5, 0, -1]
    problem = Quadratic(curvatures=curvatures, centres=centres, examples=examples, sites=6)
    leaver, hung, stalled, slow, *fast = draw.sample(range(6), 6)
    leaves, hangs, stalls = (draw.randrange(8, 20) for _ in range(3))
    now = [0]

    def seconds(site):
        stall = 40 if site == stalled and now[0] == stalls else 0
        return stall + draw.uniform(0.8, 1.2) * (5 if site == slow else 1)

    def strike(done, number):
        now[0] = number
        if number == leaves:
            federation.disconnect(leaver)
        if 0 < number < 30 and draw.random() < 0.2:
            draw.choice([federation.lose_reply, federation.restart])(draw.choice(fast))

    federation = timed(seconds, problem, fit=with_statistics(problem))
    hang(federation, lambda site, _: site == hung and now[0] >= hangs)
    start = {"x": np.zeros(1), "mean": np.zeros(2)}
    done = train("message", federation, start, rounds, strike, quorum=0.5, seed=seed, **HOUR)

    rest = [stalled, slow, *fast]
    weights = np.take(examples, rest)
    assert done.final["x"] == pytest.approx(problem.optimum(rest), abs=1e-3)
    assert done.final["mean"] == pytest.approx(3 * np.average(rest, weights=weights), abs=1e-3)
    # The slow site may be Σw / w rounds late. Waiting for it would take 5 seconds a round.
    a_round = max(1.2, 6 / (1 + weights.sum() // examples[slow] // 2))
    assert (
        federation.clock.now() < 1.25 * a_round * rounds and done.strategy.check_control() < 1e-12
    )


@pytest.mark.parametrize("same_node_id", [False, True])
def test_a_hung_site_that_is_restarted_counts_again(same_node_id):
    hung = set()

    def restart(_):
        hung.clear()
        federation.restart(3, same_node_id=same_node_id)

    federation = hang(timed(1), lambda site, _: site in hung)
    done = run(federation, 90, after({5: lambda _: hung.add(3), 25: restart}), **HOUR)
    assert done.final["x"] == pytest.approx(47 / 15, abs=1e-4) and federation.clock.now() < 100
    assert len([number for number in federation.asked(3, "train") if 5 < number <= 25]) == 2


def test_a_request_ends_when_its_node_has_gone_although_nothing_reports_that():
    federation = timed(1)
    hang(
        federation,
        lambda site, sent: (site, header(sent)["round"]) == (3, 2) and federation.disconnect(3),
    )
    assert series(run(federation, 3, quorum=1.0, **HOUR), "missed") == [0, 1, 0]
    assert federation.clock.now() == 3
