"""A site that trains with DP-SGD, keeps its accountant in its state, and guards its own budget."""

import copy
from pathlib import Path

import torch
from flwr.app import ArrayRecord, ConfigRecord, Context, Error, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.clientapp.typing import ClientAppCallable
from opacus import PrivacyEngine
from opacus.accountants import IAccountant
from torch.utils.data import DataLoader

from flwr_scaffold.clientapp import ScaffoldMod

from . import task

DELTA, BATCH, EPOCHS = 1e-5, 64, 2


def scaffold(msg: Message, context: Context, handler: ClientAppCallable) -> Message:
    """The mod with a folder, in which the accountant lasts. A real site names its own."""
    output = context.run_config["output"]
    return ScaffoldMod(state_dir=output and Path(output, "sites"))(msg, context, handler)


app = ClientApp(mods=[scaffold])


@app.train()
def train(msg: Message, context: Context) -> Message:
    config, model = context.run_config, task.make_model()
    model.load_state_dict(msg.content["arrays"].to_torch_state_dict())
    records = task.load(context.node_config["partition-id"], config["sites"])
    engine = PrivacyEngine(accountant="rdp")
    _, optimizer, loader = engine.make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), config["learning-rate"]),
        data_loader=DataLoader(records, BATCH),
        noise_multiplier=config["noise"],
        max_grad_norm=1.0,
    )
    accountant, a_round = (
        engine.accountant,
        (config["noise"], 1 / len(loader), EPOCHS * len(loader)),
    )
    if kept := context.state.get("accountant"):
        accountant.history = list(zip(kept["noise"], kept["rate"], kept["steps"], strict=True))
    if epsilon_after(accountant, a_round) > config["budget"]:
        return Message(Error(0, "This round would pass the site's privacy budget."), reply_to=msg)

    for _ in range(EPOCHS):
        for images, labels in loader:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()

    columns = map(list, zip(*accountant.history, strict=True))
    context.state["accountant"] = ConfigRecord(
        dict(zip(("noise", "rate", "steps"), columns, strict=True))
    )
    metrics = {  # no loss: the accountant has not counted one
        "epsilon": float(accountant.get_epsilon(DELTA)),
        "next-epsilon": epsilon_after(accountant, a_round),
        "num-examples": len(records),
    }
    content = {"arrays": ArrayRecord(model.state_dict()), "metrics": MetricRecord(metrics)}
    return Message(RecordDict(content), reply_to=msg)


def epsilon_after(accountant: IAccountant, more: tuple[float, float, int]) -> float:
    """What the site would have spent after one more entry in its history."""
    ahead = copy.copy(accountant)
    ahead.history = [*accountant.history, more]
    return float(ahead.get_epsilon(DELTA))
