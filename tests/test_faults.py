"""Sites that fail, restart, join and leave."""

import re

import numpy as np
import pytest
import torch
from flwr.app import ArrayRecord

from flwr_scaffold import ScaffoldError, read_site_state

from .federation import Deployed, after, header, train
from .problems import Point, Quadratic, Regression, Slope, flat


def test_a_lost_reply_equals_not_being_selected(api, caplog):
    problem = Regression(shuffle=True)
    lossy, sparing = problem.federation(api), problem.federation(api)
    lossy.lose(lambda *event: event == (2, 2))
    context = sparing.context(2)
    absence = {
        1: lambda _: sparing.disconnect(2),
        2: lambda _: sparing.reconnect(context),
    }
    lost = train(api, lossy, problem.initial(), 4)
    spared = train(api, sparing, problem.initial(), 4, after(absence))
    assert sparing.trained(2) == [0, 1, 3, 4, 5]
    assert np.array_equal(flat(lost.final), flat(spared.final))
    assert [lost.total("missed"), lost.total("repaired"), spared.total("repaired")] == [1, 1, 0]
    assert "No usable reply from site '2'" in caplog.text and "(1 repaired)" in caplog.text


def test_a_restart_under_a_new_node_id_changes_nothing(api):
    problem = Regression()
    federation = problem.federation(api)
    restart = {2: lambda _: federation.restart(1)}
    run = train(api, federation, problem.initial(), 4, after(restart))
    undisturbed = train(api, problem.federation(api), problem.initial(), 4)
    assert np.array_equal(flat(run.final), flat(undisturbed.final))


def test_a_site_that_keeps_losing_its_state_trains_uncorrected_only_once(caplog):
    problem = Quadratic()
    federation = problem.in_numpy("message")
    run = train(
        "message", federation, problem.initial(), 50, lambda *_: federation.context(3).state.clear()
    )
    assert caplog.text.count("trained uncorrected") == 1 and run.total("repaired") == 49
    assert run.final["x"] == pytest.approx(47 / 15, abs=1e-9)


def test_a_broken_node_blocks_nobody_is_asked_less_and_less_and_joins_when_mended(api):
    problem = Quadratic()
    federation = problem.in_numpy(api)

    def respond(site, message, context):
        broken = site == 3 and header(message)["round"] < 10
        return None if broken else federation.handle(message, context)

    federation.respond = respond
    run = train(api, federation, problem.initial(), 60)
    assert federation.asked(3, "enrol") == [1, 2, 4, 8, 16]
    assert run.final["x"] == pytest.approx(47 / 15, abs=1e-9)


def test_a_round_in_which_no_site_is_present_passes(api):
    problem = Quadratic()
    federation = problem.federation(api)

    def restart_all(_):
        federation.respond = lambda *_: None
        for site in range(4):
            federation.restart(site)

    events = {2: restart_all, 3: lambda _: delattr(federation, "respond")}
    run = train(api, federation, problem.initial(), 12, after(events))
    assert run.models[3] == run.models[2] != run.final


def test_a_retired_site_leaves_c_for_good(api, tmp_path):
    def retire(run):
        run.strategy.retire(2)
        assert run.strategy.control["x"] == pytest.approx([1.5, -3], abs=1e-15)

    problem = Slope()
    train(
        api, problem.federation(api), problem.initial(), 2, after({2: retire}), state_dir=tmp_path
    )
    federation = problem.federation(api)
    resumed = train(api, federation, problem.initial(), 4, state_dir=tmp_path)
    assert list(resumed.strategy.members) == ["0", "1"]
    assert [each["task"] for site, _, each in federation.sent if site == 2] == ["enrol"]
    with pytest.raises(ValueError, match="'nobody': it is not one of"):
        resumed.strategy.retire("nobody")


@pytest.mark.parametrize("cure", ["mended", "retired"])
def test_a_huge_control_leaves_no_rounding_behind_in_c(api, cure):
    factors = {0: 1, 1: 1, 2: 1e18}

    class Spiked(Slope):
        gradient = staticmethod(lambda site: factors[site] * Slope.gradient(site))

    def heal(run):
        return run.strategy.retire(2) if cure == "retired" else factors.update({2: 1})

    problem = Spiked(steps=1, batch_size=1)
    run = train(api, problem.federation(api), problem.initial(), 3, after({1: heal}))
    expected = [1.5, -3] if cure == "retired" else [2, -4]
    assert run.strategy.control["x"] == pytest.approx(expected, abs=1e-12)


@pytest.mark.parametrize("wiped", [False, True])
def test_a_control_damaged_on_the_server_stops_the_run(api, tmp_path, wiped):
    problem = Quadratic()
    federation = problem.federation(api)

    def damage(_):
        for path in tmp_path.glob("controls/*"):
            data = bytearray(path.read_bytes())
            data[-2] ^= 1
            path.write_bytes(data)
        for site in range(4) if wiped else []:
            federation.restart(site, same_node_id=True)

    with pytest.raises(ScaffoldError, match=r"damaged.*Run again"):
        train(api, federation, problem.initial(), 4, after({2: damage}), state_dir=tmp_path)


def test_a_silent_site_is_retired_and_may_come_back():
    problem, sizes = Quadratic(), []
    federation = problem.in_numpy("message")
    events = {2: lambda _: federation.disconnect(3), 70: lambda _: federation.connect(3)}

    def after_round(run, number):
        after(events)(run, number)
        sizes.append(len(run.strategy.members) if number else 0)

    run = train("message", federation, problem.initial(), 71, after_round, retire_after=3)
    assert sizes[4:6] == [4, 3] and sizes[-1] == 4
    assert run.models[70]["x"] == pytest.approx(problem.optimum([0, 1, 2]), abs=1e-9)


def test_a_site_that_is_merely_not_sampled_is_not_silent(api):
    problem = Slope(sites=6, steps=1)
    run = train(api, problem.federation(api), problem.initial(), 3, fraction=0.2, retire_after=1)
    assert run.total("accepted") == 3 and len(run.strategy.members) == 6


def test_two_live_nodes_that_claim_one_site_are_refused(api, caplog):
    problem = Quadratic()
    federation = problem.federation(api, sites=[0, 1, 2, 2])
    run = train(api, federation, problem.initial(), 2, after({1: lambda _: federation.connect(0)}))
    assert list(run.strategy.members) == ["0", "1"]
    assert federation.trained(2) == [0, 1]  # the first node keeps site 0
    assert re.search(r"site '0': Another live node claims this site. Nodes \d+, \d+", caplog.text)


@pytest.mark.parametrize("bound", [True, False])
def test_a_bound_site_is_served_to_its_own_node_only(api, tmp_path, bound):
    problem, options = Quadratic(), {"bind_nodes": bound, "state_dir": tmp_path}
    federation = problem.federation(api)
    train(api, federation, problem.initial(), 1, **options)
    federation.restart(2, same_node_id=True)
    federation.restart(3)
    train(api, federation, problem.initial(), 2, **options)
    assert federation.trained(2) == ([0, 1, 2] if bound else [0, 1, 2, 3])


@pytest.mark.parametrize("resumed", [False, True])
def test_a_node_that_claims_an_absent_sites_id_gets_neither_its_control_nor_its_version(
    api, resumed, tmp_path, caplog
):
    problem = Quadratic()
    federation = problem.in_numpy(api)
    grid, options = Deployed(federation), {"state_dir": tmp_path, "timeout": 9}

    def claim(_):
        federation.restart(3)
        federation.lose(lambda site, number: (site, number) in [(3, 3), (3, 4)])

    if resumed:  # the claimant is the site's last node, and still has no right
        train(api, grid, problem.initial(), 3, after({2: claim}), **options)
    run = train(api, grid, problem.initial(), 6, None if resumed else after({2: claim}), **options)
    sent = [each for site, _, each in federation.sent if site == 3 and each["task"] == "train"]
    assert [bool(each["version"]) for each in sent] == [False, True, False, False, False, True]
    assert not any(each["names"]["control"] for each in sent)
    assert "A new node speaks for site '3'" in caplog.text and run.strategy.check_control() < 1e-15


@pytest.mark.parametrize("loses_a_reply", [False, True])
def test_a_new_node_that_shows_the_sites_control_carries_on_as_it(api, loses_a_reply, tmp_path):
    def final(restart):
        federation = Quadratic().in_numpy(api, state_dir=tmp_path)
        federation.lose(lambda *event: loses_a_reply and event == (3, 2))
        events = after({2: lambda _: restart and federation.restart(3)})
        return train(api, Deployed(federation), Quadratic().initial(), 4, events).final

    assert final(restart=True) == final(restart=False)


def test_a_site_id_is_only_text(api, tmp_path):
    ids = ["../../escape", "/etc/x", "a/b", "A/B", "..", "Zürich \n\0", "x" * 5000]
    problem, inner = Quadratic(), tmp_path / "deep" / "down"
    federation = problem.federation(api, sites=ids, state_dir=inner / "sites")
    run = train(api, federation, problem.initial(), 2, state_dir=inner / "server")
    assert sorted(run.strategy.members) == sorted(ids) and run.total("repaired") == 0
    assert len(list(inner.glob("sites/run-*/site-*/state.safetensors"))) == len(ids)
    assert all(inner in path.parents for path in tmp_path.rglob("*") if path.is_file())


def test_runs_that_share_a_site_folder_leave_each_other_alone(api, tmp_path):
    problem, other = Quadratic(), Quadratic(centres=(9, 9, 9, 9))
    federation = problem.federation(api, state_dir=tmp_path)

    def meanwhile(_):
        elsewhere = other.federation(api, state_dir=tmp_path)
        assert read_site_state(elsewhere.context(0), tmp_path) is None
        train(api, elsewhere, other.initial(), 2)

    assert (
        train(api, federation, problem.initial(), 3, after({1: meanwhile})).total("repaired") == 0
    )


def test_context_state_is_not_trusted_with_too_much(caplog):
    class Large(Slope):
        def model(self):
            return Point(5_700_000, torch.float32)

        @staticmethod
        def loss(outputs, _):
            return (outputs[1] * outputs[0].mean()).sum()

    problem = Large(sites=2, steps=1)
    federation = problem.federation("message")
    federation.context(1).state["the user's"] = ArrayRecord([np.zeros(5_700_000)])
    train("message", federation, problem.initial(), 2)
    state = read_site_state(federation.context(0))
    assert state.round == 2 and not state.mean_anchor
    assert list(federation.context(1).state) == ["the user's", "flwr-scaffold.stamp"]
    assert "Give the site a state_dir" in caplog.text and "uncorrected" not in caplog.text


def test_a_site_that_cannot_write_still_trains_corrected(api, tmp_path):
    (tmp_path / "file").touch()
    problem = Regression()
    run = train(api, problem.federation(api, state_dir=tmp_path / "file"), problem.initial(), 3)
    undisturbed = train(api, problem.federation(api), problem.initial(), 3)
    assert np.array_equal(flat(run.final), flat(undisturbed.final))


def test_a_federation_of_one_duplicated_id_fails(api):
    problem = Quadratic()
    with pytest.raises(ScaffoldError, match="each need their own site-id"):
        train(api, problem.federation(api, sites=["same"] * 3), problem.initial(), 1)


def test_a_first_round_that_is_offered_again_counts_each_site_once():
    federation, tries = Quadratic().in_numpy("message"), []
    federation.lose(lambda site, _: tries.append(site) or len(tries) <= 4 or site == 0)
    metrics = train("message", federation, Quadratic().initial(), 1).metrics[1]
    assert (metrics["scaffold/accepted"], metrics["scaffold/missed"]) == (3, 1)


def test_a_site_sweeps_what_a_kill_left_in_its_folder(tmp_path):
    def litter(_):
        for folder in tmp_path.glob("run-*/site-*"):
            (folder / ".tmpMcI43u").touch(), (folder / f"{'a' * 32}.partial").touch()

    train(
        "message",
        Quadratic().in_numpy("message", state_dir=tmp_path),
        Quadratic().initial(),
        2,
        after({1: litter}),
    )
    assert {each.stem for each in tmp_path.glob("*/*/*")} == {"state", "series"}
