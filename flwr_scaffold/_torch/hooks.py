"""Getting at the true gradient, once for each step that an optimiser takes."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from .._core.errors import ScaffoldError
from .tensors import flat_zeros

# Called with the gradients ready in `p.grad`. `taken` is None, or a 0-d tensor that is 0 if the
# optimiser will skip this step: reading it on the host would make a GPU wait. It returns whether
# the step concerns the global model.
OnGradients = Callable[[Optimizer, torch.Tensor | None], bool]

_REFUSED = {
    torch.optim.LBFGS: "it takes many gradients in one step, so K is undefined",
    torch.optim.SparseAdam: "it cannot take the dense correction",
}


def innermost(optimizer: Any) -> Optimizer:
    """The optimiser inside the wrappers of Opacus, accelerate and Lightning.

    Hooking that one also puts the control and the correction after Opacus's noise.
    """
    while inner := _wrapped(optimizer):
        optimizer = inner
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"optimizer must be a torch optimiser, not {type(optimizer).__name__}.")
    _check_kind(optimizer)
    return optimizer


def is_private(optimizer: Any) -> bool:
    """Whether Opacus wraps it, under any other wrappers."""
    while optimizer and not hasattr(optimizer, "noise_multiplier"):
        optimizer = _wrapped(optimizer)
    return optimizer is not None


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


@contextmanager
def intercept(optimizer: Optimizer, on_gradients: OnGradients) -> Iterator[None]:
    """The steps of one optimiser. Any other that steps its parameters is refused."""
    hooks, ours = _Hooks(on_gradients), set(parameters_of(optimizer))

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def refuse_second(other: Optimizer, *_: object) -> None:
        if other is optimizer or hooks.depth or _holds(other, optimizer):
            return
        if not ours.isdisjoint(parameters_of(other)):
            raise hooks.fail(
                f"A second optimiser, {type(other).__name__}, stepped the model with no "
                "correction. Use one optimiser, or ScaffoldMod, which corrects them all."
            )

    with (
        hooks.checked(),
        register_optimizer_step_pre_hook(refuse_second),
        optimizer.register_step_pre_hook(hooks.before),
        optimizer.register_step_post_hook(hooks.after),
    ):
        yield


@contextmanager
def intercept_all(on_gradients: OnGradients) -> Iterator[None]:
    """The steps of every optimiser in this thread, whoever makes it."""
    hooks, thread = _Hooks(on_gradients), threading.get_ident()

    def here(hook: Callable[..., Any]) -> Any:
        def filtered(optimizer: Optimizer, *arguments: Any) -> Any:
            ours = threading.get_ident() == thread and not _wrapped(optimizer)
            return hook(optimizer, *arguments) if ours else None

        return torch.compiler.disable(filtered)

    with (
        hooks.checked(),
        register_optimizer_step_pre_hook(here(hooks.before)),
        register_optimizer_step_post_hook(here(hooks.after)),
    ):
        yield


class _Hooks:
    def __init__(self, on_gradients: OnGradients) -> None:
        self._on_gradients = on_gradients
        self.depth = 0  # a subclass that calls super().step() fires the hooks again
        self._gradients_seen = 0
        self._concerns_us = False
        self._failure: ScaffoldError | None = None

    @contextmanager
    def checked(self) -> Iterator[None]:
        """A loop that catches every exception must not hide ours."""
        yield
        if self._failure:
            raise self._failure
        if self.depth:
            raise ScaffoldError(
                "optimizer.step() raised and the loop went on, so later steps had no correction. "
                "Let the exception end the round: the site then counts as not selected."
            )

    def fail(self, reason: str) -> ScaffoldError:
        self._failure = ScaffoldError(reason)
        return self._failure

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def before(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.depth += 1
        if self.depth > 1:
            return None
        self._gradients_seen = 0
        closure = kwargs.get("closure") or next(filter(_is_closure, args[1:]), None)
        if closure is None:
            return self._ready(optimizer)

        def wrapped(*given: Any, **named: Any) -> Any:  # the gradients exist once it has run
            loss = closure(*given, **named)
            self._ready(optimizer)
            return loss

        def swap(values: Iterable[Any]) -> list[Any]:
            return [wrapped if value is closure else value for value in values]

        return tuple(swap(args)), dict(zip(kwargs, swap(kwargs.values()), strict=True))

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def after(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.depth -= 1
        seen = self._gradients_seen
        if not self.depth and (seen == 0 or (seen > 1 and self._concerns_us)):
            raise self.fail(
                f"{type(optimizer).__name__} ran its closure {seen} times in one step. "
                "SCAFFOLD needs one gradient for each step: use SGD or AdamW."
            )

    def _ready(self, optimizer: Optimizer) -> None:
        self._gradients_seen += 1
        with torch.no_grad():
            taken = _unscale(optimizer) if hasattr(optimizer, "found_inf") else None
            self._concerns_us = self._on_gradients(optimizer, taken)
        if self._concerns_us:
            _check_kind(optimizer)


def _wrapped(optimizer: Any) -> Any:
    return vars(optimizer).get("original_optimizer") or getattr(optimizer, "optimizer", None)


def _holds(wrapper: Optimizer, optimizer: Optimizer) -> bool:
    return any(value is optimizer for value in vars(wrapper).values())


def _is_closure(argument: object) -> bool:
    return callable(argument) and not isinstance(argument, torch.nn.Module)


def _check_kind(optimizer: Optimizer) -> None:
    for kind, reason in _REFUSED.items():
        if isinstance(optimizer, kind):
            raise ScaffoldError(f"SCAFFOLD cannot use {kind.__name__}: {reason}. Use SGD or AdamW.")


def _unscale(optimizer: Any) -> torch.Tensor:
    """Do the unscaling that GradScaler leaves to a fused optimiser. Return 0 for a skipped step."""
    skipped, scale = (optimizer.found_inf > 0).reshape(()), optimizer.grad_scale
    alike = defaultdict(list)
    for parameter in parameters_of(optimizer):
        if (gradient := parameter.grad) is not None:
            alike[gradient.device, gradient.dtype].append(gradient)
    for (device, _), gradients in alike.items():
        # No foreach call clears an inf or a NaN without a read on the host, so join them first.
        flat, views = flat_zeros(gradients)
        torch._foreach_copy_(views, gradients)
        if scale is not None:
            flat.div_(scale.to(device).reshape(()))
        flat.masked_fill_(skipped.to(device), 0)
        torch._foreach_copy_(gradients, views)
    optimizer.grad_scale = None
    return (~skipped).float()  # type: ignore[no-any-return]
