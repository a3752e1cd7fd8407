"""The tensors behind a step: sums of gradients and anchors, the control and the correction.

On an accelerator a foreach call is one kernel only if all its tensors share a device and a dtype,
and each pair shares its strides. Everything here is laid out to keep it so.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from .._site.training import Correction
from .optimizers import plain_sgd_rates
from .tensors import Count, Taken, assign, dot, flat_zeros, laid_out_like, wide


class AnchorSums(NamedTuple):
    """The sums that give one parameter's mean anchor, and the anchors' spread."""

    start: torch.Tensor  # x
    offsets: torch.Tensor  # Σ (α_k − x). A sum of α itself would lose that difference in float32.
    squares: torch.Tensor  # Σ‖α_k − x‖²


@dataclass(eq=False)
class Tracked:
    """A parameter of the global model that an optimiser has stepped, and its running sums."""

    parameter: torch.Tensor
    name: str  # or a placeholder, while the parameter cannot be told from others
    rate: float | None  # η, under plain SGD
    pool: "Pool"
    draws: torch.Tensor  # Σ γ_k
    correction: torch.Tensor | None = None  # c − c_i, unless that is zero
    anchors: AnchorSums | None = None


class Pool:
    """Parameters that were first stepped together, whose sums are views of one vector.

    A parameter is in one pool, however many sets of parameters it is later stepped with.
    """

    def __init__(
        self, names: dict[torch.Tensor, str], optimizer: Optimizer, correction: Correction
    ) -> None:
        self._draws, views = flat_zeros(list(names), empty=not correction.enabled)
        self._product: Any = 0.0
        pairs, rates = zip(names, views, strict=True), plain_sgd_rates(optimizer)
        self.tracked = [Tracked(p, names[p], rates.get(p), self, view) for p, view in pairs]
        for tracked in self.tracked:
            if tracked.name in correction.control and (array := correction.of(tracked.name)).any():
                tracked.correction = laid_out_like(tracked.parameter, array)
        if correction.keeps_anchors:
            self._keep_anchors(list(names), correction)
        if correction.guard:
            self._keep_control(list(names), correction)

    def product(self) -> Count:
        """⟨γ, c_i⟩. It is the growth of ⟨Σ γ_k, c_i⟩, which takes one call for all the tensors."""
        before, now = self._product, dot(self._draws, self._control)
        self._product = now.tolist() if now.is_cpu else now  # on the host, a number is quicker
        growth: Count = self._product - before
        return growth

    def _keep_anchors(self, parameters: list[torch.Tensor], correction: Correction) -> None:
        for tracked, view in zip(self.tracked, flat_zeros(parameters)[1], strict=True):
            x, parameter = correction.model.get(tracked.name), tracked.parameter.detach()
            if x is not None and parameter.itemsize >= x.itemsize:
                start = laid_out_like(parameter, x)
            else:
                start = parameter.to(wide(parameter), copy=True)
            tracked.anchors = AnchorSums(start, view, view.new_zeros(()))

    def _keep_control(self, parameters: list[torch.Tensor], correction: Correction) -> None:
        self._control, views = flat_zeros(parameters)
        for tracked, view in zip(self.tracked, views, strict=True):
            if (control := correction.guarded_by(tracked.name)) is None:
                continue
            assign(view, control)
            is_same = view.is_cpu and view.itemsize == control.itemsize
            if is_same and tracked.name in correction.control:  # one copy is enough
                correction.control[tracked.name] = view.numpy()


class Group:
    """The parameters of one step that share a device and a dtype, as lists for foreach calls."""

    def __init__(self, members: list[Tracked], correction: Correction) -> None:
        self.tracked = members
        self.count: Count = 0.0
        self.pools = list(dict.fromkeys(tracked.pool for tracked in members))
        self.squared_control = correction.squared_control(tracked.name for tracked in members)
        self._parameters = [tracked.parameter for tracked in members]
        self._draws = [tracked.draws for tracked in members]
        anchors = [tracked.anchors for tracked in members if tracked.anchors]
        self._anchors = list(zip(*anchors, strict=True))  # a list for each of the three fields
        corrections = enumerate(tracked.correction for tracked in members)
        self._corrections = {index: tensor for index, tensor in corrections if tensor is not None}
        self._device, self._dtype = self._draws[0].device, self._draws[0].dtype
        self._is_narrow = self._parameters[0].dtype != self._dtype

    def gradients(self) -> list[torch.Tensor]:
        """A dense gradient for each parameter, in memory of its own."""
        gradients, seen = [], set()
        for index, parameter in enumerate(self._parameters):
            if (gradient := parameter.grad) is None:
                gradient = torch.zeros_like(parameter)
                # It still needs its correction. If it has none, torch may skip it as usual.
                parameter.grad = gradient if index in self._corrections else None
            elif gradient.is_sparse:
                gradient = parameter.grad = gradient.to_dense()
            if (address := gradient.data_ptr()) and address in seen:
                gradient = parameter.grad = gradient.clone()
            seen.add(address)
            gradients.append(gradient)
        return gradients

    def record(self, gradients: list[torch.Tensor], taken: Taken) -> None:
        """Add the draw and the anchor to their sums."""
        torch._foreach_add_(self._draws, self._widened(gradients))
        if self._anchors:
            starts, sums, squares = self._anchors
            offsets = torch._foreach_sub(self._widened(self._parameters), starts)
            if taken is not None:
                torch._foreach_mul_(offsets, taken.to(self._device, self._dtype))
            torch._foreach_add_(sums, offsets)
            norms = torch._foreach_norm(offsets)
            torch._foreach_addcmul_(squares, norms, norms)

    def correct(self, gradients: list[torch.Tensor], guard_factor: Count) -> None:
        """γ += guard_factor·(c − c_i)."""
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
        copies = [torch.empty_like(tensor, dtype=self._dtype) for tensor in tensors]
        torch._foreach_copy_(copies, tensors)
        return copies
