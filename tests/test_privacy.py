"""Clipping and noise that users add: the control is behind them too, or the site says that not."""

import numpy as np
import pytest
import torch
from flwr.clientapp.mod import LocalDpMod
from torch.optim import SGD, Optimizer

from .federation import warnings_in
from .sites import FORMS, descend, federate, loss, sgd

START = {"x": np.linspace(-1, 1, 30)}


def plain(p, optimizer, site, _):
    descend(optimizer, lambda: loss(p["x"], site))


def clip(optimizer, *_):
    optimizer.param_groups[0]["params"][0].grad.clamp_(-0.1, 0.1)


def with_a_late_hook(p, optimizer, site, number):
    optimizer.register_step_pre_hook(clip)
    plain(p, optimizer, site, number)


class Subclass(SGD):
    def step(self):
        clip(self)
        super().step()


class Wrapper(Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})
        self.base = sgd(parameters)

    def step(self):
        clip(self)
        self.base.step()


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("loop", "optimizer"), [(with_a_late_hook, sgd), (plain, Subclass), (plain, Wrapper)]
)
def test_the_server_learns_no_gradient_above_the_clip(form, loop, optimizer, caplog):
    run = federate(loop, START, 2, form, optimizer)
    (control,) = run.strategy.control.values()
    assert 0.04 < np.abs(control).max() <= 0.1 and not warnings_in(caplog)


class Noising(Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})

    @torch.no_grad()
    def step(self):
        for x in self.param_groups[0]["params"]:
            if x.grad is not None:
                x -= 0.02 * self.protect(x.grad)

    def protect(self, gradient):
        return noised(gradient, None)


class Clamping(Noising):
    @torch.no_grad()
    def step(self):
        for x in self.param_groups[0]["params"]:
            if x.grad is not None:
                x -= 0.02 * x.grad.clamp_(-0.1, 0.1)


class ThroughData(Noising):
    def protect(self, gradient):
        return gradient.data.clamp_(-0.1, 0.1)


class OwnGenerator(Noising):
    def __init__(self, parameters):
        super().__init__(parameters)
        self.random = torch.Generator()

    def protect(self, gradient):
        return gradient + torch.randn(gradient.shape, generator=self.random)


def assert_is_announced(caplog):
    """Each site says so once, and then the server does."""
    *at_sites, at_server = warnings = warnings_in(caplog)
    assert all("the control is not protected" in each for each in warnings)
    assert len(set(at_sites)) == 4 and at_server.startswith("At sites '0', '1', '2', '3'")
    return len(at_sites)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("optimizer", [Noising, Clamping, ThroughData, OwnGenerator])
def test_a_step_that_protects_too_late_is_announced(form, optimizer, caplog):
    federate(plain, START, 3, form, optimizer)
    assert assert_is_announced(caplog) == 4


class Plain(Noising):
    def protect(self, gradient):
        return gradient


def test_a_step_of_ones_own_that_shows_nothing_is_only_mentioned(caplog):
    federate(plain, START, 2, optimizer=Plain)
    assert caplog.text.count("Plain has a step of its own") == 1 and not warnings_in(caplog)


def noised(x, start):
    return x + 0.3 * torch.randn_like(x)


def clipped(x, start):
    return start + (x - start) * 0.125 / (x - start).norm()


def halfway(x, start):
    return (x + start) / 2


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("protect", [noised, clipped, halfway])
def test_a_change_to_the_returned_arrays_is_announced(form, protect, caplog):
    def loop(p, optimizer, site, number):
        torch.manual_seed(site)
        start = p["x"].detach().clone()
        plain(p, optimizer, site, number)
        p["x"].data = protect(p["x"].detach(), start)

    federate(loop, START, 3, form)
    assert assert_is_announced(caplog) == 4


def test_flowers_dp_mod_is_announced_under_any_name(caplog):
    def renamed(message, context, call_next):
        reply = call_next(message, context)
        return LocalDpMod(1, 1, 1, 0.1)(message, context, lambda *_: reply)

    federate(plain, START, 2, mods=[renamed])
    assert assert_is_announced(caplog) == 4


@pytest.mark.parametrize(
    "harmless",
    [
        lambda x, _: x.clamp(-0.5, 0.5),
        lambda x, _: x.bfloat16().double(),
        lambda x, _: x * (x > 0),
    ],
    ids=["clamped", "rounded", "pruned"],
)
def test_other_changes_to_them_are_not(harmless, caplog):
    def loop(p, optimizer, site, number):
        start = p["x"].detach().clone()
        plain(p, optimizer, site, number)
        return {"x": harmless(p["x"].detach(), start)}

    assert federate(loop, START, 3).total("accepted") == 12 and not warnings_in(caplog)


def test_noise_after_every_step_is_announced_too(caplog):
    def loop(p, optimizer, site, _):
        for _ in range(3):
            descend(optimizer, lambda: loss(p["x"], site), 1)
            p["x"].data = noised(p["x"].data, None)

    federate(loop, START, 2)
    assert assert_is_announced(caplog) == 4
