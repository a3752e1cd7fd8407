"""A pass over the data that leaves the model where it is, and gives its mean gradient."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn
from torch.optim import Optimizer

from .._core.algorithm import Arrays
from .._core.errors import logger
from .corrector import never_stepped
from .hooks import intercept
from .tensors import Count, Parameters, to_arrays, wide
from .witness import Witness


class Holder:
    """Takes the gradients away from the optimiser, so that it changes nothing."""

    def __init__(self, parameters: Parameters) -> None:
        self.weight = 1.0  # of the next gradient in the mean
        self.count: Count = 0.0
        self._parameters = parameters
        self._sums: list[torch.Tensor] = []

    def step(self, optimizer: Optimizer, taken: torch.Tensor | None) -> bool:
        parameters = self._parameters.values()
        if any(each.grad is not None for each in parameters):
            self._sums = self._sums or [torch.zeros_like(p, dtype=wide(p)) for p in parameters]
            gradients = [
                torch.zeros_like(p) if p.grad is None else p.grad.to_dense() for p in parameters
            ]
            torch._foreach_add_(self._sums, gradients, alpha=self.weight)
            self.count += self.weight * (1 if taken is None else taken)
        for parameter in parameters:
            parameter.grad = None
        return True

    def after_step(self, optimizer: Optimizer, witness: Witness | None) -> None:
        """A step that is given no gradient shows nothing."""

    def uncorrected_step(self) -> None:
        """Such a step is taken as usual, and `hold` puts the model back at its end."""

    def result(self) -> Arrays:
        if not self.count:
            raise never_stepped()
        return to_arrays(self._parameters, torch._foreach_div(self._sums, float(self.count)))


@contextmanager
def hold(model: nn.Module, optimizer: Optimizer, trained: Parameters) -> Iterator[Holder]:
    """A block in which the optimiser's steps change nothing, and their gradients are summed."""
    holder = Holder(trained)
    with _untouched(model, trained), _same_rates(optimizer), intercept(optimizer, holder):
        yield holder


@contextmanager
def _same_rates(optimizer: Optimizer) -> Iterator[None]:
    groups = [(group, float(group["lr"])) for group in optimizer.param_groups if "lr" in group]
    yield
    changed = [(group, rate) for group, rate in groups if float(group["lr"]) != rate]
    for group, rate in changed:
        group["lr"] = group["lr"].fill_(rate) if torch.is_tensor(group["lr"]) else rate
    if changed:
        logger.warning(
            "The pass that holds the model still changed the learning rate, which was put back. "
            "A scheduler that is kept across rounds has counted that pass: do not step it while "
            "the site is `enrolling`, or use ScaffoldMod, which has no such pass."
        )


@contextmanager
def _untouched(model: nn.Module, trained: Parameters) -> Iterator[None]:
    """Put back what a pass over the data may change: values, gradients and train/eval modes."""
    parameters = [(each, each.detach().clone(), each.grad) for each in trained.values()]
    buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
    modes = [(module, module.training) for module in model.modules()]
    for parameter in trained.values():
        parameter.grad = None
    try:
        yield
    finally:
        with torch.no_grad():
            for parameter, value, gradient in parameters:
                parameter.copy_(value)
                parameter.grad = gradient
            for name, buffer in model.named_buffers():
                if name in buffers and buffer.shape == buffers[name].shape:  # caches may grow
                    buffer.copy_(buffers[name])
        for module, training in modes:
            module.training = training
