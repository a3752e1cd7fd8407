"""A plain FedAvg site. Only the mod, and `corrected` in `task`, are SCAFFOLD's."""

from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from flwr_scaffold.clientapp import ScaffoldMod

from .task import load_model, load_site

app = ClientApp(mods=[ScaffoldMod()])


@app.train()
def train(msg: Message, context: Context) -> Message:
    (images, labels), _ = load_site(
        context.node_config["partition-id"], context.run_config["sites"]
    )
    model = load_model(context.run_config["learning-rate"])
    model.set_weights(msg.content["arrays"].to_numpy_ndarrays())
    model.fit(images, labels, epochs=2, verbose=0)
    metrics = MetricRecord({"num-examples": len(labels)})
    content = RecordDict({"arrays": ArrayRecord(model.get_weights()), "metrics": metrics})
    return Message(content, reply_to=msg)


@app.evaluate()
def evaluate(msg: Message, context: Context) -> Message:
    _, (images, labels) = load_site(
        context.node_config["partition-id"], context.run_config["sites"]
    )
    model = load_model(context.run_config["learning-rate"])
    model.set_weights(msg.content["arrays"].to_numpy_ndarrays())
    loss, accuracy = model.evaluate(images, labels, verbose=0)
    metrics = MetricRecord({"accuracy": accuracy, "loss": loss, "num-examples": len(labels)})
    return Message(RecordDict({"metrics": metrics}), reply_to=msg)
