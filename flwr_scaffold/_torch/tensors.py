"""Between torch's tensors and NumPy's arrays."""

import threading
import warnings
from collections.abc import Iterable

import numpy as np
import torch

from .._core.algorithm import Arrays, NDArray
from .._core.errors import ScaffoldError

Parameters = dict[str, torch.Tensor]
Count = float | torch.Tensor  # a tensor, where reading it would make the host wait for a GPU
# None, or a 0-d tensor that is 0 if a fused optimiser will skip the step. It stays on its device.
Taken = torch.Tensor | None

_LONGEST_DOT = 2**30  # values
_filters = threading.Lock()  # two threads in `catch_warnings` can leave all warnings off
_MARKS_OF_A_SHARD = "device_mesh", "_fsdp_flattened", "_is_flat_param", "ds_id"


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
    with _filters, warnings.catch_warnings(action="ignore"):
        return torch.from_numpy(array)


def dtype_of(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def dot(one: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    """The product of two vectors, in pieces that CUDA accepts."""
    if len(one) <= _LONGEST_DOT:
        return torch.dot(one, other)
    pieces = map(torch.dot, one.split(_LONGEST_DOT), other.split(_LONGEST_DOT))
    return torch.stack(list(pieces)).sum()


def beside(scalar: Count, other: Count) -> Count:
    """A scalar on the other's device."""
    if isinstance(scalar, torch.Tensor) and isinstance(other, torch.Tensor):
        return scalar.to(other.device)
    return scalar


def total(scalars: Iterable[Count]) -> Count:
    """The sum of scalars that may be on different devices."""
    found: Count = 0.0
    for scalar in scalars:
        found = found + beside(scalar, found)
    return found


def clipped(scalar: Count) -> Count:
    """The scalar, kept from 0 to 1."""
    return scalar.clamp(0, 1) if isinstance(scalar, torch.Tensor) else min(max(scalar, 0.0), 1.0)


def refuse_unusable(parameter: torch.Tensor) -> None:
    """Raise if a parameter cannot be one of the server's arrays."""
    if any(hasattr(parameter, mark) for mark in _MARKS_OF_A_SHARD):
        raise ScaffoldError(
            "FSDP, DTensor and DeepSpeed's ZeRO split the parameters, so the correction cannot "
            "find them. Use one device, or DataParallel."
        )
    if parameter.is_complex():
        raise ScaffoldError("A parameter is complex. Store it as torch.view_as_real gives it.")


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

    With `empty`, none of them holds a value.
    """
    like = parameters[0].new_empty(0, dtype=wide(parameters[0]))
    if empty:
        return like, [like] * len(parameters)
    sizes = [parameter.numel() for parameter in parameters]
    if like.is_cpu and any(sizes):  # NumPy asks for huge pages, which take half the time to fill
        flat = torch.from_numpy(np.zeros(sum(sizes), like.numpy().dtype))
    else:
        flat = like.new_zeros(sum(sizes))
    return flat, list(map(_view_like, flat.split(sizes), parameters))


def _view_like(piece: torch.Tensor, parameter: torch.Tensor) -> torch.Tensor:
    if parameter.is_contiguous():
        return piece.view(parameter.shape)
    return piece.as_strided(parameter.shape, torch.empty_like(parameter, device="meta").stride())
