"""The tensors behind a step: sums of gradients and anchors, the control and the correction."""

from dataclasses import dataclass

import torch

from .._core.algorithm import squared_norm
from .._site.training import Correction
from .tensors import assign, flat_zeros, to_tensor

Count = float | torch.Tensor  # a tensor where only the device knows which steps were skipped


@dataclass(eq=False)
class Tracked:
    """A parameter of the global model that an optimiser has stepped."""

    parameter: torch.Tensor
    name: str  # a stand-in, while it cannot be told from others
    start: torch.Tensor | None  # its value before the first step, if anchors are kept
    rate: float | None  # η, under plain SGD


class Group:
    """The parameters of one step that share a device and a precision, and their sums."""

    def __init__(self, tracked: list[Tracked], correction: Correction) -> None:
        self.tracked, guarded = tracked, correction.guard
        self.count: Count = 0.0
        self._parameters = [each.parameter for each in tracked]
        self._starts = [each.start for each in tracked if each.start is not None]
        like = self._parameters if correction.enabled else [torch.zeros(0)]
        self._sum, self.sums = flat_zeros(like)  # Σ γ_k
        self.offsets = flat_zeros(like)[1] if self._starts else []  # Σ (α_k − x)
        self.squares = [self._sum.new_zeros(()) for _ in self._starts]  # Σ‖α_k − x‖²

        self._corrections: dict[int, torch.Tensor] = {}
        for index, each in enumerate(tracked):
            if (array := correction.of(each.name)) is not None and array.any():
                self._corrections[index] = to_tensor(array).to(self._sum.device, self._sum.dtype)

        self._control, views = flat_zeros(like if guarded else [torch.zeros(0)])
        controls = {each.name: correction.control_of(each.name) for each in tracked if guarded}
        for view, (name, control) in zip(views, controls.items(), strict=False):
            if control is not None:
                assign(view, control)
                same = view.is_cpu and view.itemsize == control.itemsize
                if same and name in correction.control:  # one copy is enough
                    correction.control[name] = view.numpy()
        self.squared_control = squared_norm(c for _, c in sorted(controls.items()) if c is not None)
        self._product = self._sum.new_zeros(())

    def gradients(self) -> list[torch.Tensor]:
        """A dense one for each parameter."""
        return [
            self._dense(index)
            if (gradient := each.grad) is None or gradient.is_sparse
            else gradient
            for index, each in enumerate(self._parameters)
        ]

    def record(self, gradients: list[torch.Tensor], taken: torch.Tensor | None) -> None:
        torch._foreach_add_(self.sums, gradients)
        self.count += 1.0 if taken is None else taken
        if self._starts:  # sums of α itself would cancel in float32
            offsets = torch._foreach_sub(self._parameters, self._starts)
            if taken is not None:
                torch._foreach_mul_(offsets, taken)
            torch._foreach_add_(self.offsets, offsets)
            norms = torch._foreach_norm(offsets)
            torch._foreach_addcmul_(self.squares, norms, norms)

    def product(self) -> torch.Tensor:
        """⟨γ, c_i⟩, as the growth of ⟨Σ γ_k, c_i⟩: one call, where γ itself is many tensors."""
        before, self._product = self._product, torch.dot(self._sum, self._control)
        return self._product - before

    def correct(self, gradients: list[torch.Tensor], gate: torch.Tensor | None) -> None:
        corrections = list(self._corrections.values())
        targets = [gradients[index] for index in self._corrections]
        if corrections and gate is None:
            torch._foreach_add_(targets, corrections)
        elif corrections and gate is not None:
            gates = [gate.to(self._sum.device)] * len(targets)
            torch._foreach_addcmul_(targets, corrections, gates)

    def _dense(self, index: int) -> torch.Tensor:
        parameter = self._parameters[index]
        if parameter.grad is not None:
            parameter.grad = parameter.grad.to_dense()
            return parameter.grad
        gradient = torch.zeros_like(parameter)
        # Unused here, it still needs its correction. With none, torch may skip it as usual.
        if index in self._corrections:
            parameter.grad = gradient
        return gradient
