"""Between torch's tensors and NumPy's arrays."""

from collections.abc import Iterable

import numpy as np
import torch

from .._core.algorithm import Arrays, NDArray

Parameters = dict[str, torch.Tensor]


def wide(tensor: torch.Tensor) -> torch.dtype:
    """The dtype of the tensor's control: its own, but at least float32."""
    return torch.promote_types(tensor.dtype, torch.float32)


def to_array(tensor: torch.Tensor) -> NDArray:
    """May share the tensor's memory. NumPy has no bfloat16, so that becomes float32."""
    tensor = tensor.detach().cpu()
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()


def to_arrays(names: Iterable[str], tensors: Iterable[torch.Tensor]) -> Arrays:
    return {name: to_array(tensor) for name, tensor in zip(names, tensors, strict=True)}


def assign(tensor: torch.Tensor, array: NDArray) -> torch.Tensor:
    with torch.no_grad():
        return tensor.copy_(torch.from_numpy(np.require(array, requirements="W")))


def zeros_beside(parameter: torch.Tensor) -> torch.Tensor:
    """With the parameter's device and strides, which keeps foreach on its fast path."""
    return torch.zeros_like(parameter, dtype=wide(parameter), requires_grad=False)


def beside(parameters: Parameters, arrays: Arrays) -> list[torch.Tensor]:
    return [assign(zeros_beside(each), arrays[name]) for name, each in parameters.items()]
