"""Momentum, Adam and the average; `controls=False`; and the guard's default."""

import logging

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from .fedavg import fedavg
from .federation import train
from .problems import Network, Problem, Quadratic, Regression, Slope, flat
from .sites import descend, federate, loss

UPDATE = -10 * 0.02 * np.array([2.0, -4.0])  # Δ in every round of `Slope`


def models(api, rounds, **options):
    problem = Slope()
    federation = problem.federation(api)
    run = train(api, federation, problem.initial(), rounds, **options)
    return [each["x"] for each in run.models.values()], federation.models


def test_momentum_is_nesterovs(api):
    shown, sent = models(api, 4, server_momentum=0.5, server_learning_rate=2.0)
    velocities = [UPDATE * (1 - 0.5**number) / 0.5 for number in range(1, 5)]
    assert_allclose(shown[1:], 2 * np.cumsum(velocities, 0))
    assert_allclose(sent[4]["x"], shown[3] + 2 * 0.5 * velocities[2])


@pytest.mark.parametrize("options", [{}, {"secure_aggregation": True}], ids=["plain", "secure"])
def test_auto_momentum_stays_within_half_the_room_that_the_sites_leave(options):
    problem = Slope()
    federation = problem.modded("message", **options)
    options = options | {"server_momentum": "auto", "server_learning_rate": 2.0, "controls": False}
    run = train("message", federation, problem.initial(), 3, **options)
    # The sites move by 1/2, 1 and 3/2 of Δ, so u is this share of Δ from the first round on.
    share = (np.sqrt((1 / 4 + 1 + 9 / 4) / 3) - 1) / 2
    assert_allclose(run.final["x"], 2 * (3 + 2 * share) * UPDATE, rtol=1e-6)
    used = [each["scaffold/momentum"] for each in run.metrics.values()]
    assert_allclose(used, [share, share / (1 + share), share / (1 + share)], rtol=1e-5)


def test_auto_momentum_is_nesterovs_where_the_sites_cancel_each_other(api):
    problem = Quadratic(curvatures=(1, 1, 1, 1), centres=(-99, 101, -99, 101))
    auto, fixed = (
        train(api, problem.in_numpy(api), problem.initial(), 5, controls=False, server_momentum=b)
        for b in ("auto", 0.9)
    )
    assert auto.final["x"] == fixed.final["x"] and auto.metrics[5]["scaffold/momentum"] == 0.9


def test_auto_momentum_is_none_where_the_sites_move_alike(api):
    problem = Quadratic(curvatures=(2, 2, 2, 2), centres=(1, 1, 1, 1))
    run = train(
        api, problem.in_numpy(api), problem.initial(), 3, controls=False, server_momentum="auto"
    )
    assert run.final["x"] == pytest.approx(1 - 0.96**30, abs=1e-12)


@pytest.mark.parametrize("bits", [None, 4])
def test_auto_momentum_keeps_the_optimum_and_resumes_bit_for_bit(bits, tmp_path):
    problem, options = Quadratic(), {"server_momentum": "auto", "bits": bits, "seed": 0}

    def run(rounds, **more):
        federation = problem.in_numpy("message")
        return train("message", federation, problem.initial(), rounds, **options, **more)

    unbroken = run(60)
    assert unbroken.final["x"] == pytest.approx(47 / 15, abs=1e-9)
    run(2, state_dir=tmp_path)
    assert run(4, state_dir=tmp_path).final["x"] == unbroken.models[4]["x"]


@pytest.mark.parametrize(("options", "rate"), [({}, 0.01), ({"server_learning_rate": 0.1}, 0.1)])
def test_adam_is_fedadams(api, options, rate):
    shown, _ = models(api, 3, server_optimizer="adam", **options)
    steps = [(1 - 0.9**r) * UPDATE / (np.sqrt(1 - 0.99**r) * abs(UPDATE) + 1e-3) for r in (1, 2, 3)]
    assert_allclose(shown[1:], rate * np.cumsum(steps, 0))


def test_the_average_is_shown_and_the_sites_train_from_x(api):
    shown, sent = models(api, 4, average=True)
    assert_allclose(shown[4], (1 + 9 * 3 / 10) * UPDATE)  # the weights' mean of 1..r is (9r + 1)/10
    assert_allclose(sent[4]["x"], 3 * UPDATE)


def test_problem_q_ends_at_its_optimum_with_momentum():
    problem = Quadratic()
    run = train("message", problem.in_numpy("message"), problem.initial(), 70, server_momentum=0.7)
    assert run.final["x"] == pytest.approx(47 / 15, abs=1e-9)


def test_buffers_take_no_momentum_and_are_averaged():
    problem = Network(steps=2)
    run = train("message", problem.modded("message"), problem.initial(), 3, server_momentum=0.9)
    assert run.final["1.num_batches_tracked"] == 6
    run = train("message", problem.modded("message"), problem.initial(), 6, average=True)
    assert run.final["1.num_batches_tracked"] == 12  # a counter is not averaged over rounds


@pytest.mark.parametrize("kind", ["federation", "modded"])
def test_without_controls_it_is_fedavg_on_the_same_cohorts(api, kind):
    problem, federations = Regression(), {}
    run = train(api, getattr(problem, kind)(api), problem.initial(), 3, controls=False)
    assert_allclose(flat(run.final), flat(fedavg(problem, 3)), rtol=0, atol=1e-12)
    for controls in True, False:
        federations[controls] = getattr(problem, kind)(api)
        train(
            api,
            federations[controls],
            problem.initial(),
            3,
            fraction=0.5,
            seed=1,
            controls=controls,
        )
    assert all(federations[True].trained(k) == federations[False].trained(k) for k in (1, 2, 3))
    groups = {
        k for *_, each in federations[False].sent for k, names in each["names"].items() if names
    }
    assert groups == {"model"}


class Adaptive(Network):
    def optimizer(self, model):
        return torch.optim.AdamW(model.parameters(), 1e-3)


@pytest.mark.parametrize("kind", ["federation", "modded"])
@pytest.mark.parametrize(
    ("problem", "options", "words"),
    [
        (Regression(sites=2), {}, "off: the model trains one matrix"),
        (Network(sites=2), {}, "on: the model trains more than one"),
        (Network(sites=2), {"guard": False}, "off: the run has guard=False"),
        (Adaptive(sites=2), {}, "on: the model trains more than one"),
    ],
)
def test_the_guard_is_chosen_and_announced(kind, problem, options, words, caplog):
    caplog.set_level(logging.INFO)
    run = train("message", getattr(problem, kind)("message"), problem.initial(), 3, **options)
    assert ("scaffold/correction-kept" in run.metrics[3]) == words.startswith("on")
    assert caplog.text.count("The guard is") == 1 and f"The guard is {words}" in caplog.text


def test_a_stored_run_keeps_its_guard(api, tmp_path):
    problem = Network(sites=2, steps=1)
    train(api, problem.federation(api), problem.initial(), 1, guard=False, state_dir=tmp_path)
    run = train(api, problem.federation(api), problem.initial(), 2, state_dir=tmp_path)
    assert "scaffold/correction-kept" not in run.metrics[2]


class Digits(Problem):
    """Flower's quickstart in small: five layers, on noisy data that is alike at four sites."""

    sites, loss = 4, staticmethod(nn.functional.cross_entropy)
    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    images = images.float().view(-1, 1, 8, 8) / 8 - 1

    def model(self):
        torch.default_generator.manual_seed(0)
        convolutions = [
            nn.Conv2d(1, 6, 3),
            nn.ReLU(),
            nn.Conv2d(6, 16, 3),
            nn.ReLU(),
            nn.MaxPool2d(2),
        ]
        dense = [nn.Linear(64, 60), nn.ReLU(), nn.Linear(60, 42), nn.ReLU(), nn.Linear(42, 10)]
        return nn.Sequential(*convolutions, nn.Flatten(), *dense)

    def loader(self, site):
        return DataLoader(TensorDataset(self.images, self.labels))

    def loop(self, model, optimizer, loader):
        rows = torch.randint(len(self.labels), (self.steps, 32))
        noisy = self.images[rows] + 0.65 * torch.randn(self.steps, 32, 1, 8, 8)
        super().loop(model, optimizer, list(zip(noisy, self.labels[rows], strict=True)))

    def accuracy(self, arrays):
        model = self.model()
        model.load_state_dict({name: torch.tensor(array) for name, array in arrays.items()})
        return (model(self.images).argmax(1) == self.labels).float().mean()


def test_with_no_options_a_cnn_on_alike_data_does_not_collapse():
    problem = Digits(steps=150, rate=0.1, sgd={"momentum": 0.9})

    def late_accuracy(**options):
        run = train("message", problem.modded("message"), problem.initial(), 6, **options)
        return np.mean([problem.accuracy(run.models[number]) for number in (4, 5, 6)])

    guarded, unguarded = late_accuracy(), late_accuracy(guard=False)
    assert guarded > 0.5 and guarded > unguarded + 0.1


def test_counters_and_flags_are_not_frozen_by_the_average():
    def loop(p, optimizer, site, number):
        descend(optimizer, lambda: loss(p["x"], site), 1)
        p["stage"][0], p["ready"][0] = int(number >= 20), number >= 20

    run = federate(loop, {"x": [0.0], "stage": [0], "ready": [False]}, 22, average=True)
    assert [run.models[19]["stage"], run.final["stage"], run.final["ready"]] == [0, 1, True]
