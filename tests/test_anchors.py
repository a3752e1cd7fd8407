"""The three anchor modes, and the audit."""

import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from flwr_scaffold import ScaffoldError, read_site_state

from .federation import after, train
from .problems import Point, Regression, Slope, arrays_of, flat


def test_the_modes_train_the_same_model_and_report_the_same_lag(api, tmp_path):
    problem, runs, sent = Regression(shuffle=True), {}, {}
    for mode in "full", "summary", "off":
        federation = problem.federation(api, anchors=mode, state_dir=tmp_path)
        sent[mode] = sizes = []

        def respond(site, message, context, federation=federation, sizes=sizes):
            reply = federation.handle(message, context)
            sizes.append(sum(map(len, reply.content.array_records.values())))
            return reply

        federation.respond = respond
        runs[mode] = train(api, federation, problem.initial(), 4, fraction=0.5, seed=0)
        assert np.array_equal(flat(runs[mode].final), flat(runs["full"].final))
        assert sizes == sent["full"]  # anchors and draws stay at the site
    lags = {
        mode: [each.get("scaffold/control-lag") for each in run.metrics.values()]
        for mode, run in runs.items()
    }
    assert lags["full"] == lags["summary"] and lags["full"][0] == 0 < lags["full"][-1]
    assert lags["off"] == [None] * 4
    assert len(list(tmp_path.glob("*/*/anchors-*"))) == problem.sites  # only the last selection's


def test_the_summary_gives_the_exact_lag_far_from_zero_in_float32(api, tmp_path):
    class Far(Slope):
        def model(self):
            return Point(2, torch.float32, 1000.0)

    problem = Far(dtype=torch.float32, rate=1e-4)
    federation = problem.federation(api, anchors="full", state_dir=tmp_path)
    x = train(api, federation, problem.initial(), 2).final
    state = read_site_state(federation.context(0), tmp_path)
    anchors = np.array([anchor["x"] for anchor, _ in state.anchors_and_draws()], np.float64)
    assert state.lag(x) == pytest.approx(((anchors - x["x"]) ** 2).sum(1).mean(), rel=1e-5)


def test_a_mode_says_what_it_does_not_keep(api):
    problem = Slope()
    federation = problem.federation(api, anchors="off")
    run = train(api, federation, problem.initial(), 1)
    state = read_site_state(federation.context(0))
    with pytest.raises(ScaffoldError, match='anchors="summary"'):
        state.lag(run.final)
    with pytest.raises(ScaffoldError, match='anchors="full"'):
        state.anchors_and_draws()


def test_too_little_room_is_refused_before_training(api, tmp_path, monkeypatch):
    class Wide(Slope):
        def model(self):
            return Point(100_000)

        @staticmethod
        def loss(outputs, _):
            return outputs[1].sum()

    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=5e6))
    problem = Wide()
    federation = problem.federation(api, anchors="full", state_dir=tmp_path)
    with pytest.raises(ScaffoldError, match=r"needs 16.0 MB for 10 steps.* has 5.0 MB free"):
        train(api, federation, problem.initial(), 1)
    assert not list(tmp_path.rglob("0.safetensors"))


@pytest.mark.parametrize("momentum", [0, 0.9])
def test_the_audit_matches_gradients_computed_by_hand(tmp_path, momentum):
    problem, keep = Regression(steps=5, sgd={"momentum": momentum}), {"state_dir": tmp_path}
    federation = problem.federation("numpy-client", anchors="full", **keep)
    train("numpy-client", federation, problem.initial(), 3)
    audit = problem.client(federation.context(3), **keep).audit()

    state = read_site_state(federation.context(3), tmp_path)
    anchors = [flat(anchor) for anchor, _ in state.anchors_and_draws()]
    noise = np.array(
        [problem.gradient(3, y, k) - problem.gradient(3, y) for k, y in enumerate(anchors)]
    )
    assert audit.squared_residual == pytest.approx((noise.mean(0) ** 2).sum())
    assert audit.noise_bound == pytest.approx((noise**2).sum(1).mean() / 5)
    assert audit.mean_error < 1e-14
    assert audit.displacement_gap is None if momentum else audit.displacement_gap < 1e-13
    assert "one value above σ²/K is no failure" in str(audit)


def test_the_audit_changes_no_state_and_no_later_result(tmp_path):
    class Random(Regression):
        def model(self):
            with torch.random.fork_rng():
                torch.manual_seed(0)
                return nn.Sequential(nn.BatchNorm1d(3), nn.Dropout(), nn.Linear(3, 1)).double()

    def audit(_):
        client = problem.client(federation.context(1), state_dir=tmp_path)
        files = {path: path.read_bytes() for path in tmp_path.rglob("*.safetensors")}
        random_state = torch.get_rng_state()
        client.model.eval()
        assert client.audit().squared_residual > 0
        np.testing.assert_equal(arrays_of(client.model), problem.initial())
        assert not client.model.training and not client.optimizer.state
        assert torch.equal(torch.get_rng_state(), random_state)
        assert files == {path: path.read_bytes() for path in tmp_path.rglob("*.safetensors")}

    problem, finals = Random(sites=2, shuffle=True, sgd={"momentum": 0.5}), []
    for events in {}, {1: audit, 2: audit}:
        federation = problem.federation("numpy-client", anchors="full", state_dir=tmp_path)
        finals.append(train("numpy-client", federation, problem.initial(), 3, after(events)).final)
    np.testing.assert_equal(*finals)
