"""A hospital. It decides whether to aggregate securely in its own node config."""

import numpy as np
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.clientapp.typing import ClientAppCallable

from flwr_scaffold.clientapp import ScaffoldMod, correct_gradients

from . import records

STEPS = 10


def is_secure(context: Context) -> bool:
    """Simulated nodes have no config of their own, so they follow the run's."""
    return bool(context.node_config.get("secure", context.run_config["secure"]))


def scaffold_mod(msg: Message, context: Context, call_next: ClientAppCallable) -> Message:
    return ScaffoldMod(secure_aggregation=is_secure(context))(msg, context, call_next)


app = ClientApp(mods=[scaffold_mod])


@app.query()
def summarise(msg: Message, context: Context) -> Message:
    """The number of records, and each column's mean and variance."""
    if is_secure(context):
        raise PermissionError("This hospital gives only its part of a secure sum. Use --secure.")
    features, _ = records.read(records.own_file(context))
    summary = [np.array([len(features)]), features.mean(0), features.var(0)]
    return Message(RecordDict({"summary": ArrayRecord(summary)}), reply_to=msg)


@app.train()
def train(msg: Message, context: Context) -> Message:
    (features, labels), config = records.read(records.own_file(context)), msg.content["config"]
    rows = np.c_[(features - config["mean"]) / config["scale"], np.ones(len(labels))]
    rate = 4 / np.square(rows).sum(1).mean()  # safe for the logistic loss
    (weights,), gradients = msg.content["arrays"].to_numpy_ndarrays(), []
    for _ in range(STEPS):
        risks = 1 / (1 + np.exp(-rows @ weights))
        gradients.append(rows.T @ (risks - labels) / len(labels))
        weights = weights - rate * correct_gradients([gradients[-1]])[0]
    # The first gradient is at the global model, so the hospitals' mean of it tests convergence.
    metrics = MetricRecord({"num-examples": len(labels), "gradient": gradients[0].tolist()})
    return Message(RecordDict({"arrays": ArrayRecord([weights]), "metrics": metrics}), reply_to=msg)
