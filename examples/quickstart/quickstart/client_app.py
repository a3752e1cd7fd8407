"""An ordinary FedAvg site. The mod is all that makes it a SCAFFOLD site."""

from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from flwr_scaffold import ScaffoldMod

from .task import fit, load_site, make_model

app = ClientApp(mods=[ScaffoldMod()])


@app.train()
def train(message: Message, context: Context) -> Message:
    config, node = context.run_config, context.node_config
    if node["num-partitions"] != config["sites"]:
        raise ValueError(
            f"Run with --federation-config 'num-supernodes={config['sites']}', one for each site."
        )
    data = load_site(node["partition-id"], config["sites"])
    model = make_model()
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    fit(model, data, config["epochs"], config["learning-rate"])
    metrics = MetricRecord({"num-examples": len(data)})
    content = RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics})
    return Message(content, reply_to=message)
