"""One round of any torch loop on constant gradients g_i, and what must come of it.

Each site's control must come out as g_i, and the model must move as plain torch moves it when every
gradient is their mean c.
"""

from types import SimpleNamespace

import torch
from flwr.app import ArrayRecord
from flwr.clientapp import ClientApp
from numpy.testing import assert_allclose
from torch import nn
from torch.optim import SGD, Adam, AdamW

from flwr_scaffold import read_site_state
from flwr_scaffold.clientapp import ScaffoldMod, correct_drift
from flwr_scaffold.serverapp import Scaffold

from .fedavg import fedavg_app
from .federation import Federation, site_of, train
from .problems import arrays_of

SLOPES = torch.tensor([[1.0, -2.0], [3.0, 6.0]])


class Plane(nn.Module):
    """The gradient of either parameter is the mean of the batch."""

    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Parameter(torch.ones(2)), nn.Parameter(torch.ones(2))

    def forward(self, batch):
        return (batch @ (self.a + self.b)).mean()


def plain(model, optimizer, batch, steps=5):
    for _ in range(steps):
        optimizer.zero_grad()
        model(batch).backward()
        optimizer.step()


def federate_under_the_mod(make_optimizer, loop):
    """Round 1 gives the controls. Its model is thrown away, so round 2 starts from the same."""

    def fit(site, number, arrays):
        model = Plane()
        loop(model, make_optimizer(model), SLOPES[site].repeat(4, 1))
        return arrays_of(model), 4

    class StartingOver(Scaffold):
        def aggregate_train(self, server_round, replies):
            arrays, metrics = super().aggregate_train(server_round, replies)
            return ArrayRecord(Plane().state_dict()) if server_round == 1 else arrays, metrics

    federation = Federation(fedavg_app(fit, mods=[ScaffoldMod()]), 2)
    run = train("message", federation, arrays_of(Plane()), 2, kind=StartingOver, guard=False)
    states = [read_site_state(federation.context(site)) for site in (0, 1)]
    return SimpleNamespace(final=run.final, states=states)


def federate(make_optimizer, loop, make_model=Plane, rounds=1, guard=False, **options):
    app = ClientApp()

    @app.train()
    def handle(message, context):
        model = make_model()
        optimizer = make_optimizer(model)
        with correct_drift(message, context, model, optimizer, **options) as local:
            loop(model, optimizer, SLOPES[site_of(context)].repeat(4, 1))
        return local.reply(num_examples=4, metrics={"site": torch.tensor(site_of(context))})

    federation = Federation(app, 2)
    run = train("message", federation, arrays_of(make_model()), rounds, guard=guard)
    states = [
        read_site_state(federation.context(site), options.get("state_dir")) for site in (0, 1)
    ]
    return SimpleNamespace(final=run.final, states=states, metrics=run.metrics)


def check(make_optimizer, loop=plain, make_model=Plane, steps=5, mod=False, **options):
    if mod:
        run = federate_under_the_mod(make_optimizer, loop)
    else:
        run = federate(make_optimizer, loop, make_model, **options)
    for state, slope in zip(run.states, SLOPES, strict=True):
        assert state.steps == steps
        assert_allclose(list(state.control.values()), [slope, slope], rtol=1e-6)
    model = make_model()
    loop(model, make_optimizer(model), SLOPES.mean(0).repeat(4, 1))
    assert_allclose(list(run.final.values()), list(arrays_of(model).values()), atol=2e-6)
    return run


def sgd(model):
    return SGD(model.parameters(), 0.1)


class CallsSuper(SGD):
    def step(self, closure=None):
        return super().step(closure)


def calls_super(model):
    sgd(model)  # torch hooks a class's step() when the first of its kind is made
    return CallsSuper(model.parameters(), 0.1)


OPTIMIZERS = {
    "sgd": sgd,
    "momentum": lambda model: SGD(model.parameters(), 0.1, 0.9, weight_decay=0.1),
    "nesterov": lambda model: SGD(model.parameters(), 0.1, 0.9, nesterov=True, foreach=True),
    "maximize": lambda model: SGD(model.parameters(), 0.1, maximize=True),
    "adam": lambda model: Adam(model.parameters(), 0.1, eps=1.0),  # a large eps lets size matter
    "adamw": lambda model: AdamW(model.parameters(), 0.1, eps=1.0, weight_decay=0.5),
    "fused adamw": lambda model: AdamW(model.parameters(), 0.1, eps=1.0, fused=True),
    "rmsprop": lambda model: torch.optim.RMSprop(model.parameters(), 0.01, eps=1.0),
    "groups": lambda model: SGD(
        [{"params": [model.a], "momentum": 0.5}, {"params": [model.b], "lr": 0.01}], 0.1
    ),
    "subclass": calls_super,
}
