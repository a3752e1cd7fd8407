"""`flwr-scaffold report`."""

import itertools
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch

from flwr_scaffold._cli import main
from flwr_scaffold._report.figure import draw
from flwr_scaffold._report.stored import StoredRun
from flwr_scaffold._server.stored import checkpoint

from .federation import train
from .problems import Network, Quadratic, arrays_of

SITES = ["north", "$\\frac$", "\x1b[2J"]


@pytest.fixture
def folder(api, tmp_path):
    problem = Quadratic()
    federation = problem.federation(api, sites=SITES)
    federation.lose(lambda *event: event == ("north", 2))

    def evaluate(_, number):
        return 1 / (1 + number), {}

    train(api, federation, problem.initial(), 4, evaluate, state_dir=tmp_path / "$run_$")
    return tmp_path / "$run_$"


def test_the_command_lists_the_sites_checks_c_and_draws(folder, tmp_path):
    command = [Path(sys.executable).with_name("flwr-scaffold"), "report", folder, folder]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    north = next(line.split() for line in done.stdout.splitlines() if line.startswith("north"))
    assert north[-5:] == ["round", "4", "3", "1", "1"]  # heard; accepted, repaired, missed
    assert done.stdout.count("controls: holds") == 2 and "\x1b" not in done.stdout
    assert (tmp_path / "scaffold-report.png").read_bytes().startswith(b"\x89PNG")


def test_the_figure_shows_the_history(folder):
    loss, drift, lag, attendance = draw([StoredRun.read(folder)]).axes
    assert list(loss.lines[0].get_ydata()) == [1, 1 / 2, 1 / 3, 1 / 4, 1 / 5]
    assert list(drift.lines[0].get_xdata()) == list(lag.lines[0].get_xdata()) == [1, 2, 3, 4]
    accepted, repaired, missed = (list(line.get_xdata()) for line in attendance.lines)
    assert (len(accepted), repaired, missed) == (11, [3], [2])


def test_a_damaged_ledger_fails_the_check(folder, tmp_path, capsys):
    first, second, _ = folder.glob("controls/*")
    first.write_bytes(second.read_bytes())
    assert main(["report", str(folder), "--output", str(tmp_path / "figure.png")]) == 1
    assert "FAILS" in capsys.readouterr().out


def test_without_matplotlib_the_table_still_prints(folder, monkeypatch, capsys):
    monkeypatch.delitem(sys.modules, "flwr_scaffold._report.figure")
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert main(["report", str(folder)]) == 0
    printed = capsys.readouterr().out
    assert "north" in printed and "install matplotlib" in printed


@pytest.mark.parametrize(("name", "words"), [(".", "holds no SCAFFOLD"), ("x", "is not a folder")])
def test_a_wrong_folder_gets_a_plain_message(tmp_path, capsys, name, words):
    assert main(["report", str(tmp_path / name)]) == 1
    assert words in capsys.readouterr().err and not list(tmp_path.iterdir())


def test_several_runs_are_compared_by_rounds_and_bytes(tmp_path, capsys):
    problem, runs = Quadratic(), {}

    def evaluate(run, number):
        return abs(run.models[number]["x"][0] - 47 / 15), {}

    for name, controls in ("fedavg", False), ("ours", True):
        federation, options = problem.in_numpy("message"), {"state_dir": tmp_path / name}
        runs[name] = train(
            "message", federation, problem.initial(), 9, evaluate, controls=controls, **options
        )
    errors = {
        name: [abs(m["x"][0] - 47 / 15) for m in run.models.values()] for name, run in runs.items()
    }
    reached = next(k for k, error in enumerate(errors["ours"]) if error <= errors["fedavg"][-1])
    traffic = sum(
        runs["ours"].metrics[k + 1][f"scaffold/bytes-{way}"]
        for k in range(reached)
        for way in ("sent", "received")
    )
    assert (
        main(
            [
                "report",
                *(str(tmp_path / name) for name in runs),
                "--output",
                str(tmp_path / "a.png"),
            ]
        )
        == 0
    )
    (row,) = [line.split() for line in capsys.readouterr().out.splitlines() if "ours " in line]
    assert (
        row[1:] == [f"{errors['ours'][-1]:.4g}", str(reached), f"{traffic / 1e6:.2f}"]
        and reached < 9
    )


def test_a_busy_run_does_not_keep_the_report_from_ending(tmp_path, monkeypatch):
    problem, load, rounds = Quadratic(), checkpoint.load, itertools.count(2)

    def train_on():
        train(
            "message",
            problem.in_numpy("message"),
            problem.initial(),
            next(rounds),
            state_dir=tmp_path,
        )

    def load_and_be_overtaken(folder):
        loaded = load(folder)
        with monkeypatch.context() as unpatched:
            unpatched.setattr(checkpoint, "load", load)
            train_on()
        return loaded

    train_on()
    monkeypatch.setattr(checkpoint, "load", load_and_be_overtaken)
    run = StoredRun.read(tmp_path)
    assert run.sound and "the run is live" in run.verdict


def test_export_writes_the_model_that_the_run_returned(api, tmp_path, capsys):
    problem, options = Network(steps=2), {"server_momentum": 0.5, "average": True}
    run = train(api, problem.federation(api), problem.initial(), 3, state_dir=tmp_path, **options)
    assert main(["export", str(tmp_path), "--output", str(tmp_path / "model.safetensors")]) == 0
    model = problem.model()
    model.load_state_dict(safetensors.torch.load_file(tmp_path / "model.safetensors"))
    np.testing.assert_equal(arrays_of(model), run.final)
    assert (
        main(["export", str(tmp_path), "--output", str(tmp_path / "checkpoint.safetensors")]) == 1
    )
    assert "part of the run's state" in capsys.readouterr().err
