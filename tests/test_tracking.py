"""The log, `on_round`, and what a resume says."""

import json
import logging
import math

import numpy as np
import pytest
from flwr.app import Array, ArrayRecord, ConfigRecord, MetricRecord
from flwr.serverapp.strategy import FedAvg

from flwr_scaffold.clientapp import ScaffoldMod
from flwr_scaffold.serverapp import Scaffold

from .fedavg import fedavg_app
from .federation import APIS, STRATEGIES, Federation, train, warnings_in
from .problems import Quadratic, evaluating

Q = Quadratic()
START = ArrayRecord({"x": Array(np.zeros(1))})


@pytest.fixture
def said(caplog):
    caplog.set_level(logging.INFO, "flwr.scaffold")
    return lambda: [each.getMessage() for each in caplog.records if each.name == "flwr.scaffold"]


@pytest.mark.parametrize("fraction_evaluate", [0.0, 1.0])
def test_on_round_gets_numbers_and_the_model_after_the_evaluations(api, fraction_evaluate):
    calls = []
    options = {"on_round": lambda *call: calls.append(call), "fraction_evaluate": fraction_evaluate}
    run = train(api, evaluating(api), Q.initial(), 3, lambda _, k: (k / 2, {}), **options)
    assert [number for number, _, _ in calls] == [1, 2, 3]
    _, metrics, model = calls[-1]
    (x,) = model.to_numpy_ndarrays() if api == "message" else model
    assert x == run.final["x"] and {type(each) for each in metrics.values()} == {int, float}
    assert (metrics["central/loss"], metrics["scaffold/accepted"]) == (1.5, 4)
    expected = np.abs(x - np.array(Q.centres)).mean() if fraction_evaluate else None
    assert metrics.get("federated/loss") == pytest.approx(expected)
    assert metrics.get("federated/pair/1") == (
        2 if fraction_evaluate and api == "message" else None
    )


def test_on_round_can_stop_a_run_and_skips_what_a_resume_skips(api, tmp_path):
    calls = []

    class Stopping(STRATEGIES[api]):
        def __init__(self, **options):
            super().__init__(on_round=self.watch, **options)

        def watch(self, number, metrics, model):
            calls.append(number)
            if number % 2 == 0:
                self.stop()

    for _ in range(2):
        train(api, evaluating(api), Q.initial(), 9, kind=Stopping, state_dir=tmp_path)
    assert calls == [1, 2, 3, 4]


def test_on_round_works_under_flowers_own_loop():
    calls = []
    FedAvg.start(Scaffold(on_round=lambda *call: calls.append(call)), evaluating("message"), START)
    assert [(number, "federated/loss" in metrics) for number, metrics, _ in calls] == [
        (number, True) for number in (1, 2, 3)
    ]


def test_the_history_keeps_each_sites_evaluation_and_nan(api, tmp_path):
    options = {"fraction_evaluate": 1.0, "state_dir": tmp_path}
    run = train(api, evaluating(api), Q.initial(), 1, lambda *_: (math.nan, {}), **options)
    text = (tmp_path / "history.jsonl").read_text().splitlines()
    lines = {
        line["kind"]: line for line in (json.loads(k, parse_constant=pytest.fail) for k in text)
    }
    distances = np.abs(run.final["x"] - np.array(Q.centres))
    assert lines["federated"]["sites"] == {str(k): {"loss": distances[k]} for k in range(4)}
    assert lines["central"]["metrics"] == {"loss": "nan"}


@pytest.mark.parametrize(("api", "secure"), [*((each, False) for each in APIS), ("message", True)])
def test_a_healthy_run_and_its_resume_give_no_warning(api, secure, tmp_path, caplog, said):
    options = {"secure_aggregation": True} if secure else {}
    for rounds in 2, 4:
        train(api, Q.in_numpy(api, **options), Q.initial(), rounds, state_dir=tmp_path, **options)
    assert not warnings_in(caplog)
    rounds = [line for line in said() if line.startswith("Round")]
    assert [line.split(":")[0] for line in rounds] == [
        f"Round {k}" for k in ("1/2", "2/2", "3/4", "4/4")
    ]
    assert all(" 4 sites" in line and "drift" in line and "kB up" in line for line in rounds)
    summary = next(line for line in said() if "SCAFFOLD:" in line)
    assert "step is spectral" in summary and "None" not in summary


def test_a_fault_is_said_once_and_for_all_its_sites_in_one_line(api, caplog, said):
    def fit(site, number, arrays):
        return Q.fit_by_hand(site, number, arrays) if site < 2 else 1 / 0

    train(api, Federation(fedavg_app(fit, api, [ScaffoldMod()]), 4), Q.initial(), 4)
    warnings = warnings_in(caplog)  # the NumPyClient API does not say whose error it is
    assert len(warnings) == (1 if api == "message" else 2) and "sites '2', '3'" in warnings[-1]
    assert sum("missed sites '2', '3'" in line for line in said()) == 4


def test_a_run_ends_with_its_final_metrics(said):
    Scaffold().start(
        evaluating("message"), START, 2, evaluate_fn=lambda k, _: MetricRecord({"k": k})
    )
    assert said()[-4] == "Final results, after round 2:" and said()[-1].endswith("evaluation: k 2")
    assert "scaffold/client-drift" in said()[-3] and "loss" in said()[-2]


def test_a_finished_folder_warns_that_nothing_was_trained(api, tmp_path, caplog):
    for _ in range(2):
        train(api, evaluating(api), Q.initial(), 2, state_dir=tmp_path)
    assert [each.split(":")[0] for each in warnings_in(caplog)] == ["Nothing was trained"]


@pytest.mark.parametrize("loop", ["ours", "flower's", "numpy-client"])
@pytest.mark.parametrize("rounds", [2, 3])
def test_a_resume_names_the_config_keys_that_differ(loop, rounds, tmp_path, said):
    def run(rounds, **config):
        if loop == "numpy-client":
            options = {"on_fit_config_fn": lambda number: config | {"decay": 1 / number}}
            train(loop, evaluating(loop), Q.initial(), rounds, state_dir=tmp_path, **options)
            return
        start = Scaffold.start if loop == "ours" else FedAvg.start
        strategy = Scaffold(state_dir=tmp_path)
        start(strategy, evaluating("message"), START, rounds, train_config=ConfigRecord(config))

    run(2, lr=0.1, epochs=1, token="secret")
    run(rounds, lr=0.2, token="secret")
    assert [line for line in said() if "training config" in line] == [
        "The training config differs from the stored run's in 'epochs', 'lr'."
    ]
    assert b"secret" not in (tmp_path / "checkpoint.safetensors").read_bytes()


def test_a_mod_after_ours_sees_only_what_fedavg_would_send():
    seen = []

    def watching(message, context, call_next):
        seen.append((set(message.content), set((reply := call_next(message, context)).content)))
        return reply

    app = fedavg_app(Q.fit_by_hand, mods=[ScaffoldMod(), watching])
    train("message", Federation(app, 2), Q.initial(), 2)
    assert seen == [({"arrays", "config"}, {"arrays", "metrics"})] * 4
