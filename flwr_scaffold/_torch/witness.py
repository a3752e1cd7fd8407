"""What can be seen from outside of a step that is not torch's own."""

import numpy as np
import torch
from torch.optim import Optimizer

from .optimizers import parameters_of


class Witness:
    """The gradients and the random generators, as a step finds them."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        parameters = parameters_of(optimizer)
        self._gradients = {each: each.grad for each in parameters if each.grad is not None}
        self._before = self._look()

    def saw_interference(self) -> bool:
        """Whether the step has changed a gradient, or has drawn random numbers."""
        pairs = self._gradients.items()
        is_replaced = any(p.grad is not None and p.grad is not gradient for p, gradient in pairs)
        return is_replaced or self._look() != self._before

    def _look(self) -> list[object]:
        gradients = list(self._gradients.values())
        devices = {each.device for each in gradients if each.is_cuda or each.is_mps}
        own = vars(self._optimizer).values()
        states = [
            torch.get_rng_state(),
            *(getattr(torch, device.type).get_rng_state(device) for device in devices),
            *(each.get_state() for each in own if isinstance(each, torch.Generator)),
        ]
        return [
            [each._version for each in gradients],
            # A change through `.data` leaves the version as it was.
            [repr(each.norm().item()) for each in gradients if not each.is_meta],
            [state.numpy().tobytes() for state in states],
            [each.bit_generator.state for each in own if isinstance(each, np.random.Generator)],
            [np.asarray(part).tobytes() for part in np.random.get_state()],
        ]
