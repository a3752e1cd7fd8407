"""Steps that are not what they seem: each is right, refused by name, or warned of."""

import ast
import io
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.optim import Optimizer

from flwr_scaffold import ScaffoldError
from flwr_scaffold.clientapp import correct_gradients, uncorrected

from .federation import warnings_in
from .sites import CENTRES, CURVATURES, FORMS, OPTIMUM, descend, expected, federate, loss, sgd

X, XY = {"x": [0.0]}, {"x": [0.0], "y": [0.5]}
SECURE = {"mod": {"secure_aggregation": True}, "secure_aggregation": True}
every_form = pytest.mark.parametrize("form", FORMS)


def meta_learning(block):
    def loop(p, outer, site, _):
        x = p["x"]
        for _ in range(10):
            kept = x.detach().clone()
            with block():
                descend(sgd([x], 0.05), lambda: loss(x, site), 1)
            outer.zero_grad()
            loss(x, site).backward()
            x.data.copy_(kept)
            outer.step()

    return loop


def with_a_trial(block):
    def loop(p, optimizer, site, _):
        kept = p["x"].detach().clone()
        with block():
            descend(optimizer, lambda: ((p["x"] - 100 * site) ** 2).sum())
        p["x"].data.copy_(kept)
        descend(optimizer, lambda: loss(p["x"], site))

    return loop


@every_form
@pytest.mark.parametrize(("loop", "inner_rate"), [(meta_learning, 0.05), (with_a_trial, 0)])
def test_uncorrected_steps_stay_out_of_the_control(form, loop, inner_rate, caplog):
    pulls = [h * (1 - inner_rate * h) for h in CURVATURES]
    assert federate(loop(uncorrected), X, 3, form).final["x"] == expected(form, curvatures=pulls)
    assert not warnings_in(caplog)


@pytest.mark.parametrize(
    ("loop", "form"), [(meta_learning, "mod"), *((with_a_trial, form) for form in FORMS)]
)
def test_undone_steps_are_warned_of_once(loop, form, caplog):
    federate(loop(torch.enable_grad), X, 3, form)
    (warning,) = warnings_in(caplog)
    assert "undoes them" in warning and "uncorrected()" in warning


def test_a_personal_copy_may_be_trained_first_and_the_model_tuned_last(caplog):
    def loop(p, optimizer, site, _):
        own = p["x"].detach().clone().requires_grad_()
        with uncorrected():
            descend(sgd([own]), lambda: loss(own, 0))
            assert correct_gradients([7]) == [7]
        descend(optimizer, lambda: loss(p["x"], site))
        with uncorrected():
            descend(optimizer, lambda: loss(p["x"], 3), 1)

    federate(loop, X, 3)
    assert not warnings_in(caplog)


@pytest.mark.parametrize(
    "between",
    [
        lambda x: x.clamp_(-0.1, 0.2),
        lambda x: x.mul_(torch.arange(len(x)) % 2),
        lambda x: x.div_(x.norm()),
        lambda x: x.mul_(0.9),
    ],
    ids=["clamp", "mask", "projection", "decay"],
)
@pytest.mark.parametrize("start", [[0.2, 0.2], np.linspace(-0.1, 0.2, 40)], ids=["2", "40"])
def test_other_moves_between_steps_gain_no_warning(between, start, caplog):
    def loop(p, optimizer, site, _):
        for _ in range(10):
            descend(optimizer, lambda: loss(p["x"], site), 1)
            between(p["x"].data)

    assert federate(loop, {"x": start}, 8).total("accepted") == 32 and not warnings_in(caplog)


def branch(omit):
    def loop(p, _, site, __):
        x, y = p["x"].detach().numpy(), p["y"].detach().numpy()
        for step in range(8):
            used = step % CURVATURES[site] == 0
            gradients = {"x": CURVATURES[site] * (x - CENTRES[site]) if used else None, "y": y - 1}
            if omit and not used:
                del gradients["x"]
            gradients = correct_gradients(gradients)
            x = x if gradients.get("x") is None else x - 0.1 * gradients["x"]
            y = y - 0.1 * gradients["y"]
        return {"x": torch.tensor(x), "y": torch.tensor(y)}

    return loop


def test_a_missing_gradient_is_a_zero_gradient(caplog):
    assert federate(branch(omit=False), XY).final["x"] == pytest.approx(np.mean(CENTRES))
    assert not warnings_in(caplog)
    federate(branch(omit=True), XY, 2)
    assert "give None" in warnings_in(caplog)[0]


def in_turn(p, _, site, number):
    x = p["xy"[number % 2]]
    descend(sgd([x]), lambda: loss(x, site))


def in_turn_by_hand(p, _, site, number):
    x = p["xy"[number % 2]].detach().numpy()
    for _ in range(10):
        gradients = [None, None]
        gradients[number % 2] = CURVATURES[site] * (x - CENTRES[site])
        x -= 0.02 * correct_gradients(gradients)[number % 2]


@pytest.mark.parametrize(
    ("loop", "rounds", "options"),
    [
        (in_turn, 50, {}),
        (in_turn, 50, {"bits": 4}),
        (in_turn, 40, SECURE),
        (in_turn_by_hand, 50, {}),
    ],
)
def test_a_parameter_that_rests_keeps_its_control(loop, rounds, options, caplog):
    run = federate(loop, XY, rounds, **options)
    assert run.final == pytest.approx({"x": OPTIMUM, "y": OPTIMUM}, abs=1e-4)
    assert not warnings_in(caplog)


@pytest.mark.parametrize("options", [{}, SECURE], ids=["plain", "secure"])
def test_a_control_that_a_site_leaves_to_the_others_is_dropped(options):
    def loop(p, _, site, number):
        trained = [p["x"]] if site == 3 and number > 2 else [p["x"], p["y"]]
        descend(sgd(trained, 0.05), lambda: sum(loss(each, site) for each in trained))

    assert federate(loop, XY, 40, **options).final["y"] == pytest.approx(7 / 7, abs=1e-4)


@pytest.mark.parametrize("moving", [False, True])
def test_a_mask_that_moves_between_rounds_is_warned_of(moving, caplog):
    def loop(p, optimizer, site, number):
        descend(optimizer, lambda: loss(p["x"][number % 2 * moving :: 2], site))

    federate(loop, {"x": np.ones(8)}, 3)
    assert ["moving mask" in each for each in warnings_in(caplog)] == [True] * moving


@every_form
@pytest.mark.parametrize("share", [lambda g: g, lambda g: g.view(1)], ids=["same", "view"])
def test_a_shared_gradient_is_corrected_once_for_each_parameter(form, share):
    def loop(p, optimizer, site, _):
        for _ in range(10):
            p["x"].grad = CURVATURES[site] * (p["x"] + p["y"] - CENTRES[site]).detach() / 2
            p["y"].grad = share(p["x"].grad)
            optimizer.step()

    assert sum(federate(loop, XY, 3, form).final.values()) == expected(form, start=0.5)


def test_a_gradient_that_two_optimisers_parameters_share_is_refused():
    def loop(p, *_):
        p["x"].grad = p["y"].grad = torch.ones(1).double()
        sgd([p["x"]]).step(), sgd([p["y"]]).step()

    with pytest.raises(ScaffoldError, match="share one gradient tensor"):
        federate(loop, XY, 1)


@pytest.mark.parametrize("ties", [lambda site, n: n <= 3, lambda site, n: n <= 3 and site < n])
def test_an_array_is_tied_only_where_and_while_the_app_ties_it(ties):
    def loop(p, _, site, number):
        descend(sgd([p["x"]]), lambda: loss(p["x"], site))
        returned[number].append((target := p["x" if ties(site, number) else "target"]).item())
        return {"x": p["x"], "target": target}

    returned = {number: [] for number in range(1, 7)}
    run = federate(loop, {"x": [0.0], "target": [0.0]}, 6)
    for number, targets in returned.items():
        assert run.models[number]["target"] == pytest.approx(np.mean(targets), abs=1e-12)


def test_a_warm_up_from_zero_with_equal_parameters_and_a_resume(tmp_path, caplog):
    def loop(p, _, site, number):
        optimizer = sgd([p["y"], p["x"]], 0.02 * (number > 3))
        descend(optimizer, lambda: loss(p["x"], site) + loss(-p["y"], site))

    for rounds in 2, 40:
        run = federate(loop, {"x": [0.0], "y": [0.0]}, rounds, state_dir=tmp_path)
    assert run.final == pytest.approx({"x": OPTIMUM, "y": -OPTIMUM}) and not warnings_in(caplog)


def test_matching_many_equal_parameters_gives_each_its_own_control():
    def loop(p, optimizer, site, _):
        for index, parameter in enumerate(p.values()):
            parameter.grad = torch.full_like(parameter, index + site)
        optimizer.step()

    run = federate(loop, {f"bias{index}": [0.0] for index in range(300)}, 2)
    assert [each.item() for each in run.strategy.control.values()] == [k + 1.5 for k in range(300)]


@pytest.mark.parametrize("uneven", [False, True])
def test_optimisers_that_step_inside_backward(uneven, caplog):
    def loop(p, _, site, __):
        optimizers = {each: sgd([each]) for each in p.values()}
        for parameter in optimizers:
            parameter.register_post_accumulate_grad_hook(
                lambda each: optimizers[each].step() or optimizers[each].zero_grad()
            )
        for step in range(10):
            (loss(p["x"], site) + (0 if uneven and step else loss(-p["y"], site))).backward()

    run = federate(loop, XY, 3)
    assert ["inside backward" in each for each in warnings_in(caplog)] == [True] * uneven
    ends = [run.final["x"], -run.final["y"]]
    assert uneven or ends == [expected("mod"), expected("mod", start=-0.5)]


class Sam(Optimizer):
    """Sharpness-aware minimisation, which takes its perturbation back by subtraction."""

    def __init__(self, parameters):
        super().__init__(parameters, {})
        self.base = sgd(parameters)

    def step(self, closure):
        (x,) = self.param_groups[0]["params"]
        x.data += (perturbation := 0.01 * x.grad)
        closure()
        x.data -= perturbation
        self.base.step()


@every_form
def test_sam(form, caplog):
    def loop(p, optimizer, site, _):
        def closure():
            optimizer.zero_grad()
            loss(p["x"], site).backward()

        for _ in range(10):
            closure()
            optimizer.step(closure)

    pulls = [h * (1 + 0.01 * h) for h in CURVATURES]
    run = federate(loop, {"x": (start := np.linspace(1e-3, 2e-3, 50))}, 3, form, Sam)
    assert run.final["x"] == expected(form, 3, start, pulls)
    assert not warnings_in(caplog)


def test_a_schedule_free_wrapper_with_weight_decay(caplog):
    import schedulefree

    def loop(p, base, site, _):
        optimizer = schedulefree.ScheduleFreeWrapper(base, momentum=0.9, weight_decay_at_y=0.25)
        optimizer.train()
        descend(optimizer, lambda: loss(p["x"], site), 20)
        optimizer.eval()

    run = federate(loop, {"x": [1.0, 2.0, -1.0]})
    assert run.final["x"] == pytest.approx(47 / 16, abs=1e-5) and not warnings_in(caplog)


def in_inference_mode(optimizer, x):
    with torch.inference_mode():
        optimizer.step()


def then_saved_and_loaded(optimizer, x):
    optimizer.step()
    torch.save(x.grad, file := io.BytesIO())
    x.grad = torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize("form", FORMS[::2])
@pytest.mark.parametrize("step", [in_inference_mode, then_saved_and_loaded])
def test_a_step_in_inference_mode_or_a_gradient_that_is_saved(step, form):
    def loop(p, optimizer, site, _):
        for _ in range(10):
            optimizer.zero_grad()
            loss(p["x"], site).backward()
            step(optimizer, p["x"])

    assert federate(loop, X, 3, form).final["x"] == expected(form)


def test_correct_drift_gives_its_weight_under_the_strategys_key():
    def loop(p, optimizer, site, _):
        descend(optimizer, lambda: loss(p["x"], site))

    run = federate(loop, X, 3, "correct_drift", weighted_by_key="rows")
    assert run.final["x"] == expected("correct_drift")


def test_a_step_in_a_cuda_graph_is_refused(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    with pytest.raises(ScaffoldError, match="CUDA graph"):
        federate(lambda p, ours, site, _: descend(ours, lambda: loss(p["x"], site)), X, 1)


OTHER_PROCESS = """
import sys, torch.distributed as distributed
distributed.init_process_group("gloo", sys.argv[1], rank=1, world_size=2)
distributed.barrier()
"""


def test_training_in_two_processes_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    with subprocess.Popen([sys.executable, "-c", OTHER_PROCESS, group := f"file://{tmp_path}/g"]):
        torch.distributed.init_process_group("gloo", group, rank=0, world_size=2)
        try:
            for form in FORMS:
                with pytest.raises(ScaffoldError, match=r"2 processes.*DistributedDataParallel"):
                    federate(with_a_trial(uncorrected), X, 1, form)
        finally:
            torch.distributed.barrier()
            torch.distributed.destroy_process_group()


@pytest.mark.parametrize("form", FORMS[:2])
def test_fedavg_needs_no_optimiser_and_refuses_none(form):
    def by_lbfgs(p, _, site, __):
        def closure():
            optimizer.zero_grad()
            (value := loss(p["x"], site)).backward()
            return value

        (optimizer := torch.optim.LBFGS([p["x"]])).step(closure)

    def solved(p, _, site, __):
        return {"x": torch.tensor([float(CENTRES[site])])}

    for loop in solved, by_lbfgs:
        run = federate(loop, X, 1, form, controls=False, server_learning_rate=2.0)
        assert run.final["x"] == pytest.approx(2 * np.mean(CENTRES))


@pytest.mark.parametrize("options", [{}, SECURE], ids=["plain", "secure"])
def test_a_matrix_that_changes_with_no_control_is_named_and_a_mask_is_not(options, caplog):
    def loop(p, _, site, number):
        adapter = torch.full((2, 2), 0.5, requires_grad=True)
        descend(
            sgd([adapter, p["x"]]), lambda: loss(p["base"] + adapter, site) + loss(p["x"], site)
        )
        mask, mean = torch.eye(2).roll(number, 0), p["mean"] + site
        return p | {"base": p["base"] + adapter, "mask": mask, "mean": mean}

    start = {"x": [0.0], "base": np.ones((2, 2)), "mask": np.eye(2), "mean": [0.25, 0.75]}
    federate(loop, start, 3, **options)
    (warning,) = warnings_in(caplog)
    assert "averaged as under FedAvg: 'base'." in warning
    line = "Corrected: 1 array, 1 value. Only averaged: 3 arrays, 10 values."
    assert caplog.messages.count(line) == 1


def test_sites_in_threads_lose_no_reply(caplog, monkeypatch):
    def one_at_a_time(text, lock=threading.Lock(), parse=ast.literal_eval):  # noqa: B008
        """NumPy's `load` calls it, and in some releases of Python 3.11 it is not thread-safe."""
        with lock:
            return parse(text)

    monkeypatch.setattr(ast, "literal_eval", one_at_a_time)

    def final(_):
        return federate(lambda p, ours, site, _: descend(ours, lambda: loss(p["x"], site)), X, 3)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            runs = list(pool.map(final, range(4)))
    finally:
        sys.setswitchinterval(interval)
    assert warnings_in(caplog) == [] and [run.final["x"] for run in runs] == [expected("mod")] * 4


def test_a_gradient_that_a_graph_writes_in_place_is_corrected_in_every_round():
    """A CUDA graph's replay, like a write through `.data`, leaves the tensor's version alone."""
    kept, optimizers = (
        [torch.zeros(1, dtype=torch.float64, requires_grad=True) for _ in CENTRES],
        [],
    )

    def loop(p, _, site, __):
        x = kept[site]
        x.data.copy_(p["x"])
        x.grad = torch.zeros_like(x) if x.grad is None else x.grad
        optimizers.append(sgd([x]))
        for _ in range(10):
            x.grad.data.copy_(CURVATURES[site] * (x.detach() - CENTRES[site]))
            optimizers[-1].step()
        return {"x": x}

    assert federate(loop, X, 3).final["x"] == expected("mod")
