"""The server's arithmetic on arrays that are not plain float32 weights."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_equal
from torch import nn
from torch.ao import quantization

from flwr_scaffold.clientapp import ScaffoldMod, correct_gradients

from .fedavg import fedavg_app
from .federation import Federation, train
from .problems import Network
from .sites import CENTRES, CURVATURES, OPTIMUM, descend, federate, loss, sgd


def test_counters_and_flags_are_not_frozen_by_the_average():
    def loop(p, optimizer, site, number):
        descend(optimizer, lambda: loss(p["x"], site), 1)
        p["stage"][0], p["ready"][0] = int(number >= 20), number >= 20

    run = federate(loop, {"x": [0.0], "stage": [0], "ready": [False]}, 22, average=True)
    assert [run.models[19]["stage"], run.final["stage"], run.final["ready"]] == [0, 1, True]


@pytest.mark.parametrize("bits", [4, 8])
def test_weights_without_a_gradient_stay_put_under_bits(bits):
    def loop(p, _, site, __):
        descend(sgd([p["x"]], 0.01, momentum=0.5), lambda: loss(p["x"][:1], site))

    start = np.linspace(0.1, 1, 300)
    end = federate(loop, {"x": start}, bits=bits).final["x"]
    assert end[0] == pytest.approx(OPTIMUM, abs=1e-4) and np.array_equal(end[1:], start[1:])


def test_a_pruned_model_reaches_its_optimum_under_bits():
    mask = torch.arange(64) % 2

    def loop(p, optimizer, site, _):
        for _ in range(10):
            descend(optimizer, lambda: loss(p["x"], site), 1)
            p["x"].data *= mask

    end = federate(loop, {"x": np.linspace(1, 2, 64) * mask.numpy()}, bits=4).final["x"]
    assert_allclose(end, OPTIMUM * mask.numpy(), rtol=1e-5, atol=0)


@pytest.mark.parametrize("options", [{"bits": 8}, {"server_momentum": 0.5, "average": True}])
def test_a_parameter_without_dimensions(api, options):
    """NumPy 1 widens one to float64 at the touch of a Python float. CI runs this there too."""

    def fit(site, number, arrays):
        (x,) = arrays
        for _ in range(10):
            gradient = np.float32(CURVATURES[site] * (x - CENTRES[site]))
            x = np.float32(x - 0.02 * correct_gradients([gradient])[0])
        return {"x": np.asarray(x)}, 1

    federation = Federation(fedavg_app(fit, api, [ScaffoldMod()]), 4)
    run = train(api, federation, {"x": np.array(1, np.float32)}, 40, **options)
    assert run.final["x"] == pytest.approx(OPTIMUM, abs=1e-3) and run.total("accepted") == 160


def test_large_weights_do_not_overflow_half_precision():
    def fit(site, number, arrays):
        x, y = arrays
        gradients = correct_gradients(
            {"x": np.ones_like(x)} | ({} if site else {"y": -np.ones_like(y)})
        )
        return {"x": x - gradients["x"], "y": y + 3 if site else y - gradients["y"]}, 100_000

    start = {"x": np.ones(2, np.float16), "y": np.full(2, 4, np.float16)}
    federation = Federation(fedavg_app(fit, mods=[ScaffoldMod()]), 2)
    assert_equal(train("message", federation, start, 1).final, {"x": [0, 0], "y": [6, 6]})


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
