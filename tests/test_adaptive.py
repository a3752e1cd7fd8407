"""A site tells the server whether its optimiser is Adam or its kin."""

import pytest
import schedulefree
import torch
from torch import optim

from .federation import header
from .sites import FORMS, descend, federate, loss, sgd


class Lion(optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1, "betas": (0.9, 0.99)})

    def step(self):
        for x in self.param_groups[0]["params"]:
            if x.grad is not None:
                x.data -= 0.1 * x.grad.sign()


class AroundAdam(optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})
        self.base = optim.Adam(parameters)

    def step(self):
        self.base.step()


def loop(p, optimizer, site, _):
    getattr(optimizer, "train", lambda: None)()
    descend(optimizer, lambda: loss(p["x"], site), 1)


def reported(form, optimizer, loop=loop):
    """What site 0 says when it enrols, and when it has trained."""
    replies = []
    federate(loop, {"x": [1.0]}, 1, form, optimizer, replies=replies)
    return [each["adaptive"] for each in map(header, replies) if each["site"] == "0"]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("optimizer", [sgd, optim.AdamW, AroundAdam])
def test_every_form_of_site_reports_it(form, optimizer):
    adaptive = optimizer is not sgd
    assert reported(form, optimizer) == [adaptive and "mod" not in form, adaptive]


KIN = [optim.NAdam, optim.RMSprop, optim.Adagrad, optim.Adadelta, optim.Adafactor, optim.Rprop]
KIN += [Lion, schedulefree.AdamWScheduleFree]


@pytest.mark.parametrize("optimizer", [*KIN, optim.ASGD, schedulefree.SGDScheduleFree])
def test_the_kin_of_adam_and_of_sgd(optimizer):
    assert reported("mod", optimizer)[-1] == (optimizer in KIN)


def test_adam_on_a_personal_head_does_not_count():
    def with_a_head(p, optimizer, site, number):
        head = torch.zeros(3, requires_grad=True)
        descend(optim.Adam([head]), lambda: loss(head, site), 1)
        loop(p, optimizer, site, number)

    assert reported("mod", sgd, with_a_head) == [False, False]
