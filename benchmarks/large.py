"""A model of ResNet-18's 11 million parameters, whose loss costs next to nothing."""

from itertools import pairwise
from typing import Any

import torch
from torch import nn

from .sites import Task

_WIDTHS = [64] * 5 + [128] * 4 + [256] * 4 + [512] * 4
SHAPES = [(after, before, 3, 3) for before, after in pairwise(_WIDTHS)]
SHAPES += [(width,) for width in _WIDTHS * 2] + [(512, 256), (256, 128), (10, 512)]
BYTES = 4 * sum(torch.Size(shape).numel() for shape in SHAPES)


def model() -> nn.ParameterList:
    return nn.ParameterList(torch.full(shape, index / 100) for index, shape in enumerate(SHAPES))


def loss(parameters: nn.ParameterList, site: int) -> torch.Tensor:
    return torch.stack([((weight - site - 1) ** 2).sum() for weight in parameters]).sum()


def task(sites: int, **sgd: Any) -> Task:
    shared = model()
    return Task(
        model=shared,
        sizes=[1] * sites,
        losses=lambda site: [loss(shared, site)],
        optimizer=lambda parameters: torch.optim.SGD(parameters, 0.02, **sgd),
    )
