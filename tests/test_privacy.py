"""Clipping and noise that users add: the control is behind them too, or it stays at the site."""

import cProfile
import random
import secrets
import sys
from contextlib import nullcontext
from itertools import product
from operator import methodcaller

import numpy as np
import pytest
import torch
from flwr.clientapp import ClientApp
from flwr.clientapp.mod import LocalDpMod
from torch import nn
from torch.optim import SGD, Optimizer

from flwr_scaffold import ScaffoldError
from flwr_scaffold.clientapp import ScaffoldMod, correct_drift, uncorrected

from .fedavg import fedavg_app
from .federation import Federation, header, train, warnings_in
from .problems import Point, arrays_of
from .sites import FORMS, descend, expected, federate, loss, sgd

START = {"x": np.linspace(-1, 1, 30)}
SECURE = {"mod": {"secure_aggregation": True}, "secure_aggregation": True}
REFUSAL = "The site will not send its gradient: .*{}.*Opacus.*send_raw_gradients=True"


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


class Indirect(Wrapper):
    def step(self):
        clip(self)
        methodcaller("step")(self.base)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("loop", "optimizer"),
    [(with_a_late_hook, sgd), (plain, Subclass), (plain, Wrapper), (plain, Indirect)],
)
def test_the_server_learns_no_gradient_above_the_clip(form, loop, optimizer, caplog):
    run = federate(loop, START, 2, form, optimizer)
    (control,) = run.strategy.control.values()
    assert 0.04 < np.abs(control).max() <= 0.1 and not warnings_in(caplog)


def assert_is_refused(loop, form="mod", optimizer=sgd, seen="", start=START, **options):
    """The run stops, and no reply has held an array or a masked vector."""
    replies = []
    with pytest.raises(ScaffoldError, match=REFUSAL.format(seen)):
        federate(loop, start, 1, form, optimizer, replies=replies, **options)
    for reply in (reply for reply in replies if reply.has_content()):
        assert not any(header(reply).get("names", {}).values())
        assert "masked_params" not in reply.content.get("secaggplus_configs", {})


def own_step(draw):
    class Own(Optimizer):
        def __init__(self, parameters):
            super().__init__(parameters, {})
            self.generator, self.steps = torch.Generator(), 0

        @torch.no_grad()
        def step(self, closure=None):
            with torch.enable_grad():
                closure and closure()
            for x in (x for x in self.param_groups[0]["params"] if x.grad is not None):
                self.steps += 1
                x -= 0.02 * (x.grad + 1e-9 * draw(self, x))

    return Own


GENERATOR = np.random.default_rng(0)
DRAWS = {
    "torch": lambda _, x: torch.randn_like(x),
    "the optimiser's generator": lambda own, _: torch.randn((), generator=own.generator),
    "a new torch generator": lambda *_: torch.rand((), generator=torch.Generator().manual_seed(1)),
    "numpy": lambda *_: np.random.laplace(),
    "a module's generator": lambda *_: GENERATOR.normal(),
    "a new numpy generator": lambda *_: np.random.default_rng().normal(),
    "python": lambda *_: random.gauss(0, 1),
    "secrets": lambda *_: secrets.SystemRandom().random(),
    "in every fifth step": lambda own, x: torch.randn_like(x) if own.steps % 5 == 0 else 0,
}


@pytest.mark.parametrize("draw", DRAWS)
def test_a_step_that_draws_random_numbers_is_refused(draw):
    assert_is_refused(plain, "mod", own_step(DRAWS[draw]), "Own draws random numbers")


class Langevin(SGD):
    def step(self):
        super().step()
        for x in (x for x in self.param_groups[0]["params"] if x.grad is not None):
            x.data += 1e-9 * torch.randn_like(x)


def noised(x, *_):
    return x + torch.randn_like(x) * 3


def ending_with(change):
    """A loop whose returned weights are `change(y, x)`."""

    def loop(p, optimizer, site, number):
        torch.manual_seed(site)
        start = p["x"].detach().clone()
        plain(p, optimizer, site, number)
        p["x"].data = change(p["x"].detach(), start)

    return loop


def noise_in_every_step(p, optimizer, site, _):
    torch.manual_seed(site)
    for _ in range(20):
        descend(optimizer, lambda: 1e-4 * loss(p["x"], site), 1)
        p["x"].data += 0.003 * torch.randn_like(p["x"])


def noise_and_a_personal_copy(p, optimizer, site, number):
    ending_with(noised)(p, optimizer, site, number)
    with uncorrected():
        descend(sgd([own := torch.zeros(1, requires_grad=True)]), lambda: loss(own, site))


def noise_and_a_bare_except(p, optimizer, site, number):
    try:
        plain(p, optimizer, site, number)
    except ScaffoldError:
        return


NOISY = {
    "returned": (ending_with(noised), sgd),
    "between steps": (noise_in_every_step, sgd),
    "before a personal copy": (noise_and_a_personal_copy, sgd),
    "own step": (plain, own_step(DRAWS["torch"])),
    "after super": (plain, Langevin),
    "swallowed": (noise_and_a_bare_except, Langevin),
}


@pytest.mark.parametrize(
    ("noise", "form"), [*product(NOISY, FORMS), ("returned", "secure"), ("own step", "secure")]
)
def test_late_noise_is_refused_before_anything_leaves(noise, form):
    """With a warm start, that is at enrolment."""
    loop, optimizer = NOISY[noise]
    form, options = ("mod", SECURE) if form == "secure" else (form, {})
    assert_is_refused(loop, form, optimizer, **options)


@pytest.mark.parametrize("form", FORMS[2:])
@pytest.mark.parametrize("noise", ["returned", "between steps", "own step"])
def test_it_is_refused_without_a_warm_start_too(noise, form):
    loop, optimizer = NOISY[noise]
    with pytest.raises(ScaffoldError, match=REFUSAL.format("")):
        federate(loop, START, 1, form, optimizer, init="zeros")


@pytest.mark.parametrize("form", [*FORMS, "secure"])
@pytest.mark.parametrize("how", ["send_raw_gradients", "no controls"])
def test_with_consent_or_without_controls_nothing_is_refused(how, form, caplog):
    form, options = ("mod", dict(SECURE)) if form == "secure" else (form, {"mod": {}})
    if how == "no controls":
        options["controls"] = False
    else:
        options["mod"] = options["mod"] | {"send_raw_gradients": True}
    run = federate(ending_with(noised), START, 1, form, Langevin, **options)
    assert run.total("accepted") == 4 and not warnings_in(caplog)


def test_flowers_dp_mod_is_refused_under_any_name():
    def renamed(message, context, call_next):
        reply = call_next(message, context)
        return LocalDpMod(1, 1, 1, 0.1)(message, context, lambda *_: reply)

    np.random.seed(0)
    assert_is_refused(plain, mods=[renamed], seen="'x' ends outside the range")


@pytest.mark.parametrize(
    "after", [lambda y: y.half().double(), lambda y: y.clamp(-6, 6), lambda y: y.round(decimals=2)]
)
def test_noise_cannot_hide_behind_a_rounding_or_a_clamp(after):
    assert_is_refused(ending_with(lambda y, _: after(noised(y))))


@pytest.mark.parametrize("noise", [True, False])
def test_noise_between_the_block_and_the_reply_is_refused_and_fine_tuning_is_not(noise):
    app = ClientApp()

    @app.train()
    def handle(message, context):
        optimizer = sgd((model := Point(30)).parameters())
        with correct_drift(message, context, model, optimizer) as local:
            descend(optimizer, lambda: loss(model.x, 1))
        if noise:
            model.x.data = noised(model.x.data)
        else:
            descend(optimizer, lambda: loss(model.x, 3))
        return local.reply(1)

    with pytest.raises(ScaffoldError, match=REFUSAL.format("")) if noise else nullcontext():
        assert train("message", Federation(app, 1), arrays_of(Point(30)), 1).total("accepted") == 1


def test_a_running_profiler_goes_on_and_the_step_is_still_watched():
    with cProfile.Profile() as profile:
        assert_is_refused(plain, "mod", own_step(DRAWS["a new numpy generator"]))
        assert sys.getprofile() is profile


# What is no noise.


@pytest.mark.parametrize("form", FORMS)
def test_a_step_of_ones_own_that_draws_nothing_is_only_mentioned(form, caplog):
    """Its closure and the loop around it use random numbers, as dropout and shuffling do."""

    def loop(p, optimizer, site, _):
        def closure():
            optimizer.zero_grad()
            (loss(p["x"], site) + torch.rand(()) + np.random.rand() + random.random()).backward()

        for step in np.random.default_rng().permutation(10):
            optimizer.step(closure) if step % 2 else (closure(), optimizer.step())

    run = federate(loop, {"x": [0.0]}, 3, form, own_step(lambda *_: 0))
    assert run.final["x"] == expected(form) and not warnings_in(caplog)
    assert caplog.text.count("Own has a step of its own") == 1


class NoiseFirst(SGD):
    def step(self):
        (x,) = self.param_groups[0]["params"]
        x.grad += torch.randn_like(x)
        super().step()


class LossAfterwards(Wrapper):
    def step(self, closure):
        self.base.step()
        return closure()


@pytest.mark.parametrize("form", FORMS)
def test_a_wrapper_may_draw_before_the_inner_step_or_in_its_closure(form, caplog):
    def with_dropout(p, optimizer, site, _):
        loss(p["x"], site).backward()
        optimizer.step(lambda: nn.functional.dropout(p["x"]))

    for loop, optimizer in (plain, NoiseFirst), (with_dropout, LossAfterwards):
        assert federate(loop, START, 2, form, optimizer).total("accepted") == 8
    assert not warnings_in(caplog)


def test_a_compiled_step_of_ones_own(caplog):
    def loop(p, optimizer, site, _):
        step = torch.compile(optimizer.step, backend="eager")
        for _ in range(10):
            optimizer.zero_grad()
            loss(p["x"], site).backward()
            step()

    run = federate(loop, {"x": [0.0]}, 2, "mod", own_step(lambda *_: 0))
    assert run.final["x"] == expected("mod", 2) and not warnings_in(caplog)


def to_grid(y, unit):
    return (y / unit).round() * unit


CHANGES = {
    "halfway": lambda y, x: (x + y) / 2,
    "a clipped update": lambda y, x: x + (y - x) * (0.1 / (y - x).norm()).clamp(max=1),
    "pruned": lambda y, _: y * (y.abs() > y.abs().median()),
    "a random mask": lambda y, _: y * (torch.rand_like(y) > 0.3),
    "a lasso": lambda y, _: nn.functional.softshrink(y, 0.02),
    "clamped": lambda y, _: y.clamp(-0.1, 0.1),
    "clamped away from zero": lambda y, _: y.clamp(min=0.25),
    "normalised": lambda y, _: 9 * y / y.norm(),
}
ROUNDINGS = {
    "bfloat16": lambda y, _: y.bfloat16().to(y.dtype),
    "one decimal": lambda y, _: y.round(decimals=1),
    "8 bits by row": lambda y, _: to_grid(y, y.abs().amax(-1, keepdim=True) / 127),
    "4 bits": lambda y, _: to_grid(y, y.abs().max() / 7),
}


def on_a_network(handle, rate, rounds=4):
    """`handle(model, step, site)` trains a small network with dropout, and returns a state dict."""

    def network():
        return nn.Sequential(nn.Linear(6, 16), nn.Dropout(0.2), nn.Tanh(), nn.Linear(16, 3))

    def fit(site, number, arrays):
        optimizer = sgd((model := network()).parameters(), rate, momentum=0.9)
        model.load_state_dict(dict(zip(model.state_dict(), map(torch.tensor, arrays), strict=True)))

        def step():
            descend(optimizer, lambda: (model(torch.randn(4, 6)) - site).square().mean(), 1)

        return {name: tensor.numpy() for name, tensor in handle(model, step, site).items()}, 1

    torch.manual_seed(0)
    federation = Federation(fedavg_app(fit, mods=[ScaffoldMod()]), 2)
    return train("message", federation, arrays_of(network()), rounds, server_momentum=0.5)


# The smaller rate stands for a converged run, in which a step is far shorter than any change.
every_rate = pytest.mark.parametrize("rate", [0.05, 1e-6])


@every_rate
@pytest.mark.parametrize(
    ("change", "each_step"), [*product(CHANGES, (False, True)), *product(ROUNDINGS, [False])]
)
def test_a_change_that_is_no_noise_is_not_refused(change, each_step, rate, caplog):
    def handle(model, step, site):
        starts = [weight.detach().clone() for weight in model.parameters()]
        for index in range(4):
            step()
            for weight, start in zip(model.parameters(), starts, strict=True):
                if each_step or index == 3:
                    weight.data = (CHANGES | ROUNDINGS)[change](weight.detach(), start)
        return model.state_dict()

    assert on_a_network(handle, rate).total("accepted") == 8
    assert not warnings_in(caplog)


@every_rate
@pytest.mark.parametrize("kept", [False, True], ids=["of one round", "kept across rounds"])
@pytest.mark.parametrize(
    "blend",
    [
        torch.optim.swa_utils.get_ema_avg_fn(0.9),
        torch.optim.swa_utils.get_swa_avg_fn(),
        lambda best, now, count: now if count == 2 else best,
    ],
    ids=["ema", "swa", "best"],
)
def test_an_average_or_a_best_model_is_not_refused(blend, kept, rate, caplog):
    def handle(model, step, site):
        if not kept or site not in averages:
            averages[site] = torch.optim.swa_utils.AveragedModel(model, avg_fn=blend)
        for _ in range(4):
            step()
            averages[site].update_parameters(model)
        return averages[site].module.state_dict()

    averages = {}
    assert on_a_network(handle, rate).total("accepted") == 8 and not warnings_in(caplog)


@every_rate
def test_noise_of_a_thirtieth_on_one_layer_of_that_network_is_refused(rate):
    def handle(model, step, site):
        step()
        model[0].weight.data += torch.randn(16, 6) / 30
        return model.state_dict()

    with pytest.raises(ScaffoldError, match=REFUSAL.format("'0.weight' ends outside")):
        on_a_network(handle, rate)


@pytest.mark.parametrize("form", ["mod", "correct_drift"])
def test_a_run_that_has_converged_with_a_lasso_and_a_clamp(form, caplog):
    def loop(p, optimizer, site, _):
        for _ in range(3):
            descend(optimizer, lambda: loss(p["x"], site) + loss(p["scale"], site), 1)
            p["x"].data = nn.functional.softshrink(p["x"].data, 0.075)
        p["scale"].data.clamp_(min=4.5)

    start = {"x": [1.0, -1.0, 0.5], "scale": [0.1]}
    run = federate(loop, start, 30, form, lambda parameters: sgd(parameters, 0.1))
    assert run.final["x"] == pytest.approx((47 - 4 * 0.75) / 15, abs=1e-6)
    assert run.total("accepted") == 120 and not warnings_in(caplog)
