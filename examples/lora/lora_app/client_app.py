import random

import torch
from flwr.app import Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from flwr_scaffold.clientapp import ScaffoldMod

from . import texts
from .task import adapters, load, load_adapters, loss_on

app = ClientApp(mods=[ScaffoldMod()])


def own_lines(context):
    return texts.load(context.run_config["data"])[context.node_config["partition-id"]]


@app.train()
def train(msg: Message, context: Context):
    config, (lines, _) = context.run_config, own_lines(context)
    model, tokenizer = load(config["model"])
    optimizer = torch.optim.AdamW(model.parameters(), lr=config["learning-rate"])
    load_adapters(model.train(), msg.content["arrays"])
    for _ in range(config["steps"]):
        optimizer.zero_grad()
        loss_on(model, tokenizer, random.choices(lines, k=4)).backward()
        optimizer.step()
    metrics = MetricRecord({"num-examples": len(lines)})
    return Message(RecordDict({"arrays": adapters(model), "metrics": metrics}), reply_to=msg)


@app.evaluate()
def evaluate(msg: Message, context: Context):
    (model, tokenizer), (_, lines) = load(context.run_config["model"]), own_lines(context)
    load_adapters(model.eval(), msg.content["arrays"])
    with torch.no_grad():
        loss = sum(loss_on(model, tokenizer, [line]).item() for line in lines) / len(lines)
    metrics = MetricRecord({"held-out loss": loss, "num-examples": len(lines)})
    return Message(RecordDict({"metrics": metrics}), reply_to=msg)
