"""A handler that takes no step: it has nothing to train, or it is told what is wrong."""

import threading

import numpy as np
import pytest
import torch
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from torch.utils.data import DataLoader, TensorDataset

from flwr_scaffold import ScaffoldClient, ScaffoldError, read_site_state
from flwr_scaffold._core.contribution import NOTHING_TO_TRAIN
from flwr_scaffold.clientapp import ScaffoldMod, correct_gradients, uncorrected

from .fedavg import fedavg_app
from .federation import Federation, header, site_of, train
from .problems import Point, arrays_of
from .sites import FORMS, descend, federate, loss, sgd

SECURE = {"mod": {"secure_aggregation": True}, "secure_aggregation": True}
START = {"x": np.zeros((1, 1), np.float32), "count": [0]}


def no_rows(p, optimizer, site):
    pass


def skipped_by_a_scaler(p, optimizer, site):
    """The forward pass changes a buffer, as it does BatchNorm's."""
    scaler = torch.amp.GradScaler("cpu")
    p["count"] += 1
    scaler.scale(np.inf * loss(p["x"], 3)).backward()
    scaler.step(optimizer)


def fused(parameters):
    return sgd(parameters, fused=True)


def idle_at_site_3(idle):
    def loop(p, optimizer, site, _):
        if site == 3:
            idle(p, optimizer, site)
        else:
            descend(optimizer, lambda: loss(p["x"], site))

    return loop


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("idle", "optimizer"),
    [(no_rows, sgd), (skipped_by_a_scaler, sgd), (skipped_by_a_scaler, fused)],
)
def test_a_site_with_nothing_to_train_enrols_and_answers_with_no_steps(idle, optimizer, form):
    replies = []
    federate(idle_at_site_3(idle), START, 2, form, optimizer, replies=replies)
    assert not any(reply.has_error() for reply in replies)
    enrolment, *rounds = (said for said in map(header, replies) if said["site"] == "3")
    assert enrolment["init"] is None and [said["steps"] for said in rounds] == [0, 0]
    assert not any(names for said in (enrolment, *rounds) for names in said["names"].values())


def test_under_secure_aggregation_it_says_so_and_joins_no_sum():
    replies = []
    run = federate(idle_at_site_3(no_rows), START, 1, replies=replies, **SECURE)
    reasons = {reply.error.reason for reply in replies if reply.has_error()}
    assert reasons == {NOTHING_TO_TRAIN} and run.total("accepted") == 3


def test_a_scaler_that_skips_a_whole_first_round_keeps_its_lowered_scale():
    """The gradient is 2, which overflows float16 at the first scale of 65,536 and at the next."""
    app = ClientApp(mods=[ScaffoldMod()])

    @app.train()
    def handle(message, context):
        x = torch.tensor(message.content["arrays"]["x"].numpy(), requires_grad=True)
        scaler = torch.amp.GradScaler("cpu", 2.0**16 if site_of(context) else 1.0)
        scaler.load_state_dict(dict(context.state.get("scaler", scaler.state_dict())))
        scaler.scale(2 * x.half().float().sum()).backward()
        scaler.step(sgd([x])), scaler.update()
        context.state["scaler"] = ConfigRecord(scaler.state_dict())
        content = {"arrays": ArrayRecord({"x": x}), "metrics": MetricRecord({"num-examples": 1})}
        return Message(RecordDict(content), reply_to=message)

    run = train("message", Federation(app, 2), {"x": np.zeros(1, np.float32)}, 3)
    assert [metrics["scaffold/accepted"] for metrics in run.metrics.values()] == [1, 1, 2]


def test_its_state_stays_as_it_was():
    def fit(site, number, arrays):
        if site == 1 and number > 1:
            return {"x": arrays[0]}, 0
        return {"x": arrays[0] - 0.1 * correct_gradients([np.full(1, site + 2.0)])[0]}, 1

    federation = Federation(fedavg_app(fit, mods=[ScaffoldMod()]), 2)
    train("message", federation, {"x": np.zeros(1)}, 3)
    state = read_site_state(federation.context(1))
    assert (state.round, state.control["x"]) == (1, 3)


@pytest.mark.parametrize("init", ["gradient", "zeros"])
@pytest.mark.parametrize("rows", [0, 3])
def test_a_scaffold_client_with_less_than_a_batch(rows, init):
    def distance(outputs, targets):
        return torch.dist(outputs[1], targets)

    def client_fn(context):
        targets = torch.ones(4 if site_of(context) else rows, 1, dtype=torch.float64)
        loader = DataLoader(TensorDataset(targets, targets), 4, drop_last=True)
        optimizer = sgd((model := Point(1)).parameters())
        return ScaffoldClient(context, model, loader, distance, optimizer).to_client()

    def respond(site, message, context):
        reply = federation.handle(message, context)
        errors.append(reply.has_error())
        said.extend([header(reply)] * (site == 0))
        return reply

    federation, said, errors = Federation(ClientApp(client_fn), 2), [], []
    federation.respond = respond
    train("numpy-client", federation, arrays_of(Point(1)), 1, init=init, fraction_evaluate=1.0)
    assert said[0]["init"] == (init if rows and init == "zeros" else None) and not said[1]["steps"]
    assert not any(errors)


def from_a_blend(p, optimizer, site, _):
    p["x"].data += 1
    descend(optimizer, lambda: loss(p["x"], site))


def on_another_model(p, optimizer, site, _):
    descend(sgd([own := torch.ones(1, 1, requires_grad=True)]), lambda: loss(own, site))


def all_uncorrected(p, optimizer, site, _):
    with uncorrected():
        descend(optimizer, lambda: loss(p["x"], site))


def in_a_thread(p, optimizer, site, _):
    thread = threading.Thread(target=descend, args=(optimizer, lambda: loss(p["x"], site)))
    thread.start(), thread.join()


def by_hand(p, optimizer, site, _):
    p["x"].data += 1


def with_more_classes(p, optimizer, site, _):
    return p | {"x": torch.zeros(2, 1)}


@pytest.mark.parametrize(
    ("loop", "words"),
    [
        (from_a_blend, "FedAvg. An optimiser stepped, but its weights had changed before the"),
        (on_another_model, "FedAvg. An optimiser stepped, but .* or were never loaded"),
        (all_uncorrected, "FedAvg. It took no step outside `with uncorrected"),
        (in_a_thread, "FedAvg. An optimiser stepped in another thread"),
        (by_hand, "FedAvg. It changed 'x' with no step that the mod could see.*correct_gradients"),
        (with_more_classes, r"'x' in the shape \[2, 1\], and received it in \[1, 1\]"),
    ],
)
def test_a_handler_that_corrects_nothing_is_told_why(loop, words):
    with pytest.raises(ScaffoldError, match=words):
        federate(loop, START, 1)
