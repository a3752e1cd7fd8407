"""What users have in FedAvg: sampling, config, evaluation and metrics."""

import json

import numpy as np
import pytest
from flwr.app import Array, ArrayRecord
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import Strategy
from numpy.testing import assert_allclose, assert_equal

from flwr_scaffold import ScaffoldClient
from flwr_scaffold.clientapp import ScaffoldMod, correct_drift, correct_gradients
from flwr_scaffold.serverapp import Scaffold

from .fedavg import fedavg_app
from .federation import Federation, after, header, site_of, train
from .problems import Quadratic, Regression, Slope, flat
from .sites import CENTRES, CURVATURES, OPTIMUM


def test_a_seed_fixes_the_cohorts_whatever_the_node_ids(api):
    def cohorts(seed):
        problem = Slope(sites=10, steps=1)
        federation = problem.federation(api)
        train(api, federation, problem.initial(), 4, fraction=0.3, seed=seed)
        return [tuple(federation.trained(number)) for number in range(1, 5)]

    first = cohorts(1)
    assert first == cohorts(1) != cohorts(2)
    assert {len(cohort) for cohort in first} == {3} and len(set(first)) > 1


def test_a_round_is_one_exchange_after_enrolment(api):
    problem = Quadratic()
    federation = problem.federation(api)
    train(api, federation, problem.initial(), 3)
    assert [each["task"] for *_, each in federation.sent] == ["enrol"] * 4 + ["train"] * 12
    assert not any(each["names"].get("control") for *_, each in federation.sent)


def test_nodes_that_connect_during_the_warm_start_are_part_of_it(api):
    problem = Quadratic()
    federation = problem.federation(api, sites=[0])

    def respond(site, message, context):
        if len(federation.get_node_ids()) < 4:
            federation.connect(len(federation.get_node_ids()))
        return federation.handle(message, context)

    federation.respond = respond
    train(api, federation, problem.initial(), 1)
    assert federation.trained(1) == [0, 1, 2, 3]


def test_evaluation_gets_the_model_and_nothing_else(api):
    problem, sizes = Regression(), []
    federation = problem.federation(api)

    def respond(site, message, context):
        if message.metadata.message_type == "evaluate":
            assert not header(message)
            sizes.append([len(record) for record in message.content.array_records.values()])
        return federation.handle(message, context)

    federation.respond = respond
    run = train(api, federation, problem.initial(), 2, fraction_evaluate=1.0)
    assert sizes == [[2]] * 12
    inputs, targets = map(np.concatenate, zip(*map(problem.data, range(6)), strict=True))
    errors = inputs @ run.final["weight"].T + run.final["bias"] - targets
    assert run.evaluations[2]["loss"] == pytest.approx((errors**2).mean())
    if api == "message":
        assert list(run.result.arrays) == ["weight", "bias"]


def test_a_subclass_brings_its_own_step_and_loop_and_reads_the_config():
    problem = Slope()

    class Own(ScaffoldClient):
        def train_step(self, batch):
            self.optimizer.zero_grad()
            loss = 3 * self.loss_fn(self.model(batch[0]), None)
            loss.backward()
            self.optimizer.step()
            return loss

        def train_loop(self, config):
            assert list(config) == ["server-round"]
            self.optimizer.param_groups[0]["lr"] = 0.1 * config["server-round"]
            return {**super().train_loop(config), "round": config["server-round"]}

    def client_fn(context):
        model, loader = problem.model(), problem.loader(site_of(context))
        return Own(context, model, loader, problem.loss, problem.optimizer(model)).to_client()

    def total(reports):
        return {"sum": sum(examples * metrics["round"] for examples, metrics in reports)}

    federation = Federation(ClientApp(client_fn), 3)
    run = train("numpy-client", federation, problem.initial(), 2, fit_metrics_aggregation_fn=total)
    assert_allclose(run.final["x"], -4 * (0.1 + 0.2) * 3 * np.array([2, -4]))
    assert run.metrics[2]["sum"] == 3 * 7 * 2


def test_the_metrics_are_what_they_say(api):
    problem = Slope(steps=4, rate=0.1)
    metrics = train(api, problem.federation(api), problem.initial(), 2).metrics[2]
    step = 0.1**2 * 20  # every corrected step is −η·c, and ‖c‖² = ‖(2, −4)‖²
    assert metrics["scaffold/client-drift"] == pytest.approx(4**2 * step)
    assert metrics["scaffold/control-lag"] == pytest.approx((16 + 9 + 4 + 1) / 4 * step)
    assert metrics["scaffold/control-norm"] == pytest.approx(20**0.5)
    assert metrics["scaffold/control-spread"] == pytest.approx((10 / 3) ** 0.5)
    counts = [
        metrics[f"scaffold/{name}"] for name in ("accepted", "rejected", "repaired", "missed")
    ]
    assert counts == [3, 0, 0, 0]


def test_silence_is_counted_for_each_site(api):
    problem = Slope(steps=1)
    federation = problem.federation(api)
    run = train(
        api, federation, problem.initial(), 4, after({1: lambda _: federation.disconnect(1)})
    )
    silence = run.metrics[4]["scaffold/rounds-since-heard"]
    assert silence == ([0, 3, 0] if api == "message" else json.dumps({"0": 0, "1": 3, "2": 0}))
    assert run.metrics[4]["scaffold/longest-silence"] == 3


def test_the_control_and_the_members_are_read_only(api):
    problem = Slope()
    strategy = train(api, problem.federation(api), problem.initial(), 1).strategy
    strategy.control["x"][:] = 0
    assert_allclose(strategy.control["x"], [2, -4])
    with pytest.raises(TypeError):
        del strategy.members["0"]
    with pytest.raises(AttributeError, match="cannot assign"):
        strategy.members["0"].weight = 2


def test_flowers_own_loop_can_drive_the_strategy_whatever_the_order_of_replies():
    problem = Regression()
    expected = train("message", problem.federation("message"), problem.initial(), 3).final
    federation = problem.federation("message")
    in_order = federation.send_and_receive
    federation.send_and_receive = lambda messages, timeout: in_order(messages)[::-1]
    arrays = ArrayRecord({name: Array(array) for name, array in problem.initial().items()})
    result = Strategy.start(Scaffold(fraction_evaluate=0.0), federation, arrays, 3)
    assert np.array_equal(np.append(*result.arrays.to_numpy_ndarrays()), flat(expected))


def test_training_metrics_are_averaged_over_the_sites_that_report_them(caplog):
    problem, app = Slope(), ClientApp()

    @app.train()
    def handle(message, context):
        site, model = site_of(context), problem.model()
        optimizer = problem.optimizer(model)
        with correct_drift(message, context, model, optimizer) as local:
            if not local.enrolling:
                problem.loop(model, optimizer, problem.loader(site))
        uneven = {"by class": [0.5] * (site + 1)} | ({"rare": 1.0} if site else {})
        return local.reply(site + 1, {"site": np.float32(site), **uneven})

    metrics = train("message", Federation(app, 3), problem.initial(), 1, init="zeros").metrics[1]
    assert metrics["site"] == pytest.approx((0 * 1 + 1 * 2 + 2 * 3) / 6)
    assert (
        metrics["rare"] == 1
        and "No finite 'rare' in the training metrics of site '0'" in caplog.text
    )
    assert "by class" not in metrics and "'by class' is left out" in caplog.text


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
