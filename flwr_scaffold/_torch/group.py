"""The tensors behind a step: sums of gradients and anchors, the control and the correction.

On an accelerator a foreach call is one kernel only if all its tensors share a device and a dtype,
and each pair shares its strides. Everything here is laid out to keep it so.
"""

from dataclasses import dataclass
from typing import Any

import torch

from .._site.training import Correction
from .tensors import Count, assign, dot, flat_zeros, laid_out_like, wide


@dataclass(eq=False)
class Tracked:
    """A parameter of the global model that an optimiser has stepped, and its running sums."""

    parameter: torch.Tensor
    name: str  # a stand-in, while it cannot be told from others
    rate: float | None  # η, under plain SGD
    pool: "Pool"
    draws: torch.Tensor  # Σ γ_k
    correction: torch.Tensor | None = None  # c − c_i, unless that is zero
    start: torch.Tensor | None = None  # x, if anchors are kept
    offsets: torch.Tensor | None = None  # Σ (α_k − x). Sums of α itself would cancel in float32.
    squares: torch.Tensor | None = None  # Σ‖α_k − x‖²


class Pool:
    """Parameters that were first stepped together, whose sums are views of one vector.

    A parameter is in one pool, however many sets of parameters it is later stepped with.
    """

    def __init__(
        self,
        names: dict[torch.Tensor, str],
        rates: dict[torch.Tensor, float],
        correction: Correction,
    ) -> None:
        self._draws, views = flat_zeros(list(names), empty=not correction.enabled)
        self._product: Any = 0.0
        self.tracked = [
            Tracked(parameter, name, rates.get(parameter), self, view)
            for (parameter, name), view in zip(names.items(), views, strict=True)
        ]
        for each in self.tracked:
            if each.name in correction.control and (array := correction.of(each.name)).any():
                each.correction = laid_out_like(each.parameter, array)
        if correction.keeps_anchors:
            self._keep_anchors(correction)
        if correction.guard:
            self._keep_control(correction)

    def product(self) -> Count:
        """⟨γ, c_i⟩, as the growth of ⟨Σ γ_k, c_i⟩: one call, where γ itself is many tensors."""
        before, now = self._product, dot(self._draws, self._control)
        self._product = now.tolist() if now.is_cpu else now  # there, a number is quicker
        growth: Count = self._product - before
        return growth

    def _keep_anchors(self, correction: Correction) -> None:
        _, views = flat_zeros([each.parameter for each in self.tracked])
        for each, view in zip(self.tracked, views, strict=True):
            x, parameter = correction.model.get(each.name), each.parameter.detach()
            if x is not None and parameter.itemsize >= x.itemsize:
                each.start = laid_out_like(parameter, x)
            else:
                each.start = parameter.to(wide(parameter), copy=True)
            each.offsets, each.squares = view, view.new_zeros(())

    def _keep_control(self, correction: Correction) -> None:
        self._control, views = flat_zeros([each.parameter for each in self.tracked])
        for each, view in zip(self.tracked, views, strict=True):
            if (control := correction.guarded_by(each.name)) is None:
                continue
            assign(view, control)
            same = view.is_cpu and view.itemsize == control.itemsize
            if same and each.name in correction.control:  # one copy is enough
                correction.control[each.name] = view.numpy()


class Group:
    """The parameters of one step that share a device and a dtype, as lists for foreach calls."""

    def __init__(self, tracked: list[Tracked], correction: Correction) -> None:
        self.tracked = tracked
        self.count: Count = 0.0
        self.pools = list(dict.fromkeys(each.pool for each in tracked))
        self.squared_control = correction.squared_control(each.name for each in tracked)
        self._parameters = [each.parameter for each in tracked]
        self._draws = [each.draws for each in tracked]
        self._starts = [each.start for each in tracked if each.start is not None]
        self._offsets = [each.offsets for each in tracked if each.offsets is not None]
        self._squares = [each.squares for each in tracked if each.squares is not None]
        self._corrections = {
            index: each.correction
            for index, each in enumerate(tracked)
            if each.correction is not None
        }
        self._device, self._dtype = self._draws[0].device, self._draws[0].dtype
        self._is_narrow = self._parameters[0].dtype != self._dtype

    def gradients(self) -> list[torch.Tensor]:
        """A dense gradient for each parameter, in memory of its own."""
        gradients = [
            self._dense(index)
            if (gradient := each.grad) is None or gradient.is_sparse
            else gradient
            for index, each in enumerate(self._parameters)
        ]
        seen = set()
        for index, gradient in enumerate(gradients):
            if (address := gradient.data_ptr()) and address in seen:
                gradients[index] = self._parameters[index].grad = gradient.clone()
            seen.add(address)
        return gradients

    def record(self, gradients: list[torch.Tensor], taken: torch.Tensor | None) -> None:
        """Add the draw and the anchor to their sums."""
        torch._foreach_add_(self._draws, self._widened(gradients))
        if self._starts:
            offsets = torch._foreach_sub(self._widened(self._parameters), self._starts)
            if taken is not None:
                torch._foreach_mul_(offsets, taken.to(self._device, self._dtype))
            torch._foreach_add_(self._offsets, offsets)
            norms = torch._foreach_norm(offsets)
            torch._foreach_addcmul_(self._squares, norms, norms)

    def correct(self, gradients: list[torch.Tensor], guard_factor: Count) -> None:
        """γ += t·(c − c_i), where t is `guard_factor`."""
        if not (corrections := list(self._corrections.values())):
            return
        targets = [gradients[index] for index in self._corrections]
        sums = self._widened(targets)
        if isinstance(guard_factor, float):
            torch._foreach_add_(sums, corrections, alpha=guard_factor)
        else:
            guard_factor = guard_factor.to(self._device, self._dtype)
            torch._foreach_add_(sums, torch._foreach_mul(corrections, guard_factor))
        if self._is_narrow:
            torch._foreach_copy_(targets, sums)

    def _widened(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        """16-bit tensors in float32. Of the foreach calls, only the copy is quick across dtypes."""
        if not self._is_narrow:
            return tensors
        copies = [torch.empty_like(each, dtype=self._dtype) for each in tensors]
        torch._foreach_copy_(copies, tensors)
        return copies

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
