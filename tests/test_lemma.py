"""L1 to L5 through the public API, and the planted faults that show each check can fail."""

import tempfile
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader, RandomSampler, TensorDataset

from flwr_scaffold import read_site_state
from flwr_scaffold._server.stored.ledger import Ledger
from flwr_scaffold._site.training import Correction
from flwr_scaffold._torch.corrector import Corrector

from .federation import APIS, header, train
from .problems import Point, Problem, Regression, flat


def require(line, holds):
    assert holds, f"{line} fails"


def check_exact_lines(api, sites, fraction, steps, weighting, init, seed, meddle=None, **step):
    """L1, L4 and L5 after every round."""
    problem, before = Regression(sites=sites, steps=steps, shuffle=True), {}
    weights = [len(problem.data(i)[0]) if weighting == "examples" else 1 for i in range(sites)]

    def after_round(run, number):
        if not number:
            return
        now = {"c": flat(run.strategy.control)}
        for site in range(sites):
            state = read_site_state(federation.context(site), folder)
            pairs = np.array([list(map(flat, pair)) for pair in state.anchors_and_draws()])
            control, anchors, draws = now[site] = flat(state.control), pairs[:, 0], pairs[:, 1]
            if site not in federation.trained(number):
                start = control, np.tile(flat(problem.initial()), (steps, 1)), [control] * steps
                same = map(np.array_equal, now[site], before.get(site, start))
                require("L4", all(same) and state.round < number)
            elif before:
                # The steps that L1 telescopes: y_k = y_(k-1) − η(γ_k − c_i + c), from y_0 = x.
                moves = -problem.rate * (draws - before[site][0] + before["c"])
                path = flat(federation.models[number]) + np.cumsum(moves, axis=0) - moves
                require("L1", np.allclose(anchors, path, rtol=0, atol=1e-12))
            require("L1", len(draws) == steps and np.allclose(control, draws.mean(0), 0, 1e-12))
        mean = np.average([now[site][0] for site in range(sites)], axis=0, weights=weights)
        require("L5", np.allclose(now["c"], mean, rtol=0, atol=1e-12))
        require("L5", run.strategy.check_control() < 1e-14)
        before.update(now)

    with tempfile.TemporaryDirectory() as folder:
        federation = problem.federation(api, anchors="full", state_dir=folder)
        if meddle:
            meddle(federation)
        options = {"fraction": fraction, "weighting": weighting, "init": init, "seed": seed}
        train(api, federation, problem.initial(), 4, after_round, **options, **step)


@settings(max_examples=20)
@given(
    st.sampled_from(APIS),
    st.integers(1, 7),
    st.floats(0.1, 1),
    st.integers(1, 6),
    st.sampled_from(["examples", "uniform"]),
    st.sampled_from(["gradient", "zeros"]),
    st.integers(0, 100),
)
def test_l1_l4_and_l5_hold_in_every_round(api, sites, fraction, steps, weighting, init, seed):
    check_exact_lines(api, sites, fraction, steps, weighting, init, seed)


EXAMPLE = "message", 4, 0.5, 3, "uniform", "gradient", 0


@pytest.mark.parametrize(
    "step", [{"server_momentum": 0.7, "average": True}, {"server_optimizer": "adam"}], ids=str
)
def test_they_hold_under_the_servers_step(step):
    check_exact_lines(*EXAMPLE, **step)


def test_dividing_by_the_cohort_size_fails_l5(monkeypatch):
    monkeypatch.setattr(Ledger, "weight", 2.0)
    with pytest.raises(AssertionError, match="L5 fails"):
        check_exact_lines(*EXAMPLE)


def test_a_flipped_sign_fails_l1(monkeypatch):
    of = Correction.of
    monkeypatch.setattr(Correction, "of", lambda *given: -of(*given))
    with pytest.raises(AssertionError, match="L1 fails"):
        check_exact_lines(*EXAMPLE)


def test_changing_an_unselected_site_fails_l4():
    def meddle(federation):
        def respond(site, message, context):
            if header(message)["task"] == "train":
                federation.handle(message, federation.context((site + 1) % 4))
            return federation.handle(message, context)

        federation.respond = respond

    with pytest.raises(AssertionError, match="L4 fails"):
        check_exact_lines("message", 4, 0.25, *EXAMPLE[3:], meddle)


@dataclass(kw_only=True)
class Clouds(Problem):
    """f_i = mean of ‖x − a‖²/2 over a cloud of points, so ∇f_i = x − ā and σ² is known exactly."""

    sites: int = 40
    rate: float = 0.1
    salt: int = 0

    def model(self):
        return Point(50, value=10.0)

    def points(self, site):
        return np.random.default_rng(site).normal(site % 3 - 1, 1, (8, 50))

    def variance(self, site):
        return self.points(site).var(0).sum() / 2  # of the mean of a batch of two

    def loader(self, site):
        data = TensorDataset(*[torch.tensor(self.points(site))] * 2)
        return DataLoader(data, 2, sampler=RandomSampler(data, replacement=True))

    def seed(self, site, number):
        super().seed(f"{self.salt}/{site}", number)

    @staticmethod
    def loss(outputs, _):
        points, x = outputs
        return ((x - points) ** 2).sum(1).mean() / 2


ROUNDS, FRACTION = 4, 0.25
Z = 3.29  # each interval has 99.9% confidence


def residuals(folder, steps, seeds):
    """e_i / σ_i, by round, then by run and site."""
    found = [[] for _ in range(ROUNDS)]
    for seed in seeds:
        problem = Clouds(steps=steps, salt=seed)
        federation = problem.federation("numpy-client", anchors="full", state_dir=folder)

        def after_round(run, number, problem=problem, federation=federation):
            for site in range(problem.sites if number else 0):
                state = read_site_state(federation.context(site), folder)
                anchors = [anchor["x"] for anchor, _ in state.anchors_and_draws()]
                true_mean = np.mean(anchors, 0) - problem.points(site).mean(0)
                scale = problem.variance(site) ** 0.5
                found[number - 1].append((state.control["x"] - true_mean) / scale)

        options = {"fraction": FRACTION, "seed": seed}
        train("numpy-client", federation, problem.initial(), ROUNDS, after_round, **options)
    return np.array(found)


def covers(samples, expected):
    half_width = Z * samples.std(ddof=1) / len(samples) ** 0.5
    return abs(samples.mean() - expected) <= half_width


def check_l2(found):
    for in_round in found:
        require("L2", covers(in_round.sum(1), 0))


def check_l3(found, steps):
    for number, in_round in enumerate(found, 1):
        selected = 1 - (1 - FRACTION) ** number
        require("L3", covers((in_round**2).sum(1), selected / steps))


@pytest.mark.parametrize("steps", [2, 8])
def test_l2_and_l3_hold_in_expectation(tmp_path, steps):
    found = residuals(tmp_path, steps, range(steps, steps + 4))
    check_l2(found)
    check_l3(found, steps)
    for wrong in steps / 2, steps * 2:  # the intervals are narrow enough to show 1/K
        with pytest.raises(AssertionError, match="L3 fails"):
            check_l3(found, wrong)


def test_anchors_taken_after_the_step_fail_l2_and_l3(tmp_path, monkeypatch):
    step = Corrector.step

    def record_late(corrector, optimizer, taken):
        (x,), correction = optimizer.param_groups[0]["params"], corrector._correction
        trace, correction.trace, draw = correction.trace, None, x.grad.numpy().copy()
        step(corrector, optimizer, taken)
        trace.append({"x": (x - Clouds.rate * x.grad).numpy()}, {"x": draw})
        correction.trace = trace

    monkeypatch.setattr(Corrector, "step", record_late)
    found = residuals(tmp_path, 8, range(4))
    with pytest.raises(AssertionError, match="L2 fails"):
        check_l2(found)
    with pytest.raises(AssertionError, match="L3 fails"):
        check_l3(found, 8)
