"""Between torch's tensors and NumPy's arrays."""

import warnings
from collections.abc import Iterable

import numpy as np
import torch

from .._core.algorithm import Arrays, NDArray

Parameters = dict[str, torch.Tensor]


def wide(tensor: torch.Tensor) -> torch.dtype:
    """The dtype of the tensor's control: its own, but at least float32."""
    return torch.promote_types(tensor.dtype, torch.float32)


def to_array(tensor: torch.Tensor) -> NDArray:
    """A tensor as an array, perhaps in the same memory. bfloat16 becomes float32."""
    tensor = tensor.detach().cpu()
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()


def to_arrays(names: Iterable[str], tensors: Iterable[torch.Tensor]) -> Arrays:
    return {name: to_array(tensor) for name, tensor in zip(names, tensors, strict=True)}


def to_tensor(array: NDArray) -> torch.Tensor:
    """An array as a tensor in the same memory, which may be a message's. Only read it."""
    with warnings.catch_warnings(action="ignore"):
        return torch.from_numpy(array)


def assign(tensor: torch.Tensor, array: NDArray) -> torch.Tensor:
    """Copy an array's values into a tensor."""
    if array.dtype.kind == "f" and not tensor.is_floating_point():
        array = np.asarray(np.rint(array))  # FedAvg turns BatchNorm's counter into floats
    with torch.no_grad():
        return tensor.copy_(to_tensor(array))


def flat_zeros(parameters: list[torch.Tensor]) -> tuple[torch.Tensor, list[torch.Tensor]]:
    """One vector, and a view of it for each parameter.

    The views have the parameters' strides, which keeps foreach on its fast path.
    """
    sizes = [parameter.numel() for parameter in parameters]
    like = parameters[0].new_empty(0, dtype=wide(parameters[0]))
    # NumPy asks for huge pages, which take half the time to fill.
    on_cpu = like.is_cpu and any(sizes)
    flat = (
        torch.from_numpy(np.zeros(sum(sizes), like.numpy().dtype))
        if on_cpu
        else like.new_zeros(sum(sizes))
    )
    return flat, [
        piece.as_strided(each.shape, torch.empty_like(each, device="meta").stride())
        if not each.is_contiguous()
        else piece.view(each.shape)
        for piece, each in zip(flat.split(sizes), parameters, strict=True)
    ]
