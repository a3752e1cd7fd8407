"""What a site's own handlers keep in Context.state outlasts a restart and a resume."""

import copy
from shutil import copytree, rmtree

import numpy as np
import pytest
import torch
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from numpy.testing import assert_equal

from flwr_scaffold import ScaffoldClient, ScaffoldError
from flwr_scaffold.clientapp import ScaffoldMod, correct_drift

from .fedavg import fedavg_app
from .federation import Federation, after, header, site_of, train, warnings_in
from .problems import Quadratic
from .sites import descend, loss

Q = Quadratic()
FORMS = ["mod", "legacy mod", "secure", "correct_drift", "ScaffoldClient"]


class Counting:
    """Sites that read a count before they train, and write it afterwards, as an accountant does."""

    def __init__(self, form, folder):
        self.form, self.folder, self.counts = form, folder, {}
        self.api = "numpy-client" if form in ("legacy mod", "ScaffoldClient") else "message"

    def federation(self):
        blocks = {"correct_drift": self.with_block, "ScaffoldClient": ClientApp(self.client_fn)}
        mod = ScaffoldMod(state_dir=self.folder, secure_aggregation=self.form == "secure")
        modded = fedavg_app(Q.fit_by_hand, self.api, [mod, self.around])
        return Federation(blocks.get(self.form, modded), 4)

    def run(self, rounds, federation=None, after_round=None, **options):
        options |= {"secure_aggregation": True} if self.form == "secure" else {}
        federation = federation or self.federation()
        return train(self.api, federation, Q.initial(), rounds, after_round, **options)

    def read(self, context):
        return context.state.setdefault("own", ConfigRecord({"rounds": 0}))["rounds"]

    def write(self, context, count):
        context.state["own"] = ConfigRecord({"rounds": count})
        self.counts[site_of(context)] = count

    def around(self, message, context, call_next):
        self.write(context, self.read(context) + 1)
        return call_next(message, context)

    def with_block(self, message, context):
        count, model = self.read(context), Q.model()
        with correct_drift(
            message, context, model, sgd := Q.optimizer(model), state_dir=self.folder
        ) as local:
            Q.loop(model, sgd, Q.loader(site_of(context)))
        self.write(context, count + (not local.enrolling))
        return local.reply(1)

    def client_fn(self, context):
        count, model, sites = self.read(context), Q.model(), self

        class Client(ScaffoldClient):
            def fit(self, parameters, config):
                result = super().fit(parameters, config)
                sites.write(context, count + ('"task": "train"' in config["scaffold"]))
                return result

        given = model, Q.loader(site_of(context)), Q.loss, Q.optimizer(model)
        return Client(context, *given, state_dir=self.folder).to_client()


@pytest.mark.parametrize("form", FORMS)
def test_it_outlasts_a_resume_and_no_other_run_sees_it(form, tmp_path, caplog):
    sites = Counting(form, tmp_path / "sites")
    sites.run(3, state_dir=tmp_path / "first")
    sites.run(2, state_dir=tmp_path / "second")
    assert set(sites.counts.values()) == {2}
    assert sites.run(4, state_dir=tmp_path / "first").total("accepted") == 4
    assert set(sites.counts.values()) == {4} and not warnings_in(caplog)


@pytest.mark.parametrize("same_node_id", [False, True])
@pytest.mark.parametrize("form", FORMS)
def test_it_outlasts_a_restart(form, same_node_id, tmp_path, caplog):
    federation = (sites := Counting(form, tmp_path)).federation()
    restart = after({2: lambda _: federation.restart(0, same_node_id=same_node_id)})
    done = sites.run(4, federation, restart)
    # These forms learn of the restart only after the site's own code has read the state.
    sits_out = same_node_id and form in ("correct_drift", "ScaffoldClient")
    assert sites.counts == {0: 4 - sits_out, 1: 4, 2: 4, 3: 4} and done.total("missed") == sits_out
    assert ("sits this message out" in caplog.text) == sits_out


@pytest.mark.parametrize("has_folders", [False, True])
@pytest.mark.parametrize("form", FORMS)
def test_without_its_folder_its_loss_is_warned_of_once(form, has_folders, tmp_path, caplog):
    first, second = (Counting(form, tmp_path / name if has_folders else None) for name in "ab")
    first.run(3, state_dir=tmp_path / "server", fraction=0.75, seed=1)
    assert "started afresh" not in caplog.text
    second.run(6, state_dir=tmp_path / "server")
    (warning,) = [each for each in warnings_in(caplog) if "Context.state was emptied" in each]
    assert "'0'" in warning


def test_a_round_that_a_resume_repeats_counts_twice(tmp_path):
    federation = (sites := Counting("mod", tmp_path / "sites")).federation()
    killed_after(federation, lambda: sites.counts.get(3) == 3)
    with pytest.raises(KeyboardInterrupt):
        sites.run(3, federation, state_dir=tmp_path / "server")
    sites.run(3, state_dir=tmp_path / "server")
    assert set(sites.counts.values()) == {4}


def killed_after(federation, is_time):
    def respond(site, message, context):
        reply = federation.handle(message, context)
        if is_time():
            raise KeyboardInterrupt
        return reply

    federation.respond = respond
    return federation


@pytest.mark.parametrize("has_folders", [False, True])
def test_a_first_round_that_was_killed_counts_or_is_warned_of(has_folders, tmp_path, caplog):
    sites = Counting("mod", tmp_path / "sites" if has_folders else None)
    with pytest.raises(KeyboardInterrupt):
        federation = killed_after(sites.federation(), lambda: len(sites.counts) == 4)
        sites.run(2, federation, state_dir=tmp_path / "server")
    sites.run(2, state_dir=tmp_path / "server")
    assert set(sites.counts.values()) == {2 + has_folders}
    assert ["lacks that round" in each for each in warnings_in(caplog)] == [True] * (
        1 - has_folders
    )


def test_an_older_copy_does_not_replace_the_context(tmp_path):
    sites, away = Counting("mod", folder := tmp_path / "sites"), tmp_path / "away"
    volume = {3: lambda _: folder.rename(away), 5: lambda _: (rmtree(folder), away.rename(folder))}
    sites.run(7, after_round=after(volume))
    assert set(sites.counts.values()) == {7}


@pytest.mark.parametrize("form", FORMS)
def test_state_from_a_later_round_than_the_servers_counts_and_is_named(form, tmp_path, caplog):
    sites = Counting(form, tmp_path / "sites")
    sites.run(1, state_dir=tmp_path / "run")
    copytree(tmp_path / "run", tmp_path / "backup")
    sites.run(4, state_dir=tmp_path / "run")
    sites.run(3, state_dir=tmp_path / "backup")
    assert set(sites.counts.values()) == {6}
    assert sum("from a later round" in each for each in warnings_in(caplog)) == 1


def test_a_restart_after_a_copy_has_failed_is_named_at_the_server(tmp_path, caplog):
    (tmp_path / "file").touch()
    federation = (sites := Counting("mod", tmp_path / "file")).federation()
    sites.run(3, federation, after({2: lambda _: federation.restart(0)}))
    assert "The own state of site '0': Context.state was emptied" in caplog.text


@pytest.mark.parametrize("has_folder", [False, True])
def test_a_handler_that_outlasts_its_timeout_in_a_simulation(has_folder, tmp_path, caplog):
    """Its round 2 ends after its round 3, and Flower then keeps the context of round 2."""
    federation = (sites := Counting("mod", tmp_path if has_folder else None)).federation()
    late = []

    def respond(site, message, context):
        if site == 0 and header(message)["round"] == 2:
            return late.extend([message, copy.deepcopy(context)])
        reply = federation.handle(message, context)
        if site == 0 and header(message)["round"] == 3:
            federation.handle(*late)
            context.state = late[1].state
        return reply

    federation.respond = respond
    sites.run(4, federation)
    assert sites.counts[0] == (4 if has_folder else 3) and "lacks that round" in caplog.text


def test_a_state_too_large_for_flower_is_named_with_its_size(tmp_path, caplog, monkeypatch):
    for module in "testing", "_flower.site.own_state":
        monkeypatch.setattr(f"flwr_scaffold.{module}.LARGEST_CONTEXT", 1e6)

    class Hoarding(Counting):
        def write(self, context, count):
            context.state["head"] = ConfigRecord(
                {"bytes": bytes(2_000_000 * (site_of(context) == 0))}
            )

    Hoarding("correct_drift", tmp_path).run(2)
    Hoarding("mod", None).run(2)
    first, second, *_ = warnings_in(caplog)
    assert "has 2 MB" in first and "Use ScaffoldMod" in first
    assert "has 2 MB" in second and "state_dir" in second


def test_a_run_with_personal_layers_resumes_bit_for_bit(tmp_path):
    def run(rounds, name):
        app, heads = ClientApp(mods=[ScaffoldMod(state_dir=tmp_path / "sites")]), {}

        @app.train()
        def handle(message, context):
            x = message.content["arrays"].to_torch_state_dict()["x"].requires_grad_()
            kept = context.state.get("head", ArrayRecord({"head": torch.full((1,), 0.5).double()}))
            head, site = kept.to_torch_state_dict()["head"].requires_grad_(), site_of(context)
            descend(torch.optim.SGD([x, head], 0.02), lambda: loss(x + head / 2, site))
            context.state["head"], heads[site] = ArrayRecord({"head": head}), head.item()
            content = {"arrays": ArrayRecord({"x": x}), "n": MetricRecord({"num-examples": 1})}
            return Message(RecordDict(content), reply_to=message)

        done = train("message", Federation(app, 4), Q.initial(), rounds, state_dir=tmp_path / name)
        return done.final, heads

    run(3, "broken")
    assert_equal(run(6, "broken"), run(6, "whole"))


def records():
    config = {"text": "ü\n", "empty": [], "bytes": b"\x00\xff", "list": [b"", b"a"], "flag": True}
    return {
        "a/b": ConfigRecord(config),
        "metrics": MetricRecord({"large": 2**62, "tenth": 0.1, "infinite": [float("inf")]}),
        "arrays": ArrayRecord({"z": Array(np.arange(6).reshape(2, 3)), "a": Array(np.ones(()))}),
    }


def evaluated_with(folder, seen):
    """Sites whose first evaluation writes every kind of record."""
    app = fedavg_app(Q.fit_by_hand, mods=[ScaffoldMod(state_dir=folder)])

    @app.evaluate()
    def evaluate(message, context):
        seen.append({key: context.state[key] for key in records() if key in context.state})
        context.state.update(records())
        return Message(RecordDict({"n": MetricRecord({"num-examples": 1})}), reply_to=message)

    return Federation(app, 1)


def test_every_kind_of_record_comes_back_also_for_an_evaluation(tmp_path):
    federation = evaluated_with(tmp_path, seen := [])

    def restart_after_training(site, message, context):
        reply = federation.handle(message, context)
        context.state = RecordDict()
        return reply

    federation.respond = restart_after_training
    train("message", federation, Q.initial(), 2, fraction_evaluate=1.0)
    assert seen == [{}, records()] and list(seen[1]["arrays"]) == ["z", "a"]


def test_a_damaged_copy_is_named_and_not_replaced(tmp_path):
    options = {"fraction_evaluate": 1.0, "state_dir": tmp_path / "server"}
    train("message", evaluated_with(tmp_path, []), Q.initial(), 1, **options)
    (path,) = tmp_path.glob("run-*/site-*/own.safetensors")
    path.write_bytes(damaged := path.read_bytes()[:-1] + b"!")
    with pytest.raises(ScaffoldError, match=r"own\.safetensors is missing or damaged"):
        train("message", evaluated_with(tmp_path, []), Q.initial(), 2, **options)
    assert path.read_bytes() == damaged


def test_a_site_that_cannot_write_says_so_and_trains(tmp_path, caplog):
    (tmp_path / "file").touch()
    assert Counting("mod", tmp_path / "file").run(2).total("accepted") == 8
    assert "keeps no copy of its state" in caplog.text and "started afresh" not in caplog.text
