"""The anchors' mean and spread, in memory that does not grow with K."""

import numpy as np
import torch

from .._core.algorithm import Arrays, squared_norm
from .tensors import Parameters, beside, to_arrays, zeros_beside


class AnchorSummary:
    """Sums α − x and its square. Summing α itself would cancel in float32."""

    def __init__(self, parameters: Parameters, start: Arrays) -> None:
        self._parameters, self._host_start = parameters, start
        self._start: list[torch.Tensor] = []

    def add(self, taken: torch.Tensor | None) -> None:
        parameters = list(self._parameters.values())
        if not self._start:
            self._start = beside(self._parameters, self._host_start)
            self._sums = list(map(zeros_beside, parameters))
            self._squares = [total.new_zeros(()) for total in self._sums]
        offsets = torch._foreach_sub(parameters, self._start)
        if taken is not None:
            torch._foreach_mul_(offsets, taken)
        torch._foreach_add_(self._sums, offsets)
        norms = torch._foreach_norm(offsets)
        torch._foreach_addcmul_(self._squares, norms, norms)

    def result(self, steps: float) -> tuple[Arrays, float]:
        sums = to_arrays(self._parameters, self._sums)
        offsets = {name: total.astype("float64") / steps for name, total in sums.items()}
        mean_square = sum(map(float, self._squares)) / steps
        mean = {name: np.asarray(self._host_start[name] + each) for name, each in offsets.items()}
        return mean, max(mean_square - squared_norm(offsets.values()), 0.0)
