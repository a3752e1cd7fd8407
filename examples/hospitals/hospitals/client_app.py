from pathlib import Path

import torch
from flwr.app import Context
from flwr.clientapp import ClientApp
from torch.nn.functional import binary_cross_entropy_with_logits

from flwr_scaffold import ScaffoldClient

from . import records


def client_fn(context: Context):
    node = context.node_config
    if "data-file" in node:  # a real SuperNode knows its own file, and no other
        path = Path(node["data-file"])
    else:
        path = records.file_of(records.HOSPITALS[node["partition-id"]], context.run_config["data"])
    features, labels = map(torch.tensor, records.read(path))
    model = torch.nn.Linear(records.FEATURES, 1, dtype=torch.float64)
    return ScaffoldClient(
        context,
        model,
        [(features, labels[:, None])],  # one batch of everything
        binary_cross_entropy_with_logits,
        torch.optim.SGD(model.parameters(), lr=0.1, weight_decay=0.01),
        steps=50,
        state_dir=node.get("state-dir"),
    ).to_client()


app = ClientApp(client_fn)
