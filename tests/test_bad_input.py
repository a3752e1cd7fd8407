"""Wrong arguments, wrong pairings and wrong replies."""

import json

import numpy as np
import pytest
from flwr.app import Array, ArrayRecord, Context, RecordDict
from flwr.client import mod as legacy_mods
from flwr.clientapp import mod as mods
from flwr.common import ndarrays_to_parameters
from flwr.server import LegacyContext, ServerConfig
from flwr.server import strategy as legacy
from flwr.server.compat import start_grid
from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow
from flwr.serverapp import strategy as strategies

from flwr_scaffold import ScaffoldClient, ScaffoldError, ScaffoldStrategy
from flwr_scaffold.serverapp import Scaffold

from .fedavg import fedavg_app
from .federation import APIS, Federation, Training, edit_header, header, train
from .problems import Quadratic, Regression, flat

ZERO = ndarrays_to_parameters([np.zeros(1)])


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("server_learning_rate", 0),
        ("server_learning_rate", float("nan")),
        ("weighting", "size"),
        ("init", "ones"),
        ("guard", "no"),
        ("seed", 1.5),
        ("state_dir", ""),
        ("state_dir", 3),
        ("retire_after", 0),
        ("server_momentum", 1),
        ("server_optimizer", "yogi"),
        ("average", "yes"),
        ("bits", 2),
        ("fraction", -0.1),
        ("fraction", 25),
        ("fraction_evaluate", -1),
    ],
)
def test_wrong_strategy_arguments_raise_at_construction(api, name, value):
    with pytest.raises(ValueError, match=name):
        Training(api, {"x": np.zeros(1)}, {name: value})


def test_numpy_numbers_serve_as_arguments(api, tmp_path):
    problem = Quadratic(steps=np.int64(2))
    minimum = {"min_train_nodes" if api == "message" else "min_fit_clients": np.int64(3)}
    options = {"fraction": np.float32(0.5), "seed": np.int64(1), "state_dir": tmp_path, **minimum}
    run = train(api, problem.federation(api), problem.initial(), 2, **options)
    assert run.total("accepted") == 6


@pytest.mark.parametrize(
    "arguments",
    [
        {"initial_parameters": [np.zeros(1)]},
        {"accept_failures": False},
        {"enrolment_timeout": 0},
        {"min_fit_clients": 1.5},
    ],
)
def test_wrong_arguments_of_the_numpy_client_api_raise_at_construction(arguments):
    with pytest.raises(ValueError, match=next(iter(arguments))):
        ScaffoldStrategy(**{"initial_parameters": ZERO, **arguments})


@pytest.mark.parametrize(
    ("node_config", "arguments", "words"),
    [
        ({"site-id": "a"}, {"epochs": 1, "steps": 1}, "not both"),
        ({"site-id": "a"}, {"steps": 0}, "steps must"),
        ({"site-id": "a"}, {"epochs": 1.5}, "epochs must"),
        ({"site-id": "a"}, {"anchors": "all"}, "anchors must"),
        ({"site-id": "a"}, {"anchors": "full"}, "state_dir"),
        ({}, {}, "site-id"),
    ],
)
def test_wrong_client_arguments_raise_at_construction(node_config, arguments, words):
    problem, context = Quadratic(), Context(1, 2, node_config, RecordDict(), {})
    model = problem.model()
    with pytest.raises((ValueError, ScaffoldError), match=words):
        ScaffoldClient(context, model, [], problem.loss, problem.optimizer(model), **arguments)


@pytest.mark.parametrize("client_api", APIS)
def test_a_fedavg_client_stops_the_run(api, client_api):
    problem = Quadratic()
    with pytest.raises(ScaffoldError, match=r"(?s)No site could enrol.*ScaffoldMod"):
        train(
            api,
            Federation(fedavg_app(lambda *_: ({"x": np.zeros(1)}, 1), client_api), 4),
            problem.initial(),
            1,
        )


def test_halves_from_different_apis_stop_the_run(api):
    problem, (other,) = Quadratic(), set(APIS) - {api}
    with pytest.raises(ScaffoldError, match=r"(?s)Flower's other API.*with correct_drift"):
        train(api, problem.federation(other), problem.initial(), 1)


def test_our_client_refuses_plain_fedavg(api):
    federation, errors = Quadratic().federation(api), []

    def respond(site, message, context):
        reply = federation.handle(message, context)
        errors.append(reply.error.reason)
        return reply

    federation.respond = respond
    if api == "message":
        initial = ArrayRecord({"x": Array(np.zeros(1))})
        strategies.FedAvg(fraction_evaluate=0.0).start(federation, initial, 1)
    else:
        strategy = legacy.FedAvg(initial_parameters=ZERO, fraction_evaluate=0.0)
        start_grid(grid=federation, strategy=strategy)
    assert len(errors) == 4
    assert all("plain FedAvg" in each and "use ScaffoldStrategy" in each for each in errors)


def edit_array(index, edit):
    def tamper(content):
        places = [(each, name) for each in content.array_records.values() for name in each]
        record, name = places[index]
        record[name] = Array(edit(record[name].numpy()))

    return tamper


def set_weight(weight):
    def tamper(content):
        for record in content.metric_records.values():
            record[next(key for key in record if key.startswith("num"))] = weight

    return tamper


def rename(content):
    edit_header(content, lambda text: text.replace('"bias"', '"offset"'))
    for record in content.array_records.values():
        if "bias" in record:
            record["offset"] = record.pop("bias")


def truncate(content):
    array = next(iter(next(iter(content.array_records.values())).values()))
    array.data = array.data[:-3]


def set_field(**fields):
    return lambda content: edit_header(content, lambda text: json.dumps(json.loads(text) | fields))


def set_header(text):
    return lambda content: edit_header(content, lambda _: text)


def break_npy_header(content):
    array = next(iter(next(iter(content.array_records.values())).values()))
    array.data = array.data.replace(b"}", b"(", 1)


TAMPERINGS = {
    "name": (rename, "unexpected control delta for 'offset'"),
    "shape": (edit_array(0, np.ravel), "'weight' is float64[3], not float64[1, 3]"),
    "dtype": (edit_array(1, np.float32), "'bias' is float32[1]"),
    "nan in the delta": (edit_array(1, lambda array: array * np.nan), "'bias' holds NaN"),
    "inf in the update": (edit_array(3, lambda array: array + np.inf), "'bias' holds NaN"),
    "changed delta": (edit_array(0, lambda array: array / 2), "not the one that the site stored"),
    "changed update": (edit_array(2, lambda array: array / 2), "changed after training"),
    "zero weight": (set_weight(0), "weight is 0"),
    "negative weight": (set_weight(-4), "weight is -4"),
    "weight past float32": (set_weight(1e39), "weight is 1e+39"),
    "weight past its square": (set_weight(1e160), "weight is 1e+160"),
    "tiny weight": (set_weight(1e-320), "weight is 1e-320"),
    "huge step sum": (set_field(step_sums={"bias": 1e300}), "unexpected update for 'bias'"),
    "huge lag": (set_field(lag=1e308), "malformed"),
    "deep header": (set_header("[" * 2000 + "]" * 2000), "malformed"),
    "long header": (set_header(" " * 16_000_001), "more than 16,000,000 characters"),
    "long site id": (set_field(site="x" * 10_001), "at most 10000 characters"),
    "broken npy header": (break_npy_header, "broken header"),
    "truncated": (truncate, "malformed"),
    "bad header": (set_field(guard_factor="wide"), "malformed"),
    "newer format": (set_field(format=99), "Upgrade flwr-scaffold"),
}


@pytest.mark.parametrize("fault", TAMPERINGS)
def test_a_wrong_reply_is_rejected_whole(api, fault, caplog):
    problem, (tamper, words) = (
        Regression(sites=3, steps=2, sgd={"momentum": 0.5}),
        TAMPERINGS[fault],
    )
    without = problem.federation(api)
    without.lose(lambda *event: event == (1, 2))
    expected = train(api, without, problem.initial(), 3)
    federation = problem.federation(api)

    def respond(site, message, context):
        reply = federation.handle(message, context)
        if (site, header(message)["round"]) == (1, 2):
            tamper(reply.content)
        return reply

    federation.respond = respond
    run = train(api, federation, problem.initial(), 3)
    assert any("reply of site '1'" in line and words in line for line in caplog.messages)
    assert [run.metrics[2][f"scaffold/{name}"] for name in ("accepted", "rejected")] == [2, 1]
    assert np.array_equal(flat(run.final), flat(expected.final))
    assert np.array_equal(flat(run.strategy.control), flat(expected.strategy.control))


def test_a_site_with_nan_data_never_becomes_a_member(api, caplog):
    problem = Quadratic(centres=(-3, 1, 2, np.nan))
    run = train(api, problem.federation(api), problem.initial(), 2)
    assert list(run.strategy.members) == ["0", "1", "2"]
    assert "site '3': Its control for 'x' holds NaN" in caplog.text


def test_a_run_with_no_usable_reply_fails(api):
    problem = Quadratic(rate=1e200)
    with pytest.raises(ScaffoldError, match=r"(?s)No site gave a usable reply.*holds NaN"):
        train(api, problem.federation(api), problem.initial(), 1)


def test_a_run_with_no_reply_at_all_fails(api):
    problem = Quadratic()
    federation = problem.federation(api)
    federation.lose(lambda *_: True)
    with pytest.raises(ScaffoldError, match="No site gave a usable reply"):
        train(api, federation, problem.initial(), 5)


def test_one_working_site_is_enough(api):
    problem = Quadratic()
    federation = problem.federation(api)
    federation.lose(lambda site, _: site != 3)
    run = train(api, federation, problem.initial(), 1, fraction=0.25, seed=0)
    assert len(federation.trained(1)) == 1 + 4  # the seed's own choice was another site
    assert run.final["x"] > 0


@pytest.mark.parametrize("side", ["Server", "Client"])
@pytest.mark.parametrize("clipping", ["Fixed", "Adaptive"])
def test_flowers_dp_wrappers_are_refused(api, side, clipping):
    name = f"DifferentialPrivacy{side}Side{clipping}Clipping"
    arguments = {"noise_multiplier": 0.01, "num_sampled_clients": 4}
    arguments |= {"clipping_norm": 1.0} if clipping == "Fixed" else {}
    federation = Quadratic().federation(api)
    with pytest.raises(ScaffoldError, match=r"DifferentialPrivacy\w+ would corrupt"):
        if api == "message":
            wrapped = getattr(strategies, name)(Scaffold(), **arguments)
            wrapped.start(federation, ArrayRecord({"x": Array(np.zeros(1))}))
        else:
            wrapped = getattr(legacy, name)(ScaffoldStrategy(initial_parameters=ZERO), **arguments)
            start_grid(grid=federation, strategy=wrapped)
    assert not federation.sent


@pytest.mark.parametrize("name", ["fixedclipping_mod", "adaptiveclipping_mod", "LocalDpMod"])
def test_flowers_dp_mods_are_refused(api, name):
    problem, mod = Quadratic(), getattr(mods if api == "message" else legacy_mods, name)
    federation = problem.federation(api, mods=[mod(1, 1, 1, 0.1) if name == "LocalDpMod" else mod])
    with pytest.raises(ScaffoldError, match="would corrupt SCAFFOLD's controls"):
        train(api, federation, problem.initial(), 1)


@pytest.mark.parametrize("workflow", [SecAggPlusWorkflow(3, 2), None], ids=["workflow", "mod"])
def test_secure_aggregation_is_refused(workflow):
    federation = Quadratic().federation("numpy-client", mods=[legacy_mods.secaggplus_mod])
    strategy = ScaffoldStrategy(initial_parameters=ZERO)
    context = LegacyContext(Context(1, 1, {}, RecordDict(), {}), ServerConfig(1), strategy)
    with pytest.raises(ScaffoldError, match=r"(?i)secagg\w+ would corrupt"):
        DefaultWorkflow(workflow)(federation, context)
