"""A pass over the data that leaves the model where it is, and gives its mean gradient."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import nn
from torch.optim import Optimizer

from .._core.algorithm import Arrays
from .._core.errors import logger
from .._site.noise import WeightRange
from .hooks import Hooks
from .optimizers import held_by, is_foreign
from .probe import Probe, worth_probing
from .snapshot import Snapshot
from .tensors import Count, Parameters, to_arrays, wide


class Holder:
    """Sums the gradients, and hides them from each step so that it changes nothing."""

    def __init__(self, parameters: Parameters, snapshots: dict[Optimizer, Snapshot]) -> None:
        """An optimiser with a snapshot takes its steps, which are then undone."""
        self._snapshots = snapshots
        probed = set(worth_probing(list(parameters.values())))
        self._probes = {name: Probe(p) for name, p in parameters.items() if p in probed}
        self._hidden: dict[torch.Tensor, torch.Tensor | None] = {}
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
        for probe in self._probes.values():
            probe.look()
        if optimizer not in self._snapshots:
            self._hidden = {parameter: parameter.grad for parameter in parameters}
            for parameter in parameters:
                parameter.grad = None
        return True

    def after_step(self, optimizer: Optimizer, *, is_foreign: bool) -> None:
        if snapshot := self._snapshots.get(optimizer):
            snapshot.restore_weights()
        while self._hidden:
            parameter, gradient = self._hidden.popitem()
            parameter.grad = gradient
        for probe in self._probes.values():
            probe.look()

    def around_uncorrected_step(self, optimizer: Optimizer) -> None:
        """Such a step is taken as usual, and `hold` puts the model back at its end."""
        for probe in self._probes.values():
            probe.look(corrected=False)

    def ranges(self) -> dict[str, WeightRange]:
        """Where the probed weights have been. It raises if there was noise between the steps."""
        probes = self._probes.items()
        return {name: probe.inspect(name, refuses_noise=True)[0] for name, probe in probes}

    def result(self) -> Arrays:
        """The mean gradient, which is empty if no step had a gradient."""
        if not self.count:
            return {}
        return to_arrays(self._parameters, torch._foreach_div(self._sums, float(self.count)))


@contextmanager
def hold(
    model: nn.Module, optimizer: Optimizer, trained: Parameters, *, refuses_noise: bool
) -> Iterator[Holder]:
    """A block in which the optimiser's steps change nothing, and their gradients are summed."""
    # A step that gets no gradient may draw no noise either. So a foreign one has to be taken.
    watched = (held_by(optimizer) or [optimizer]) if refuses_noise else []
    snapshots = {inner: Snapshot(inner) for inner in watched if is_foreign(inner, 0)}
    holder = Holder(trained, snapshots)
    with ExitStack() as stack:
        for snapshot in snapshots.values():
            stack.callback(snapshot.restore)
        stack.enter_context(_untouched(model, trained))
        stack.enter_context(_same_rates(optimizer))
        stack.enter_context(Hooks(holder, optimizer, refuses_noise=refuses_noise).installed())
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
