"""Sites that keep every anchor, and audit their control when asked to evaluate."""

from dataclasses import asdict
from functools import cache
from pathlib import Path

import torch
from flwr.app import Context
from flwr.clientapp import ClientApp
from sklearn.datasets import load_digits
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

from flwr_scaffold import ScaffoldClient

BATCH = 32


class AuditedClient(ScaffoldClient):
    def train_loop(self, config):
        # L2 and L3 assume that each batch is drawn afresh, with replacement.
        data = self.train_loader.dataset
        torch.manual_seed(1000 * config["round"] + self.site)
        for _ in range(config["steps"]):
            self.train_step(data[torch.randint(len(data), (BATCH,))])
        return {}

    def evaluate(self, parameters, config):
        audit = self.audit()
        return audit.squared_residual, 1, asdict(audit)


@cache
def load_site(site, sites):
    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    rows = labels.argsort(stable=True).tensor_split(sites)[site]
    return TensorDataset(images[rows].float() / 16, labels[rows])


def client_fn(context: Context):
    site, config = context.node_config["partition-id"], context.run_config
    data, model = load_site(site, config["sites"]), torch.nn.Linear(64, 10)
    client = AuditedClient(
        context,
        model,
        DataLoader(data, len(data)),
        cross_entropy,
        torch.optim.SGD(model.parameters(), lr=0.02),
        anchors="full",
        state_dir=Path(config["output"]) / "sites",
    )
    client.site = site
    return client.to_client()


app = ClientApp(client_fn)
