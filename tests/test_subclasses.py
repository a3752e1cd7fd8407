"""What users do to FedAvg, they can do to ours, or are told why not."""

import numpy as np
import pytest
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.common import FitIns, ndarrays_to_parameters, parameters_to_ndarrays
from flwr.server import ServerAppComponents, ServerConfig, SimpleClientManager
from flwr.server import strategy as legacy
from flwr.serverapp import ServerApp
from flwr.serverapp import strategy as strategies
from numpy.testing import assert_equal

from flwr_scaffold import ScaffoldError, ScaffoldStrategy
from flwr_scaffold.clientapp import ScaffoldMod, correct_gradients
from flwr_scaffold.serverapp import Scaffold

from .fedavg import fedavg_app
from .federation import STRATEGIES, Federation, Training, site_of, train
from .problems import Quadratic

Q = Quadratic()
START = Q.initial()


def record():
    return ArrayRecord({"x": Array(np.zeros(1))})


class Looping(Scaffold):
    def configure_train(self, *given):
        messages = super().configure_train(*given)
        self.asked = [message.metadata.dst_node_id for message in messages]
        return messages

    def aggregate_train(self, server_round, replies):
        self.examples = [reply.content["metrics"]["num-examples"] for reply in replies]
        return super().aggregate_train(server_round, replies)


@pytest.mark.parametrize("start", [Scaffold.start, strategies.Strategy.start])
def test_a_subclass_may_loop_over_messages_and_replies(start):
    strategy = Looping(fraction_evaluate=0.0)
    result = start(strategy, Q.federation("message"), record(), 3)
    assert len(strategy.asked) == 4 and strategy.examples == [1] * 4
    assert_equal(
        result.arrays["x"].numpy(), train("message", Q.federation("message"), START, 3).final["x"]
    )


def test_flowers_own_loop_resumes(tmp_path):
    for rounds in 2, 4:
        strategy = Scaffold(fraction_evaluate=0.0, state_dir=tmp_path)
        result = strategies.Strategy.start(strategy, Q.federation("message"), record(), rounds)
    assert list(result.train_metrics_clientapp) == [3, 4]
    assert_equal(
        result.arrays["x"].numpy(), train("message", Q.federation("message"), START, 4).final["x"]
    )


def editing(api, edit):
    class Editing(STRATEGIES[api]):
        def aggregate_train(self, *given):
            arrays, metrics = super().aggregate_train(*given)
            return ArrayRecord({"x": Array(edit(arrays["x"].numpy()))}), metrics

        def aggregate_fit(self, *given):
            parameters, metrics = super().aggregate_fit(*given)
            return ndarrays_to_parameters([edit(*parameters_to_ndarrays(parameters))]), metrics

    return Editing


def test_a_subclass_changes_nothing_in_a_round_without_a_reply(api):
    federation = Q.federation(api)
    federation.lose(lambda _, number: number == 2)
    run = train(api, federation, START, 3, kind=editing(api, lambda x: x / 2))
    assert run.models[1]["x"] == run.models[2]["x"] == federation.models[3]["x"] != 0


def test_a_subclass_changes_nothing_in_the_rounds_that_a_resume_passes_over(tmp_path):
    def final(rounds, folder):
        strategy = editing("message", lambda x: x / 2)(fraction_evaluate=0.0, state_dir=folder)
        result = strategies.Strategy.start(strategy, Q.federation("message"), record(), rounds)
        return result.arrays["x"].numpy()

    assert final(2, tmp_path) != final(3, tmp_path) == final(3, None)


@pytest.mark.parametrize("options", [{}, {"server_momentum": 0.5, "average": True}], ids=str)
def test_the_checkpoint_holds_what_a_subclass_returns(api, options, tmp_path):
    options = {"kind": editing(api, lambda x: x / 2), **options}
    whole = train(api, Q.federation(api), START, 4, **options)
    for rounds in 2, 4:
        resumed = train(api, Q.federation(api), START, rounds, state_dir=tmp_path, **options)
    assert_equal(resumed.models, {number: whole.models[number] for number in (2, 3, 4)})
    unedited = train(api, Q.federation(api), START, 1, **options | {"kind": STRATEGIES[api]})
    assert whole.models[1]["x"] == unedited.final["x"] / 2


def test_a_model_that_is_not_finite_is_never_committed(api, tmp_path):
    good = train(api, Q.federation(api), START, 1, state_dir=tmp_path)
    with pytest.raises(ScaffoldError, match="'x' not finite"):
        train(
            api,
            Q.federation(api),
            START,
            2,
            state_dir=tmp_path,
            kind=editing(api, lambda x: x * np.inf),
        )
    assert_equal(train(api, Q.federation(api), START, 2, state_dir=tmp_path).models[1], good.final)


def test_fedavgs_keys_are_honoured():
    app = ClientApp(mods=[ScaffoldMod()])

    @app.train()
    def handle(message, context):
        site, x = site_of(context), message.content["weights"]["x"].numpy()
        assert set(message.content) == {"weights", "options"}
        x = x - correct_gradients([np.array([float(site)])])[0]
        metrics = MetricRecord({"num-examples": 1, "tokens": 1 + 2 * site})
        return Message(RecordDict({"w": ArrayRecord([x]), "m": metrics}), reply_to=message)

    keys = {
        "weighted_by_key": "tokens",
        "arrayrecord_key": "weights",
        "configrecord_key": "options",
    }
    assert train("message", Federation(app, 2), START, 1, **keys).final["x"] == -3 / 4
    with pytest.raises(ScaffoldError, match="weighted_by_key"):
        train("message", Federation(app, 2), START, 1, **keys | {"weighted_by_key": "rows"})


def test_a_fraction_may_change_between_rounds(api):
    def halve(run, number):
        name = "fraction_train" if api == "message" else "fraction_fit"
        setattr(run.strategy, name, 0.5**number)

    run = train(api, Q.in_numpy(api), START, 3, halve)
    assert [each["scaffold/accepted"] for each in run.metrics.values()] == [4, 2, 1]


def test_a_client_manager_that_samples_is_refused():
    class Choosy(SimpleClientManager):
        def sample(self, *given):
            return super().sample(*given)[:1]

    strategy = ScaffoldStrategy(initial_parameters=ndarrays_to_parameters([np.zeros(1)]))
    parts = ServerAppComponents(strategy=strategy, config=ServerConfig(1), client_manager=Choosy())
    with pytest.raises(ScaffoldError, match=r"Choosy\.sample cannot be used"):
        Q.federation("numpy-client").serve(ServerApp(server_fn=lambda _: parts))


@pytest.mark.parametrize("order", [1, -1])
def test_inheriting_from_fedavgm_too_is_refused(api, order):
    theirs = (strategies if api == "message" else legacy).FedAvgM
    both = type("Both", (STRATEGIES[api], theirs)[::order], {})
    with pytest.raises(TypeError, match=r"and FedAvgM.*server_momentum"):
        Training(api, START, {"kind": both})


def test_a_subclass_that_aggregates_by_itself_is_refused():
    class Own(Scaffold):
        def aggregate_train(self, server_round, replies):
            return record(), None

    with pytest.raises(ScaffoldError, match="aggregates by itself"):
        train("message", Q.federation("message"), START, 1, kind=Own)


def test_evaluate_fn_can_stop_the_run(api):
    federation = Q.in_numpy(api)
    run = train(
        api, federation, START, 9, lambda run, number: (number == 2 and run.strategy.stop()) or None
    )
    assert list(run.models) == [0, 1, 2] and federation.asked(0, "train") == [1, 2]
    if api == "message":
        assert run.result.arrays["x"].numpy() == run.final["x"]


def test_messages_may_go_to_the_app_without_being_pushed():
    problem, strategy = Quadratic(), Scaffold()
    grid = problem.modded("message")
    contexts = {grid.context(site).node_id: grid.context(site) for site in range(4)}
    arrays = ArrayRecord(problem.model().state_dict())
    messages = strategy.configure_train(1, arrays, ConfigRecord(), grid)
    replies = [grid.app(each, contexts[each.metadata.dst_node_id]) for each in messages]
    assert strategy.aggregate_train(1, replies)[1]["scaffold/accepted"] == 4


def test_a_subclass_that_changes_the_model_in_a_message_is_refused():
    class Personal(Scaffold):
        def configure_train(self, server_round, *given):
            messages = super().configure_train(server_round, *given)
            for message in messages if server_round > 1 else []:
                message.content["arrays"] = ArrayRecord({"x": Array(np.full(1, 7.0))})
            return messages

    with pytest.raises(ScaffoldError, match="changed the model in the message"):
        train("message", Q.in_numpy("message"), START, 12, kind=Personal)


class OwnMessages(Scaffold):
    def configure_train(self, server_round, arrays, config, grid):
        content = RecordDict({"arrays": arrays, "config": config})
        return [Message(content, node, "train") for node in grid.get_node_ids()]


class NewFitIns(ScaffoldStrategy):
    def configure_fit(self, server_round, parameters, client_manager):
        ours = super().configure_fit(server_round, parameters, client_manager)
        return [(proxy, FitIns(parameters, {"lr": 0.1})) for proxy, _ in ours]


def test_a_subclass_with_instructions_of_its_own_is_refused_at_once(api):
    federation = Q.modded(api)
    with pytest.raises(ScaffoldError, match="makes its own training instructions"):
        train(api, federation, START, 3, kind=OwnMessages if api == "message" else NewFitIns)
    assert not federation.trained(1)


def reading(api, see):
    """A subclass that hands each site's model to `see`, and keeps the replies that pass."""

    class Reading(STRATEGIES[api]):
        def aggregate_train(self, number, replies):
            kept = [each for each in replies if see(each.content["arrays"])]
            return super().aggregate_train(number, kept)

        def aggregate_fit(self, number, results, failures):
            kept = [pair for pair in results if see(pair[1].parameters)]
            return super().aggregate_fit(number, kept, failures)

    return Reading


def value_in(model):
    is_record = isinstance(model, ArrayRecord)
    (x,) = model.to_numpy_ndarrays() if is_record else parameters_to_ndarrays(model)
    return x.item()


@pytest.mark.parametrize("options", [{}, {"bits": 8}], ids=str)
def test_a_subclass_reads_the_sites_models_and_may_leave_some_out(api, options):
    seen = []
    kind = reading(api, lambda model: seen.append(value_in(model)) or seen[-1] > 0)
    run = train(api, Q.modded(api), START, 1, kind=kind, **options)
    ends = [a * (1 - (1 - 0.02 * h) ** 10) for h, a in zip(Q.curvatures, Q.centres, strict=True)]
    assert sorted(seen) == pytest.approx(ends) and run.final["x"] == pytest.approx(
        np.mean(ends[1:])
    )


def test_a_subclass_that_changes_a_sites_model_is_refused(api):
    def zero(model):
        if isinstance(model, ArrayRecord):
            model["x"] = Array(np.zeros(1))
        else:
            model.tensors = ndarrays_to_parameters([np.zeros(1)]).tensors
        return True

    with pytest.raises(ScaffoldError, match="changed a site's model"):
        train(api, Q.modded(api), START, 1, kind=reading(api, zero))


def test_the_metrics_function_gets_all_of_a_replys_records():
    def adding(message, context, call_next):
        reply = call_next(message, context)
        reply.content["device"] = ConfigRecord({"name": f"phone {site_of(context)}"})
        return reply

    def aggregate(contents, _):
        seen.extend((set(each), each["device"]["name"]) for each in contents)
        return MetricRecord()

    seen, app = [], fedavg_app(Q.fit, mods=[ScaffoldMod(), adding])
    train("message", Federation(app, 2), START, 1, train_metrics_aggr_fn=aggregate)
    assert seen == [({"metrics", "device"}, f"phone {site}") for site in range(2)]
