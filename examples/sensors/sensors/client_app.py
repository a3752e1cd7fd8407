from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from flwr_scaffold.clientapp import ScaffoldMod, correct_gradients

from .task import readings

app = ClientApp(mods=[ScaffoldMod()])


@app.train()
def train(msg: Message, context: Context) -> Message:
    powers, true = readings(context.node_config["partition-id"], context.run_config["sites"])
    (weights,) = msg.content["arrays"].to_numpy_ndarrays()
    for _ in range(20):
        gradient = powers.T @ (powers @ weights - true) / len(true)
        (gradient,) = correct_gradients([gradient])
        weights = weights - 0.1 * gradient
    metrics = MetricRecord({"num-examples": len(true)})
    return Message(RecordDict({"arrays": ArrayRecord([weights]), "metrics": metrics}), reply_to=msg)
