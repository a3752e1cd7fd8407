"""torch's tensors in `correct_gradients`. They stay on their device, and no step reads one."""

from typing import Any

import torch

from .._core.algorithm import NDArray
from .._site.gradients import OnHost
from .tensors import to_array


class OnDevice(OnHost):
    """The operations of `OnHost`, for tensors."""

    def read(self, gradient: Any) -> torch.Tensor:
        return torch.as_tensor(gradient).detach().to_dense()

    def beside(self, array: NDArray, draw: torch.Tensor) -> torch.Tensor:
        dtype = torch.promote_types(draw.dtype, torch.float32)
        return torch.tensor(array, dtype=dtype, device=draw.device)

    def dot(self, draw: torch.Tensor, control: torch.Tensor) -> torch.Tensor:
        return torch.vdot(draw.reshape(-1).to(control.dtype), control.reshape(-1))

    def clip(self, gate: torch.Tensor | float) -> torch.Tensor:
        return torch.as_tensor(gate).clamp(0, 1)

    def add(self, gradient: torch.Tensor, correction: torch.Tensor) -> torch.Tensor:
        return (correction + gradient).to(gradient.dtype)

    def zeros(self, array: NDArray, like: torch.Tensor) -> torch.Tensor:
        return like.new_zeros(array.shape)

    def to_numpy(self, total: torch.Tensor) -> NDArray:
        return to_array(total)
