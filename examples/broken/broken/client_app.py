"""A plain FedAvg site, which may be a broken one. Only the mod is SCAFFOLD's."""

from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from flwr_scaffold.clientapp import ScaffoldMod

from . import task

app = ClientApp()
mod = ScaffoldMod()


@app.train()
def dispatch(msg: Message, context: Context) -> Message:
    """Flower's own strategies need the handler without the mod."""
    is_ours = context.run_config["strategy"] == "Scaffold"
    return mod(msg, context, train) if is_ours else train(msg, context)


def train(msg: Message, context: Context) -> Message:
    config, site = context.run_config, context.node_config["partition-id"]
    images, labels = task.load(config["seed"], "training", site, config["sites"])
    if site in range(2, config["sites"], 6)[: config["broken-sites"]]:
        images = 255 * images
    model = task.make_model()
    model.load_state_dict(msg.content["arrays"].to_torch_state_dict())
    draw = msg.content["config"]["server-round"] * config["sites"] + site
    task.train(model, (images, labels), config["learning-rate"], draw)
    metrics = MetricRecord({"num-examples": len(labels)})
    content = RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics})
    return Message(content, reply_to=msg)
