"""The spectral step against an SVD, the choice of a step, and momentum with a restart."""

import logging

import numpy as np
import pytest
import torch
from flwr.app import Array, ArrayRecord
from numpy.testing import assert_allclose, assert_array_equal

from flwr_scaffold import Scaffold, ScaffoldMod
from flwr_scaffold.clientapp import correct_gradients

from .fedavg import fedavg_app
from .federation import STRATEGIES, Federation, train
from .problems import Network, Quadratic, Regression
from .storm import subclass_of

BARE = {"server_optimizer": "spectral", "server_momentum": 0, "average": False}
PLAIN = {"server_optimizer": "sgd"}


def by_svd(matrix):
    left, values, right = np.linalg.svd(matrix, full_matrices=False)
    squares = (values / values[0]) ** 2
    floor = 0.001 + (4 * np.median(squares)) ** 3
    evened = np.where(matrix, left * (values / np.sqrt(squares + floor)) @ right, 0)
    return evened * np.linalg.norm(matrix) / np.linalg.norm(evened)


def skewed(rows, columns, seed=0):
    """A matrix whose singular values fall steeply."""
    random, rank = np.random.default_rng(seed), min(rows, columns)
    falling = random.normal(size=(rows, rank)) * np.geomspace(1, 1e-3, rank)
    return falling @ random.normal(size=(rank, columns))


def stepping(gradients, api="message", sites=2, after=lambda arrays, number: arrays, **mod):
    """Sites that each take one step of length 1 along `gradients(site, arrays)`."""

    def fit(site, number, arrays):
        corrected = correct_gradients(gradients(site, arrays))
        moved = [(x - step).astype(x.dtype) for x, step in zip(arrays, corrected, strict=True)]
        return {str(place): array for place, array in enumerate(after(moved, number))}, 1

    return Federation(fedavg_app(fit, api, [ScaffoldMod(**mod)]), sites)


def first_step(means, spread=3.0, api="message", **options):
    """The first step from 0, where two sites move by (1 ± spread) times the means."""
    federation = stepping(lambda site, _: [-(1 + spread * (-1) ** site) * m for m in means], api)
    start = {str(place): np.zeros_like(mean) for place, mean in enumerate(means)}
    return list(train(api, federation, start, 1, **options).final.values())


@pytest.mark.parametrize(("spread", "share"), [(3, 1), (0.5, 0.4), (0, 0)])
def test_a_network_takes_the_step_that_an_svd_gives(api, spread, share):
    wide, tall, bias = skewed(6, 9), skewed(11, 4), np.arange(3.0)
    tall[2] = wide[1, 3] = 0
    found = first_step([wide, tall, bias], spread, api)
    for step, mean in zip(found, [wide, tall], strict=False):
        assert_allclose(step, mean + share * (by_svd(mean) - mean), atol=1e-7)
        assert not step[mean == 0].any()
    assert_allclose(found[2], bias)


def test_a_convolution_takes_the_same_step_in_torchs_layout_and_in_keras():
    matrix = skewed(8, 45)
    in_torch, expected = matrix.reshape(8, 5, 3, 3), by_svd(matrix).reshape(8, 5, 3, 3)
    found = first_step([in_torch, in_torch.transpose(2, 3, 1, 0).copy()])
    assert_allclose(found[0], expected, atol=1e-10)
    assert_allclose(found[1], expected.transpose(2, 3, 1, 0), atol=1e-10)


@pytest.mark.parametrize(
    ("dtype", "size", "rounding"), [("f2", 1, 5e-3), ("f4", 1e-15, 1e-4), ("f4", 1e15, 1e-4)]
)
def test_the_step_holds_in_any_precision_and_at_any_size(dtype, size, rounding):
    mean = (size * skewed(6, 9)).astype(dtype)
    (step,) = first_step([mean], **BARE)
    assert step.dtype == dtype
    assert_allclose(step, by_svd(mean.astype(float)), atol=10 * rounding * size)


def test_a_large_matrix_is_taken_in_blocks():
    mean = skewed(1030, 1026)
    (step,) = first_step([mean], **BARE)
    assert_allclose(step, np.hstack([by_svd(mean[:, :513]), by_svd(mean[:, 513:])]), atol=1e-7)


def test_noise_is_left_as_it_is():
    noise = np.random.default_rng(0).normal(size=(30, 600))
    (step,) = first_step([noise], **BARE)
    assert np.linalg.norm(step - noise) < 0.01 * np.linalg.norm(noise)


def test_momentum_stays_within_a_small_part_of_the_model():
    means = [skewed(4, 5), skewed(5, 3)]
    federation = stepping(lambda site, _: [-(1 + 99 * (-1) ** site) * mean for mean in means])
    run = train("message", federation, {"0": np.ones((4, 5)), "1": np.ones((5, 3))}, 2)
    ahead = [federation.models[2][name] - run.models[1][name] for name in "01"]
    assert np.hypot(*map(np.linalg.norm, ahead)) == pytest.approx(0.04 * np.sqrt(35))


CURVATURES, CENTRES = (1, 2, 4, 8), [[skewed(4, 5, k), skewed(3, 4, k)] for k in range(4)]
START = {"0": np.ones((4, 5)), "1": np.ones((3, 4))}


def two_matrices(api="message", **options):
    def gradients(site, arrays):
        pairs = zip(arrays, CENTRES[site], strict=True)
        return [CURVATURES[site] / 16 * (x - centre) for x, centre in pairs]

    return stepping(gradients, api, 4, **options)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"fraction": 0.5},
        {"bits": 4},
        {"outlier_limit": 5},
        {"secure_aggregation": True},
        {"kind": subclass_of(STRATEGIES["message"])},
    ],
    ids=lambda options: next(iter(options), "defaults"),
)
def test_two_matrices_under_a_convex_loss_end_at_the_optimum(options):
    federation = two_matrices(secure_aggregation="secure_aggregation" in options)
    run = train("message", federation, START, 90, seed=0, **options)
    assert "scaffold/momentum" in run.metrics[1]
    for place, name in enumerate("01"):
        optimum = np.average([centres[place] for centres in CENTRES], 0, CURVATURES)
        assert_allclose(run.final[name], optimum, atol=1e-3)


def test_a_weight_that_every_site_prunes_becomes_zero_and_stays_so(api):
    masks = [np.indices(array.shape).sum(0) % 3 > 0 for array in START.values()]

    def prune(arrays, number):
        return [array * (mask | (number < 4)) for array, mask in zip(arrays, masks, strict=True)]

    run = train(api, federation := two_matrices(api, after=prune), START, 7)
    for model in run.models[4], federation.models[5], run.final:
        for array, mask in zip(model.values(), masks, strict=True):
            assert_array_equal(array != 0, mask)


def test_a_resume_is_equal_bit_for_bit(api, tmp_path):
    problem, options = Network(steps=2), {"fraction": 0.7, "seed": 1}
    unbroken = train(api, problem.modded(api), problem.initial(), 5, **options)
    for rounds in 2, 5:
        run = train(
            api, problem.modded(api), problem.initial(), rounds, state_dir=tmp_path, **options
        )
    for name, array in unbroken.final.items():
        assert_array_equal(run.final[name], array)


class AdaptiveHead(Regression):
    def optimizer(self, model):
        return torch.optim.AdamW(model.parameters(), 1e-2)


def chosen(problem, options, caplog, rounds=1, kind="modded"):
    caplog.clear()
    with caplog.at_level(logging.INFO, "flwr.scaffold"):
        train("message", getattr(problem, kind)("message"), problem.initial(), rounds, **options)
    return caplog.text.split("The server's step is ")[1].split(". ")[0]


DEFAULT = "spectral with momentum 'auto' and averaging"


@pytest.mark.parametrize(
    ("options", "on_network", "on_linear"),
    [
        ({}, DEFAULT, "plain"),
        ({"server_momentum": "auto"}, DEFAULT, "plain with momentum 'auto'"),
        ({"average": False}, "spectral with momentum 'auto'", "plain"),
        ({"server_optimizer": "spectral"}, DEFAULT, DEFAULT),
        (
            {"server_optimizer": "spectral", "server_momentum": 0},
            *["spectral with averaging"] * 2,
        ),
        ({"server_momentum": 0.5}, *["plain with momentum 0.5"] * 2),
        ({"server_learning_rate": 1.0}, "plain", "plain"),
        (PLAIN, "plain", "plain"),
        ({"guard": False}, "plain", "plain"),
        ({"guard": True}, "plain", "plain"),
    ],
)
def test_the_step_follows_from_the_model_and_the_options(options, on_network, on_linear, caplog):
    assert chosen(Network(sites=2, steps=1), options, caplog) == on_network
    assert chosen(Regression(sites=2, steps=1), options, caplog) == on_linear


@pytest.mark.parametrize("kind", ["modded", "federation"])
def test_one_matrix_under_adam_is_a_network(kind, caplog):
    assert chosen(AdaptiveHead(sites=2, steps=1), {}, caplog, kind=kind) == DEFAULT
    assert "The guard is on: the sites train a matrix with Adam" in caplog.text


@pytest.mark.parametrize(
    ("stored", "given", "step"),
    [
        (PLAIN, {}, "plain"),
        (PLAIN, {"average": True}, "plain with averaging"),
        ({"server_momentum": 0.5}, {}, "plain with momentum 0.5"),
        ({"server_optimizer": "adam"}, {}, "Adam's"),
        ({"server_optimizer": "adam"}, {"server_momentum": "auto"}, DEFAULT),
        (PLAIN, {"server_optimizer": "spectral"}, DEFAULT),
        ({}, PLAIN, "plain"),
    ],
)
def test_a_stored_run_keeps_its_step_unless_another_is_named(stored, given, step, tmp_path, caplog):
    problem = Network(sites=2, steps=1)
    chosen(problem, stored | {"state_dir": tmp_path}, caplog)
    assert chosen(problem, given | {"state_dir": tmp_path}, caplog, 2) == step


def test_auto_on_a_linear_model_is_nesterov_with_a_restart(api, tmp_path):
    """Alike sites, whose ten steps take x a tenth of the way to 1."""
    problem = Quadratic(curvatures=(0.5,) * 4, centres=(1,) * 4)
    x, velocity, k, expected, restarts = 0.0, 0.0, 0, [], 0
    for _ in range(30):
        update = (1 - 0.99**10) * (1 - x)
        k = 1 if update * velocity < 0 else k + 1
        beta, restarts = (k - 1) / (k + 2), restarts + (k == 1)
        velocity = beta * velocity + update
        expected.append(x + update)
        x += update + beta * velocity
    options = {"server_momentum": "auto", "state_dir": tmp_path}
    models = {}
    for rounds in 7, 30:
        models |= train(api, problem.in_numpy(api), problem.initial(), rounds, **options).models
    assert restarts > 1
    assert_allclose([models[number]["x"][0] for number in range(1, 31)], expected, rtol=1e-10)


def exploding(is_struck):
    """Gradients are a million times too large where `is_struck(site, round)` holds."""

    def fit(site, number, arrays):
        factor = 1e6 if is_struck(site, number) else 1
        pairs = zip(arrays, CENTRES[site], strict=True)
        steps = correct_gradients([factor * (x - centre) for x, centre in pairs])
        return {str(place): arrays[place] - steps[place] / 4 for place in (0, 1)}, 1

    return Federation(fedavg_app(fit, "message", [ScaffoldMod()]), 4)


def test_a_reply_whose_training_has_exploded_counts_as_lost(caplog):
    run = train("message", exploding(lambda *struck: struck == (2, 3)), START, 3)
    assert "Rejected the reply of site '2': Its training has exploded" in caplog.text
    (sound := exploding(lambda *_: False)).lose(lambda *lost: lost == (2, 3))
    assert_array_equal(run.final["0"], train("message", sound, START, 3).final["0"])


def test_gradients_that_grow_at_every_site_cost_one_round():
    run = train("message", exploding(lambda _, number: number >= 3), START, 4)
    assert [metrics["scaffold/accepted"] for metrics in run.metrics.values()] == [4, 4, 0, 4]


def test_pruning_holds_under_a_quorum():
    def prune(arrays, number):
        return [array * (np.arange(array.shape[1]) % 2 if number > 2 else 1) for array in arrays]

    federation = Federation(two_matrices(after=prune).app, 4, seconds={3: 2.5})
    run = train("message", federation, START, 16, quorum=0.75, timeout=100)
    assert run.total("late") and all(
        not x[:, ::2].any() and x[:, 1::2].all() for x in run.final.values()
    )


def test_the_average_keeps_a_mask_and_lets_a_statistic_start_at_infinity():
    def fit(site, number, arrays):
        steps = correct_gradients([arrays[0] - site, arrays[1] - site, None, None])
        model = {"a": arrays[0] - steps[0] / 4, "b": arrays[1] - steps[1] / 4}
        mask, least = ([0.0, 1.0], [-2.0]) if number > 2 else arrays[2:]
        return model | {"mask": np.array(mask), "least": np.array(least)}, 1

    start = {
        "a": START["0"],
        "b": START["1"],
        "mask": np.array([1.0, 0.0]),
        "least": np.array([np.inf]),
    }
    run = train("message", Federation(fedavg_app(fit, mods=[ScaffoldMod()]), 2), start, 4)
    assert run.final["mask"].tolist() == [0, 1] and run.final["least"] == -2


def test_the_sites_train_from_what_a_subclass_returns(tmp_path):
    class Floored(Scaffold):
        def aggregate_train(self, server_round, replies):
            arrays, metrics = super().aggregate_train(server_round, replies)
            floored = {
                name: Array(np.maximum(array.numpy(), 0.1)) for name, array in arrays.items()
            }
            return ArrayRecord(floored), metrics

    train("message", two_matrices(), START, 6, kind=Floored, state_dir=tmp_path)
    run = train("message", federation := two_matrices(), START, 9, kind=Floored, state_dir=tmp_path)
    assert run.final["0"].min() == 0.1 and run.metrics[9]["scaffold/momentum"] > 0
    assert_array_equal(federation.models[9]["0"], run.models[8]["0"])
