"""Taking back what a step did."""

import copy
from typing import Any

import torch
from torch.optim import Optimizer

from .optimizers import parameters_of


class Snapshot:
    """A copy of an optimiser's weights, gradients, state and settings."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._weights = {weight: weight.detach().clone() for weight in parameters_of(optimizer)}
        self._gradients = {p: p.grad if p.grad is None else p.grad.clone() for p in self._weights}
        state = {key: copy.deepcopy(values) for key, values in optimizer.state.items()}
        settings = vars(optimizer), *optimizer.param_groups
        self._dicts: list[Any] = [(optimizer.state, state), *((k, dict(k)) for k in settings)]

    def weights_have_changed(self) -> bool:
        return not all(torch.equal(weight, saved) for weight, saved in self._weights.items())

    def restore_weights(self) -> None:
        for weight, saved in self._weights.items():
            weight.detach().copy_(saved)

    def restore(self) -> None:
        self.restore_weights()
        for weight, gradient in self._gradients.items():
            weight.grad = gradient
        for live, saved in self._dicts:
            live.clear()
            live.update(saved)
