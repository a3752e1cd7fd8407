"""A round that does not wait for its slowest site, on a simulated clock."""

import json
import mmap

import numpy as np
import pytest
from flwr.app import Array, ArrayRecord
from flwr.serverapp.strategy import FedAvg
from hypothesis import given, settings
from hypothesis import strategies as st

from flwr_scaffold import ScaffoldError, ScaffoldStrategy, read_site_state
from flwr_scaffold._server.stored.spill import SpillFile
from flwr_scaffold.clientapp import ScaffoldMod, correct_gradients
from flwr_scaffold.serverapp import Scaffold

from .clocked import Q, run, series, timed, with_statistics
from .fedavg import fedavg_app
from .federation import Federation, after, header, train, warnings_in
from .problems import Network, Quadratic, Regression, flat


@pytest.mark.parametrize("slow", range(4))
def test_problem_q_ends_at_its_optimum_whichever_site_is_slow(slow, caplog):
    done = run(timed({slow: 10}), 200)
    assert done.final["x"] == pytest.approx(47 / 15, abs=1e-9)
    assert done.total("late") and done.total("seconds") < 200 * 10 / 3
    assert done.strategy.check_control() < 1e-12 and not warnings_in(caplog)


@pytest.mark.parametrize("fraction_evaluate", [0.0, 1.0])
def test_a_heavy_slow_site_is_at_most_one_round_late(fraction_evaluate):
    problem = Quadratic(examples=[1, 1, 1, 7])
    federation = timed({3: 10}, problem)
    done = run(federation, 150, problem=problem, fraction_evaluate=fraction_evaluate)
    assert done.final["x"] == pytest.approx(problem.optimum(), abs=1e-9)
    assert max(np.diff(federation.asked(3, "train")[1:])) == 2  # once its weight is known


def test_a_late_reply_counts_in_full_from_the_model_that_its_site_was_sent():
    problem = Quadratic(sites=2, centres=(4, -2), curvatures=(1, 3))
    done = run(timed([1, 2], problem), 3, problem=problem, quorum=0.5, controls=False)

    def move(site, x):
        return (1 - (1 - 0.02 * problem.curvatures[site]) ** 10) * (problem.centres[site] - x)

    first = move(0, 0)
    second = first + (move(0, first) + move(1, 0)) / 2
    third = second + (move(0, second) + move(1, second)) / 2  # the last round waits
    assert [done.models[k]["x"][0] for k in (1, 2, 3)] == pytest.approx([first, second, third])
    assert (series(done, "late"), series(done, "busy")) == ([0, 1, 0], [1, 0, 0])
    assert series(done, "seconds") == [1, 1, 2]


def test_an_array_that_a_late_site_changes_by_hand_moves_by_its_own_change():
    def fit(site, number, arrays):
        x, y = arrays
        gradients = correct_gradients({"x": -np.ones(1)} | ({} if site else {"y": -np.ones(1)}))
        return {"x": x - gradients["x"], "y": y - gradients.get("y", -10)}, 1

    federation = Federation(fedavg_app(fit, mods=[ScaffoldMod()]), 2, seconds=[1, 2])
    start, options = {"x": np.zeros(1), "y": np.zeros(1)}, {"quorum": 0.5, "timeout": 9}
    done = train("message", federation, start, 3, controls=False, **options)
    assert done.models[2]["y"] == 1 + (1 + 10) / 2


@pytest.mark.parametrize(
    "options",
    [
        {"bits": 4},
        {"server_momentum": "auto", "average": True},
        {"fraction": 0.75, "quorum": 0.6},
    ],
    ids=str,
)
def test_it_keeps_the_optimum_with_other_options(options):
    done = run(timed({1: 5}), 200, **options)
    assert done.total("late") and not done.total("rejected")
    assert done.final["x"] == pytest.approx(47 / 15, abs=1e-6)


def test_a_move_that_follows_from_the_controls_takes_the_c_that_its_site_was_sent():
    """Under torch's plain SGD no y − x travels. By hand it does."""
    derived, sent = (run(timed({0: 4}, fit=fit), 12) for fit in (Q.fit, Q.fit_by_hand))
    assert derived.total("late") and derived.final["x"] == pytest.approx(sent.final["x"], abs=1e-12)
    assert "scaffold/control-lag" in derived.metrics[12]


@pytest.mark.parametrize("form", ["modded", "federation"])
def test_a_network_with_buffers_takes_late_replies(form):
    problem = Network(steps=2, sites=4)
    federation = Federation(getattr(problem, form)("message").app, 4, seconds={2: 3})
    done = run(federation, 7, problem=problem, bits=8)
    assert done.total("late") == 2 and done.total("missed") == 0
    assert done.strategy.check_control() < 1e-12


def test_the_default_waits_and_does_not_depend_on_the_speeds(api):
    problem = Regression(sites=4, steps=2)
    app = problem.modded(api).app
    slow, instant = (
        train(api, Federation(app, 4, seconds=seconds), problem.initial(), 3, timeout=99)
        for seconds in ([7, 1, 3, 2], None)
    )
    np.testing.assert_array_equal(flat(slow.final), flat(instant.final))
    assert series(slow, "seconds") == [7, 7, 7] and not slow.total("busy")


def test_a_busy_site_gets_no_other_message_and_is_not_silent(caplog):
    problem = Quadratic(examples=[99, 99, 99, 1])
    federation = timed({3: 60}, problem)
    done = run(federation, 20, problem=problem, fraction_evaluate=1.0, retire_after=2)
    # Until its weight is known it counts as average, and may be four rounds late.
    assert federation.asked(3, "train") == [1, 6]
    assert [kind for site, kind, _ in federation.sent if site == 3][3:] == ["evaluate"]
    assert max(series(done, "longest-silence")) == 0 and not warnings_in(caplog)


def test_evaluation_says_what_it_covered_and_the_last_leaves_no_site_out():
    problem = Quadratic(examples=[1, 2, 3, 2])
    done = run(timed([1, 1, 1, 2], problem), 6, problem=problem, fraction_evaluate=1.0)
    shares = [each["scaffold/evaluated-share"] for each in done.evaluations.values()]
    assert shares[-2:] == [6 / 8, 1] and done.evaluations[6]["site"] == (2 + 6 + 6) / 8
    assert done.metrics[6]["scaffold/busy"] == 0


def test_a_site_that_is_late_with_an_evaluation_is_busy_and_then_trains():
    federation = timed(lambda site: 3 if slowed and site == 3 else 1)
    slowed = []

    class Slowing(Scaffold):
        def configure_evaluate(self, *given):
            slowed.append(True)
            return super().configure_evaluate(*given)

    done = run(federation, 5, kind=Slowing, fraction_evaluate=1.0)
    kinds = [kind for site, kind, _ in federation.sent if site == 3]
    assert kinds[1:4] == ["train", "evaluate", "train"] and federation.asked(3, "train")[1] == 3
    assert series(done, "busy")[1] == 1 and not done.total("rejected")


def test_a_timeout_runs_from_the_sites_own_instruction():
    done = run(timed({3: 50}), 4, timeout=2.5)
    assert series(done, "missed") == [0, 0, 1, 1] and series(done, "busy") == [1, 1, 0, 0]


def test_a_reply_that_is_refused_does_not_count_towards_the_quorum():
    def fit(site, number, arrays):
        model, examples = Q.fit_by_hand(site, number, arrays)
        return model, examples if site else 0

    done = run(timed({3: 10}, fit=fit), 2)
    assert series(done, "accepted") == [3, 3] and series(done, "seconds") == [10, 10]


def test_a_subclass_is_shown_late_models_too():
    seen = []

    class Watching(Scaffold):
        def aggregate_train(self, server_round, replies):
            seen.append(len([each.content["arrays"] for each in replies]))
            return super().aggregate_train(server_round, replies)

    watched, plain = (run(timed({0: 3}), 5, kind=kind) for kind in (Watching, Scaffold))
    assert watched.final["x"] == plain.final["x"] and seen == [3, 3, 4, 3, 4]


def test_sites_may_join_leave_and_be_retired_while_others_are_busy(caplog):
    federation = timed({0: 6, 1: 6})
    federation.disconnect(3)
    events = {1: lambda _: federation.connect(3), 2: lambda done: done.strategy.retire(0)}
    done = run(federation, 200, after(events), quorum=0.3)
    assert done.final["x"] == pytest.approx(Q.optimum([1, 2, 3]), abs=1e-9)
    assert not warnings_in(caplog)


def test_a_site_that_goes_offline_while_busy_goes_dormant():
    federation = timed({0: 10})
    done = run(federation, 90, after({7: lambda _: federation.disconnect(0)}))
    assert done.strategy.members["0"].dormant and done.total("missed") == 1
    assert done.final["x"] == pytest.approx(Q.optimum([1, 2, 3]), abs=1e-9)


def test_a_kill_loses_only_the_replies_in_flight(tmp_path):
    federation = timed({0: 10})
    with pytest.raises(ZeroDivisionError):
        run(federation, 150, after({7: lambda _: 1 / 0}), state_dir=tmp_path)
    done = run(federation, 150, state_dir=tmp_path)
    lines = map(json.loads, (tmp_path / "history.jsonl").read_text().splitlines())
    assert [site for line in lines for site in line["repaired"]] == ["0"]
    assert done.final["x"] == pytest.approx(47 / 15, abs=1e-9)


def test_what_late_replies_need_is_not_kept_in_memory():
    def held(request):
        return [each for arrays in request.broadcast.arrays() for each in arrays.values()]

    found = []

    def look(done, number):
        pending = done.strategy._mailbox.pending.values()
        found.extend(each for request in pending for each in held(request))

    run(timed({0: 3}), 6, look)
    assert found and all(isinstance(each.base, mmap.mmap) for each in found)


def test_frozen_arrays_are_not_written_for_a_busy_site(monkeypatch):
    def fit(site, number, arrays):
        x, frozen = arrays
        return {"x": x - correct_gradients([x - site, None])[0] / 2, "frozen": frozen}, 1

    written, write = set(), SpillFile.write
    monkeypatch.setattr(
        SpillFile, "write", lambda *given, owner: written.update(given[1]) or write(*given, owner)
    )
    start, options = {"x": np.zeros(2), "frozen": np.ones(9)}, {"quorum": 0.75, "timeout": 99}
    assert train("message", timed({0: 3}, fit=fit), start, 6, **options).total("late")
    assert "x/x" in written and not any("frozen" in key for key in written)


FAULTS = st.tuples(st.sampled_from(["lose_reply", "restart", "wipe"]), st.integers(0, 3))


@settings(max_examples=40)
@given(
    seconds=st.lists(st.floats(0.5, 12), min_size=4, max_size=4),
    examples=st.lists(st.integers(1, 9), min_size=4, max_size=4),
    faults=st.dictionaries(st.integers(1, 9), FAULTS),
    quorum=st.floats(0.2, 0.9),
    options=st.fixed_dictionaries(
        {"bits": st.sampled_from([None, 8]), "fraction_evaluate": st.sampled_from([0.0, 1.0])}
    ),
)
def test_l5_holds_whatever_the_speeds_and_faults(seconds, examples, faults, quorum, options):
    problem = Quadratic(examples=examples)
    federation = timed(seconds, problem)

    def strike(done, number):
        if number:
            done.strategy.check_control()
        fault, site = faults.get(number, (None, None))
        if fault == "wipe":
            federation.restart(site, same_node_id=True)
        elif fault:
            getattr(federation, fault)(site)

    held, counted = {}, {}  # a site's control when it made a reply: by ticket, and by site

    def respond(site, message, context):
        reply = federation.handle(message, context)
        if header(message).get("task") == "train":
            held[header(reply)["request_id"]] = site, read_site_state(context).control["x"]
        return reply

    def pull(ids, pull=federation.pull_messages):
        """A site counts with the last of its replies that has reached the server."""
        replies = pull(ids)
        tickets = (header(reply).get("request_id") for reply in replies)
        counted.update(held[ticket] for ticket in tickets if ticket in held)
        return replies

    federation.respond, federation.pull_messages = respond, pull
    done = run(federation, 12, strike, problem, quorum=quorum, **options)
    heard = [site for site in counted if not done.strategy.members[str(site)].dormant]
    mean = np.average([counted[site] for site in heard], 0, np.take(examples, heard))
    assert done.strategy.control["x"] == pytest.approx(mean, abs=1e-12)
    assert not done.total("rejected")


def test_it_is_refused_where_late_replies_cannot_count():
    with pytest.raises(ValueError, match="drop quorum or secure_aggregation"):
        Scaffold(quorum=0.8, secure_aggregation=True)
    with pytest.raises(ValueError, match="quorum needs Flower's Message API"):
        ScaffoldStrategy(initial_parameters=None, quorum=0.8)
    federation, arrays = timed(1), ArrayRecord({"x": Array(np.zeros(1))})
    with pytest.raises(ScaffoldError, match="own start"):
        FedAvg.start(Scaffold(quorum=0.8), federation, arrays)
    assert not federation.sent


@pytest.mark.parametrize("quorum", [0, 1.5, float("nan"), True])
def test_a_quorum_is_a_share(quorum):
    with pytest.raises(ValueError, match="quorum"):
        Scaffold(quorum=quorum)


def test_flowers_fedavg_waits_on_the_simulated_clock_too():
    federation = Federation(fedavg_app(Q.fit), 4, seconds=lambda site: 1 + site)
    arrays = ArrayRecord({"x": Array(np.zeros(1))})
    FedAvg(fraction_evaluate=0.0).start(federation, arrays, 3)
    assert federation.clock.now() == 3 * 4


@pytest.mark.parametrize(
    ("seconds", "words"),
    [([1, 2], "2 values for 4"), ({2: -1}, "site 2"), ({"3": 9}, "names site '3'")],
)
def test_wrong_seconds_are_named(seconds, words):
    with pytest.raises(ValueError, match=words):
        run(timed(seconds), 1)


def test_a_warm_start_takes_a_sites_time_too():
    federation = Federation(Q.app("message"), 4, seconds={3: 10})
    assert series(run(federation, 2), "seconds") == [10 + 1, 9 + 0]


def test_a_slow_site_that_is_not_sampled_is_not_kept_busy_with_evaluations():
    federation = timed({3: 10})
    run(federation, 30, fraction=0.5, quorum=0.5, fraction_evaluate=1.0)
    kinds = [kind for site, kind, _ in federation.sent if site == 3]
    assert kinds.count("evaluate") <= 2 < kinds.count("train")


def test_a_first_reply_is_no_sign_of_divergence(caplog):
    done = run(timed([3, 10, 1, 1]), 12, quorum=0.5, fraction=0.5)
    assert done.total("late") and not warnings_in(caplog)


def test_a_request_ends_when_its_node_is_gone_though_the_superlink_says_nothing():
    class Keeping(Federation):
        """A SuperLink that no longer lists the old node, and sends no error for it."""

        hidden = None

        def get_node_ids(self):
            return [node for node in super().get_node_ids() if node != self.hidden]

    def replace(_):
        federation.hidden = federation.context(3).node_id
        federation.connect(3)

    federation = Keeping(timed(1).app, 4, seconds={3: 3})
    done = run(federation, 6, after({1: replace}))
    assert series(done, "missed") == [0, 1, 0, 0, 0, 0]
    assert done.strategy.members["3"].last_heard == 6


def test_the_disk_holds_only_the_rounds_that_busy_sites_were_asked_in():
    def count(done, number):
        file = done.strategy._run._spill_file
        kept.append(file._end // mmap.ALLOCATIONGRANULARITY - sum(map(len, file._free.values())))

    kept = []
    run(timed({0: 2}), 6, count)
    assert max(kept) == 1


def test_a_dormant_site_that_is_working_again_is_not_forgotten():
    federation, away = timed({0: 3}), []
    events = {
        3: lambda _: away.append(federation.disconnect(0)),
        14: lambda _: federation.reconnect(away.pop()),
    }
    done = run(federation, 18, after(events), retire_after=12)
    assert series(done, "dormant")[13:] == [1, 1, 1, 0, 0] and federation.asked(0, "enrol") == [1]


def test_the_rounds_seconds_add_up_to_the_time_of_the_last_model():
    federation = timed({3: 10})
    done = run(federation, 8, fraction_evaluate=1.0)
    assert done.total("seconds") == federation.clock.now() - 10  # less the last evaluation


def test_a_busy_sites_last_buffers_stand_in_for_it():
    start = {"x": np.zeros(1), "mean": np.zeros(2)}
    federation = timed({3: 10}, fit=with_statistics(Q))
    done = train("message", federation, start, 40, quorum=0.75, timeout=99)
    assert done.metrics[39]["scaffold/busy"] and done.models[39]["mean"] == pytest.approx(4.5, 1e-4)
    assert done.final["mean"] == pytest.approx(4.5, 1e-4)


def test_with_sampling_a_slow_site_does_not_take_the_statistics_over():
    problem = Quadratic(curvatures=[1] * 12, centres=[0] * 12, examples=[1] * 12, sites=12)

    def fit(site, number, arrays):
        return problem.fit_by_hand(site, number, arrays[:1])[0] | {
            "slow": np.full(2, site < 3) + 1.0
        }, 1

    federation, start = (
        timed({0: 4, 1: 4, 2: 4}, problem, fit=fit),
        {"x": np.ones(1), "slow": np.zeros(2)},
    )
    done = train("message", federation, start, 120, quorum=0.3, fraction=0.5, timeout=99, seed=0)
    mean = np.mean([done.models[number]["slow"] for number in range(20, 120)])
    assert mean == pytest.approx(1 + 3 / 12, abs=0.05)


def test_a_dormant_site_has_no_share():
    problem = Quadratic(examples=[91, 1, 1, 7])
    federation = timed({3: 10}, problem)
    leave = after({2: lambda _: federation.disconnect(0)})
    done = run(federation, 150, leave, problem, quorum=0.6, fraction_evaluate=1.0)
    assert done.final["x"] == pytest.approx(problem.optimum([1, 2, 3]), abs=1e-6)
    assert done.evaluations[150]["scaffold/evaluated-share"] == pytest.approx(1)


def test_every_round_is_evaluated_under_a_low_quorum():
    random = np.random.default_rng(0)
    done = run(timed(lambda _: random.uniform(0.8, 1.2)), 20, quorum=0.5, fraction_evaluate=1.0)
    assert list(done.evaluations) == list(range(1, 21))


def test_sites_without_test_rows_do_not_make_the_quorum(caplog):
    done = run(timed({3: 3}, rows=[0, 0, 0, 10]), 5, fraction_evaluate=1.0)
    assert [each["site"] for each in done.evaluations.values()] == [3] * 5
    (warning,) = warnings_in(caplog)
    assert [each["scaffold/evaluated-share"] for each in done.evaluations.values()] == [1] * 5
    assert "Evaluation waits for busy sites" in warning and not done.total("missed")


@pytest.mark.parametrize("quorum", [0.75, 1.0])
def test_a_federation_without_test_rows_is_told_so(quorum, caplog):
    done = run(timed(1, rows=[0] * 4), 3, quorum=quorum, fraction_evaluate=1.0)
    (warning,) = warnings_in(caplog)
    assert not done.evaluations and "no federated evaluation" in warning


@pytest.mark.parametrize(("quorum", "waits"), [(0.75, 3), (0.8, 4)])
def test_the_summary_says_how_many_a_round_waits_for(quorum, waits, caplog):
    run(timed(1), 2, quorum=quorum)
    assert f"a round of 4 sites waits for {waits}" in caplog.text
    assert ["waits for all" in each for each in warnings_in(caplog)] == [True] * (waits == 4)


def test_a_fixed_momentum_is_warned_of_and_the_alarm_names_the_quorum(caplog):
    run(timed([1, 2, 3, 10]), 60, quorum=0.25, server_momentum=0.9)
    first, second = warnings_in(caplog)[:2]
    assert "fixed server_momentum" in first and "diverging" in second and "higher quorum" in second


@pytest.mark.parametrize("timeout", ["60", -1, True, float("nan")])
def test_a_timeout_is_a_number_of_seconds(timeout):
    with pytest.raises(ValueError, match="timeout must be a number"):
        run(timed(1), 1, timeout=timeout)


def test_an_evaluation_that_fails_names_its_site_once(caplog):
    run(timed(1, rows=[1, 1, 1]), 3, quorum=1.0, fraction_evaluate=1.0)
    (warning,) = warnings_in(caplog)
    assert "Evaluation failed at site '3'" in warning and "IndexError" in warning
