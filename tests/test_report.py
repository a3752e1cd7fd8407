"""`flwr-scaffold report`."""

import subprocess
import sys
from pathlib import Path

import pytest

from flwr_scaffold._cli import main
from flwr_scaffold._report.figure import draw
from flwr_scaffold._report.table import Run

from .federation import train
from .problems import Quadratic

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


def test_the_command_lists_the_sites_checks_l5_and_draws(folder, tmp_path):
    command = [Path(sys.executable).with_name("flwr-scaffold"), "report", folder, folder]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    north = next(line.split() for line in done.stdout.splitlines() if line.startswith("north"))
    assert north[-5:] == ["round", "4", "3", "1", "1"]  # heard; accepted, repaired, missed
    assert done.stdout.count("controls) holds") == 2 and "\x1b" not in done.stdout
    assert (tmp_path / "scaffold-report.png").read_bytes().startswith(b"\x89PNG")


def test_the_figure_shows_the_history(folder):
    loss, drift, lag, attendance = draw([Run.read(folder)]).axes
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
