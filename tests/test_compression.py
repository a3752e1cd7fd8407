"""`bits`, and the bytes that each round reports."""

import numpy as np
import pytest
import torch
from flwr.app import Array
from numpy.testing import assert_allclose

from flwr_scaffold import read_site_state
from flwr_scaffold._core import codec

from .federation import header, train
from .problems import Point, Regression, Slope, flat
from .sites import OPTIMUM, descend, federate, loss, sgd

pytestmark = pytest.mark.parametrize("bits", [8, 4])


@pytest.mark.parametrize("shape", [(), (0, 3), (257,), (3, 43_691)])
def test_rounding_stays_within_a_step_of_its_group(bits, shape):
    values = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    values.reshape(-1)[:256] *= 1e6  # which must not coarsen the next group
    packed = codec.encode({"a": values}, bits, "seed")
    assert packed["a"].nbytes == -(-values.size // 256) * 4 + -(-values.size * bits // 8)
    errors = (codec.decode(packed, bits, {"a": values})["a"] - values).reshape(-1)
    for start in range(0, values.size, 256):
        step = np.abs(values.reshape(-1)[start : start + 256]).max() / (2 ** (bits - 1) - 1)
        assert np.abs(errors[start : start + 256]).max() <= step * 1.0001


def test_rounding_has_no_bias(bits):
    arrays = {"a": np.tile([1.0, 0.3, -0.004, 0.0], 25_600)}
    mean = codec.decode(codec.encode(arrays, bits, ""), bits, arrays)["a"].reshape(-1, 4).mean(0)
    assert mean == pytest.approx([1.0, 0.3, -0.004, 0.0], abs=0.015 / (2 ** (bits - 1) - 1))


@pytest.mark.parametrize(
    ("api", "kind", "sgd"),
    [("message", "federation", {}), ("numpy-client", "modded", {"momentum": 0.3})],
)
def test_l5_stays_exact_and_the_optimum_is_reached(api, bits, kind, sgd):
    problem = Regression(sites=3, steps=3, batch_size=12, rate=0.08, sgd=sgd)
    federation = getattr(problem, kind)(api)
    federation.lose(lambda *event: event == (1, 3))
    run = train(api, federation, problem.initial(), 70, bits=bits)
    inputs, targets = map(np.concatenate, zip(*map(problem.data, range(3)), strict=True))
    optimum = np.linalg.lstsq(np.c_[inputs, np.ones(24)], targets[:, 0])[0]
    assert flat(run.final) == pytest.approx(optimum, abs=1e-6)
    controls = [read_site_state(federation.context(site)).control.values() for site in range(3)]
    mean = np.average(
        [np.concatenate(list(map(np.ravel, each))) for each in controls], 0, [1, 2, 3]
    )
    assert np.concatenate(list(map(np.ravel, run.strategy.control.values()))) == pytest.approx(
        mean, abs=1e-13
    )


def test_the_optimum_is_reached_where_weight_decay_keeps_c_from_zero(bits):
    problem = Regression(sites=3, steps=3, batch_size=12, rate=0.08, sgd={"weight_decay": 0.4})
    run = train("message", problem.modded("message"), problem.initial(), 70, bits=bits)
    inputs, targets = map(np.concatenate, zip(*map(problem.data, range(3)), strict=True))
    inputs = np.c_[inputs, np.ones(24)]
    ridge = inputs.T @ inputs / 12 + 0.4 * np.eye(inputs.shape[1])
    optimum = np.linalg.solve(ridge, inputs.T @ targets[:, 0] / 12)
    assert flat(run.final) == pytest.approx(optimum, abs=1e-8)


class Wide(Slope):
    def model(self):
        return Point(200_000, torch.float32)

    @staticmethod
    def loss(outputs, _):
        return ((outputs[1] - outputs[0].mean()) ** 2).sum()


def test_the_traffic_is_below_fedavgs_and_is_reported(api, bits):
    problem = Wide(sites=2, steps=1, sgd={"momentum": 0.5})

    def copies(**options):
        metrics = train(api, problem.modded(api), problem.initial(), 2, **options).metrics[2]
        return [metrics[f"scaffold/bytes-{way}"] / (2 * 800_000) for way in ("sent", "received")]

    packed = bits / 32 + 1 / 256
    assert copies(controls=False) == pytest.approx([1, 1], abs=0.003)
    assert copies(bits=bits) == pytest.approx([1 + packed, 2 * packed], abs=0.003)


@pytest.mark.parametrize(
    ("edit", "words"), [(lambda a: a[:-1], "is uint8["), (lambda a: a ^ 1, "not the one")]
)
def test_a_packed_array_is_checked(bits, edit, words, caplog):
    problem = Regression(sites=2, steps=1)
    federation = problem.federation("message")

    def respond(site, message, context):
        reply = federation.handle(message, context)
        if site and header(message)["task"] == "train":
            delta = reply.content["scaffold.delta"]
            delta["weight"] = Array(edit(delta["weight"].numpy()))
        return reply

    federation.respond = respond
    assert train("message", federation, problem.initial(), 1, bits=bits).total("rejected") == 1
    assert words in caplog.text


def test_the_audit_allows_for_the_rounding(bits, tmp_path):
    problem = Regression(sites=2, steps=2)
    federation = problem.federation("numpy-client", anchors="full", state_dir=tmp_path)
    train("numpy-client", federation, problem.initial(), 2, bits=bits)
    audit = problem.client(federation.context(1), state_dir=tmp_path).audit()
    assert 1e-9 < audit.mean_error <= audit.rounding and "rounding to `bits` allows" in str(audit)


def test_weights_without_a_gradient_stay_put_under_bits(bits):
    def loop(p, _, site, __):
        descend(sgd([p["x"]], 0.01, momentum=0.5), lambda: loss(p["x"][:1], site))

    start = np.linspace(0.1, 1, 300)
    end = federate(loop, {"x": start}, bits=bits).final["x"]
    assert end[0] == pytest.approx(OPTIMUM, abs=1e-4) and np.array_equal(end[1:], start[1:])


def test_a_pruned_model_reaches_its_optimum_under_bits(bits):
    mask = torch.arange(64) % 2

    def loop(p, optimizer, site, _):
        for _ in range(10):
            descend(optimizer, lambda: loss(p["x"], site), 1)
            p["x"].data *= mask

    end = federate(loop, {"x": np.linspace(1, 2, 64) * mask.numpy()}, bits=bits).final["x"]
    assert_allclose(end, OPTIMUM * mask.numpy(), rtol=1e-5, atol=0)
