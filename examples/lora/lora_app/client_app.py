"""A site that trains the shared adapter, and at the end tries to better it for itself."""

import random
from pathlib import Path

import torch
from flwr.app import Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from flwr_scaffold.clientapp import ScaffoldMod

from . import texts
from .task import adapters, load, load_adapters, loss_on

app = ClientApp(mods=[ScaffoldMod()])


def own_lines(context: Context) -> tuple[list[str], list[str]]:
    return texts.load(context.run_config["data"])[context.node_config["partition-id"]]


@app.train()
def train(msg: Message, context: Context) -> Message:
    lines, _ = own_lines(context)
    model, _ = load(context.run_config["model"])
    load_adapters(model, msg.content["arrays"])
    fit(context)
    metrics = MetricRecord({"num-examples": len(lines)})
    return Message(RecordDict({"arrays": adapters(model), "metrics": metrics}), reply_to=msg)


@app.evaluate()
def evaluate(msg: Message, context: Context) -> Message:
    config, (_, lines) = context.run_config, own_lines(context)
    model, _ = load(config["model"])
    load_adapters(model, msg.content["arrays"])
    metrics = MetricRecord({"held-out loss": held_out_loss(context), "num-examples": len(lines)})
    if msg.content["config"]["server-round"] == config["rounds"]:
        fit(context)  # the mod corrects nothing in an evaluation
        if (loss := held_out_loss(context)) >= metrics["held-out loss"]:
            load_adapters(model, msg.content["arrays"])
        metrics["own model's loss"] = min(loss, metrics["held-out loss"])
        if config["output"]:
            folder = Path(config["output"], f"site-{context.node_config['partition-id']}")
            model.save_pretrained(folder, save_embedding_layers=False)
    return Message(RecordDict({"metrics": metrics}), reply_to=msg)


def fit(context: Context) -> None:
    config, (lines, _) = context.run_config, own_lines(context)
    model, tokenizer = load(config["model"])
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=config["learning-rate"])
    for _ in range(config["steps"]):
        optimizer.zero_grad()
        loss_on(model, tokenizer, random.choices(lines, k=4)).backward()
        optimizer.step()


@torch.no_grad()
def held_out_loss(context: Context) -> float:
    (model, tokenizer), (_, lines) = load(context.run_config["model"]), own_lines(context)
    return sum(loss_on(model.eval(), tokenizer, [line]).item() for line in lines) / len(lines)
