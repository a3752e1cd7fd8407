"""torch's tensors in `correct_gradients`. They stay on their devices, and no step reads one."""

from typing import Any

import torch

from .._core.algorithm import Arrays, NDArray
from .._core.errors import ScaffoldError
from .._site.gradients import OnHost
from .tensors import beside, clipped, dot, refuse_unusable, to_array, to_tensor, total, wide


class OnDevice(OnHost):
    """The operations of `OnHost`, for tensors."""

    def __init__(self) -> None:
        self._seen: dict[str, tuple[torch.dtype, torch.device]] = {}  # by array

    def read(self, name: str, gradient: Any) -> torch.Tensor:
        refuse_unusable(tensor := torch.as_tensor(gradient))
        self._seen[name] = tensor.dtype, tensor.device
        return tensor.detach().to_dense()

    def beside(self, array: NDArray, gradient: torch.Tensor) -> torch.Tensor:
        return torch.tensor(array, dtype=wide(gradient), device=gradient.device)

    def guard_factor(self, pairs: list[tuple[Any, Any]], size: float) -> Any:
        products = [dot(draw.reshape(-1).to(own.dtype), own.reshape(-1)) for draw, own in pairs]
        return clipped(total(products) / size)

    def add(self, gradient: torch.Tensor, guard_factor: Any, correction: Any) -> Any:
        scaled = beside(guard_factor, gradient) * correction.to(gradient.device)
        return (scaled + gradient).to(gradient.dtype)

    def zeros(self, name: str, model: Arrays, example: Any) -> torch.Tensor:
        """Zeros like the array's earlier gradients, or else like those of the other arrays."""
        array, seen = model[name], {name: self._seen[name]} if name in self._seen else self._seen
        dtypes = {dtype for other, (dtype, _) in seen.items() if model[other].dtype == array.dtype}
        if len(devices := {device for _, device in seen.values()}) != 1:
            raise ScaffoldError(
                f"The gradient of {name!r} is None, and the others do not tell its device. "
                "Give torch.zeros_like(parameter) in its place."
            )
        dtype = dtypes.pop() if len(dtypes) == 1 else to_tensor(array).dtype
        return torch.zeros(array.shape, dtype=dtype, device=devices.pop())

    def to_numpy(self, total: torch.Tensor) -> NDArray:
        return to_array(total)
