"""A site with no training loop of its own: ScaffoldClient takes the steps."""

import torch
from flwr.app import Context
from flwr.client import Client
from flwr.clientapp import ClientApp
from torch.nn.functional import cross_entropy

from flwr_scaffold import ScaffoldClient

from .task import load_site, make_model

STEPS = 20


def client_fn(context: Context) -> Client:
    config, sites = context.run_config, context.run_config["sites"]
    if context.node_config["num-partitions"] != sites:
        raise ValueError(
            f"Run with --federation-config 'num-supernodes={sites}', one for each site."
        )
    loader = load_site(context.node_config["partition-id"], sites, config["skew"], config["seed"])
    model = make_model(config["seed"])
    optimizer = torch.optim.SGD(model.parameters(), lr=config["learning-rate"])
    return ScaffoldClient(context, model, loader, cross_entropy, optimizer, steps=STEPS).to_client()


app = ClientApp(client_fn)
