"""Models as people bring them."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_equal
from torch import nn
from torch.ao import quantization
from torch.utils.data import DataLoader, TensorDataset

from flwr_scaffold import ScaffoldError, read_site_state

from .fedavg import fedavg
from .federation import Federation, after, site_of, train
from .problems import Network, Point, Regression, Slope, arrays_of
from .sites import descend, federate, loss, sgd


@dataclass(kw_only=True)
class Custom(Regression):
    build: Callable
    sites: int = 3
    steps: int = 2

    def model(self):
        torch.default_generator.manual_seed(0)
        return self.build().double()


def stack(freeze=False):
    model = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3), nn.Linear(3, 1))
    model[0].requires_grad_(not freeze)
    return model


def tied():
    model = stack()
    model[2].weight = model[0].weight
    return model


def unused():
    model = stack()
    model.spare = nn.Parameter(torch.ones(2))
    return model


def normalised():
    model = nn.Sequential(nn.BatchNorm1d(3), nn.Linear(3, 1))
    model.register_buffer("mask", torch.tensor([0, -torch.inf]))
    return model


@pytest.mark.parametrize("build", [tied, unused, normalised, lambda: stack(freeze=True)])
def test_with_zeros_round_one_is_fedavg_for_any_model(api, build):
    problem = Custom(build=build, sgd={"weight_decay": 0.5})
    options = {"init": "zeros", "server_optimizer": "sgd"}
    ours = train(api, problem.federation(api), problem.initial(), 1, **options).final
    for name, array in fedavg(problem, 1).items():
        assert_allclose(ours[name], array, rtol=0, atol=1e-12)


@pytest.mark.parametrize("sgd", [{}, {"momentum": 0.9}], ids=["derived", "sent"])
def test_long_transposed_scalar_and_empty_parameters(api, sgd):
    slope = torch.linspace(1, 2, 400 * 401).reshape(400, 401)  # the server sums it in two blocks

    class Shapes(nn.Module):
        def __init__(self):
            super().__init__()
            self.long = nn.Parameter(torch.zeros(401, 400).T)
            self.scalar, self.empty = nn.Parameter(torch.zeros(())), nn.Parameter(torch.zeros(0, 3))

        def forward(self, rows):
            return rows[0, 0] * ((slope * self.long).sum() + self.scalar + self.empty.sum())

    class Tilted(Slope):
        model, loss = Shapes, staticmethod(lambda outputs, _: outputs)

    problem = Tilted(steps=1, rate=0.5, sgd=sgd, dtype=torch.float32)
    initial = problem.initial() | {"long": np.zeros((400, 401), np.float32, order="F")}
    run = train(api, problem.federation(api), initial, 2, init="zeros", server_optimizer="sgd")
    # The sites' gradients are 1, 2 and 3 times the slope, so each round moves by minus the slope.
    assert_allclose(run.final["long"], -2 * slope, rtol=1e-5)
    assert_allclose(run.strategy.control["long"], 2 * slope, rtol=1e-6)
    assert run.final["scalar"] == -2 and run.final["empty"].shape == (0, 3)
    drift = float(slope.double().square().sum()) + 1
    assert run.metrics[2]["scaffold/client-drift"] == pytest.approx(drift, rel=1e-4)
    assert run.strategy.check_control() < 1e-14


def test_a_tied_parameter_has_one_control(api):
    problem = Custom(build=tied)
    run = train(api, problem.federation(api), problem.initial(), 2)
    assert set(problem.initial()) - set(run.strategy.control) == {"2.weight"}
    assert_equal(run.final["2.weight"], run.final["0.weight"])


def test_buffers_keep_their_types_and_take_no_global_step(api):
    class Narrow(Custom):
        def data(self, site):
            return np.sqrt(0.05) * np.array([[1.0] * 3, [-1.0] * 3]), np.zeros((2, 1))

    def build():
        model = nn.Sequential(nn.BatchNorm1d(3, momentum=1.0), nn.Linear(3, 1))
        model.register_buffer("seen", torch.tensor([False, False]))
        model.register_buffer("level", torch.tensor(250, dtype=torch.uint8))

        @model.register_forward_hook
        def count(*_):
            model.seen[0] = True
            model.level += 1

        return model

    problem = Narrow(build=build)
    final = train(api, problem.federation(api), problem.initial(), 1, server_learning_rate=2).final
    assert_allclose(final["0.running_var"], 0.1)
    assert_equal([final["0.num_batches_tracked"], final["level"], final["seen"]], [2, 252, [1, 0]])
    for name, array in problem.initial().items():
        assert (final[name].dtype, final[name].shape) == (array.dtype, array.shape)


def test_the_warm_start_gives_batch_norm_no_batch_of_one():
    class Dropping(Custom):
        def loader(self, site):
            return DataLoader(super().loader(site).dataset, 3, drop_last=True)  # 4, 8 and 12 rows

    problem = Dropping(build=normalised)
    run = train("numpy-client", problem.federation("numpy-client"), problem.initial(), 1)
    assert [member.weight for member in run.strategy.members.values()] == [4, 8, 12]


def test_a_buffer_that_changes_must_be_on_the_server(api):
    problem = Custom(build=normalised)
    parameters = {name: problem.initial()[name] for name, _ in normalised().named_parameters()}
    with pytest.raises(ScaffoldError, match=r"'0.running_mean' changed.*every buffer"):
        train(api, problem.federation(api), parameters, 1)


def test_a_parameter_that_one_site_never_uses_is_still_corrected(api):
    class Branches(Slope):
        def model(self):
            model = Point(2)
            model.only = nn.Parameter(torch.zeros(1, dtype=torch.float64))
            model.forward = lambda rows: (rows, model.x + (model.only if rows[0, 0] == 1 else 0))
            return model

    problem = Branches(sites=2, steps=1, rate=1.0)
    run = train(api, problem.federation(api), problem.initial(), 1)
    assert_allclose(run.final["only"], 0.5)  # its gradient is −1 at site 0 and none at site 1


def test_sparse_gradients(api):
    class Lookup(Custom):
        def loader(self, site):
            rows = TensorDataset(torch.tensor([site, 3]), torch.ones(2, 1).double())
            return DataLoader(rows, 2)

    sparse, dense = (Lookup(build=lambda s=s: nn.Embedding(4, 1, sparse=s)) for s in (True, False))
    finals = [train(api, each.federation(api), each.initial(), 3).final for each in (sparse, dense)]
    assert_allclose(finals[0]["weight"], finals[1]["weight"], rtol=1e-12)


def names_sent(federation, task):
    groups = [each["names"] for *_, each in federation.sent if each["task"] == task]
    return {name for group in groups for names in group.values() for name in names}


@pytest.mark.parametrize("server_holds", ["everything", "the trainable part"])
def test_frozen_parameters_have_no_control_and_stay_at_home(api, server_holds):
    problem = Custom(build=lambda: stack(freeze=True))
    trainable = {"2.weight", "2.bias", "3.weight", "3.bias"}
    initial = {
        name: array
        for name, array in problem.initial().items()
        if name in trainable or server_holds == "everything"
    }
    federation = problem.federation(api)
    run = train(api, federation, initial, 2)
    assert names_sent(federation, "train") == set(run.strategy.control) == trainable
    assert {name for name in initial if (run.final[name] != initial[name]).any()} == trainable


def test_a_site_with_other_frozen_values_is_sent_the_servers(api, caplog):
    def scrambled():
        model = stack(freeze=True)
        model[0].weight.add_(1)
        return model

    problem = Custom(build=lambda: stack(freeze=True))
    expected = train(api, problem.federation(api), problem.initial(), 2).final
    run = train(api, Custom(build=scrambled).federation(api), problem.initial(), 2)
    assert_equal(run.final, expected)
    assert "other values for the frozen '0.weight'" in caplog.text


def test_frozen_values_that_change_later_are_an_error(api, caplog):
    problem = Custom(build=lambda: stack(freeze=True))
    federation = problem.federation(api)
    other = Custom(build=lambda: (torch.rand(1), stack(freeze=True))[1]).app(api)
    run = train(
        api,
        federation,
        problem.initial(),
        2,
        after({1: lambda _: setattr(federation, "app", other)}),
    )
    assert run.metrics[2]["scaffold/accepted"] == 0
    assert "The frozen '0.weight' no longer has the server's values" in caplog.text


@pytest.mark.parametrize(
    ("dtype", "on_server"),
    [(torch.bfloat16, np.float32), (torch.float16, np.float32), (torch.float16, np.float16)],
)
def test_a_16_bit_model_has_float32_controls(api, dtype, on_server):
    class Ones(Slope):
        def loader(self, site):
            return DataLoader(TensorDataset(*[torch.ones(1, 2, dtype=dtype)] * 2))

    problem = Ones(sites=1, dtype=dtype, steps=300, rate=2**-10)  # bf16 cannot count past 256
    federation = problem.federation(api)
    run = train(api, federation, {"x": np.full(2, 0.1875, on_server)}, 1)
    control = read_site_state(federation.context(0)).control["x"]
    assert control.dtype == np.float32 and control.tolist() == [1, 1]
    assert (
        run.final["x"].dtype == on_server and run.final["x"].tolist() == [0.1875 - 300 / 1024] * 2
    )


class Moving(Regression):
    """Its model is somewhere else for each message, and moves again before the loop."""

    places = ()

    def model(self):
        torch.default_generator.manual_seed(0)
        model = nn.Sequential(nn.Conv2d(3, 2, 2), nn.BatchNorm2d(2), nn.Flatten(), nn.Linear(8, 1))
        return model.double()

    def data(self, site):
        random = np.random.default_rng(site)
        return random.normal(site, 1, (4, 3, 3, 3)), random.normal(size=(4, 1))

    def loop(self, model, optimizer, loader):
        self.places = self.places[1:] + self.places[:1]
        if self.places:
            # As a move between devices does, this gives every parameter and buffer new memory.
            model._apply(torch.clone).to(**self.places[0])
        device = next(model.parameters()).device
        super().loop(model, optimizer, [[part.to(device) for part in each] for each in loader])


@pytest.mark.parametrize(
    "place",
    [
        {"memory_format": torch.channels_last},
        pytest.param(
            {"device": "cuda"},
            marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
        ),
    ],
)
def test_a_model_that_moves_between_rounds(place, tmp_path):
    still, moving = Moving(sites=3, steps=2), Moving(sites=3, steps=2)
    moving.places = place, {"device": "cpu"}
    options = {"anchors": "full", "state_dir": tmp_path}
    runs = [
        train("message", each.federation("message", **options), each.initial(), 3, guard=True)
        for each in (still, moving)
    ]
    for name, array in runs[0].final.items():
        assert_allclose(runs[1].final[name], array, rtol=0, atol=1e-10)


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (lambda: nn.Sequential(*stack()[:3], nn.Linear(3, 2)), "'3.weight' is torch.float64[2, 3]"),
        (lambda: nn.Sequential(*stack(), nn.Linear(1, 1)), "4.weight"),
        (lambda: stack()[:3], "3.weight"),
        (tied, "'2.weight' is tied to '0.weight' at this site only"),
        (lambda: stack(freeze=True), "'0.weight' (frozen) where the federation has"),
    ],
    ids=["shape", "extra", "missing", "tied", "frozen"],
)
def test_a_site_with_another_model_is_told_what_differs(api, build, words, caplog):
    problem = Custom(build=stack)
    apps = [Custom(build=build).app(api), problem.app(api), problem.app(api)]
    federation = Federation(lambda message, context: apps[site_of(context)](message, context), 3)
    run = train(api, federation, problem.initial(), 1)
    assert list(run.strategy.members) == ["1", "2"]
    if (api, words) == ("numpy-client", "3.weight"):  # the server's arrays have no names
        words = "has 6 arrays, and this site's model has 4"
    assert words in caplog.text


def test_another_precision_is_named(api):
    problem = Custom(build=stack)
    with pytest.raises(ScaffoldError, match=r"'0.weight' is torch.float64.* and float32"):
        train(api, problem.federation(api), arrays_of(stack()), 1)


def test_a_model_that_fedavg_has_trained_can_be_continued(api):
    problem = Custom(build=normalised)
    initial = fedavg(problem, 1)
    run = train(api, problem.federation(api), initial, 1)
    assert initial["0.num_batches_tracked"].dtype == np.float64
    assert run.final["0.num_batches_tracked"] == pytest.approx(4)


def test_a_wrappers_prefix_is_no_other_model():
    plain, wrapped = Custom(build=stack), Custom(build=lambda: nn.DataParallel(stack()))
    expected = train("message", plain.federation("message"), plain.initial(), 2).final
    for sites, server in (wrapped, plain), (plain, wrapped):
        final = train("message", sites.federation("message"), server.initial(), 2).final
        assert_equal(list(final.values()), list(expected.values()))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_rounding_to_sixteen_bits_is_no_update(dtype):
    def loop(p, _, site, __):
        narrow = {name: each.detach().to(dtype).requires_grad_() for name, each in p.items()}
        descend(sgd([narrow["x"]]), lambda: loss(narrow["x"][:1], site))
        return {name: each.float() for name, each in narrow.items()}

    values = np.random.default_rng(0).normal(size=(2, 50)).astype(np.float32)
    end = federate(loop, {"x": values[0], "untouched": values[1]}, 2).final
    assert_equal([end["x"][1:], end["untouched"]], [values[0, 1:], values[1]])


class Quantised(Network):
    def model(self):
        torch.default_generator.manual_seed(0)
        model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))
        model.qconfig = quantization.get_default_qat_qconfig("x86")
        return quantization.prepare_qat(model)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("form", ["modded", "federation"])
def test_quantisation_aware_training_sizes_its_buffers(api, form, tmp_path):
    problem = Quantised(steps=2, sites=2)
    for rounds in 2, 3:
        federation = getattr(problem, form)(api)
        run = train(api, federation, problem.initial(), rounds, state_dir=tmp_path, average=True)
        assert run.metrics[rounds]["scaffold/accepted"] == 2
    trained, _ = problem.fit(0, 1, list(problem.initial().values()))
    assert [each.shape for each in run.final.values()] == [each.shape for each in trained.values()]
    assert run.final["0.weight_fake_quant.scale"].shape == (4,)
