"""Problem Q for a handler that is one function of a dict of tensors, in each form of site."""

import copy

import numpy as np
import pytest
import torch
from flwr.clientapp import ClientApp
from torch import nn

from flwr_scaffold import ScaffoldClient
from flwr_scaffold.clientapp import ScaffoldMod, correct_drift

from . import reference
from .fedavg import fedavg_app
from .federation import Federation, site_of, train

CURVATURES, CENTRES, OPTIMUM = (1, 2, 4, 8), (-3, 1, 2, 5), 47 / 15
FORMS = "mod", "legacy mod", "correct_drift", "ScaffoldClient"


def loss(x, site):
    return (CURVATURES[site] * (x - CENTRES[site]) ** 2 / 2).sum()


def descend(optimizer, loss_of, steps=10):
    for _ in range(steps):
        optimizer.zero_grad()
        loss_of().backward()
        optimizer.step()


def expected(form, rounds=3, start=0.0, curvatures=CURVATURES):
    """The reference's x, after rounds of ten steps of 0.02. The mod has no warm start."""

    def gradient(site, x, _):
        return curvatures[site] * (x - CENTRES[site])

    method = reference.from_first_rounds if "mod" in form else reference.scaffold
    *_, last = method(start, gradient, [1] * 4, [[0, 1, 2, 3]] * rounds, 10, 0.02)
    return pytest.approx(last if "mod" in form else last[0], abs=1e-9)


def sgd(parameters, rate=0.02, **options):
    return torch.optim.SGD(parameters, rate, **options)


def federate(
    loop, start, rounds=40, form="mod", optimizer=sgd, mod=None, mods=(), replies=None, **options
):
    """`loop(parameters, optimizer, site, round)` trains. Under the mod it may return tensors.

    `mod` has the site's arguments, in any form. The list `replies` gets all that leaves a site.
    """
    start = {name: np.array(values) for name, values in start.items()}

    def model_with(arrays):
        model = nn.Module()
        for name, tensor in zip(start, map(torch.tensor, arrays), strict=True):
            if tensor.is_floating_point():
                model.register_parameter(name, nn.Parameter(tensor))
            else:
                model.register_buffer(name, tensor)
        return model, model.state_dict(keep_vars=True), optimizer(list(model.parameters()))

    def fit(site, number, arrays):
        _, tensors, stepper = model_with(arrays)
        tensors = loop(tensors, stepper, site, number) or tensors
        return {name: tensors[name].detach().numpy() for name in start}, 1

    def client_fn(context):
        model, tensors, stepper = model_with(start.values())

        class Client(ScaffoldClient):
            def train_loop(self, config):
                loop(tensors, stepper, site_of(context), config["server-round"])

        return Client(context, model, [], None, stepper, num_examples=1, **mod or {}).to_client()

    def with_block(message, context):
        model, tensors, stepper = model_with(start.values())
        with correct_drift(message, context, model, stepper, **mod or {}) as local:
            loop(tensors, stepper, site_of(context), message.content["config"]["server-round"])
        return local.reply(1)

    api = "message" if form in ("mod", "correct_drift") else "numpy-client"
    apps = {"correct_drift": with_block, "ScaffoldClient": ClientApp(client_fn)}
    app = apps.get(form) or fedavg_app(fit, api, [ScaffoldMod(**mod or {}), *mods])
    federation = Federation(app, 4)

    def respond(site, message, context):
        replies.append(reply := federation.handle(message, context))
        return copy.deepcopy(reply)

    if replies is not None:
        federation.respond = respond
    return train(api, federation, start, rounds, **{"seed": 0} | options)
