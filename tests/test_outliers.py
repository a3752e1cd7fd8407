"""Broken sites, and sites that take uneven steps."""

import json
from dataclasses import dataclass, field

import numpy as np
import pytest
from flwr.app import Array, ArrayRecord, MetricRecord
from flwr.serverapp import strategy as strategies
from numpy.testing import assert_equal

from flwr_scaffold._cli import main
from flwr_scaffold.clientapp import ScaffoldMod, correct_gradients
from flwr_scaffold.serverapp import Scaffold

from .fedavg import fedavg_app
from .federation import Federation, after, site_of, train, warnings_in
from .problems import Quadratic

OTHERS = 50 / 14  # problem Q's optimum without site 0
START = {"x": np.zeros(1)}


@dataclass(kw_only=True)
class OtherUnits(Quadratic):
    """Site 0's targets are a thousand times too large."""

    centres: list = field(default_factory=lambda: [-3000, 1, 2, 5])


def limited(federation, rounds, after_round=None, api="message", **options):
    options = {"outlier_limit": 5, "seed": 0, "timeout": 999} | options
    return train(api, federation, START, rounds, after_round, **options)


def scripted(moves, gradients=None, examples=None, steps=None, buffers=None):
    """Site i always moves by moves[i], and sees gradients[i], whatever it is sent."""

    def fit(site, number, arrays):
        x, mean = arrays
        for _ in range(steps[site] if steps else 1):
            correct_gradients({"x": np.full(1, gradients[site] if gradients else 1.0)})
        changed = {"x": x + moves[site], "mean": mean + (buffers[site] if buffers else 0)}
        return changed, examples[site] if examples else 1

    return Federation(fedavg_app(fit, mods=[ScaffoldMod()]), len(moves))


def one_round(federation, **options):
    run = train("message", federation, START | {"mean": np.zeros(1)}, 1, outlier_limit=4, **options)
    return run, [member.trust for member in run.strategy.members.values()]


def test_a_reply_counts_with_its_trust_and_is_shortened():
    run, trusts = one_round(scripted([1, 1, 1, 6, -9], gradients=[1, 1, 1, 2, 3]))
    assert trusts == [1, 1, 1, 0.5, 0] and run.metrics[1]["scaffold/outliers"] == 2
    assert run.final["x"] == pytest.approx((3 + 0.5 * 1.5) / 3.5)
    assert run.strategy.control["x"] == pytest.approx((3 + 0.5 * 2) / 3.5)
    assert run.strategy.check_control() < 1e-15


@pytest.mark.parametrize(
    ("odd", "trust"),
    [
        ({"gradients": [1, 1, 6]}, 0.5),
        ({"buffers": [1, 1, 7]}, 0.25),
        ({"gradients": [1, 1, 12], "examples": [2, 2, 1]}, 0.5),
        ({"gradients": [1, 1, 6], "examples": [1, 1, 9]}, 0.5),
        ({"moves": [1, 1, 18], "steps": [2, 2, 6]}, 0.5),
    ],
    ids=str,
)
def test_each_size_counts(odd, trust):
    run, trusts = one_round(scripted(**{"moves": [1, 1, 1]} | odd))
    assert trusts == pytest.approx([1, 1, trust])
    assert run.final["mean"] == pytest.approx((2 + 7 / 4) / 2.25 if "buffers" in odd else 0)


def test_the_sites_metrics_count_with_their_trust():
    def reporting(message, context, call_next):
        reply = call_next(message, context)
        if "metrics" in reply.content:
            reply.content["metrics"]["site"] = site_of(context)
        return reply

    federation = scripted([1, 1, 1, 6, -9])
    federation.app = lambda *given, app=federation.app: reporting(*given, app)
    assert one_round(federation)[0].metrics[1]["site"] == pytest.approx((1 + 2 + 1.5) / 3.5)
    total = {
        "train_metrics_aggr_fn": lambda replies, key: MetricRecord(
            {"n": sum(r["metrics"][key] for r in replies)}
        )
    }
    assert one_round(federation, **total)[0].metrics[1]["n"] == 3.5


def test_with_no_fault_problem_q_ends_at_its_optimum(caplog):
    run = limited(Quadratic().in_numpy("message"), 60)
    assert run.final["x"] == pytest.approx(47 / 15, abs=1e-7) and not warnings_in(caplog)


@pytest.mark.parametrize(
    "options",
    [
        {"api": "numpy-client"},
        {"fraction": 0.25},
        {"quorum": 0.5},
        {"bits": 4},
        {"server_momentum": "auto", "average": True},
    ],
    ids=str,
)
def test_a_site_in_other_units_is_left_out(options):
    app = OtherUnits().in_numpy(options.get("api", "message")).app
    connect = Federation(app, 4, seconds={2: 2})
    run = limited(connect, 120 if "fraction" in options else 45, **options)
    assert run.final["x"] == pytest.approx(OTHERS, abs=1e-3)
    assert run.strategy.members["0"].trust == 0 and run.strategy.check_control() < 1e-12


def test_without_controls_it_is_fedavg_of_the_others():
    run = limited(OtherUnits().in_numpy("message"), 30, controls=False)
    pulls = [1 - (1 - 0.02 * h) ** 10 for h in (2, 4, 8)]
    assert run.final["x"] == pytest.approx(np.average([1, 2, 5], weights=pulls))


def test_a_broken_first_control_stays_out_of_the_warm_start():
    run = limited(OtherUnits().federation("message"), 1)
    h, a = np.array([2, 4, 8]), np.array([1, 2, 5])
    moves = np.mean(h * a) * (1 - (1 - 0.02 * h) ** 10) / h  # each follows c, the others' mean
    assert run.final["x"] == pytest.approx(np.mean(moves))


def test_a_mended_site_earns_its_way_back(caplog):
    problem = OtherUnits()
    mend = after({10: lambda _: problem.centres.__setitem__(0, -3)})
    run = limited(problem.in_numpy("message"), 70, mend)
    assert run.final["x"] == pytest.approx(47 / 15, abs=1e-8)
    (warning,) = warnings_in(caplog)
    assert "Site '0' is left out" in warning and caplog.text.count("Site '0' is back") == 1


def test_a_resume_is_equal_bit_for_bit(tmp_path):
    def final(rounds, folder):
        problem = Quadratic(curvatures=(1, 2, 4, 8, 3, 5), centres=(-40, 1, 2, 5, 3, 0), sites=6)
        problem.examples = [1] * 6
        run = limited(problem.in_numpy("message"), rounds, fraction=0.5, state_dir=folder)
        trust = {site: member.trust for site, member in run.strategy.members.items()}
        return run.final, run.strategy.control, trust

    final(6, tmp_path)
    assert_equal(final(14, tmp_path), whole := final(14, None))
    assert whole[2]["0"] < 1


def test_with_no_limit_a_broken_site_is_named_once_and_shown(caplog, tmp_path, capsys):
    run = limited(OtherUnits().in_numpy("message"), 4, outlier_limit=None, state_dir=tmp_path / "a")
    ends = np.abs(
        [
            a * (1 - (1 - 0.02 * h) ** 10)
            for h, a in zip((1, 2, 4, 8), OtherUnits().centres, strict=True)
        ]
    )
    ratio = ends[0] / np.median(ends)  # a first control is y − x over Kη, and so has the same
    (warning,) = warnings_in(caplog)
    assert f"Site '0' looks broken: its reply is {ratio:.1f} times" in warning
    assert "outlier_limit" in warning and not run.total("outliers")
    first = json.loads((tmp_path / "a" / "history.jsonl").read_text().splitlines()[0])
    assert first["sites"]["0"]["scaffold/ratio"] == pytest.approx(ratio, rel=0.01)
    assert main(["report", str(tmp_path / "a"), "--output", str(tmp_path / "figure.png")]) == 0
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    header = next(index for index, row in enumerate(rows) if row[-2:] == ["top", "ratio"])
    assert float(rows[header + 1][-1]) >= round(ratio)


@pytest.mark.parametrize("options", [{"fraction": 0.25}, {"quorum": 0.25}], ids=str)
def test_the_first_round_has_enough_replies_to_weigh(options, caplog):
    federation = Federation(OtherUnits().in_numpy("message").app, 4, seconds=[1, 2, 3, 4])
    run = limited(federation, 3, **options)
    assert run.metrics[1]["scaffold/accepted"] == 3 and "could not weigh" not in caplog.text
    assert all(abs(each["x"]) < 5 for each in run.models.values())


def test_a_late_reply_is_held_to_the_sizes_of_its_own_round():
    def fit(site, number, arrays):
        correct_gradients([np.ones(1)])
        return {"x": arrays[0] + 0.4**number}, 1

    federation = Federation(fedavg_app(fit, mods=[ScaffoldMod()]), 6, seconds={0: 5})
    run = limited(federation, 6, quorum=0.8)
    assert run.total("late") and not run.total("outliers")


def test_two_sites_cannot_be_weighed_and_it_says_so(caplog):
    assert one_round(scripted([1, 99]))[1] == [1, 1]
    assert "It takes 3 sites" in warnings_in(caplog)[0]


@pytest.mark.parametrize("limit", [1, 0.5, True, "5", float("nan"), float("inf")])
def test_a_limit_is_a_number_above_one(limit):
    with pytest.raises(ValueError, match="outlier_limit"):
        Scaffold(outlier_limit=limit)


def test_secure_aggregation_refuses_it():
    with pytest.raises(ValueError, match="drop outlier_limit or secure_aggregation"):
        Scaffold(outlier_limit=5, secure_aggregation=True)


class Median(Scaffold):
    def aggregate_train(self, server_round, replies):
        median = np.median([each.content["arrays"]["x"].numpy() for each in replies], 0)
        return ArrayRecord({"x": Array(median)}), super().aggregate_train(server_round, replies)[1]


@pytest.mark.parametrize(
    "options", [{"server_momentum": "auto"}, {"server_momentum": 0.7, "average": True}], ids=str
)
def test_the_server_forgets_a_step_that_a_subclass_throws_away(options, caplog):
    federation, x = OtherUnits().in_numpy("message"), 0.0
    run = limited(federation, 5, kind=Median, controls=False, outlier_limit=None, **options)
    for _ in range(5):
        sites = zip((1, 2, 4, 8), OtherUnits().centres, strict=True)
        x = np.median([a + (x - a) * (1 - 0.02 * h) ** 10 for h, a in sites])
    assert run.final["x"] == pytest.approx(x) and caplog.text.count("took back most") == 1


def test_a_reply_that_a_subclass_leaves_out_is_not_blamed_on_the_node(caplog):
    class Choosy(Scaffold):
        def aggregate_train(self, server_round, replies):
            kept = [each for each in replies if each.content["arrays"]["x"].numpy() > 0]
            return super().aggregate_train(server_round, kept)

    train("message", Quadratic().in_numpy("message"), START, 1, kind=Choosy)
    (warning,) = warnings_in(caplog)
    assert "The subclass left out the reply of site '0'" in warning and "retire()" in warning


@pytest.mark.parametrize(
    ("parent", "words"),
    [("FedMedian", "outlier_limit"), ("Krum", "outlier_limit"), ("FedProx", "proximal term")],
)
def test_a_refused_parent_is_told_what_takes_its_place(parent, words):
    with pytest.raises(TypeError, match=words):
        type("Both", (Scaffold, getattr(strategies, parent)), {})()


@pytest.mark.parametrize(
    ("examples", "guard", "factor"),
    [([1, 1, 1], "auto", 0.25**0.5), ([4, 4, 1], "auto", 1), ([1, 1, 1], True, 1)],
    ids=["fewer steps", "equal epochs", "a guard that was asked for"],
)
def test_on_a_network_a_site_with_fewer_steps_weighs_less_in_c(examples, guard, factor):
    """Gradients halve in round 2, so the guard keeps half of each correction."""

    def fit(site, number, arrays):
        for _ in range([4, 4, 1][site]):
            correct_gradients([np.full((1, 1), (site + 1) / number)] * 2)
        return {"a": arrays[0] + site, "b": arrays[1] + site}, examples[site]

    start = {"a": np.zeros((1, 1)), "b": np.ones((1, 1))}
    run = train(
        "message",
        Federation(fedavg_app(fit, mods=[ScaffoldMod()]), 3),
        start,
        2,
        guard=guard,
        server_optimizer="sgd",
    )
    weights = np.multiply(examples, [1, 1, factor])
    assert run.strategy.control["a"] == pytest.approx(np.average([0.5, 1, 1.5], weights=weights))
    assert run.final["a"] == pytest.approx(2 * np.average([0, 1, 2], weights=examples))
    assert run.strategy.check_control() < 1e-15


def test_a_site_that_often_counts_in_part_is_named_once(caplog):
    start = START | {"mean": np.zeros(1)}
    train("message", scripted([1, 1, 6]), start, 7, outlier_limit=4)
    (warning,) = warnings_in(caplog)
    assert "Site '2' counts in part: its reply is 6.0 times" in warning


def around_two(sites, scale, **options):
    """Sites with centres from 1 to 3, each times `scale(site, round)`."""
    centres = 2 + np.linspace(-1, 1, sites)[np.random.default_rng(0).permutation(sites)]

    def fit(site, number, arrays):
        (x,) = arrays
        for _ in range(5):
            x = x - 0.04 * correct_gradients([2 * (x - centres[site] * scale(site, number))])[0]
        return {"x": x}, 1

    return centres, Federation(fedavg_app(fit, mods=[ScaffoldMod()]), sites, **options)


def test_broken_sites_that_meet_in_a_cohort_do_not_outvote_the_members():
    centres, federation = around_two(20, lambda site, _: 1000 if site < 3 else 1)
    run = limited(federation, 30, fraction=0.25, seed=1)
    assert set(federation.trained(12)) >= {0, 1, 2}
    assert run.final["x"] == pytest.approx(centres[3:].mean(), abs=0.02)


def test_broken_sites_that_answer_first_do_not_say_what_is_usual():
    seconds = [1, 1, 1.1] + [1.2] * 7
    centres, federation = around_two(10, lambda site, _: 1000 if site < 2 else 1, seconds=seconds)
    run = limited(federation, 50, quorum=0.3)
    assert run.final["x"] == pytest.approx(centres[2:].mean(), abs=1e-3)


@pytest.mark.parametrize("bad_round", [1, 4])
def test_one_bad_round_at_all_sites_does_not_switch_the_limit_off(bad_round):
    def scale(site, number):
        return 1000 if number == bad_round else 100 if site == 0 and number > 30 else 1

    centres, federation = around_two(5, scale)
    run = limited(federation, 50)
    assert run.final["x"] == pytest.approx(centres[1:].mean(), abs=1e-2)


def test_sampled_sites_that_all_change_for_good_become_the_usual():
    centres, federation = around_two(8, lambda _, number: 1000 if number > 8 else 1)
    run = limited(federation, 70, fraction=0.25)
    assert run.final["x"] == pytest.approx(1000 * centres.mean(), rel=0.01)


@pytest.mark.parametrize(("change", "trust"), [(1e6, 0), (1e-4, 1)])
def test_a_site_that_alone_changes_an_array_is_an_outlier_unless_that_is_tiny(change, trust):
    start = START | {"mean": np.ones(1)}
    run = train("message", scripted([1] * 4, buffers=[change, 0, 0, 0]), start, 2, outlier_limit=5)
    assert run.strategy.members["0"].trust == trust
    assert run.final["mean"] == pytest.approx(1 + trust * change / 2)


def test_a_site_that_is_left_out_stays_so_while_too_few_can_judge_it():
    federation = OtherUnits().in_numpy("message")
    run = limited(federation, 18, after({4: lambda _: list(map(federation.disconnect, (2, 3)))}))
    assert run.strategy.members["2"].dormant and run.strategy.members["0"].trust == 0
    assert all(abs(each["x"]) < 9 for each in run.models.values())


def test_a_sound_newcomer_is_compared_with_the_first_rounds(caplog):
    problem = Quadratic(curvatures=[2] * 6, centres=(-1, 0, 1, 2, 3, 3.5), examples=[1] * 6)
    federation = problem.in_numpy("message", sites=5)
    run = limited(federation, 24, after({20: lambda _: federation.connect(5)}))
    assert not run.total("outliers") and not warnings_in(caplog)
