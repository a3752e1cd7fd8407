"""An ordinary model, loader and loop, which know nothing of SCAFFOLD."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from . import data


def make_model():
    def block(inputs, outputs):
        convolution = nn.Conv2d(inputs, outputs, 3, padding=1)
        return [convolution, nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2)]

    return nn.Sequential(*block(1, 16), *block(16, 32), nn.Flatten(), nn.Linear(32 * 7 * 7, 10))


def load_site(site, config):
    images, labels = data.load(config["data"], "train")
    if config["split"] == "shards":
        shares = data.shards(labels.numpy(), config["sites"], config["seed"])
    elif config["split"] == "dirichlet":
        shares = data.dirichlet(labels.numpy(), config["sites"], config["seed"], config["alpha"])
    else:
        raise ValueError(f'split must be "shards" or "dirichlet", not {config["split"]!r}.')
    return DataLoader(TensorDataset(images[shares[site]], labels[shares[site]]), 32, shuffle=True)


def train_epoch(model, optimizer, loader):
    """Return the mean loss."""
    device, total = next(model.train().parameters()).device, 0.0
    for images, labels in loader:
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(images.to(device)), labels.to(device))
        loss.backward()
        optimizer.step()
        total += loss.detach()
    return float(total) / len(loader)


@torch.no_grad()
def accuracy(model, images, labels):
    guesses = torch.cat([model.eval()(batch).argmax(1) for batch in images.split(200)])
    return (guesses == labels).float().mean().item()
