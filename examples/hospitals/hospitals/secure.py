"""The same study under secure aggregation, which needs the Message API and the mod."""

import numpy as np
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from flwr_scaffold.clientapp import ScaffoldMod, correct_gradients

from . import records

app = ClientApp(mods=[ScaffoldMod(secure_aggregation=True)])


@app.train()
def train(msg: Message, context: Context) -> Message:
    features, labels = records.read(records.own_file(context))
    features = np.c_[features, np.ones(len(labels))]
    (weights,) = msg.content["arrays"].to_numpy_ndarrays()
    for _ in range(records.STEPS):
        errors = 1 / (1 + np.exp(-features @ weights)) - labels
        (gradient,) = correct_gradients([features.T @ errors / len(labels)])
        weights = weights - records.RATE * (gradient + records.DECAY * weights)
    metrics = MetricRecord({"num-examples": len(labels)})
    return Message(RecordDict({"arrays": ArrayRecord([weights]), "metrics": metrics}), reply_to=msg)
