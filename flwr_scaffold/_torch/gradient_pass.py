"""A gradient-only pass: the user's loop runs, the model stays still, and we get its mean gradient.

The warm start and the audit both use it.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn
from torch.optim import Optimizer

from .._core.algorithm import Arrays
from .._core.errors import logger
from .._site.noise import WeightRange
from .hooks import Hooks
from .optimizers import held_by, is_foreign
from .probe import probes_for
from .snapshot import Snapshot
from .tensors import Count, Parameters, Taken, to_arrays, wide

_RATE_WAS_PUT_BACK = (
    "The pass that holds the model still changed the learning rate, which was put back. A "
    "scheduler that is kept across rounds has counted that pass: do not step it while the site is "
    "`enrolling`, or use ScaffoldMod, which has no such pass."
)


class GradientPass:
    """Sums the gradients, and hides them from each step so that it changes nothing."""

    def __init__(self, optimizer: Optimizer, trained: Parameters, *, refuses_noise: bool) -> None:
        self.weight = 1.0  # of the next gradient in the mean
        self.count: Count = 0.0
        self._optimizer, self._trained, self._refuses_noise = optimizer, trained, refuses_noise
        self._probes = probes_for(list(trained.values()))
        self._sums: list[torch.Tensor] = []
        self._hidden: dict[torch.Tensor, torch.Tensor | None] = {}
        self._snapshots = {k: Snapshot(k) for k in (*held_by(optimizer), optimizer)}

    @contextmanager
    def running(self, model: nn.Module) -> Iterator[None]:
        """A block for the loop. Afterwards the model and the optimiser are put back."""
        buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
        modes = [(module, module.training) for module in model.modules()]
        rates = self._learning_rates()
        for parameter in self._trained.values():
            parameter.grad = None
        try:
            with Hooks(self, self._optimizer, refuses_noise=self._refuses_noise).installed():
                yield
            if rates != self._learning_rates():
                logger.warning(_RATE_WAS_PUT_BACK)
        finally:
            for snapshot in self._snapshots.values():
                snapshot.restore()
            for name, buffer in model.named_buffers():
                if name in buffers and buffer.shape == buffers[name].shape:  # caches may grow
                    buffer.detach().copy_(buffers[name])
            for module, training in modes:
                module.training = training

    def step(self, optimizer: Optimizer, taken: Taken) -> bool:
        weights = self._trained.values()
        if any(p.grad is not None for p in weights):
            self._sums = self._sums or [torch.zeros_like(p, dtype=wide(p)) for p in weights]
            draws = [torch.zeros_like(p) if p.grad is None else p.grad.to_dense() for p in weights]
            torch._foreach_add_(self._sums, draws, alpha=self.weight)
            self.count += self.weight * (1 if taken is None else taken)
        self._look(corrected=True)
        # With no gradient, a foreign step might draw no noise either. So it is taken, and undone.
        if not (self._refuses_noise and optimizer in self._snapshots and is_foreign(optimizer, 0)):
            self._hidden = {weight: weight.grad for weight in weights}
            for weight in weights:
                weight.grad = None
        return True

    def after_step(self, optimizer: Optimizer, *, is_foreign: bool) -> None:
        if not self._hidden:
            self._snapshots[optimizer].restore_weights()
        while self._hidden:
            weight, gradient = self._hidden.popitem()
            weight.grad = gradient
        self._look(corrected=True)

    def around_uncorrected_step(self, optimizer: Optimizer) -> None:
        self._look(corrected=False)

    def ranges(self) -> dict[str, WeightRange]:
        """Where the probed weights have been. It raises if there was noise between the steps."""
        probes = {name: self._probes.get(id(weight)) for name, weight in self._trained.items()}
        return {k: probe.inspect(k, refuses_noise=True)[0] for k, probe in probes.items() if probe}

    def mean_gradient(self) -> Arrays:
        """The result, which is empty if no step had a gradient."""
        if not self.count:
            return {}
        return to_arrays(self._trained, torch._foreach_div(self._sums, float(self.count)))

    def _learning_rates(self) -> list[float]:
        return [float(group.get("lr", 0)) for group in self._optimizer.param_groups]

    def _look(self, *, corrected: bool) -> None:
        for probe in self._probes.values():
            probe.look(corrected=corrected)
