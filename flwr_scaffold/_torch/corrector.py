"""What happens at each local step: record the gradient, then correct it."""

import torch

from .._core.algorithm import Arrays, squared_norm
from .._core.errors import ScaffoldError
from .._site.trace import Trace
from .summary import AnchorSummary
from .tensors import Parameters, beside, to_arrays, zeros_beside


class GradientMean:
    """The mean of the raw gradients, which is the next control (L1).

    Tensors are made at the first step, since a trainer may move the model before it starts.
    """

    def __init__(self, parameters: Parameters) -> None:
        self._named = parameters
        self.names, self.parameters = list(parameters), list(parameters.values())
        self._sums: list[torch.Tensor] = []
        self._count: float | torch.Tensor = 0.0

    @property
    def count(self) -> float:
        return float(self._count)

    def result(self) -> Arrays:
        if not self.count:
            raise ScaffoldError(
                "The optimiser never stepped with a gradient. Check that the site has data, that "
                "the loop uses this optimiser rather than making its own, and that a GradScaler "
                "does not skip every step."
            )
        return to_arrays(self.names, torch._foreach_div(self._sums, self.count))

    def _gradients(self) -> list[torch.Tensor]:
        """One for each parameter, or none at all if the step has nothing to do."""
        gradients = [parameter.grad for parameter in self.parameters]
        dense = [each for each in gradients if each is not None and not each.is_sparse]
        if len(dense) < len(gradients):
            if all(each is None for each in gradients):
                return []
            dense = [self._densify(index) for index in range(len(gradients))]
        if not self._sums:
            self._prepare()
        return dense

    def _densify(self, index: int) -> torch.Tensor:
        parameter = self.parameters[index]
        if parameter.grad is None:
            return torch.zeros_like(parameter)
        if parameter.grad.is_sparse:
            parameter.grad = parameter.grad.to_dense()
        return parameter.grad

    def _prepare(self) -> None:
        self._sums = [zeros_beside(parameter) for parameter in self.parameters]


class Holder(GradientMean):
    """Takes the gradients away from the optimiser, so that it changes nothing."""

    weight = 1.0  # of the next gradient in the mean

    def __call__(self, taken: torch.Tensor | None) -> None:
        if gradients := self._gradients():
            torch._foreach_add_(self._sums, gradients, alpha=self.weight)
            self._count += self.weight * (1 if taken is None else taken)
        for parameter in self.parameters:
            parameter.grad = None


class Corrector(GradientMean):
    """Turns each gradient γ into γ + t·(c − c_i). Without the guard, t is 1."""

    def __init__(
        self,
        parameters: Parameters,
        correction: Arrays,
        guarded_control: Arrays | None,
        anchors: AnchorSummary | None,
        trace: Trace | None,
    ) -> None:
        super().__init__(parameters)
        self._host_correction, self._host_control = correction, guarded_control or {}
        self._control_norm = squared_norm(each for _, each in sorted(self._host_control.items()))
        self._anchors, self._trace = anchors, trace
        self._gates: float | torch.Tensor = 0.0
        self._corrected: dict[int, bool] = {}

    @property
    def mean_gate(self) -> float:
        return min(float(self._gates) / self.count, 1.0) if self._control_norm else 1.0

    def __call__(self, taken: torch.Tensor | None) -> None:
        if not (gradients := self._gradients()):
            return
        torch._foreach_add_(self._sums, gradients)
        self._count += 1 if taken is None else taken
        if self._anchors:
            self._anchors.add(taken)
        if self._trace and (taken is None or taken):
            anchor = to_arrays(self.names, self.parameters)
            self._trace.append(anchor, to_arrays(self.names, gradients))

        if not self._control_norm:
            torch._foreach_add_(gradients, self._correction)
            return
        gate = self._gate(gradients)
        self._gates += gate if taken is None else gate * taken
        for gradient, correction in zip(gradients, self._correction, strict=True):
            gradient.addcmul_(correction, gate.to(gradient.device))

    def _gate(self, gradients: list[torch.Tensor]) -> torch.Tensor:
        """t = clip(⟨γ, c_i⟩ / ‖c_i‖², 0, 1): a control that γ does not bear out stops pushing."""
        device = gradients[0].device
        products = [
            torch.dot(gradient.reshape(-1).to(control.dtype), control).to(device)
            for gradient, control in zip(gradients, self._control, strict=True)
        ]
        return (torch.stack(products).sum() / self._control_norm).clamp(0, 1)

    def _prepare(self) -> None:
        super()._prepare()
        self._correction = beside(self._named, self._host_correction)
        if self._control_norm:
            self._control = [each.reshape(-1) for each in beside(self._named, self._host_control)]

    def _densify(self, index: int) -> torch.Tensor:
        gradient = super()._densify(index)
        if index not in self._corrected:
            self._corrected[index] = bool(self._host_correction[self.names[index]].any())
        # Unused here, it still needs its correction. With none, torch may skip it as usual.
        if self._corrected[index]:
            self.parameters[index].grad = gradient
        return gradient
