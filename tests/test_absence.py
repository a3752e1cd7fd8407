"""Sites that go away, nodes that will not enrol, rounds that nobody answers, and slow replies."""

import gc
import random
import re
import weakref

import numpy as np
import pytest
from flwr.app import Array, ArrayRecord, Error, Message
from numpy.testing import assert_equal

from flwr_scaffold import ScaffoldError
from flwr_scaffold._cli import main
from flwr_scaffold.clientapp import ScaffoldMod, correct_gradients
from flwr_scaffold.serverapp import Scaffold
from flwr_scaffold.testing import InProcessGrid

from .fedavg import fedavg_app
from .federation import Federation, Training, after, header, train, warnings_in
from .problems import Network, Quadratic

Q = Quadratic()
START = Q.initial()


def test_a_site_that_leaves_goes_dormant(caplog, tmp_path, capsys):
    federation = Q.in_numpy("message")
    leave = after({1: lambda _: federation.disconnect(3)})
    run = train("message", federation, START, 60, leave, state_dir=tmp_path / "run")
    assert run.final["x"] == pytest.approx(1.0, abs=1e-8)
    assert [run.metrics[number]["scaffold/dormant"] for number in (10, 11)] == [0, 1]
    assert (
        run.strategy.members["3"].dormant
        and caplog.text.count("Dormant after 10 silent rounds: site '3'") == 1
    )
    assert main(["report", str(tmp_path / "run"), "--output", str(tmp_path / "figure.png")]) == 0
    assert "3    dormant" in capsys.readouterr().out.replace("     d", "    d")


def test_a_site_that_has_earned_more_patience_is_named_while_its_control_pulls(caplog):
    federation = Q.in_numpy("message")
    context = federation.context(3)
    leave, back = (lambda _: federation.disconnect(3)), (lambda _: federation.reconnect(context))
    run = train("message", federation, START, 20, after({1: leave, 8: back, 9: leave}))
    assert not run.total("dormant") and caplog.text.count("Silent for 5 rounds: site '3'") == 2


@pytest.mark.parametrize("retire_after", [None, 3])
def test_a_site_that_enrols_and_never_answers_is_asked_less_and_less(retire_after):
    federation = Q.federation("message")
    federation.lose(lambda site, _: site == 3)
    run = train("message", federation, START, 60, retire_after=retire_after)
    assert run.final["x"] == pytest.approx(1.0, abs=1e-8)
    asked = federation.asked(3, "train")
    assert len([number for number in asked if number > 20]) <= 2 < len(asked)


def test_a_site_that_is_online_a_tenth_of_the_time_still_counts():
    federation, chance = Q.in_numpy("message"), random.Random(0)
    context = federation.context(3)

    def come_and_go(*_):
        federation.reconnect(context)
        if chance.random() > 0.1:
            federation.disconnect(3)

    assert train("message", federation, START, 330, come_and_go).final["x"] == pytest.approx(
        47 / 15, abs=1e-4
    )


def test_a_node_that_times_out_at_enrolment_is_counted_and_keeps_its_back_off(api, caplog):
    federation = Q.in_numpy(api)
    federation.respond = lambda site, *given: None if site == 3 else federation.handle(*given)
    run = train(api, federation, START, 12, lambda *_: federation.restart(0))
    assert federation.asked(3, "enrol") == [1, 2, 4, 8]
    assert run.total("not-enrolled") == 4 and caplog.text.count("did not enrol") == 1


def test_a_node_that_crashes_and_returns_under_a_new_id_blocks_nobody(api):
    federation = Q.in_numpy(api)
    federation.respond = lambda site, *given: (
        federation.restart(3) if site == 3 else federation.handle(*given)
    )
    run = train(api, federation, START, 24)
    assert run.total("accepted") == 3 * 24 and len(federation.asked(3, "enrol")) <= 7


def test_a_refused_node_is_asked_again_as_soon_as_its_rival_has_gone(api):
    federation = Q.in_numpy(api)
    events = {1: lambda _: federation.connect(0), 5: lambda _: federation.disconnect(0)}
    train(api, federation, START, 6, after(events))
    assert federation.asked(0, "enrol") == [1, 2, 3, 5, 6] and 0 in federation.trained(6)


def test_ten_empty_rounds_stop_the_run_and_a_rerun_trains_them(api, tmp_path):
    federation = Q.federation(api)

    def respond(site, message, context):
        if header(message)["round"] > 1:
            return Message(Error(2, "The disk is full."), reply_to=message)
        return federation.handle(message, context)

    federation.respond = respond
    with pytest.raises(ScaffoldError, match=r"(?s)since round 1.*The disk is full"):
        train(api, federation, START, 30, state_dir=tmp_path)
    assert federation.asked(0, "train") == list(range(1, 12))
    rerun = train(api, Q.federation(api), START, 4, state_dir=tmp_path)
    assert list(rerun.metrics) == [2, 3, 4]
    assert_equal(rerun.final, train(api, Q.federation(api), START, 4).final)


def test_a_retirement_after_an_interrupt_is_kept(tmp_path):
    federation = Q.federation("message")
    run = Training("message", START, {"state_dir": tmp_path})

    def respond(site, message, context):
        if header(message)["round"] == 2:
            raise KeyboardInterrupt
        return federation.handle(message, context)

    federation.respond = respond
    with pytest.raises(KeyboardInterrupt):
        run.run(federation, 3)
    run.strategy.retire(3)
    assert list(run.run(Q.federation("message"), 3).strategy.members) == ["0", "1", "2"]


def test_a_known_site_gives_no_fresh_gradient_and_a_joiner_does(api, tmp_path):
    train(api, Q.federation(api, sites=3), START, 1, state_dir=tmp_path)
    federation, given = Q.federation(api), []

    def respond(site, message, context):
        reply = federation.handle(message, context)
        if header(message)["task"] == "enrol" and header(reply)["names"]["delta"]:
            given.append(site)
        return reply

    federation.respond = respond
    train(api, federation, START, 2, state_dir=tmp_path)
    assert given == [3]


class Slow(Federation):
    """A site's reply comes at the poll that `polls` names. `meanwhile` runs just before."""

    def __init__(self, app, polls, meanwhile=lambda: None):
        super().__init__(app, len(polls))
        self.polls, self.meanwhile, self.due, self.arrivals = polls, meanwhile, {}, []

    def respond(self, site, message, context):
        training = header(message)["task"] == "train"
        self.due[message.metadata.message_id] = site, self.polls[site] * training
        return self.handle(message, context)

    def pull_messages(self, message_ids):
        ready = [each for each in message_ids if not self.due[each][1]]
        self.arrivals += [self.due[each][0] for each in ready]
        self.due |= {each: (self.due[each][0], self.due[each][1] - 1) for each in message_ids}
        replies = super().pull_messages(ready)
        if any(self.due[each][1] == 0 for each in message_ids):  # just before a slow one comes
            self.meanwhile()
        return replies


def start(grid, initial, rounds):
    arrays = ArrayRecord({name: Array(array) for name, array in initial.items()})
    return Scaffold(fraction_evaluate=0.0).start(grid, arrays, rounds, timeout=60)


def test_replies_do_not_wait_behind_a_slow_site():
    def shut_down():
        for site in {1, 2} if len(grid.get_node_ids()) == 3 else ():
            grid.disconnect(site)

    grid = Slow(Q.app("message"), [3, 0, 0], shut_down)
    assert start(grid, START, 1).train_metrics_clientapp[1]["scaffold/accepted"] == 3


def test_the_order_of_arrival_changes_nothing():
    problem, orders = Network(steps=2), [[0, 1, 2, 3, 4, 5], [5, 4, 3, 2, 1, 0], [2, 0, 5, 1, 4, 3]]
    grids = [Slow(problem.app("message"), polls) for polls in orders]
    first, *others = (
        start(grid, problem.initial(), 2).arrays.to_numpy_ndarrays() for grid in grids
    )
    assert [grid.arrivals[-6:] for grid in grids] == [np.argsort(each).tolist() for each in orders]
    assert_equal(others, [first, first])


def test_without_a_state_dir_no_control_has_a_name_on_disk(api, tmp_path, monkeypatch):
    """So a server that is killed leaves none behind."""
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    run = train(api, Q.in_numpy(api), START, 2)
    assert run.strategy.check_control() < 1e-14 and not list(tmp_path.iterdir())


def test_the_history_grows_with_the_cohort_and_not_with_the_members(tmp_path):
    def line(sites):
        problem = Quadratic(curvatures=[1] * sites, centres=[0] * sites, examples=[1] * sites)
        federation, folder = problem.in_numpy("message", sites), tmp_path / str(sites)
        train("message", federation, START, 2, fraction=2 / sites, state_dir=folder)
        return (folder / "history.jsonl").read_text().splitlines()[-1]

    assert len(line(200)) < len(line(20)) + 20


def test_a_reply_leaves_memory_without_waiting_for_the_collector():
    federation, replies = Q.modded("message"), []

    class Watched(InProcessGrid):
        def pull_messages(self, message_ids):
            pulled = super().pull_messages(message_ids)
            replies.extend(weakref.ref(each.content) for each in pulled)
            return pulled

    gc.disable()
    try:
        strategy, arrays = Scaffold(fraction_evaluate=0.0), ArrayRecord(Q.model().state_dict())
        strategy.start(Watched(federation.app, 4), arrays, 2)
        assert len(replies) == 12 and not any(each() is not None for each in replies)
    finally:
        gc.enable()


def test_a_site_that_retire_after_has_dropped_can_be_retired():
    federation = Q.in_numpy("message")
    federation.lose(lambda site, number: site == 0 and 1 < number <= 3)
    retire = after({3: lambda run: run.strategy.retire(0)})
    run = train("message", federation, Q.initial(), 6, retire, retire_after=2)
    assert sorted(run.strategy.members) == ["1", "2", "3"] and federation.trained(6) == [1, 2, 3]


def test_a_resume_keeps_a_dormant_sites_back_off(tmp_path):
    def final(rounds, folder):
        federation = Q.in_numpy("message")
        federation.lose(lambda site, number: site == 0 and 1 < number < 21)
        return train("message", federation, Q.initial(), rounds, seed=0, state_dir=folder).final

    final(19, tmp_path)
    assert_equal(final(30, tmp_path), final(30, None))


@pytest.mark.parametrize(
    "options",
    [{}, {"server_momentum": "auto"}, {"server_momentum": 0.7}, {"secure_aggregation": True}],
    ids=str,
)
def test_a_large_site_that_is_seldom_online_does_not_make_the_run_diverge(options):
    problem = Quadratic(examples=[1, 1, 1, 27])
    federation = problem.in_numpy("message", secure_aggregation="secure_aggregation" in options)
    context = federation.context(3)

    def one_round_of_five(_, number):
        federation.reconnect(context)
        if number % 5:
            federation.disconnect(3)

    run = train("message", federation, START, 61, one_round_of_five, **options)
    assert run.final["x"] == pytest.approx(problem.optimum(), abs=1e-3)


@pytest.mark.parametrize(("weight", "brakes"), [(9, [1 / 3, 1 / 6]), (3, [1, 1])])
def test_the_step_is_shortened_by_the_silence_of_a_large_site_alone(weight, brakes):
    def fit(site, number, arrays):
        correct_gradients([np.ones(1)])
        return {"x": arrays[0] + 1}, weight if site == 3 else 1

    federation = Federation(fedavg_app(fit, mods=[ScaffoldMod()]), 4)
    run = train("message", federation, START, 3, after({1: lambda _: federation.disconnect(3)}))
    assert run.final["x"] == pytest.approx(1 + sum(brakes))


def test_a_site_whose_updates_overflow_is_not_called_silent(api, caplog):
    problem = Quadratic(centres=[-3, 1, 2, 5])
    overflow = after({1: lambda _: problem.centres.__setitem__(3, 1e200)})
    assert train(api, problem.in_numpy(api), START, 12, overflow).strategy.members["3"].dormant
    assert "Dormant after 10 rounds of errors or rejected replies: site '3'" in caplog.text
    assert not re.search("[Ss]ilent |Retire", "".join(warnings_in(caplog)))


def test_should_stop_ends_the_run_after_the_round_that_it_names():
    result = Scaffold(fraction_evaluate=0.0).start(
        Q.in_numpy("message"),
        ArrayRecord({"x": Array(np.zeros(1))}),
        9,
        should_stop=lambda number, result: number == len(result.train_metrics_clientapp) == 3,
    )
    assert list(result.train_metrics_clientapp) == [1, 2, 3]
