"""What can be told about a torch optimiser by looking at it."""

import inspect
import re
from functools import cache
from typing import Any

import torch
from torch.optim import Optimizer

from .._core.errors import ScaffoldError

_REFUSED = {
    torch.optim.LBFGS: "it takes many gradients in one step, so K is undefined",
    torch.optim.SparseAdam: "it cannot take the dense correction",
}
_NOISES_OR_CLIPS = re.compile(r"clip_grad\w*|randn\w*|normal_?|laplace|\w*noise\w*", re.IGNORECASE)
_CLAMPS = re.compile(r"\w*(clamp|clip)\w*")  # LAMB and Adafactor clamp too, but not the gradient


def innermost(optimizer: Any) -> Optimizer:
    """The optimiser inside the wrappers of Opacus, accelerate and Lightning.

    Hooking that one also puts the control and the correction after Opacus's noise.
    """
    while inner := _wrapped(optimizer):
        optimizer = inner
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"optimizer must be a torch optimiser, not {type(optimizer).__name__}.")
    check_kind(optimizer)
    return optimizer


def is_private(optimizer: Any) -> bool:
    """Whether Opacus wraps it, under any other wrappers."""
    while optimizer and not hasattr(optimizer, "noise_multiplier"):
        optimizer = _wrapped(optimizer)
    return optimizer is not None


def check_kind(optimizer: Optimizer) -> None:
    for kind, reason in _REFUSED.items():
        if isinstance(optimizer, kind):
            raise ScaffoldError(f"SCAFFOLD cannot use {kind.__name__}: {reason}. Use SGD or AdamW.")


def parameters_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return [p for group in optimizer.param_groups for p in group["params"] if p.requires_grad]


def plain_sgd_rates(optimizer: Optimizer) -> dict[torch.Tensor, float]:
    """The step size of each parameter that moves by −η·gradient and nothing else."""
    return {
        parameter: float(group["lr"])
        for group in optimizer.param_groups
        if isinstance(optimizer, torch.optim.SGD)
        and not (group["momentum"] or group["weight_decay"] or group["lr"] <= 0)
        for parameter in group["params"]
    }


def held_by(optimizer: Optimizer) -> list[Optimizer]:
    """The optimisers in its attributes, such as SAM's base."""
    return [value for value in vars(optimizer).values() if isinstance(value, Optimizer)]


def hands_on(optimizer: Optimizer, level: int) -> bool:
    """Whether a `step` leaves the update to another, after whatever it does to the gradients.

    `level` is 0 for the optimiser's own `step`, and 1 for the one that `super()` finds.
    """
    if _wrapped(optimizer):
        return True
    kind, *parents = _stepping_classes(type(optimizer))[level:] or [Optimizer]
    if "step" not in _names_in_step(kind):
        return False
    for parent in parents[:1]:
        if not getattr(parent.step, "hooked", False):  # torch does this for a first instance
            parent.step = Optimizer.profile_hook_step(parent.step)
            parent.step.hooked = True
    return bool(parents or held_by(optimizer))


def noises_or_clips(optimizer: Optimizer, level: int, *, changed_gradients: bool) -> bool:
    """Whether a `step` that is not torch's own seems to, by the names in its code."""
    (kind, *_) = _stepping_classes(type(optimizer))[level:] or [Optimizer]
    if kind.__module__.startswith("torch."):
        return False
    signs = [_NOISES_OR_CLIPS, _CLAMPS] if changed_gradients else [_NOISES_OR_CLIPS]
    return any(sign.fullmatch(name) for sign in signs for name in _names_in_step(kind))


def _wrapped(optimizer: Any) -> Any:
    return vars(optimizer).get("original_optimizer") or getattr(optimizer, "optimizer", None)


def _stepping_classes(kind: type) -> list[Any]:
    """The classes whose `step` one call may pass through, in order."""
    steps = {
        inspect.unwrap(vars(each)["step"]): each  # torch hooks an inherited step anew
        for each in kind.__mro__
        if "step" in vars(each) and each is not Optimizer
    }
    return list(steps.values())


@cache
def _names_in_step(kind: Any) -> frozenset[str]:
    """The names in the code of a class's `step`, and of its methods that are named there."""

    def names_in(method: Any) -> tuple[str, ...]:
        code = getattr(inspect.unwrap(method), "__code__", None)
        return code.co_names if code else ()

    names = names_in(kind.step)
    helpers = [vars(kind)[name] for name in names if name in vars(kind)]
    return frozenset(names).union(*map(names_in, helpers))
