"""Sites that have no part in training, and what federated evaluation makes of every site."""

import logging
import math

import numpy as np
import pytest
from flwr.app import Message, MetricRecord, RecordDict
from flwr.client import NumPyClient
from flwr.clientapp import ClientApp

from flwr_scaffold import Scaffold, ScaffoldError, ScaffoldMod

from .fedavg import fedavg_app
from .federation import STRATEGIES, Federation, site_of, train, warnings_in
from .problems import Quadratic
from .reference import from_first_rounds

Q = Quadratic()


def federation_of(api, fit=Q.fit_by_hand, scores=None, sites=4, seconds=None, **mod):
    """By default a site's loss is its own number."""
    scores = scores or (lambda site: {"loss": float(site)})

    def client_fn(context):
        class Site(NumPyClient):
            def fit(self, parameters, config):
                model, examples = fit(site_of(context), config["server-round"], parameters)
                return list(model.values()), examples, {}

            def evaluate(self, parameters, config):
                return scores(site_of(context))["loss"], 1, {}

        return Site().to_client()

    if api == "numpy-client":
        return Federation(ClientApp(client_fn, [ScaffoldMod()]), sites)
    app = fedavg_app(fit, mods=[ScaffoldMod(**mod)])

    @app.evaluate()
    def evaluate(message, context):
        metrics = MetricRecord({"num-examples": 1} | scores(site_of(context)))
        return Message(RecordDict({"metrics": metrics}), reply_to=message)

    return Federation(app, sites, seconds=seconds)


def without_rows(has_none):
    def fit(site, number, arrays):
        if has_none(site, number):
            return {"x": arrays[0]}, 0
        return Q.fit_by_hand(site, number, arrays)

    return fit


def run(api, federation, rounds, **options):
    options = {"fraction_evaluate": 1.0, "seed": 0, "timeout": 100} | options
    return train(api, federation, Q.initial(), rounds, **options)


@pytest.mark.parametrize(
    ("api", "options"),
    [
        ("numpy-client", {}),
        ("message", {"retire_after": 3}),
        ("message", {"quorum": 0.75, "outlier_limit": 5}),
        ("message", {"secure_aggregation": True}),
    ],
)
def test_a_site_with_test_rows_only_evaluates_and_is_not_missed(api, options, caplog):
    caplog.set_level(logging.INFO)
    fit, is_secure = without_rows(lambda site, _: site == 4), "secure_aggregation" in options
    federation = federation_of(api, fit, sites=5, seconds=1, secure_aggregation=is_secure)
    done = run(api, federation, 25, **options)
    assert done.final["x"] == pytest.approx(47 / 15, abs=1e-4)
    assert done.evaluations[25]["loss"] == 2 and done.total("missed") == done.total("dormant") == 0
    assert caplog.text.count("Nothing to train at site '4'") == 1
    assert not [warning for warning in warnings_in(caplog) if "'4'" in warning]
    assert caplog.text.count("afresh") <= 5


@pytest.mark.parametrize("options", [{}, {"secure_aggregation": True}], ids=["plain", "secure"])
def test_an_old_control_leaves_c_while_its_site_has_nothing_to_train(options, caplog):
    fit = without_rows(lambda site, number: site == 3 and 3 <= number < 32)
    done = run("message", federation_of("message", fit, **options), 70, **options)
    assert done.models[31]["x"] == pytest.approx(Q.optimum([0, 1, 2]), abs=1e-3)
    assert done.final["x"] == pytest.approx(47 / 15, abs=1e-3)
    assert {metrics["loss"] for metrics in done.evaluations.values()} == {1.5}
    assert not [warning for warning in warnings_in(caplog) if "ilent" in warning]


def test_a_run_in_which_no_site_has_anything_to_train_says_so(api):
    with pytest.raises(ScaffoldError, match="nothing to train"):
        run(api, federation_of(api, without_rows(lambda *_: True)), 2)


def test_a_quick_site_without_rows_does_not_make_the_others_look_hung(caplog):
    def seconds(site):
        return 0.1 if site == 4 else 1 if federation.clock.now() < 5 else 20

    federation = federation_of("message", without_rows(lambda site, _: site == 4), None, 5, seconds)
    done = run("message", federation, 10, quorum=0.75)
    assert done.total("accepted") == 40 and not warnings_in(caplog)


def test_many_sites_without_rows_take_no_places_and_a_resume_is_the_same(tmp_path, caplog):
    def sampled(rounds, **options):
        federation = federation_of("message", without_rows(lambda site, _: site > 3), sites=24)
        return train("message", federation, Q.initial(), rounds, fraction=1 / 12, seed=7, **options)

    whole = sampled(25)
    assert whole.metrics[25]["scaffold/accepted"] == 2 and "No site" not in caplog.text
    idle = min(k for k, metrics in whole.metrics.items() if not metrics["scaffold/accepted"])
    sampled(idle - 1, state_dir=tmp_path)
    assert sampled(25, state_dir=tmp_path).final["x"] == whole.final["x"]


def choosing(api, sites_of):
    class Choosing(STRATEGIES[api]):
        def nodes(self, number):
            return [self.members[str(site)].node for site in sites_of(number)]

        def configure_train(self, server_round, *rest):
            messages = super().configure_train(server_round, *rest)
            return [m for m in messages if m.metadata.dst_node_id in self.nodes(server_round)]

        def configure_fit(self, server_round, *rest, **named):
            pairs = super().configure_fit(server_round, *rest, **named)
            return [pair for pair in pairs if pair[0].node_id in self.nodes(server_round)]

    return Choosing


def test_a_site_that_a_subclass_leaves_out_is_not_missed_and_has_no_part(api, caplog):
    """It gave a control at the warm start, which must not pull the model for ever."""
    federation = Q.federation(api)
    done = train(api, federation, Q.initial(), 35, kind=choosing(api, lambda _: (0, 1, 2)))
    assert done.final["x"] == pytest.approx(Q.optimum([0, 1, 2]), abs=1e-3)
    assert not federation.asked(3, "train") and not done.total("missed")
    assert not warnings_in(caplog)


def test_sites_that_take_turns_reach_the_optimum_and_all_evaluate(api, caplog):
    def sites_of(number):
        return () if number in (1, 60) else ((0, 3), (1, 2))[number % 2]

    ended = []
    options = {"kind": choosing(api, sites_of), "on_round": lambda number, *_: ended.append(number)}
    done = run(api, federation_of(api), 60, **options)
    assert done.final["x"] == pytest.approx(47 / 15, abs=1e-6) and ended == list(range(1, 61))
    assert {metrics["loss"] for metrics in done.evaluations.values()} == {1.5}
    assert not warnings_in(caplog)


def test_long_turns_under_a_quorum_train_in_every_round(caplog):
    problem = Quadratic(curvatures=(2,) * 24, centres=range(24), examples=[1] * 24, sites=24)
    federation = federation_of("message", problem.fit_by_hand, sites=24, seconds=1)
    kind = choosing("message", lambda number: (number % 12, 12 + number % 12))
    done = train("message", federation, Q.initial(), 36, kind=kind, quorum=0.5, timeout=100)
    assert done.total("accepted") == 72 and not warnings_in(caplog)
    assert not any(member.dormant for member in done.strategy.members.values())


def test_a_large_site_that_is_not_chosen_does_not_shorten_the_step():
    """Round 2 is the same as if the large site had not been sampled."""
    problem = Quadratic(examples=[1, 1, 1, 27])
    kind = choosing("message", lambda number: (0, 1, 2) if number > 1 else range(4))
    done = run("message", federation_of("message", problem.fit_by_hand), 2, kind=kind)

    def gradient(site, y, _):
        return Q.curvatures[site] * (y - Q.centres[site])

    *_, x = from_first_rounds(0.0, gradient, problem.examples, [[0, 1, 2, 3], [0, 1, 2]], 10, 0.02)
    assert done.final["x"] == pytest.approx(x)


def test_a_run_may_only_evaluate_and_then_releases_no_gradient(api, tmp_path):
    federation, options = Q.federation(api), {"fraction": 0.0, "state_dir": tmp_path}
    if api == "numpy-client":
        options["min_fit_clients"] = 0
    done = run(api, federation, 2, **options)
    assert done.evaluations[2]["loss"] == (9 + 2 + 16 + 200) / 8 and done.final["x"] == 0
    assert {(asked["task"], asked["init"]) for *_, asked in federation.sent if asked} == {
        ("enrol", None)
    }
    trained = run(api, Q.federation(api), 30, state_dir=tmp_path)
    assert trained.final["x"] == pytest.approx(47 / 15, abs=1e-4)


def test_a_node_whose_training_code_raises_still_evaluates():
    def without_training_data(message, context, call_next):
        if site_of(context) == 3 and message.metadata.message_type == "train":
            raise FileNotFoundError("train.csv")
        return call_next(message, context)

    done = run("message", Q.federation("message", mods=[without_training_data]), 1)
    x = done.final["x"].item()
    losses = np.multiply(Q.curvatures, np.subtract(x, Q.centres) ** 2) / 2
    assert "3" not in done.strategy.members
    assert done.evaluations[1]["loss"] == pytest.approx(losses.mean())


@pytest.mark.parametrize("options", [{}, {"quorum": 0.9}], ids=["all", "quorum"])
def test_a_site_that_is_dormant_for_its_errors_still_evaluates(options):
    def fit(site, number, arrays):
        return Q.fit_by_hand(site, number, arrays) if site != 3 or number == 1 else 1 / 0

    done = run("message", federation_of("message", fit, seconds=1), 14, **options)
    assert done.strategy.members["3"].dormant and done.evaluations[13]["loss"] == 1.5


def test_a_metric_is_the_mean_over_the_sites_that_have_it(caplog):
    def scores(site):
        of_some = [{}, {"auc": math.nan}, {"auc": 0.6}, {"auc": 0.9, "num-examples": 2}][site]
        return {"loss": math.inf, "by-class": [float(site), math.nan if site else 7.0]} | of_some

    metrics = run("message", federation_of("message", scores=scores), 2).evaluations[2]
    assert metrics["auc"] == pytest.approx(0.8) and metrics["by-class"] == [9 / 5, 7]
    assert math.isnan(metrics["loss"])
    assert [warning for warning in warnings_in(caplog) if "'auc'" in warning] == [
        "No finite 'auc' in the evaluation metrics of sites '0', '1'. The mean is over the sites "
        "that have one."
    ]


def test_a_loss_that_is_not_finite_at_one_site_is_left_out(api):
    federation = federation_of(api, scores=lambda site: {"loss": float(site) or math.nan})
    assert run(api, federation, 1).evaluations[1]["loss"] == 2


def test_a_users_own_function_gets_uneven_metrics_as_they_are():
    def count_aucs(contents, key):
        return MetricRecord({"aucs": sum("auc" in content["metrics"] for content in contents)})

    federation = federation_of("message", scores=lambda site: {"auc": 1.0} if site else {})
    done = run("message", federation, 1, evaluate_metrics_aggr_fn=count_aucs)
    assert done.evaluations[1]["aucs"] == 3


def test_metrics_without_a_weight_are_refused_by_name():
    class Unweighted(Scaffold):
        def aggregate_evaluate(self, server_round, replies):
            del replies[0].content["metrics"]["num-examples"]
            return super().aggregate_evaluate(server_round, replies)

    with pytest.raises(ScaffoldError, match=r"of site '.' have no 'num-examples'"):
        run("message", federation_of("message"), 1, kind=Unweighted)


def test_evaluation_goes_by_trust(api):
    problem = Quadratic(curvatures=(2,) * 5, centres=(-3000, 1, 2, 3, 16), examples=[1] * 5)
    done = run(api, federation_of(api, problem.fit_by_hand, sites=5), 1, outlier_limit=5)
    trust = [done.strategy.members[str(site)].trust for site in range(5)]
    assert trust[0] == 0 and 0 < trust[4] < 1
    assert done.evaluations[1]["loss"] == pytest.approx(np.average(range(5), weights=trust))
