"""`flwr-scaffold report`."""

import io
import itertools
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch
from flwr.app import Array, ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from flwr_scaffold._cli import main
from flwr_scaffold._report.figure import draw
from flwr_scaffold._report.metric import metrics_of
from flwr_scaffold._report.stored import StoredRun
from flwr_scaffold._server.stored import checkpoint
from flwr_scaffold.clientapp import ScaffoldMod, correct_gradients

from .fedavg import fedavg_app
from .federation import Federation, after, site_of, train
from .problems import Network, Quadratic, arrays_of, evaluating
from .released import FIXTURES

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


def figure_of(*folders):
    runs = [StoredRun.read(folder) for folder in folders]
    return draw(runs, metrics_of(runs, {}), "")


def test_the_command_lists_the_sites_checks_c_and_draws(folder, tmp_path):
    command = [Path(sys.executable).with_name("flwr-scaffold"), "report", folder, folder]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    north = [line.split() for line in done.stdout.splitlines() if line.startswith("north")][-1]
    assert north[-7:-1] == ["round", "4", "3", "0", "1", "1"]  # accepted, late, repaired, missed
    assert done.stdout.count("controls: holds") == 2 and "\x1b" not in done.stdout
    assert (tmp_path / "scaffold-report.png").read_bytes().startswith(b"\x89PNG")


def test_the_figure_shows_the_history(folder):
    loss, *_, drift, lag = figure_of(folder).subfigs[0].axes
    attendance = figure_of(folder).axes[-1]
    assert list(loss.lines[0].get_ydata()) == [1, 1 / 2, 1 / 3, 1 / 4, 1 / 5]
    assert list(drift.lines[0].get_xdata()) == list(lag.lines[0].get_xdata()) == [1, 2, 3, 4]
    accepted, _, repaired, missed, *_ = (list(line.get_xdata()) for line in attendance.lines)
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
    row = block(capsys.readouterr().out, "loss (central)")[-1]
    assert (
        row[1:4] == [f"{errors['ours'][-1]:.4g}", str(reached), f"{traffic / 1e6:.2f}"]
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
    assert run.is_sound and "the run is live" in run.check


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


def stored(folder, values, metric="rmse", **options):
    """A run whose central metric takes these values, and whose sites evaluate it."""
    federation = Federation(evaluating("message").app, 4, seconds=3)

    def evaluate(_, number):
        return (values[number], {}) if metric == "loss" else (0.0, {metric: values[number]})

    options |= {"fraction_evaluate": 1.0, "timeout": 9, "state_dir": folder}
    return train("message", federation, {"x": np.zeros(1)}, len(values) - 1, evaluate, **options)


def block(text, title):
    found = next(part for part in text.split("\n\n") if part.startswith(title))
    return [line.split() for line in found.splitlines()]


@pytest.fixture
def two_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return stored("a", [9, 5, 4], controls=False), stored("b", [9, 3, float("nan")])


def test_the_report_gives_direction_time_nan_and_each_site(two_runs, capsys):
    assert main(["report", "a", "b"]) == 0
    printed = capsys.readouterr().out
    title, header, first, second = block(printed, "rmse (central)")
    assert " ".join(title).endswith("lower is better") and "<=" in header
    assert [first[k] for k in (1, 2, 4)] == ["4", "2", "9.0"]  # train, evaluate, train
    assert [second[k] for k in (1, 2, 4)] == ["nan", "1", "3.0"]

    title, _, *sites, worst, _, largest, spread = block(printed, "loss (federated) by site")
    distances = [np.abs(run.final["x"] - np.array(Quadratic().centres)) for run in two_runs]
    assert title[-3] == "lower" and worst[2:] == ["0", "0"]
    assert [row[1:] for row in sites] == [
        [f"{values[k]:.4g}" for values in distances] for k in range(4)
    ]
    assert largest[1:] == [f"{values.max():.4g}" for values in distances]
    assert spread[-2:] == [f"{np.ptp(values):.4g}" for values in distances]
    (by_site,) = (axes for axes in figure_of(Path("a")).axes if "by site" in axes.get_title())
    assert list(by_site.lines[0].get_ydata()) == list(distances[0])


def test_a_flag_overrules_the_name_and_must_name_a_metric(two_runs, capsys):
    assert main(["report", "a", "b", "--higher", "rmse"]) == 0
    assert ">=" in block(capsys.readouterr().out, "rmse (central): higher is better")[1]
    assert main(["report", "a", "--higher", "rsme"]) == 1
    assert "No run has the metric 'rsme'" in capsys.readouterr().err


def test_a_console_without_unicode_gets_the_whole_report(tmp_path, monkeypatch):
    stored(tmp_path / "北", [2, 1])
    monkeypatch.setattr(sys, "stdout", console := io.TextIOWrapper(io.BytesIO(), "cp1252"))
    monkeypatch.setattr("flwr_scaffold._cli._draw", lambda *_: None)
    assert main(["report", *[str(tmp_path / "北")] * 2]) == 0
    console.flush()
    assert b"rounds to <= 1" in console.buffer.getvalue()


LOADERS = {
    "model.npz": lambda path: dict(np.load(path)),
    "model.pt": lambda path: {k: v.numpy() for k, v in torch.load(path, weights_only=True).items()},
    "model": safetensors.numpy.load_file,
}


@pytest.mark.parametrize("name", LOADERS)
def test_export_writes_what_the_suffix_says(name, tmp_path):
    def fit(site, number, arrays):
        return {"file": Quadratic().fit_by_hand(site, number, arrays)[0]["x"]}, 1

    federation = Federation(fedavg_app(fit, mods=[ScaffoldMod()]), 2)
    run = train("message", federation, {"file": np.zeros(1)}, 1, state_dir=tmp_path)
    assert main(["export", str(tmp_path), "--output", str(tmp_path / name)]) == 0
    np.testing.assert_equal(LOADERS[name](tmp_path / name), run.final)


@pytest.mark.parametrize(
    "output",
    ["model.h5", "a/frozen.safetensors", "b/checkpoint.safetensors", "a/controls/x.npz", "no/x.pt"],
)
def test_export_refuses_other_suffixes_and_any_runs_files(output, two_runs, capsys):
    before = {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}
    assert main(["export", "a", "--output", output]) == 1
    assert len(capsys.readouterr().err.splitlines()) == 1
    assert before == {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


DAMAGE = {
    "an empty checkpoint": lambda run: (run / "checkpoint.safetensors").write_bytes(b""),
    "another file as checkpoint": lambda run: next(run.glob("controls/*")).replace(
        run / "checkpoint.safetensors"
    ),
    "a line without a round": lambda run: (run / "history.jsonl").write_text('{"format": 3}\n'),
    "text for a metric": lambda run: (run / "history.jsonl").write_text(
        '{"format": 3, "round": 1, "kind": "train", "metrics": {"a": "b"}}\n'
    ),
    "a folder as history": lambda run: [(k := run / "history.jsonl").unlink(), k.mkdir()],
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_folder_gives_one_line(damage, tmp_path, capsys):
    stored(tmp_path, [2, 1])
    DAMAGE[damage](tmp_path)
    assert main(["report", str(tmp_path), "--output", str(tmp_path / "a.png")]) == 1
    assert len(capsys.readouterr().err.splitlines()) == 1


def test_an_evaluation_of_the_fast_sites_alone_reaches_no_result(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name, quorum in ("a", 1.0), ("b", 0.75):
        federation = Federation(evaluating("message").app, 4, seconds={0: 10})
        options = {"quorum": quorum, "fraction_evaluate": 1.0, "timeout": 99, "state_dir": name}
        train("message", federation, {"x": np.zeros(1)}, 3, **options)
    assert main(["report", "a", "b", "--lower", "loss"]) == 0
    *_, row, note = block(capsys.readouterr().out, "loss (federated)")
    assert row[2] in ("3", "never") and note[:2] == ["b:", "2"]


def opening(capsys, *folders):
    assert main(["report", *folders]) == 0
    return capsys.readouterr().out.split("\n\n")[0].splitlines()


@pytest.fixture
def no_figure(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("flwr_scaffold._cli._draw", lambda *_: None)


def test_the_report_opens_with_who_won_by_how_much_and_when(no_figure, capsys):
    curves = {
        "slow": [9, 7, 6, 5],
        "quick": [9, 6, 4, 3, 2],
        "same": [9, 5],
        "lost": [9, 1, np.nan],
    }
    for name, values in curves.items():
        stored(name, values, "loss")
    verdict = [
        "quick beats slow by 3: loss (central) is 2 after 4 rounds, against 5 after 3.",
        "It reached the result of slow in round 2.",
    ]
    assert opening(capsys, "slow", "quick") == opening(capsys, "lost", "quick", "slow") == verdict
    assert opening(capsys, "quick") == ["quick has loss (central) 2 after 4 rounds."]
    assert opening(capsys, "slow", "same")[0].startswith("slow ties with same")
    assert opening(capsys, "lost", "slow") == [
        "slow beats lost: loss (central) is 5 after 3 rounds, against nan after 2."
    ]
    assert opening(capsys, "slow", "quick", "--higher", "loss")[0].startswith("slow beats quick")


def reporting(centres, metrics_of_site):
    """Sites that step towards their centres, and report these metrics of their training."""
    app = ClientApp(mods=[ScaffoldMod()])

    @app.train()
    def handle(message, context):
        site, (x,) = site_of(context), message.content["arrays"].to_numpy_ndarrays()
        x = x - 0.1 * correct_gradients([x - centres[site]])[0]
        own = metrics_of_site(site, message.content["config"]["server-round"])
        metrics = MetricRecord({"num-examples": 1} | own)
        content = {"arrays": ArrayRecord({"x": Array(x)}), "metrics": metrics}
        return Message(RecordDict(content), reply_to=message)

    return Federation(app, len(centres))


def test_a_rising_training_loss_is_no_better_and_an_unknown_name_is_not_guessed(no_figure, capsys):
    federation = reporting(range(4), lambda site, k: dict.fromkeys(["train_loss", "q"], site + k))
    train("message", federation, {"x": np.zeros(1)}, 3, state_dir="run")
    assert main(["report", "run"]) == 0
    printed = capsys.readouterr().out
    assert printed.startswith("No verdict: it needs an evaluation")
    title, *_, worst, _, _, _ = block(printed, "train_loss (training) by site")
    assert title[-3] == "lower" and worst == ["worst", "site", "3"]
    title, *_, worst, _, _, _ = block(printed, "q (training) by site")
    assert title[-1] == "--lower" and worst == ["worst", "site", "-"]


def test_left_out_and_dormant_sites_are_marked(no_figure, capsys):
    federation = reporting([1e4, 1.1, 1.2, 1.3, 1.4, 1.5], lambda site, _: {"loss": site})
    federation.lose(lambda site, number: site == 5 and number > 2)
    train("message", federation, {"x": np.zeros(1)}, 13, state_dir="run", outlier_limit=5)
    assert opening(capsys, "run")[-1] == "Left out in run: site '0'. Dormant in run: site '5'."
    assert main(["report", "run"]) == 0
    rows = block(capsys.readouterr().out, "loss (training) by site")[2:8]
    assert [" ".join(row[1:]) for row in rows] == ["(left out) 0", *"1234", "(dormant) 5"]
    *_, left_out, dormant = figure_of(Path("run")).axes[-1].lines
    assert left_out.get_xydata().tolist() == [[number, 0] for number in range(1, 14)]
    assert dormant.get_xydata().tolist() == [[12, 5], [13, 5]]  # after ten silent rounds


def test_export_and_the_report_follow_the_runs_monitor(no_figure, capsys):
    options = {"metric": "score", "monitor": "central/score", "mode": "min"}
    run = stored("a", [9, 5, 2, 4, 3], **options)
    stored("b", [9, 4, 3, 2.5, 2.75], **options)
    assert main(["export", "a", "--output", "model"]) == 0
    assert "round 2 of 4, the best by central/score" in capsys.readouterr().out
    assert safetensors.numpy.load_file("model")["x"] == run.models[2]["x"] != run.models[4]["x"]
    assert opening(capsys, "b", "a") == [
        "a beats b by 0.5: score (central) is 2 after 2 rounds, against 2.5 after 3.",
        "It reached the result of b in round 2.",
        "b returns its best round, 3 of 4, by central/score. "
        "a returns its best round, 2 of 4, by central/score.",
    ]
    assert main(["report", "a"]) == 0
    first_site = block(capsys.readouterr().out, "loss (federated) by site")[2]
    assert first_site == ["0", f"{abs(run.models[2]['x'][0] - Quadratic().centres[0]):.4g}"]


def test_a_verdict_from_the_fast_sites_alone_says_so(no_figure, capsys):
    federation = Federation(evaluating("message").app, 4, seconds={0: 10})
    options = {"quorum": 0.75, "fraction_evaluate": 1.0, "timeout": 99, "state_dir": "run"}
    stop = after({2: lambda run: run.strategy.stop()})
    train("message", federation, {"x": np.zeros(1)}, 9, stop, **options)
    assert opening(capsys, "run")[-1] == "The result of run is not from all its sites."
    assert main(["report", "run", "run"]) == 0
    assert block(capsys.readouterr().out, "loss (federated):")[2][2:] == ["-"] * 3  # not "never"


@pytest.mark.parametrize(
    "folder", ["format-1", "release-0.2/secure/server", "release-0.3/quorum/server"]
)
def test_a_released_folder_gets_a_report(folder, tmp_path, capsys):
    assert main(["report", str(FIXTURES / folder), "--output", str(tmp_path / "a.png")]) == 0
    assert "active" in capsys.readouterr().out and (tmp_path / "a.png").exists()
