"""`ScaffoldMod` and `correct_gradients`, around handlers that know nothing of them."""

import contextlib
import copy
import gc
import subprocess
import sys
import threading
import weakref

import numpy as np
import pytest
import torch
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.clientapp.mod import LocalDpMod, arrays_size_mod
from numpy.testing import assert_allclose, assert_equal
from torch import nn
from torch.optim import SGD, AdamW

from flwr_scaffold import ScaffoldError, read_site_state
from flwr_scaffold.clientapp import ScaffoldMod, correct_gradients

from . import reference
from .fedavg import fedavg, fedavg_app
from .federation import Deployed, Federation, header, site_of, train, warnings_in
from .problems import Network, Quadratic, Regression, arrays_of, flat


def by_hand(problem, wrap=np.asarray):
    def fit(site, number, arrays):
        weight, bias = map(wrap, arrays)
        for step in range(problem.steps):
            gradient = problem.gradient(site, np.append(weight, bias), step)
            of_weight, of_bias = correct_gradients([wrap(gradient[None, :3]), wrap(gradient[3:])])
            weight, bias = weight - problem.rate * of_weight, bias - problem.rate * of_bias
        return {"weight": np.asarray(weight), "bias": np.asarray(bias)}, len(problem.data(site)[0])

    return fit


def assert_matches_the_reference(api, fit):
    problem = Regression()
    federation = Federation(fedavg_app(fit, api, [ScaffoldMod()]), 6)
    run = train(api, federation, problem.initial(), 8, fraction=0.5, seed=0)
    cohorts = [federation.trained(number) for number in range(1, 9)]
    weights = [len(problem.data(site)[0]) for site in range(6)]
    expected = reference.from_first_rounds(
        flat(problem.initial()), problem.gradient, weights, cohorts, problem.steps, problem.rate
    )
    assert_allclose([flat(run.models[k]) for k in range(1, 9)], list(expected), rtol=0, atol=1e-10)


@pytest.mark.parametrize("fit", [Regression().fit, by_hand(Regression())], ids=["torch", "numpy"])
def test_every_round_matches_the_reference(api, fit):
    assert_matches_the_reference(api, fit)


def test_jax():
    import jax

    with jax.enable_x64():
        assert_matches_the_reference("message", by_hand(Regression(), jax.numpy.asarray))


def test_the_guard_is_the_same_with_and_without_torch():
    problem = Regression(rate=0.05)
    ours, theirs = (
        train(
            "message",
            Federation(fedavg_app(fit, mods=[ScaffoldMod()]), 3),
            problem.initial(),
            3,
            guard=True,
        )
        for fit in (problem.fit, by_hand(problem))
    )
    assert_allclose(flat(ours.final), flat(theirs.final), rtol=0, atol=1e-12)
    assert ours.metrics[3]["scaffold/correction-kept"] < 0.9


WITHOUT_TORCH = """
import sys
import numpy as np
from flwr_scaffold.clientapp import ScaffoldMod, correct_gradients
from tests.fedavg import fedavg_app
from tests.federation import APIS, Federation, train

def fit(site, number, arrays):
    return {"x": arrays[0] - correct_gradients([np.ones(1)])[0]}, 1

for api in APIS:
    federation = Federation(fedavg_app(fit, api, [ScaffoldMod()]), 2)
    print(train(api, federation, {"x": np.zeros(1)}, 2).final["x"])
print("torch" in sys.modules)
"""


def test_neither_the_server_nor_the_mod_imports_torch(pytestconfig):
    command = [sys.executable, "-c", WITHOUT_TORCH]
    done = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert done.stdout.split() == ["[-2.]", "[-2.]", "False"], done.stderr


def test_the_handler_runs_once_a_selection_and_sees_fedavgs_message(api):
    problem, seen = Network(steps=1), []

    def spy(message, context, call_next):
        seen.append({key: sorted(record) for key, record in message.content.items()})
        return call_next(message, context)

    app = fedavg_app(problem.fit, api, [arrays_size_mod, ScaffoldMod(), spy])
    train(api, Federation(app, 4), problem.initial(), 3, fraction=0.5)
    positions = sorted(map(str, range(len(problem.initial()))))
    expected = {"arrays": sorted(problem.initial()), "config": ["server-round"]}
    if api == "numpy-client":
        expected = {"fitins.parameters": positions, "fitins.config": ["server-round"]}
    assert seen == [expected] * 6


@pytest.mark.parametrize(
    ("api", "first"), [("numpy-client", "both kinds"), ("message", "the mod's")]
)
def test_sites_of_all_kinds_share_a_federation(api, first):
    problem = Quadratic()
    apps = [problem.modded(api).app, problem.in_numpy(api).app, problem.app(api), problem.app(api)]
    federation = Federation(lambda message, context: apps[site_of(context)](message, context), 2)

    def join(_, number):
        for site in (2, 3) if number == (0 if first == "both kinds" else 2) else ():
            federation.connect(site)

    run = train(api, federation, problem.initial(), 45, join)
    assert run.final["x"] == pytest.approx(47 / 15, abs=1e-9) and not run.total("repaired")


def test_a_mod_site_keeps_anchors_in_the_folder_of_its_node_config(tmp_path):
    problem = Network(steps=3)
    app = fedavg_app(problem.fit, mods=[ScaffoldMod(anchors="full")])
    federation = Federation(app, 2, node_config={"state-dir": str(tmp_path)})
    run = train("message", federation, problem.initial(), 2)
    state = read_site_state(federation.context(0), tmp_path)
    draws = [draw for _, draw in state.anchors_and_draws()]
    assert len(state.control) == 5 and run.metrics[2]["scaffold/control-lag"] > 0
    for name, control in state.control.items():
        assert_allclose(control, np.mean([draw[name] for draw in draws], 0), atol=1e-6)


@pytest.mark.parametrize("killed", [False, True])
@pytest.mark.parametrize("under_the_mod", [True, False])
def test_after_a_resume_new_nodes_show_from_their_folders_that_they_held_the_controls(
    under_the_mod, killed, tmp_path, caplog
):
    def final(name, rounds, kill_in=None):
        def respond(site, message, context):
            reply = federation.handle(message, context)
            if header(message)["round"] == kill_in:
                raise KeyboardInterrupt
            return reply

        problem = Quadratic()
        app = problem.in_numpy("message").app if under_the_mod else problem.app("message")
        federation = Federation(app, 4, node_config={"state-dir": str(tmp_path / "sites")})
        federation.respond = respond
        grid, folder = Deployed(federation), tmp_path / name
        return train("message", grid, problem.initial(), rounds, state_dir=folder).final

    with contextlib.suppress(KeyboardInterrupt):
        final("resumed", 2 + killed, kill_in=3)
    assert final("resumed", 5) == final("unbroken", 5) and not warnings_in(caplog)


# Handlers for problem Q in two coordinates, `a` and `b`, which start out equal.
CURVATURES, CENTRES = (1, 2, 4, 8), torch.tensor([[-3.0, 3], [1, -1], [2, -2], [5, -5]]).double()
OPTIMUM = {"a": 47 / 15, "b": -47 / 15}


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = (nn.Parameter(torch.zeros(1, 1, dtype=torch.float64)) for _ in "ab")

    def forward(self, site):
        return (
            CURVATURES[site] * ((torch.cat([self.a, self.b])[:, 0] - CENTRES[site]) ** 2).sum() / 2
        )


def descend(model, site, *optimizers, steps=10):
    for _ in range(steps):
        model.zero_grad()
        model(site).backward()
        for optimizer in optimizers or [SGD(model.parameters(), 0.02)]:
            optimizer.step()


def federation_of(loop, make_model=Pair, mods=None):
    """`loop(model, site, context)` trains, and may return the state dict to send."""
    app = ClientApp(mods=[ScaffoldMod()] if mods is None else mods)

    @app.train()
    def handle(message, context):
        model = make_model()
        model.load_state_dict(message.content["arrays"].to_torch_state_dict(), strict=False)
        state = loop(model, site_of(context), context) or model.state_dict()
        tensors = {name: each.double() for name, each in state.items() if torch.is_tensor(each)}
        content = {"arrays": ArrayRecord(tensors), "metrics": MetricRecord({"num-examples": 1})}
        return Message(RecordDict(content), reply_to=message)

    return Federation(app, 4)


def run_loop(loop, rounds=28, make_model=Pair, initial=None, **options):
    federation = federation_of(loop, make_model, options.pop("mods", None))
    return train(
        "message", federation, initial or arrays_of(Pair()), rounds, guard=False, **options
    )


def alternating(model, site, context):
    """As a GAN: each optimiser has its own parameter, passes and number of steps."""
    descend(model, site, SGD([model.a], 0.02))
    descend(model, site, SGD([model.b], 0.04), steps=5)


def two_on_one_gradient(model, site, context):
    descend(model, site, SGD(model.parameters(), 0.01), SGD(model.parameters(), 0.01))


def sharing(first):
    """One optimiser has both parameters, and the other has one of them too."""

    def loop(model, site, context):
        both, one = SGD(model.parameters(), 0.02), SGD([model.a if first else model.b], 0.005)
        descend(model, site, *([one, both] if first else [both, one]))

    return loop


def wrapped(wrap):
    def loop(model, site, context):
        descend(outer := wrap(model), site)
        return outer.state_dict()

    return loop


def kept_across_rounds(model, site, context):
    optimizer = SGD(model.parameters(), 0.02, momentum=0.3)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.999)
    if kept := context.state.get("optimiser"):
        optimizer.param_groups[0]["lr"] = context.state["rate"]["lr"]
        for parameter, buffer in zip(
            model.parameters(), kept.to_torch_state_dict().values(), strict=True
        ):
            optimizer.state[parameter]["momentum_buffer"] = buffer
    descend(model, site, optimizer)
    schedule.step()
    context.state["optimiser"] = ArrayRecord(
        [each["momentum_buffer"].numpy() for each in optimizer.state.values()]
    )
    context.state["rate"] = ConfigRecord({"lr": schedule.get_last_lr()[0]})


def best_restored(model, site, context):
    descend(model, site, steps=8)
    best = copy.deepcopy(model.state_dict())
    descend(model, site, steps=2)
    model.load_state_dict(best)


def ema_returned(model, site, context):
    average = torch.optim.swa_utils.AveragedModel(
        model, multi_avg_fn=torch.optim.swa_utils.get_ema_multi_avg_fn(0.5)
    )
    for _ in range(10):
        descend(model, site, steps=1)
        average.update_parameters(model)
    return average.module.state_dict()


def reversed_keys(model, site, context):
    descend(model, site, SGD([model.b, model.a], 0.02))
    return dict(reversed(model.state_dict().items()))


def beside_another_thread(model, site, context):
    other = copy.deepcopy(model)
    thread = threading.Thread(target=descend, args=(other, 0), kwargs={"steps": 1})
    thread.start(), thread.join()
    descend(model, site)


LOOPS = {
    "alternating": alternating,
    "two on one gradient": two_on_one_gradient,
    "a part, then the whole": sharing(first=True),
    "the whole, then a part": sharing(first=False),
    "data parallel": wrapped(nn.DataParallel),
    "compiled": wrapped(lambda model: torch.compile(model, backend="eager")),
    "kept across rounds": kept_across_rounds,
    "best restored": best_restored,
    "ema": ema_returned,
    "reversed keys": reversed_keys,
    "another thread": beside_another_thread,
}


def assert_optimal(run, names="ab"):
    assert {name: run.final[name].item() for name in names} == pytest.approx(
        {name: OPTIMUM[name] for name in names}, abs=1e-4
    )


@pytest.mark.parametrize("name", LOOPS)
def test_a_handler_ends_at_the_optimum(name, caplog):
    assert_optimal(run_loop(LOOPS[name]))
    assert not warnings_in(caplog)


@contextlib.contextmanager
def process_group(folder, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", f"file://{folder}/group", rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


def test_ddp_works_and_fsdp_is_refused(tmp_path, monkeypatch):
    from torch.distributed.fsdp import fully_shard

    with process_group(tmp_path, monkeypatch):
        assert_optimal(run_loop(wrapped(nn.parallel.DistributedDataParallel)))
        with pytest.raises(ScaffoldError, match="FSDP"):
            run_loop(wrapped(fully_shard), 1)


def test_muon_with_adamw_takes_the_mean_gradient_at_every_site():
    def loop(model, site, context):
        optimizers = torch.optim.Muon([model.a], 0.1, weight_decay=0), AdamW([model.b], 0.1)
        before = model.a.item(), model.b.item()
        for parameter in model.parameters():
            parameter.grad = torch.full_like(parameter, [-1.0, -1, -1, 7][site])
        for optimizer in optimizers:
            optimizer.step()
        signs.append(np.sign([model.a.item(), model.b.item()] - np.array(before)).tolist())

    signs = []
    run_loop(loop, 2)
    assert sorted(signs[:4]) == [[-1, -1]] + [[1, 1]] * 3 and signs[4:] == [[-1, -1]] * 4


@pytest.mark.parametrize("returned", [False, True])
def test_a_head_that_stays_at_the_site_is_left_alone(returned):
    heads = {}

    def loop(model, site, context):
        model.b.data = heads.get(site, model.b.data + 1)
        descend(model, site)
        heads[site] = model.b.data
        return None if returned else {"a": model.a.data}

    run = run_loop(loop)
    assert_optimal(run, "a")
    assert_allclose([heads[site].item() for site in range(4)], CENTRES[:, 1], atol=0.02)
    assert run.final["b"].item() == pytest.approx(-5 / 4 * returned, abs=0.01)


def test_lazy_modules_extra_state_and_local_statistics():
    class Odd(Pair):
        def __init__(self):
            super().__init__()
            self.own = nn.Sequential(nn.LazyLinear(2), nn.BatchNorm1d(2))

        def forward(self, site):
            return super().forward(site) + self.own(torch.rand(3, 2)).sum()

        def get_extra_state(self):
            return {"epochs": 3}

        def set_extra_state(self, state):
            pass

    def loop(model, site, context):
        descend(model, site, SGD(model.parameters(), 0.02))
        return {name: each for name, each in model.state_dict().items() if "own" not in name}

    assert_optimal(run_loop(loop, make_model=Odd))


def test_a_site_may_train_in_less_precision_than_the_servers():
    federation = federation_of(lambda model, site, _: descend(model.float(), site))
    run = train("message", federation, arrays_of(Pair()), 4, guard=True)
    assert run.total("accepted") == 16 and not run.total("repaired")


def test_bf16_ends_nearer_the_optimum_than_fedavg():
    errors = [
        abs(
            run_loop(
                lambda model, site, _: descend(model.bfloat16(), site), 15, controls=controls
            ).final["a"]
            - 47 / 15
        )
        for controls in (True, False)
    ]
    assert errors[0] < 0.15 and errors[1] > 0.4


@pytest.mark.parametrize(
    "options", [{}, {"server_optimizer": "sgd"}, {"bits": 4, "server_momentum": 0.5}], ids=str
)
def test_tied_arrays_stay_tied(api, options):
    class Tied(Network):
        def model(self):
            torch.default_generator.manual_seed(0)
            model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3), nn.Linear(3, 1))
            model[1].weight = model[0].weight
            return model

    problem = Tied(steps=2)
    run = train(api, problem.modded(api), problem.initial(), 3, **options)
    assert_equal(run.final["0.weight"], run.final["1.weight"])
    assert len(run.strategy.control) == 5 and run.total("accepted") == 18
    if "server_optimizer" in options:
        assert_allclose(run.models[1]["0.weight"], fedavg(problem, 1)["0.weight"], atol=1e-6)


def test_parameters_that_are_equal_in_every_round_get_their_own_corrections():
    def loop(model, site, context):
        for parameter, slope in (model.a, [1.0, -1, 0, 0]), (model.b, [0.0, 0, 1, -1]):
            parameter.grad = torch.full_like(parameter, slope[site])
        SGD(model.parameters(), 1.0).step()

    run = run_loop(loop, 3)
    assert run.final["a"] == run.final["b"] == 0 and run.total("accepted") == 12
    assert [each["scaffold/client-drift"] for each in run.metrics.values()] == [1, 0, 0]


def swapped(model, site, context):
    descend(model, site)
    return {"a": model.b.data, "b": model.a.data}


def corrected_twice(model, site, context):
    correct_gradients({"a": np.zeros((1, 1))})
    descend(model, site)


@pytest.mark.parametrize(
    ("loop", "words"),
    [
        (swapped, "loads 'a' into a parameter that it returns as 'b'"),
        (lambda model, site, _: descend(model, site) or {"c": model.a.data}, "returned 'c'"),
        (
            lambda model, site, _: torch.optim.LBFGS(model.parameters()).step(
                lambda: model(site).backward()
            ),
            "cannot use LBFGS",
        ),
        (corrected_twice, "Remove correct_gradients"),
        (lambda *_: correct_gradients({"c": np.zeros(1)}), "fits none of the model's arrays"),
        (lambda *_: correct_gradients([np.zeros(1)]), "Give one gradient for each array"),
    ],
)
def test_what_cannot_be_right_is_an_error(loop, words):
    with pytest.raises(ScaffoldError, match=words):
        run_loop(loop, 1, initial={"a": np.full((1, 1), 2.0), "b": np.full((1, 1), 3.0)})


@pytest.mark.parametrize("order", [1, -1])
def test_flowers_dp_mod_is_refused_on_either_side(order):
    with pytest.raises(ScaffoldError, match="LocalDpMod would corrupt"):
        run_loop(alternating, 1, mods=[ScaffoldMod(), LocalDpMod(1, 1, 1, 0.1)][::order])


def test_correct_gradients_needs_the_mod():
    with pytest.raises(ScaffoldError, match=r"mods=\[ScaffoldMod\(\)\]"):
        correct_gradients([np.zeros(1)])


def test_the_mod_lets_go_of_the_model_before_it_makes_its_reply():
    parameters = []

    def loop(model, site, context):
        descend(model, site)
        parameters.append(weakref.ref(model.a))

    gc.disable()  # a large model must not wait for the collector
    try:
        run_loop(loop, 2)
    finally:
        gc.enable()
    assert len(parameters) == 8 and all(each() is None for each in parameters[1:])


def test_a_parameter_that_changes_before_its_first_step_is_named(caplog):
    def loop(model, site, context):
        model.b.data += 0.5
        descend(model, site)

    assert list(
        run_loop(loop, 2, initial={"a": np.ones((1, 1)), "b": np.zeros((1, 1))}).strategy.control
    ) == ["a"]
    assert "'b' took steps with no correction" in caplog.text


def test_a_copy_that_equals_the_weights_at_first_is_not_tied_for_good():
    def loop(model, site, context):
        warming_up = not model.a.any()
        descend(model, site, SGD([model.a], 0.02))
        model.b.data.lerp_(model.a.data, 1.0 if warming_up else 0.5)

    run = run_loop(loop, 40)
    assert not run.total("rejected") and run.models[2]["a"] != run.models[2]["b"]
    assert run.final == pytest.approx({"a": 47 / 15, "b": 47 / 15}, abs=1e-6)
