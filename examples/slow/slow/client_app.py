"""A plain FedAvg site. Only the mod is SCAFFOLD's."""

import time

from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from flwr_scaffold.clientapp import ScaffoldMod

from . import task

app = ClientApp(mods=[ScaffoldMod()])


@app.train()
def train(msg: Message, context: Context) -> Message:
    config, site = context.run_config, context.node_config["partition-id"]
    model, data = task.make_model(), task.load(config["seed"], "training", site, config["sites"])
    model.load_state_dict(msg.content["arrays"].to_torch_state_dict())
    draw = msg.content["config"]["server-round"] * config["sites"] + site
    task.train(model, data, config["learning-rate"], draw)
    if site >= config["sites"] - config["slow-sites"]:
        time.sleep(config["delay"])
    metrics = MetricRecord({"num-examples": len(data[1])})
    content = RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics})
    return Message(content, reply_to=msg)
