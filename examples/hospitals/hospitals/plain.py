"""A hospital that trains a torch model with ScaffoldClient."""

import torch
from flwr.app import Context
from flwr.client import Client
from flwr.clientapp import ClientApp
from torch.nn.functional import binary_cross_entropy_with_logits

from flwr_scaffold import ScaffoldClient

from . import records


def client_fn(context: Context) -> Client:
    features, labels = map(torch.tensor, records.read(records.own_file(context)))
    model = torch.nn.Linear(records.FEATURES, 1, dtype=torch.float64)
    return ScaffoldClient(
        context,
        model,
        [(features, labels[:, None])],  # one batch of everything
        binary_cross_entropy_with_logits,
        torch.optim.SGD(model.parameters(), lr=records.RATE, weight_decay=records.DECAY),
        steps=records.STEPS,
    ).to_client()


app = ClientApp(client_fn)
