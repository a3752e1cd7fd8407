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


def as_held(array: NDArray, dtype: torch.dtype) -> NDArray:
    """The array after the rounding that a float tensor of this dtype gives it."""
    return array if dtype.itemsize > array.itemsize else to_array(to_tensor(array).to(dtype))


def assign(tensor: torch.Tensor, array: NDArray) -> torch.Tensor:
    """Copy an array's values into a tensor."""
    if array.dtype.kind == "f" and not tensor.is_floating_point():
        array = np.asarray(np.rint(array))  # FedAvg turns BatchNorm's counter into floats
    with torch.no_grad():
        return tensor.copy_(to_tensor(array))


def laid_out_like(parameter: torch.Tensor, array: NDArray) -> torch.Tensor:
    """An array with the parameter's device and strides, in its control's dtype. Only read it."""
    if parameter.is_contiguous() and array.flags.c_contiguous:
        return to_tensor(array).to(parameter.device, wide(parameter))
    return assign(torch.empty_like(parameter, dtype=wide(parameter)), array)


def flat_zeros(
    parameters: list[torch.Tensor], *, empty: bool = False
) -> tuple[torch.Tensor, list[torch.Tensor]]:
    """One vector, and for each parameter a view of it with that parameter's strides.

    With `empty`, all of them have no values.
    """
    like = parameters[0].new_empty(0, dtype=wide(parameters[0]))
    if empty:
        return like, [like] * len(parameters)
    sizes = [parameter.numel() for parameter in parameters]
    if like.is_cpu and any(sizes):  # NumPy asks for huge pages, which take half the time to fill
        flat = torch.from_numpy(np.zeros(sum(sizes), like.numpy().dtype))
    else:
        flat = like.new_zeros(sum(sizes))
    return flat, [
        piece.view(each.shape)
        if each.is_contiguous()
        else piece.as_strided(each.shape, torch.empty_like(each, device="meta").stride())
        for piece, each in zip(flat.split(sizes), parameters, strict=True)
    ]
