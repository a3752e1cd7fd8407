import time
import zlib
from pathlib import Path

import torch
from flwr.app import ArrayRecord, ConfigRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.clientapp.typing import ClientAppCallable

from flwr_scaffold import ScaffoldClient
from flwr_scaffold.clientapp import ScaffoldMod, correct_drift

NOISE, SAMPLE_RATE, STEPS, DELTA = 1.0, 0.1, 2, 1e-5  # of a round, for the accountant


class Bowl(torch.nn.Module):
    """f_i = h_i‖x − a_i‖²/2, where the site's id decides h_i and a_i."""

    def __init__(self, context):
        super().__init__()
        self.site = context.node_config.get("site-id", context.node_config.get("partition-id"))
        self.x = torch.nn.Parameter(torch.zeros(context.run_config["size"]))
        random = torch.Generator().manual_seed(zlib.crc32(str(self.site).encode()))
        curvature = 1 + 4 * torch.rand(1, generator=random)
        self.batches = [(curvature, torch.randn(1, len(self.x), generator=random))] * 2
        self.optimizer = torch.optim.SGD(self.parameters(), lr=0.05)

    def forward(self, curvature):
        return curvature, self.x

    def fit(self):
        for curvature, centre in self.batches:
            self.optimizer.zero_grad()
            loss(self(curvature), centre).backward()
            self.optimizer.step()


def loss(outputs, centre):
    curvature, x = outputs
    return curvature[0] * (x - centre).square().sum() / 2


def client_fn(context):
    model, folder = Bowl(context), context.run_config["site-dir"]
    arguments = context, model, model.batches, loss, model.optimizer
    return ScaffoldClient(*arguments, state_dir=folder).to_client()


def stall(message, context, call_next):
    """Hold the reply back after the site has stored its state: the worst moment to be killed."""
    reply, folder = call_next(message, context), context.run_config["stall"]
    order = Path(folder, f"{context.node_config.get('site-id')}-{message.metadata.group_id}")
    if folder and order.exists():
        seconds = float(order.read_text())
        order.unlink()
        time.sleep(seconds)
    return reply


def note_controls(message: Message, context: Context, call_next: ClientAppCallable) -> Message:
    """Write down whether each instruction to train holds the site's stored control."""
    if (path := context.node_config.get("note")) and "scaffold.global_control" in message.content:
        with Path(str(path)).open("a") as file:
            print("scaffold.control" in message.content, file=file)
    return call_next(message, context)


app = ClientApp(mods=[stall, note_controls])


@app.train()
def train(message, context):
    config = context.run_config
    if config["api"] == "accountant":
        return ScaffoldMod(state_dir=config["site-dir"])(message, context, accounting)
    if config["api"] == "numpy-client":
        return ClientApp(client_fn)(message, context)
    model = Bowl(context)
    if config["api"] == "message":
        folder = config["site-dir"]
        with correct_drift(message, context, model, model.optimizer, state_dir=folder) as local:
            model.fit()
        return local.reply(num_examples=context.node_config.get("examples", 2))
    return fedavg(message, model)


def accounting(message: Message, context: Context) -> Message:
    """A FedAvg handler that also keeps Opacus's accountant, and reports its ε."""
    from opacus.accountants import RDPAccountant

    accountant, kept = RDPAccountant(), context.state.get("accountant", {"steps": 0})
    accountant.history = [(NOISE, SAMPLE_RATE, steps := kept["steps"] + STEPS)]
    context.state["accountant"] = ConfigRecord({"steps": steps})
    reply = fedavg(message, Bowl(context))
    reply.content["n"]["epsilon"] = float(accountant.get_epsilon(DELTA))
    return reply


def fedavg(message: Message, model: Bowl) -> Message:
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    model.fit()
    content = {"arrays": ArrayRecord(model.state_dict()), "n": MetricRecord({"num-examples": 2})}
    return Message(RecordDict(content), reply_to=message)
