"""Getting at the true gradient, once for each step that an optimiser takes.

We read it as late as we can: after the optimiser's own pre-hooks, and in the innermost `step`.
Whatever users do to a gradient before that, often for privacy, then holds for the control too.

A step is *foreign* if its code is not torch's own.
"""

import threading
import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils.hooks import RemovableHandle

from .._core.errors import ScaffoldError
from .._site import noise
from .._site.monitor import StepMonitor
from .._site.pause import is_paused
from . import optimizers
from .optimizers import held_by, parameters_of
from .snapshot import Snapshot
from .tensors import Taken, flat_zeros


class Listener(Protocol):
    """What the hooks report each step to."""

    def step(self, optimizer: Optimizer, taken: Taken) -> bool:
        """The gradients are ready in `p.grad`. Return whether the step trains the global model."""

    def after_step(self, optimizer: Optimizer, *, is_foreign: bool) -> None:
        """A step that trains the global model is over."""

    def around_uncorrected_step(self, optimizer: Optimizer) -> None:
        """A step inside `uncorrected()` is about to be taken, or is just over."""


@dataclass(slots=True)
class _Call:
    """One call of a `step`, which may be inside another."""

    optimizer: Optimizer
    level: int  # how many calls of the same optimiser it is inside
    thread: int
    is_foreign: bool
    has_closure: bool
    is_innermost: bool = False  # the gradient is read in this call
    snapshot: Snapshot | None = None  # while we do not know whether it will call another step
    gradients_seen: int = 0
    trains_the_model: bool = False

    @property
    def must_not_draw(self) -> bool:
        """A wrapper may run its closure after the inner step, and dropout in there is no noise."""
        return self.is_foreign and (self.is_innermost or not self.has_closure)


class Hooks:
    """The hooks around each `step`, which report it to a listener."""

    def __init__(
        self,
        listener: Listener,
        optimizer: Optimizer | None,
        *,
        refuses_noise: bool,
        strict: bool = True,
    ) -> None:
        """Without an `optimizer`, follow all in this thread. Only `strict` hooks refuse a step."""
        self._listener, self._given = listener, optimizer
        self._strict, self._refuses_noise = strict, refuses_noise
        self._parameters = set(parameters_of(optimizer)) if optimizer else set()
        self._thread, self.saw_another_thread = threading.get_ident(), False
        self._calls: list[_Call] = []
        self._failure: ScaffoldError | None = None
        self._pre_hooks = weakref.WeakKeyDictionary[Optimizer, RemovableHandle]()
        self._monitors: dict[type, StepMonitor] = {}  # one for each kind of foreign step
        self._watching: dict[Optimizer, StepMonitor] = {}  # those of the step under way
        self._watching_calls = ExitStack()

    @contextmanager
    def installed(self) -> Iterator[None]:
        """A block with the hooks in place. It raises their errors even if the loop caught them."""
        _installed.append(self)
        try:
            yield
        finally:
            _installed.remove(self)
            self._watching_calls.close()
            for hook in list(self._pre_hooks.values()):
                hook.remove()
        if self._failure:
            raise self._failure
        if self._calls and self._strict:
            raise ScaffoldError(
                "optimizer.step() raised and the loop went on, so later steps had no correction. "
                "Let the exception end the round: the site then counts as not selected."
            )

    def enter(self, optimizer: Optimizer, *, has_closure: bool) -> None:
        """A `step` begins. If it is the innermost one, arrange to read its gradient."""
        if not self._follows(optimizer):
            return
        if is_paused(self._thread):
            self._listener.around_uncorrected_step(optimizer)
            return
        if self._calls and (outer := self._calls[-1]).snapshot:
            optimizers.learn_hands_on(outer.optimizer, outer.level, True)
            outer.snapshot = None
        level = sum(call.optimizer is optimizer for call in self._calls)
        is_foreign = optimizers.is_foreign(optimizer, level)
        call = _Call(optimizer, level, threading.get_ident(), is_foreign, has_closure)
        if not any(outer.is_innermost for outer in self._calls):
            if (hands_on := optimizers.hands_on(optimizer, level)) is False:
                call.is_innermost = True
                self._put_our_hook_last(optimizer)
            else:
                optimizers.hooked_step(optimizer, level + 1)
                call.snapshot = None if hands_on else Snapshot(optimizer)
        self._calls.append(call)

    def leave(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """A `step` has ended."""
        if is_paused(self._thread) and self._follows(optimizer):
            self._listener.around_uncorrected_step(optimizer)
        elif self._calls and self._calls[-1].optimizer is optimizer:
            call = self._calls.pop()
            if self._watching:
                self._refuse_random_numbers(call)
            if call.is_innermost:
                self._finish(call)
            elif call.snapshot and call.snapshot.weights_have_changed():
                # It was the innermost step after all. Undo it, and take it with the correction.
                call.snapshot.restore()
                optimizers.learn_hands_on(optimizer, call.level, False)
                optimizers.hooked_step(optimizer, call.level)(*args, **kwargs)

    def _follows(self, optimizer: Optimizer) -> bool:
        """Whether to follow a step. It raises if a second optimiser steps the given one's model."""
        given, thread = self._given, threading.get_ident()
        if not given:
            # On a GPU, a step inside `backward` runs in a thread of autograd's.
            is_here = thread == self._thread or threading.current_thread().name.startswith("Dummy")
            self.saw_another_thread |= not is_here
            return is_here
        is_nested = self._calls and self._calls[-1].thread == thread
        if optimizer is given or is_nested or optimizer in held_by(given):
            return True
        shares_parameters = not self._parameters.isdisjoint(parameters_of(optimizer))
        if shares_parameters and given not in held_by(optimizer) and not is_paused(self._thread):
            raise self._fail(
                f"A second optimiser, {type(optimizer).__name__}, stepped the model with no "
                "correction. Use one optimiser, or ScaffoldMod, which corrects them all. Put "
                "steps that should not count inside `with uncorrected():`."
            )
        return shares_parameters and is_paused(self._thread)

    def _put_our_hook_last(self, optimizer: Optimizer) -> None:
        if hook := self._pre_hooks.get(optimizer):
            if next(reversed(optimizer._optimizer_step_pre_hooks), None) == hook.id:
                return
            hook.remove()
        self._pre_hooks[optimizer] = optimizer.register_step_pre_hook(self._pre_hook)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _pre_hook(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        call = self._calls[-1] if self._calls and not is_paused(self._thread) else None
        if not (call and call.is_innermost and call.optimizer is optimizer):
            return None
        if (closure := _closure_in(args, kwargs)) is None:
            return self._read_gradients(call)

        def wrapped(*given: Any, **named: Any) -> Any:  # the gradients exist once it has run
            loss = closure(*given, **named)
            self._read_gradients(call)
            return loss

        def swap(values: Iterable[Any]) -> list[Any]:
            return [wrapped if value is closure else value for value in values]

        return tuple(swap(args)), dict(zip(kwargs, swap(kwargs.values()), strict=True))

    def _read_gradients(self, call: _Call) -> None:
        optimizer = call.optimizer
        call.gradients_seen += 1
        # Our sums outlast the step, which tensors that are made in inference mode cannot.
        with torch.inference_mode(False), torch.no_grad():
            taken = _unscale(optimizer) if hasattr(optimizer, "found_inf") else None
            call.trains_the_model = self._listener.step(optimizer, taken)
        if call.trains_the_model and self._strict:
            optimizers.check_kind(optimizer)
            if reason := _why_not_countable():
                raise self._fail(reason)
        if call.trains_the_model and self._refuses_noise:
            self._watch_for_random_numbers()

    def _finish(self, call: _Call) -> None:
        seen = call.gradients_seen
        if self._strict and (seen == 0 or (seen > 1 and call.trains_the_model)):
            raise self._fail(
                f"{type(call.optimizer).__name__} ran its closure {seen} times in one step. "
                "SCAFFOLD needs one gradient for each step: use SGD or AdamW."
            )
        if call.trains_the_model:
            self._listener.after_step(call.optimizer, is_foreign=call.is_foreign)

    def _watch_for_random_numbers(self) -> None:
        """The gradient has been read, so any noise from here on misses the control."""
        for optimizer in (call.optimizer for call in self._calls if call.must_not_draw):
            if not (monitor := self._monitors.get(type(optimizer))):
                monitor = self._monitors[type(optimizer)] = StepMonitor(optimizer)
                self._watching_calls.enter_context(monitor.watching_calls())
            monitor.reset()
            self._watching[optimizer] = monitor

    def _refuse_random_numbers(self, call: _Call) -> None:
        monitor = self._watching.get(call.optimizer) if call.must_not_draw else None
        saw_random_numbers = monitor and monitor.saw_random_numbers
        if not self._calls or saw_random_numbers:
            self._watching.clear()
            self._watching_calls.close()
        if saw_random_numbers:
            raise self._fail(noise.random_step(type(call.optimizer).__name__))

    def _fail(self, reason: str | ScaffoldError) -> ScaffoldError:
        self._failure = ScaffoldError(str(reason))
        return self._failure


_installed: list[Hooks] = []
steps_begun = 0  # by any optimiser in this process


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _enter(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    global steps_begun
    steps_begun += 1
    for hooks in tuple(_installed):
        hooks.enter(optimizer, has_closure=_closure_in(args, kwargs) is not None)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _leave(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    for hooks in tuple(_installed):
        hooks.leave(optimizer, args, kwargs)


# These two are never removed, since another thread may be looping over torch's global hooks.
register_optimizer_step_pre_hook(_enter)
register_optimizer_step_post_hook(_leave)


def _closure_in(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The closure among a step's arguments, or None. The first argument is the optimiser."""
    functions = (arg for arg in args[1:] if callable(arg) and not isinstance(arg, torch.nn.Module))
    return kwargs.get("closure") or next(functions, None)


def _why_not_countable() -> str | None:
    """Why there are steps like this one that no hook sees, if there are."""
    distributed = torch.distributed
    is_distributed = distributed.is_available() and distributed.is_initialized()
    if is_distributed and (processes := distributed.get_world_size()) > 1:
        return (
            f"The site trains in {processes} processes, as under DistributedDataParallel, and only "
            "this one would be corrected. Use one process, with DataParallel for several devices."
        )
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        return (
            "The optimiser's step is being captured in a CUDA graph, whose replays cannot be "
            "counted. Capture the forward and backward passes alone, and step outside the graph."
        )
    return None


def _unscale(optimizer: Any) -> Taken:
    """Do the unscaling that GradScaler leaves to a fused optimiser. Return 0 for a skipped step."""
    if not isinstance(optimizer.found_inf, torch.Tensor):  # there is no gradient to check
        return None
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
    return (~skipped).float()
