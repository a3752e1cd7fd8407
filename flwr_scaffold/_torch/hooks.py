"""Getting at the true gradient, once for each step that an optimiser takes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.optim import Optimizer

from .._core.errors import ScaffoldError

# Called with the gradients ready in `p.grad`. `taken` is None, or a 0-d tensor that is 0 if the
# optimiser will skip this step: reading it on the host would make a GPU wait.
OnGradients = Callable[[torch.Tensor | None], None]

_REFUSED = {
    torch.optim.LBFGS: "it takes many gradients in one step, so K is undefined",
    torch.optim.SparseAdam: "it cannot take the dense correction",
}


def innermost(optimizer: Any) -> Optimizer:
    """The optimiser inside the wrappers of Opacus, accelerate and Lightning.

    Hooking that one also puts the control and the correction after Opacus's noise.
    """
    while inner := vars(optimizer).get("original_optimizer") or getattr(
        optimizer, "optimizer", None
    ):
        optimizer = inner
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"optimizer must be a torch optimiser, not {type(optimizer).__name__}.")
    for kind, reason in _REFUSED.items():
        if isinstance(optimizer, kind):
            raise ScaffoldError(f"SCAFFOLD cannot use {kind.__name__}: {reason}. Use SGD or AdamW.")
    return optimizer


def plain_sgd_rates(optimizer: Optimizer) -> dict[torch.Tensor, float]:
    """The step size of each parameter that moves by −η·gradient and nothing else."""
    return {
        parameter: float(group["lr"])
        for group in optimizer.param_groups
        if isinstance(optimizer, torch.optim.SGD)
        and not (group["momentum"] or group["weight_decay"] or group["lr"] == 0)
        for parameter in group["params"]
    }


@contextmanager
def intercept(optimizer: Optimizer, on_gradients: OnGradients) -> Iterator[None]:
    hooks = _Hooks(on_gradients)
    with (
        optimizer.register_step_pre_hook(hooks.before),
        optimizer.register_step_post_hook(hooks.after),
    ):
        yield
    if hooks.depth:
        raise ScaffoldError(
            "optimizer.step() raised and the loop went on, so later steps had no correction. "
            "Let the exception end the round: the site then counts as not selected."
        )


class _Hooks:
    def __init__(self, on_gradients: OnGradients) -> None:
        self._on_gradients = on_gradients
        self.depth = 0  # a subclass that calls super().step() fires the hooks again
        self._gradients_seen = 0

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def before(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.depth += 1
        if self.depth > 1:
            return None
        self._gradients_seen = 0
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if closure is None:
            return self._ready(optimizer)

        def wrapped() -> Any:  # the gradients do not exist until the closure has run
            loss = closure()
            self._ready(optimizer)
            return loss

        if len(args) > 1:
            return (args[0], wrapped, *args[2:]), kwargs
        return args, {**kwargs, "closure": wrapped}

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def after(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.depth -= 1
        if self._gradients_seen != 1 and not self.depth:
            raise ScaffoldError(
                f"{type(optimizer).__name__} ran its closure {self._gradients_seen} times in one "
                "step. SCAFFOLD needs one gradient for each step: use SGD or AdamW."
            )

    def _ready(self, optimizer: Optimizer) -> None:
        self._gradients_seen += 1
        with torch.no_grad():
            self._on_gradients(_unscale(optimizer) if hasattr(optimizer, "found_inf") else None)


def _unscale(optimizer: Any) -> torch.Tensor:
    """GradScaler leaves both the unscaling and the skipping to a fused optimiser."""
    skipped, scale = optimizer.found_inf > 0, optimizer.grad_scale
    for group in optimizer.param_groups:
        for gradient in (each.grad for each in group["params"] if each.grad is not None):
            if scale is not None:
                gradient.div_(scale.to(gradient.device))
            gradient.masked_fill_(skipped.to(gradient.device), 0)
    optimizer.grad_scale = None
    return (~skipped).float().reshape(())  # type: ignore[no-any-return]
