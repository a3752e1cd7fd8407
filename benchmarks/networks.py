"""The networks of the benchmarks. They are small, so that a few hundred runs fit on one core."""

from itertools import pairwise

import torch
from torch import nn


def dense(*sizes: int) -> list[nn.Module]:
    """Linear layers of these widths, with a ReLU between each two."""
    layers = [layer for pair in pairwise(sizes) for layer in (nn.Linear(*pair), nn.ReLU())]
    return layers[:-1]


def small() -> nn.Sequential:
    """One convolution and three linear layers, for 14×14 images."""
    return nn.Sequential(nn.Conv2d(1, 8, 3, 2), nn.ReLU(), nn.Flatten(), *dense(288, 64, 32, 10))


def with_batchnorm() -> nn.Sequential:
    return _normalised(nn.BatchNorm2d(8), nn.BatchNorm1d(64))


def with_groupnorm() -> nn.Sequential:
    return _normalised(nn.GroupNorm(2, 8), nn.GroupNorm(2, 64))


def _normalised(first: nn.Module, second: nn.Module) -> nn.Sequential:
    """The small network, with these after its first two layers."""
    layers = list(small())
    return nn.Sequential(layers[0], first, *layers[1:4], second, *layers[4:])


def lenet(kernel: int, features: int) -> nn.Sequential:
    """LeNet, whose two convolutions leave this many features of an image."""
    return nn.Sequential(
        nn.Conv2d(1, 6, kernel),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(6, 16, kernel),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        *dense(features, 120, 84, 10),
    )


def _convolution(inputs: int, outputs: int, stride: int = 1) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False), nn.BatchNorm2d(outputs)]


class Residual(nn.Module):
    """ResNet's basic block."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            *_convolution(width, width), nn.ReLU(), *_convolution(width, width)
        )

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        return torch.relu(features + self.body(features))


def resnet() -> nn.Sequential:
    """Six convolutions with BatchNorm, four of them in residual blocks."""
    return nn.Sequential(
        *_convolution(1, 8, stride=2),
        nn.ReLU(),
        Residual(8),
        *_convolution(8, 16, stride=2),
        nn.ReLU(),
        Residual(16),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(16, 10),
    )


def head(*hidden: int) -> nn.Sequential:
    """A classifier of CLINC150's intents on MiniLM's embeddings."""
    return nn.Sequential(*dense(384, *hidden, 150))
