"""Matching the server's arrays to a model's tensors, and saying where they do not match."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import nn

from .._core.algorithm import Arrays, NDArray, as_held, control_dtype
from .._core.errors import ScaffoldError
from .._core.layout import Layout, is_positional, may_become
from .._core.names import find
from .._core.storage import fingerprint
from .tensors import Parameters, assign, dtype_of, refuse_unusable, to_array, wide

_WRAPPER_PREFIX = re.compile(r"(?<![^.])(_orig_mod|_module)\.")  # torch.compile's and Opacus's
_REMEDY = "Give the server and every site the same model."


def named_tensors(model: nn.Module) -> Parameters:
    """The state dict's live tensors, under the names that they have without wrappers."""
    state = model.state_dict(keep_vars=True)
    return {_bare(name): value for name, value in state.items() if isinstance(value, torch.Tensor)}


class Binding:
    """A model and its optimiser, as seen under the server's names."""

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        arrays: Arrays,
        *,
        absent: Iterable[str] = (),
        rename: bool = False,
    ) -> None:
        """`absent` names the frozen arrays, which the server sends only at enrolment.

        With `rename`, arrays named "0", "1" and so on are given the model's names.
        """
        self._model = model
        own = named_tensors(model)
        optimised = {tensor for group in optimizer.param_groups for tensor in group["params"]}
        for parameter in optimised:
            refuse_unusable(parameter)
        self._trainable = {tensor for tensor in optimised if tensor.requires_grad}
        if not self._trainable or self._trainable - set(own.values()):
            raise ScaffoldError(
                "The optimiser must hold trainable parameters of this model, and no others. "
                "Make it from model.parameters()."
            )
        if is_positional(arrays) and not own.keys() >= arrays.keys():
            names = self._names_by_position(own, len(arrays))
            arrays = dict(zip(names, arrays.values(), strict=True)) if rename else arrays
            self._own_names = dict(zip(arrays, names, strict=True))
        else:
            names = [*arrays, *absent]
            self._own_names = find(names, own, getattr(model, "peft_config", ()))
            if lacking := next((name for name in names if name not in self._own_names), None):
                raise ScaffoldError(
                    f"The server has {lacking!r}, which this site's model lacks. {_REMEDY}"
                )
        self.arrays = arrays
        self._tensors = {name: own[own_name] for name, own_name in self._own_names.items()}
        for name, array in arrays.items():
            _size_like(self._tensors[name], array)
            _check_alike(name, self._tensors[name], array)
        known = set(self._tensors.values())
        for name, tensor in own.items():
            if tensor in self._trainable and tensor not in known:
                raise ScaffoldError(f"This site trains {name!r}, which the server lacks. {_REMEDY}")

        self.layout = self._lay_out()
        self.trained = self._with_role("trained")
        self.frozen = self._with_role("frozen")
        # Frozen tensors and the site's private ones are not sent back, so a change would be lost.
        self._watched = [*self.frozen]
        for name, tensor in own.items():
            may_change = tensor.requires_grad or not isinstance(tensor, nn.Parameter)
            if may_change and tensor not in known:
                self._watched.append(name)

    def load(self) -> None:
        for name, array in self.arrays.items():
            assign(self._tensors[name], array)
        for parameter in self.trained.values():
            parameter.grad = None

    def fingerprints(self) -> dict[str, str]:
        """A hash of each watched tensor, to compare before and after training."""
        return {name: fingerprint(array) for name, array in self._read(self._watched)}

    def as_loaded(self, name: str) -> NDArray:
        """The server's array after the rounding that the model's dtype gives it."""
        tensor, array = self._tensors[name], self.arrays[name]
        if tensor.is_floating_point():
            return as_held(array, dtype_of(tensor))
        return to_array(assign(torch.empty(array.shape, dtype=tensor.dtype), array))

    def changed_buffers(self) -> Arrays:
        return {
            name: buffer.astype(self.arrays[name].dtype)
            for name, buffer in self._read(self._with_role("buffer"))
            if not np.array_equal(buffer, self.as_loaded(name), equal_nan=True)
        }

    def _read(self, names: Iterable[str]) -> Iterator[tuple[str, NDArray]]:
        """The tensors are looked up afresh, as moving a model to a device replaces its buffers."""
        live = named_tensors(self._model)
        return ((name, to_array(live[self._own_names.get(name, name)])) for name in names)

    def _with_role(self, role: str) -> Parameters:
        roles = self.layout.roles
        return {name: tensor for name, tensor in self._tensors.items() if roles[name] == role}

    def _names_by_position(self, own: Parameters, count: int) -> list[str]:
        """The names of the state dict, the parameters or the trainable ones: whichever fit."""
        parameters = [_bare(name) for name, _ in self._model.named_parameters()]
        trainable = [name for name in parameters if own[name] in self._trainable]
        for names in list(own), parameters, trainable:
            if len(names) == count:
                return names
        raise ScaffoldError(
            f"The server has {count} arrays, and this site's model has {len(own)}: "
            f"{', '.join(own)}. {_REMEDY}"
        )

    def _lay_out(self) -> Layout:
        roles: dict[str, Any] = {}
        ties: dict[str, str] = {}
        first_name: dict[torch.Tensor, str] = {}
        for name, tensor in self._tensors.items():
            first = first_name.setdefault(tensor, name)
            if isinstance(tensor, nn.Parameter) and tensor not in self._trainable:
                roles[name] = "frozen"
            elif first == name:
                roles[name] = "trained" if tensor in self._trainable else "buffer"
            elif name in self.arrays and np.array_equal(self.arrays[name], self.arrays[first]):
                roles[name], ties[name] = "tied", first
            else:
                raise ScaffoldError(f"{name!r} is tied to {first!r} at this site only. {_REMEDY}")
        return Layout(roles=roles, ties=ties)


def _bare(name: str) -> str:
    return _WRAPPER_PREFIX.sub("", name)


def _size_like(tensor: torch.Tensor, array: NDArray) -> None:
    """Resize a buffer that starts as a placeholder, as in quantisation-aware training."""
    shapes = tuple(tensor.shape), array.shape
    resizes = shapes[0] != shapes[1] and (may_become(*shapes) or may_become(*shapes[::-1]))
    if resizes and not isinstance(tensor, nn.Parameter):
        tensor.resize_(array.shape)


def _check_alike(name: str, tensor: torch.Tensor, array: NDArray) -> None:
    if tensor.is_complex():
        raise ScaffoldError(f"{name!r} is complex. Store it as torch.view_as_real gives it.")
    # The server may hold a 16-bit model in float32. It must for bfloat16, which NumPy lacks.
    floats = tensor.is_floating_point() and array.dtype.kind == "f"
    here = wide(tensor) if floats else tensor.dtype
    on_server = control_dtype(array) if floats else array.dtype
    # FedAvg's mean turns whole numbers, such as BatchNorm's counter, into float64.
    averaged = not tensor.is_floating_point() and array.dtype == np.float64
    if tuple(tensor.shape) != array.shape or not (averaged or str(here) == f"torch.{on_server}"):
        raise ScaffoldError(
            f"{name!r} is {tensor.dtype}{list(tensor.shape)} at this site, "
            f"and {array.dtype}{list(array.shape)} on the server. {_REMEDY}"
        )
