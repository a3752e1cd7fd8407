"""Optimisers and loops as people write them."""

import contextlib

import numpy as np
import pytest
import torch
from flwr.clientapp import ClientApp
from numpy.testing import assert_allclose
from torch import nn
from torch.optim import SGD, Optimizer

from flwr_scaffold import ScaffoldError
from flwr_scaffold.clientapp import correct_drift

from .federation import Federation, train, warnings_in
from .loops import OPTIMIZERS, SLOPES, Plane, check, federate, plain, sgd
from .problems import arrays_of


def with_closure(model, optimizer, batch):
    def closure():
        optimizer.zero_grad()
        model(batch).backward()

    for step in range(5):
        optimizer.step(closure) if step % 2 else optimizer.step(closure=closure)


def with_schedule(model, optimizer, batch):
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 5)
    for _ in range(5):
        plain(model, optimizer, batch, 1)
        schedule.step()


def with_accumulation(model, optimizer, batch):
    for _ in range(5):
        for half in batch.chunk(2):
            (model(half) / 2).backward()
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)


@pytest.mark.parametrize("loop", [plain, with_closure, with_schedule, with_accumulation])
@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("mod", [False, True], ids=["correct_drift", "mod"])
def test_the_control_is_the_gradient_and_the_step_is_corrected(mod, name, loop, caplog):
    check(OPTIMIZERS[name], loop, mod=mod)
    assert all("changed the learning rate" in each for each in warnings_in(caplog))
    assert bool(warnings_in(caplog)) == (loop is with_schedule and not mod)


@pytest.mark.parametrize("guard", [False, True])
@pytest.mark.parametrize("unscale", [False, True])
@pytest.mark.parametrize("name", ["sgd", "adamw", "fused adamw"])
def test_a_grad_scaler_that_skips_steps(name, unscale, guard, tmp_path):
    def loop(model, optimizer, batch):
        scaler = torch.amp.GradScaler("cpu")
        for step in range(7):
            optimizer.zero_grad()
            scaler.scale(model(batch) * (np.inf if step in (1, 4) else 1)).backward()
            if unscale:
                scaler.unscale_(optimizer)
            scaler.step(optimizer)
            scaler.update()

    state = check(OPTIMIZERS[name], loop, guard=guard, anchors="full", state_dir=tmp_path).states[0]
    anchors = [anchor["a"] for anchor, _ in state.anchors_and_draws()]
    assert_allclose(state.mean_anchor["a"], np.mean(anchors, 0), rtol=1e-6)


def test_a_step_whose_argument_is_no_closure():
    class Scaled(SGD):
        def step(self, factors):
            self.param_groups[0]["lr"] = 0.1 * sum(factors)
            return super().step()

    def loop(model, optimizer, batch):
        for _ in range(5):
            optimizer.zero_grad()
            model(batch).backward()
            optimizer.step([0.25, 0.5])

    check(lambda model: Scaled(model.parameters()), loop)


@pytest.mark.parametrize("loop", [plain, with_closure])
@pytest.mark.parametrize("mod", [False, True], ids=["correct_drift", "mod"])
def test_a_subclass_may_take_the_step_without_its_parent(mod, loop):
    """Only its first step shows that, and must be corrected like the others."""

    class Rewritten(SGD):
        def step(self, closure=None):
            closure and closure()
            for x in (x for x in self.param_groups[0]["params"] if x.grad is not None):
                self.state[x]["step"] = self.state[x].get("step", 0) + 1
                x.data -= x.grad.mul_(0.1 / self.state[x]["step"])

    check(lambda model: Rewritten(model.parameters()), loop, mod=mod)


def test_the_held_pass_gives_the_learning_rate_back(caplog):
    model, rates = Plane(), []
    optimizer = sgd(model)

    def loop(model, optimizer, batch):
        rates.append(optimizer.param_groups[0]["lr"])
        plain(model, optimizer, batch)
        optimizer.param_groups[0]["lr"] /= 2

    federate(lambda _: optimizer, loop, lambda: model)
    assert rates == [0.1, 0.1, 0.1, 0.05]  # two enrolments, then two sites' rounds
    assert caplog.text.count("which was put back") == 2 and "ScaffoldMod" in caplog.text


def test_the_torch_calls_in_a_step_do_not_grow_with_the_tensors():
    class Count(torch.overrides.TorchFunctionMode):
        calls = 0

        def __torch_function__(self, function, types, args=(), kwargs=None):
            self.calls += function.__name__ not in ("__get__", "data_ptr")  # these compute nothing
            return function(*args, **kwargs or {})

    class Idle(Optimizer):
        def step(self):
            pass

    def calls(tensors):
        def make_model():
            return nn.ParameterList(torch.full((2,), float(index)) for index in range(tensors))

        def loop(model, optimizer, batch):
            for _ in range(2):
                for parameter in model:
                    parameter.grad = batch[0].clone()
                with Count() as count:
                    optimizer.step()
            counts.append(count.calls)

        counts = []
        federate(lambda model: Idle(model.parameters(), {}), loop, make_model, guard=True)
        return counts[-1]

    assert 5 < calls(6) == calls(600) < 25


def test_clipping_bounds_the_draws_and_not_the_correction():
    def loop(model, optimizer, batch):
        optimizer.zero_grad()
        model(batch).backward()
        nn.utils.clip_grad_value_(model.parameters(), 2.0)
        optimizer.step()

    run = federate(sgd, loop)
    assert_allclose([state.control["a"] for state in run.states], [[1, -2], [2, 2]])
    assert_allclose(run.final["a"], [1 - 0.1 * 1.5, 1])


def test_a_projection_after_the_step_is_kept():
    def loop(model, optimizer, batch):
        for _ in range(5):
            plain(model, optimizer, batch, 1)
            model.a.data.clamp_(min=0.5)

    assert_allclose(check(sgd, loop).final["a"], 0.5)


def test_a_compiled_model():
    check(sgd, make_model=lambda: torch.compile(Plane(), backend="aot_eager"))


def test_a_compiled_step():
    def loop(model, optimizer, batch):
        step = torch.compile(lambda: plain(model, optimizer, batch, 1), backend="eager")
        for _ in range(5):
            step()

    check(OPTIMIZERS["adam"], loop)


@pytest.mark.parametrize("kind", [torch.optim.LBFGS, torch.optim.SparseAdam])
def test_unusable_optimisers_are_refused_by_name(kind):
    with pytest.raises(ScaffoldError, match=f"cannot use {kind.__name__}"):
        federate(lambda model: kind(model.parameters()), plain)


class Twice(Optimizer):
    def step(self, closure=None):
        closure(), closure()


def swallows_our_error(model, optimizer, batch):
    with contextlib.suppress(Exception):
        plain(model, sgd(model), batch)
    plain(model, optimizer, batch)


def swallows_an_error(model, optimizer, batch):
    with contextlib.suppress(ZeroDivisionError):
        optimizer.step(lambda: 1 / 0)
    plain(model, optimizer, batch)


@pytest.mark.parametrize(
    ("make_optimizer", "loop", "words"),
    [
        (sgd, lambda model, *_: model.a.data.add_(1), "'a' changed, but the optimiser never"),
        (sgd, lambda model, _, batch: plain(model, sgd(model), batch), "A second optimiser"),
        (sgd, lambda model, ours, x: [plain(model, o, x) for o in (ours, sgd(model))], "A second"),
        (sgd, swallows_our_error, "A second optimiser, SGD"),
        (lambda _: sgd(Plane()), plain, "parameters of this model"),
        (lambda model: Twice(model.parameters(), {}), with_closure, "closure 2 times"),
        (sgd, swallows_an_error, "the loop went on"),
        (
            lambda model: SGD([model.a]),
            lambda model, ours, batch: [
                plain(model, each, batch) for each in (ours, SGD([model.b]))
            ],
            "'b' changed",
        ),
    ],
)
def test_a_loop_that_escapes_the_correction_is_an_error(make_optimizer, loop, words):
    with pytest.raises(ScaffoldError, match=words):
        federate(make_optimizer, loop)


@pytest.mark.parametrize("raises", [False, True])
def test_after_the_block_the_optimiser_is_as_it_was(raises):
    used = []

    def loop(model, optimizer, batch):
        used.append((model, optimizer))
        plain(model, optimizer, batch)
        if raises and len(used) == 4:
            raise MemoryError

    federate(sgd, loop)
    assert len(used) == 4
    for model, optimizer in used:
        before = model.a.detach().clone()
        plain(model, optimizer, torch.ones(1, 2), 1)
        assert_allclose(model.a.detach(), before - 0.1, atol=1e-6)


def test_replying_inside_the_block_is_an_error():
    app = ClientApp()

    @app.train()
    def handle(message, context):
        model = Plane()
        with correct_drift(message, context, model, sgd(model)) as local:
            return local.reply(num_examples=1)

    with pytest.raises(ScaffoldError, match=r"Call reply\(\) after"):
        train("message", Federation(app, 1), arrays_of(Plane()), 1)


@pytest.mark.parametrize("guard", [False, True])
def test_no_step_reads_a_tensor_on_the_host(guard):
    """Such a read is what makes the host wait for a GPU."""
    seen = set()

    class Watch(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.add(function.overloadpacket.__name__)
            return function(*args, **kwargs or {})

    def loop(model, optimizer, batch):
        scaler = torch.amp.GradScaler("cpu")
        for step in range(3):
            optimizer.zero_grad()
            scaler.scale(model(batch)).backward()
            with Watch() if step else contextlib.nullcontext():
                scaler.step(optimizer)
            scaler.update()

    federate(OPTIMIZERS["fused adamw"], loop, guard=guard)
    assert "_foreach_add_" in seen and "_local_scalar_dense" not in seen


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("guard", [False, True])
def test_fp16_with_fused_adamw_on_a_gpu(guard):
    def loop(model, optimizer, batch):
        model.cuda()
        scaler = torch.amp.GradScaler("cuda", init_scale=2.0**15)
        for _ in range(12):  # the first steps overflow
            optimizer.zero_grad()
            with torch.autocast("cuda", torch.float16):
                loss = model(batch.cuda())
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()

    run = federate(OPTIMIZERS["fused adamw"], loop, guard=guard)
    for state, slope in zip(run.states, SLOPES, strict=True):
        assert 0 < state.steps < 12
        assert_allclose(state.control["a"], slope, rtol=1e-3)


def test_a_fused_step_under_a_scaler_may_have_no_gradient():
    def loop(model, optimizer, batch):
        optimizer.found_inf, optimizer.grad_scale = 0, torch.ones(())  # as GradScaler sums none
        optimizer.step()
        del optimizer.found_inf, optimizer.grad_scale
        plain(model, optimizer, batch)

    check(OPTIMIZERS["fused adamw"], loop)


def test_a_sharded_parameter_is_refused_by_name_with_a_given_model_too():
    def sharded():
        (model := Plane()).a.device_mesh = None  # what makes a DTensor
        return model

    with pytest.raises(ScaffoldError, match="DTensor"):
        federate(lambda model: SGD(model.parameters(), 0.1), plain, sharded)
