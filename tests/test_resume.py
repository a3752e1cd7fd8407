"""Checkpoints: exact when they are this run's, refused when they are not, and never torn."""

import errno
import itertools
import json
import os
import shutil
from pathlib import Path

import pytest
import safetensors
import safetensors.numpy
from numpy.testing import assert_equal
from torch import nn

from flwr_scaffold import ScaffoldError

from .federation import Training, after, train
from .problems import Network, Quadratic, Regression


@pytest.mark.parametrize(
    ("site_state", "sgd", "options"),
    [
        ("kept", {}, {"guard": False}),
        ("deleted", {"momentum": 0.5}, {}),
        ("ahead", {}, {"server_momentum": 0.7}),
        ("deleted", {}, {"server_momentum": 0.7, "average": True, "bits": 4}),
        ("kept", {"momentum": 0.5}, {"server_optimizer": "adam", "bits": 8}),
    ],
    ids=str,
)
def test_five_rounds_and_five_more_are_ten_bit_for_bit(api, tmp_path, site_state, sgd, options):
    problem, options = Network(sgd=sgd, steps=3), {"fraction": 0.5, "seed": 3, **options}
    whole = train(api, problem.federation(api), problem.initial(), 10, **options)

    federation = problem.federation(api)
    first = train(api, federation, problem.initial(), 5, state_dir=tmp_path / "a", **options)
    if site_state == "deleted":
        federation = problem.federation(api)
    elif site_state == "ahead":
        shutil.copytree(tmp_path / "a", tmp_path / "b")
        train(api, federation, problem.initial(), 8, state_dir=tmp_path / "b", **options)
    second = train(api, federation, problem.initial(), 10, state_dir=tmp_path / "a", **options)

    assert list(second.models) == [5, 6, 7, 8, 9, 10]
    assert_equal(first.models | second.models, whole.models)
    assert_equal(second.strategy.control, whole.strategy.control)
    lines = (tmp_path / "a" / "history.jsonl").read_text().splitlines()
    assert [json.loads(line)["round"] for line in lines] == list(range(1, 11))


def test_an_unseeded_run_resumes_with_the_cohorts_it_would_have_had(api, tmp_path):
    problem, finals = Regression(steps=1), []
    train(
        api, problem.federation(api), problem.initial(), 1, fraction=0.5, state_dir=tmp_path / "a"
    )
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    for name in "ab":
        options = {"fraction": 0.5, "state_dir": tmp_path / name}
        finals.append(train(api, problem.federation(api), problem.initial(), 6, **options).final)
    assert_equal(*finals)


def test_a_round_writes_only_what_changed(api, tmp_path):
    problem, seen = Network(), []

    def look(*_):
        seen.append({(p.name, p.stat().st_mtime_ns) for p in tmp_path.rglob("*.safetensors")})

    train(
        api, problem.federation(api), problem.initial(), 2, look, fraction=0.34, state_dir=tmp_path
    )
    assert len(seen[1]) == len(seen[2]) == 6 + 3  # the controls, checkpoint, frozen arrays, run id
    assert len(seen[2] - seen[1]) == 2 + 1


@pytest.fixture
def folder(api, tmp_path):
    train(api, Regression().federation(api), Regression().initial(), 2, state_dir=tmp_path, seed=1)
    return tmp_path


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*.*")}


def refused(api, folder, words, problem=None, **options):
    problem, before = problem or Regression(), contents(folder)
    with pytest.raises(ScaffoldError, match=words) as error:
        options = {"state_dir": folder, "seed": 1, **options}
        train(api, problem.federation(api), problem.initial(), 3, **options)
    assert str(folder) in str(error.value) and contents(folder) == before


@pytest.mark.parametrize("change", [{"weighting": "uniform"}, {"controls": False}], ids=str)
def test_a_setting_that_gives_the_state_its_meaning_cannot_change(api, folder, change):
    refused(api, folder, f"from a run with {next(iter(change))}", **change)


def test_other_settings_may_change_with_a_line_in_the_log(api, folder, caplog):
    problem, changes = Regression(), {"guard": True, "server_momentum": 0.5, "fraction": 0.5}
    run = train(api, problem.federation(api), problem.initial(), 3, state_dir=folder, **changes)
    assert run.total("accepted") == 3 and "scaffold/correction-kept" in run.metrics[3]
    assert all(f"goes on with {name}={value}" in caplog.text for name, value in changes.items())


def test_another_model_is_refused(api, folder):
    class Wider(Regression):
        def model(self):
            return nn.Linear(4, 1).double()

    refused(api, folder, r"another model: it has 'weight' as float64\[1, 3\]", Wider())
    refused(api, folder, "another model: it has 2 arrays", Quadratic())


def test_another_frozen_base_is_refused(api, tmp_path):
    class Rebased(Network):
        def model(self):
            model = super().model()
            model[0].bias += 1
            return model

    train(api, Network().federation(api), Network().initial(), 1, state_dir=tmp_path, seed=1)
    refused(api, tmp_path, "its frozen '0.bias' has other values", Rebased())


def test_binding_can_be_turned_on_later_but_never_off(api, folder):
    problem, options = Regression(), {"state_dir": folder, "seed": 1, "bind_nodes": True}
    with pytest.raises(ScaffoldError, match="The site is bound to node"):
        train(api, problem.federation(api), problem.initial(), 3, **options)
    federation, options["state_dir"] = problem.federation(api), folder / "bound"
    train(api, federation, problem.initial(), 1, **options | {"bind_nodes": False})
    train(api, federation, problem.initial(), 2, **options)
    refused(api, folder / "bound", "from a run with bind_nodes=True")


def test_a_run_whose_controls_have_shrunk_to_nothing_resumes(tmp_path):
    problem = Quadratic(centres=(2, 2, 2, 2), examples=[3, 5, 7, 11])
    train("message", problem.in_numpy("message"), problem.initial(), 25, state_dir=tmp_path)
    run = train("message", problem.in_numpy("message"), problem.initial(), 26, state_dir=tmp_path)
    assert run.final["x"] == pytest.approx(2)


def test_a_resume_that_nobody_answers_fails_and_spends_no_round(api, folder):
    problem = Regression()
    federation = problem.federation(api)
    federation.lose(lambda *_: True)
    with pytest.raises(ScaffoldError, match="No site gave a usable reply"):
        train(api, federation, problem.initial(), 9, state_dir=folder, seed=1)
    assert (
        min(
            train(
                api, problem.federation(api), problem.initial(), 3, state_dir=folder, seed=1
            ).models
        )
        == 2
    )


def test_a_newer_format_is_refused(api, folder):
    safetensors.numpy.save_file({}, folder / "checkpoint.safetensors", {"format": "99"})
    refused(api, folder, "has format '99'.*Upgrade")


def test_a_damaged_checkpoint_is_refused(api, folder):
    path = folder / "checkpoint.safetensors"
    path.write_bytes(path.read_bytes()[:-1] + b"!")
    refused(api, folder, "damaged")


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(b"!")])
def test_a_damaged_control_is_dropped_and_its_site_gives_a_new_one(api, folder, damage, caplog):
    damage(next(folder.glob("controls/*")))
    problem = Regression()
    run = train(api, problem.federation(api), problem.initial(), 3, state_dir=folder)
    assert run.total("accepted") == 6 and run.strategy.check_control() < 1e-15
    assert caplog.text.count("is damaged, and was dropped") == 1


def test_a_folder_that_lost_its_checkpoint_is_not_started_over(api, folder):
    (folder / "checkpoint.safetensors").unlink()
    refused(api, folder, "history but not its checkpoint")


def test_a_folder_in_use_is_refused(api, folder):
    problem, tried = Regression(), []
    events = {3: lambda _: tried.append(refused(api, folder, "in use by a live run"))}
    train(
        api, problem.federation(api), problem.initial(), 4, after(events), state_dir=folder, seed=1
    )
    assert tried


def test_fewer_rounds_than_are_done_is_refused(tmp_path):
    problem = Regression()
    train(
        "message", problem.federation("message"), problem.initial(), 4, state_dir=tmp_path, seed=1
    )
    refused("message", tmp_path, "already holds 4 rounds")


def test_a_site_can_be_retired_before_a_resume(api, folder):
    problem = Regression()
    run = Training(api, problem.initial(), {"state_dir": folder, "seed": 1})
    run.strategy.retire("4")
    assert list(run.run(problem.federation(api), 3).strategy.members) == list("01235")


class Killed(BaseException):
    pass


@pytest.mark.parametrize("disaster", ["kill", "full disk"])
def test_a_stop_at_any_write_leaves_the_last_checkpoint(tmp_path, monkeypatch, disaster):
    problem = Network(sites=2, steps=1)

    def go(folder):
        federation = problem.federation("message")
        return train("message", federation, problem.initial(), 2, state_dir=folder, seed=0).final

    expected = go(tmp_path / "undisturbed")
    for moment in itertools.count():
        folder, calls = tmp_path / str(moment), itertools.count()

        def failing(function, folder=folder, moment=moment, calls=calls):
            def call(*arguments, **keywords):
                result = function(*arguments, **keywords)
                # The garbage collector deletes other runs' temporary folders at any time.
                foreign = function.__name__ == "unlink" and folder not in Path(arguments[0]).parents
                if foreign or next(calls) != moment:
                    return result
                if function.__name__ == "save_file":
                    os.truncate(arguments[1], 20)
                raise Killed if disaster == "kill" else OSError(errno.ENOSPC, "No space left")

            return call

        with monkeypatch.context() as patch:
            steps = [(safetensors.numpy, "save_file"), (os, "fsync"), (os, "replace")]
            for module, name in steps + [(os, "unlink")] * (disaster == "kill"):
                patch.setattr(module, name, failing(getattr(module, name)))
            try:
                go(folder)
                break
            except (Killed, ScaffoldError) as error:
                assert disaster == "kill" or "free space" in str(error)
        with (folder / "history.jsonl").open("a") as history:
            history.write('{"format": 1, "rou')
        for each in folder, *folder.glob("controls"):
            (each / ".tmpMcI43u").touch()  # safetensors writes under such a name first
        assert_equal(go(folder), expected)
        assert len(list(folder.rglob("*.*"))) == 2 + 4  # nothing is left over
    assert moment > 20
