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
        self._gradients = {weight: _copied(weight.grad) for weight in self._weights}
        state = {key: copy.deepcopy(values) for key, values in optimizer.state.items()}
        self._dicts: list[Any] = [(optimizer.state, state), (vars(optimizer), {**vars(optimizer)})]
        for group in optimizer.param_groups:  # a learning rate may be a tensor
            self._dicts.append((group, {key: _copied(value) for key, value in group.items()}))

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


def _copied(value: Any) -> Any:
    return value.clone() if torch.is_tensor(value) else value
