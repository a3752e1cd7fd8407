import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from flwr_scaffold.clientapp import correct_drift

from .task import load_site, make_model, train_epoch

app = ClientApp()


@app.train()
def train(msg: Message, context: Context):
    config, site = context.run_config, context.node_config["partition-id"]
    torch.manual_seed(hash((config["seed"], site, msg.content["config"]["server-round"])))
    loader = load_site(site, config)
    model = make_model().to("cuda" if torch.cuda.is_available() else "cpu")
    optimizer = torch.optim.SGD(model.parameters(), lr=config["learning-rate"])

    if config["strategy"] == "scaffold":
        with correct_drift(msg, context, model, optimizer) as local:
            loss = train_epoch(model, optimizer, loader)
        return local.reply(num_examples=len(loader.dataset), metrics={"loss": loss})

    # FedAvg, for the comparison.
    model.load_state_dict(msg.content["arrays"].to_torch_state_dict())
    loss = train_epoch(model, optimizer, loader)
    metrics = MetricRecord({"loss": loss, "num-examples": len(loader.dataset)})
    content = RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics})
    return Message(content, reply_to=msg)
