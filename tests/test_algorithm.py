"""The equations, against the paper's own form and against closed forms."""

import numpy as np
import pytest
import torch
from flwr.clientapp import ClientApp
from numpy.testing import assert_allclose
from torch import nn
from torch.utils.data import BatchSampler, DataLoader, SubsetRandomSampler

from flwr_scaffold import ScaffoldClient, read_site_state

from . import reference
from .fedavg import fedavg
from .federation import Federation, header, site_of, train
from .problems import Quadratic, Regression, Slope, flat


@pytest.mark.parametrize("weighting", ["examples", "uniform"])
@pytest.mark.parametrize(("init", "global_rate"), [("gradient", 1.0), ("zeros", 1.5)])
def test_every_round_matches_the_paper(api, weighting, init, global_rate):
    problem, away, controls = Regression(), [], {}
    federation = problem.federation(api)

    def vary_the_cohort(run, number):
        for context in away:
            federation.reconnect(context)
        if number:
            own = [flat(read_site_state(federation.context(i)).control) for i in range(6)]
            controls[number] = flat(run.strategy.control), own
            away[:] = [federation.disconnect((number + i) % 6) for i in range(number % 5)]

    options = {"weighting": weighting, "init": init, "server_learning_rate": global_rate}
    run = train(api, federation, problem.initial(), 15, vary_the_cohort, fraction=0.7, **options)

    cohorts = [federation.trained(number) for number in range(1, 16)]
    assert {len(cohort) for cohort in cohorts} == {1, 2, 3, 4}
    weights = [len(problem.data(i)[0]) if weighting == "examples" else 1 for i in range(6)]
    expected = reference.scaffold(
        flat(problem.initial()),
        problem.gradient,
        weights,
        cohorts,
        problem.steps,
        problem.rate,
        global_rate,
        warm_start=init == "gradient",
    )
    for number, (x, c, own) in enumerate(expected, 1):
        assert_allclose(flat(run.models[number]), x, rtol=0, atol=1e-10)
        assert_allclose(controls[number][0], c, rtol=0, atol=1e-10)
        assert_allclose(controls[number][1], own, rtol=0, atol=1e-10)


@pytest.mark.parametrize(
    ("api", "examples", "weighting", "optimum"),
    [
        ("message", [1, 1, 1, 1], "examples", 47 / 15),
        ("numpy-client", [7, 1, 1, 1], "examples", 29 / 21),
        ("message", [7, 1, 1, 1], "uniform", 47 / 15),
    ],
)
def test_problem_q_ends_at_its_optimum(api, examples, weighting, optimum):
    problem = Quadratic(examples=examples)
    run = train(api, problem.federation(api), problem.initial(), 45, weighting=weighting)
    assert run.final["x"] == pytest.approx(optimum, abs=1e-9)


def test_fedavg_stops_short_on_problem_q():
    assert fedavg(Quadratic(), 60)["x"] == pytest.approx(2.6420, abs=1e-4)


@pytest.mark.parametrize("guard", [False, True])
@pytest.mark.parametrize(("momentum", "rate"), [(0.0, 0.02), (0.9, 0.01)])
def test_momentum_and_the_guard_keep_the_optimum(guard, momentum, rate):
    problem = Quadratic(rate=rate, sgd={"momentum": momentum})
    run = train("message", problem.federation("message"), problem.initial(), 50, guard=guard)
    assert run.final["x"] == pytest.approx(47 / 15, abs=1e-9)


def test_with_zeros_round_one_is_fedavg_and_round_two_is_not(api):
    problem = Regression()
    run = train(api, problem.federation(api), problem.initial(), 2, init="zeros")
    assert_allclose(flat(run.models[1]), flat(fedavg(problem, 1)), rtol=0, atol=1e-12)
    assert np.abs(flat(run.models[2]) - flat(fedavg(problem, 2))).max() > 1e-3


@pytest.mark.parametrize("init", ["gradient", "zeros"])
@pytest.mark.parametrize(("epochs", "batch_size"), [(1, 7), (1, 2), (3, 3), (5, 1)])
def test_a_constant_gradient_is_its_own_control(init, epochs, batch_size):
    problem, seen = Slope(batch_size=batch_size), []

    def client_fn(context):
        model, loader = problem.model(), problem.loader(site_of(context))
        optimizer = problem.optimizer(model)
        client = ScaffoldClient(context, model, loader, problem.loss, optimizer, epochs=epochs)
        return client.to_client()

    def watch(run, number):
        seen.extend([run.strategy.control["x"]] if number else [])

    federation = Federation(ClientApp(client_fn), 3)
    train("numpy-client", federation, problem.initial(), 4, watch, init=init)
    assert_allclose(seen, [[2, -4]] * 4, rtol=1e-13)
    for site in range(3):
        state = read_site_state(federation.context(site))
        assert_allclose(state.control["x"], problem.gradient(site), rtol=1e-13)
        assert state.steps == epochs * -(-7 // batch_size)


@pytest.mark.parametrize(
    "loading",
    [
        {"batch_size": 5},
        {"batch_size": 5, "drop_last": True, "shuffle": True},
        {"batch_size": 5, "sampler": SubsetRandomSampler(range(16))},
        {"batch_size": 5, "sampler": range(16)},
        {"batch_sampler": BatchSampler(SubsetRandomSampler(range(16)), 6, drop_last=True)},
        {"batch_sampler": [range(10), range(10, 16)]},
    ],
)
def test_the_warm_start_is_the_exact_gradient(loading):
    class Ragged(Regression):
        def loader(self, site):
            data = super().loader(site).dataset
            shared = data + super().loader(0).dataset if "sampler" in "".join(loading) else data
            return DataLoader(shared, **loading)

    problem = Ragged(steps=2)
    federation = problem.federation("numpy-client", sites=[3, 7])  # 16 examples each
    run = train("numpy-client", federation, problem.initial(), 1, fraction=0.5)
    (idle,) = {3, 7} - set(federation.trained(1))
    control = read_site_state(federation.context(idle)).control
    assert_allclose(flat(control), problem.gradient(idle, flat(problem.initial())), rtol=1e-13)
    assert run.strategy.members[str(idle)].weight == 16


def test_the_warm_start_leaves_model_and_optimiser_untouched(api):
    built = []

    class Normalised(Regression):
        def model(self):
            torch.manual_seed(0)
            return nn.Sequential(nn.BatchNorm1d(3), nn.Linear(3, 1)).double()

        def optimizer(self, model):
            built.append((model, torch.optim.AdamW(model.parameters(), weight_decay=0.5)))
            return built[-1][1]

    problem = Normalised(sites=1)
    train(api, problem.federation(api), problem.initial(), 1)
    (enrolled, optimizer), (trained, _) = built
    assert not optimizer.state
    for name, array in problem.initial().items():
        assert np.array_equal(enrolled.state_dict()[name], array)
        assert not np.array_equal(trained.state_dict()[name], array)


def test_the_guard_is_the_gate_on_the_correction(api):
    problem = Regression(sites=3, rate=0.05)
    run = train(api, problem.federation(api), problem.initial(), 1, guard=True, weighting="uniform")

    x, ends, gates = flat(problem.initial()), [], []
    controls = [problem.gradient(site, x) for site in range(3)]
    for site, own in enumerate(controls):
        y = x
        for step in range(problem.steps):
            draw = problem.gradient(site, y, step)
            gates.append(np.clip(draw @ own / (own @ own), 0, 1))
            y = y - problem.rate * (draw + gates[-1] * (np.mean(controls, 0) - own))
        ends.append(y)
    assert 0.1 < np.mean(gates) < 0.9
    assert_allclose(flat(run.final), np.mean(ends, 0), rtol=0, atol=1e-12)
    assert run.metrics[1]["scaffold/correction-kept"] == pytest.approx(np.mean(gates))


class Decaying(Regression):
    def optimizer(self, model):
        optimizer = super().optimizer(model)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999)
        optimizer.register_step_post_hook(lambda *_: schedule.step())
        return optimizer


@pytest.mark.filterwarnings("ignore:Detected call of")
@pytest.mark.parametrize(
    ("problem", "guard", "copies"),
    [
        (Regression(), False, 1),
        (Regression(), True, 1),
        (Regression(sgd={"momentum": 0.5}), False, 2),
        (Regression(sgd={"weight_decay": 1e-16}), False, 2),
        (Decaying(), False, 2),
    ],
    ids=["sgd", "guard", "momentum", "decay", "schedule"],
)
def test_plain_sgd_uploads_the_model_once(api, problem, guard, copies):
    federation, uploads = problem.federation(api), set()

    def respond(site, message, context):
        reply = federation.handle(message, context)
        if header(message)["task"] == "train":
            records = reply.content.array_records.values()
            arrays = [array.data for record in records for array in record.values()]
            uploads.add(sum(len(data) - 128 for data in arrays) / 8)  # less the .npy headers
        return reply

    federation.respond = respond
    train(api, federation, problem.initial(), 5, guard=guard)
    assert uploads == {4 * copies}
