"""A plain FedAvg site. The mod is all that makes it a SCAFFOLD site."""

import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from flwr_scaffold.clientapp import ScaffoldMod

from .task import load_site, make_model, train_epoch

app = ClientApp(mods=[ScaffoldMod()])


@app.train()
def train(msg: Message, context: Context) -> Message:
    config, site = context.run_config, context.node_config["partition-id"]
    torch.manual_seed(hash((config["seed"], site, msg.content["config"]["server-round"])))
    loader = load_site(site, config)
    model = make_model().to("cuda" if torch.cuda.is_available() else "cpu")
    model.load_state_dict(msg.content["arrays"].to_torch_state_dict())
    loss = train_epoch(
        model, torch.optim.SGD(model.parameters(), lr=config["learning-rate"]), loader
    )
    metrics = MetricRecord({"loss": loss, "num-examples": len(loader.dataset)})
    content = RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics})
    return Message(content, reply_to=msg)
