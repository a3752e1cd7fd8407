"""What can be told about a torch optimiser by looking at it."""

import inspect
from functools import cache
from typing import Any

import torch
from torch.optim import Optimizer

from .._core.errors import ScaffoldError

_REFUSED = {
    torch.optim.LBFGS: "it takes many gradients in one step, so K is undefined",
    torch.optim.SparseAdam: "it cannot take the dense correction",
}
_hands_on: dict[type, bool] = {}  # by class, once one of its steps has shown it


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


def is_adaptive(optimizer: Optimizer) -> bool:
    """Whether it scales each weight's step, as Adam does. Its settings show that."""
    if held := held_by(optimizer):
        return any(map(is_adaptive, held))
    return any(group.keys() & {"betas", "eps", "etas"} for group in optimizer.param_groups)


def check_kind(optimizer: Optimizer) -> None:
    for kind, reason in _REFUSED.items():
        if isinstance(optimizer, kind):
            raise ScaffoldError(f"SCAFFOLD cannot use {kind.__name__}: {reason}. Use SGD or AdamW.")


def parameters_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return [p for group in optimizer.param_groups for p in group["params"] if p.requires_grad]


def plain_sgd_rates(optimizer: Optimizer) -> dict[torch.Tensor, float]:
    """The learning rate of each parameter that moves by −η·gradient and nothing else."""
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


def hands_on(optimizer: Optimizer, level: int) -> bool | None:
    """Whether a `step` leaves the update to another step. None if it could, and has not shown it.

    `level` is 0 for the optimiser's own `step`, and 1 for the one that `super()` finds.
    """
    if _wrapped(optimizer):
        return True
    kind, *parents = _steps_from(optimizer, level)
    return _hands_on.get(kind) if parents or held_by(optimizer) else False


def learn_hands_on(optimizer: Optimizer, level: int, answer: bool) -> None:
    _hands_on[_steps_from(optimizer, level)[0]] = answer


def hooked_step(optimizer: Optimizer, level: int) -> Any:
    """The `step` of a level, made to run torch's hooks as a first instance of its class would."""
    kind: Any = _steps_from(optimizer, level)[0] if level else type(optimizer)
    if kind is not Optimizer and not getattr(kind.step, "hooked", False):
        kind.step = Optimizer.profile_hook_step(kind.step)
        kind.step.hooked = True
    return kind.step


def is_foreign(optimizer: Optimizer, level: int) -> bool:
    """Whether a `step` comes from outside the libraries whose steps are known."""
    kind, *_ = _steps_from(optimizer, level)
    return not kind.__module__.startswith(("torch.", "schedulefree."))


def _wrapped(optimizer: Any) -> Any:
    return vars(optimizer).get("original_optimizer") or getattr(optimizer, "optimizer", None)


def _steps_from(optimizer: Any, level: int) -> list[Any]:
    return _stepping_classes(optimizer.__class__)[level:] or [Optimizer]


@cache
def _stepping_classes(kind: Any) -> list[Any]:
    """The classes whose `step` one call may pass through, in order."""
    steps = {
        inspect.unwrap(vars(parent)["step"]): parent  # torch hooks an inherited step anew
        for parent in kind.__mro__
        if "step" in vars(parent) and parent is not Optimizer
    }
    return list(steps.values())
