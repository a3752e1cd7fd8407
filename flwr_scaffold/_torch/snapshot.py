"""Taking back what a step did."""

import copy

import torch
from torch.optim import Optimizer

from .optimizers import parameters_of


class Snapshot:
    """A copy of an optimiser's weights, state and settings."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._weights = {weight: weight.detach().clone() for weight in parameters_of(optimizer)}
        self._state = {key: copy.deepcopy(state) for key, state in optimizer.state.items()}
        self._groups = [(group, dict(group)) for group in optimizer.param_groups]
        self._attributes = dict(vars(optimizer))

    def restore_weights(self) -> None:
        with torch.no_grad():
            torch._foreach_copy_(list(self._weights), list(self._weights.values()))

    def restore(self) -> None:
        self.restore_weights()
        optimizer = self._optimizer
        state = optimizer.state, self._state
        for current, saved in (vars(optimizer), self._attributes), state, *self._groups:
            current.clear()
            current.update(saved)
