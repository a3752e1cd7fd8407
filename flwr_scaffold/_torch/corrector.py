"""What happens at each local step: record the gradient, then correct it.

A step makes the same few torch calls however many tensors there are, and reads none on the host.
"""

from collections import defaultdict
from collections.abc import Callable

import torch
from torch.optim import Optimizer

from .._core.algorithm import squared_norm
from .._core.errors import ScaffoldError
from .._site.state import AnchorSummary
from .._site.training import Correction, LocalResult
from .group import Count, Group, Tracked
from .hooks import parameters_of, plain_sgd_rates
from .tensors import to_array, to_arrays, to_tensor, wide

_MARK = "_scaffold_corrected"


class Corrector:
    """Turns each gradient γ into γ + t·(c − c_i). Without the guard, t is 1."""

    def __init__(
        self, correction: Correction, name_of: Callable[[torch.Tensor], str | None]
    ) -> None:
        """`name_of` is asked once for each parameter, and gives None for the site's own."""
        self._correction, self._name_of = correction, name_of
        self._known: dict[torch.Tensor, Tracked | None] = {}
        self._groups: dict[tuple[int, ...], list[Group]] = {}  # by the parameters of a step
        self._gates: Count = 0.0
        self._guarded_steps: Count = 0.0

    @property
    def tracked(self) -> list[Tracked]:
        return [each for each in self._known.values() if each]

    def step(self, optimizer: Optimizer, taken: torch.Tensor | None) -> bool:
        """Return whether the optimiser trains any of the global model."""
        own = parameters_of(optimizer)
        parameters = [each for each in own if not _corrected_by_another(each.grad, optimizer)]
        if all(parameter.grad is None for parameter in parameters):
            return len(parameters) < len(own)
        if (groups := self._groups.get(key := tuple(map(id, parameters)))) is None:
            groups = self._groups[key] = self._make_groups(optimizer, parameters)
        if not groups:
            return False
        count = 1.0 if taken is None else taken
        if not self._correction.enabled:
            for group in groups:
                group.count += count
            return True
        gradients = [group.gradients() for group in groups]
        self._record(groups, gradients, taken)
        gate = self._gate(groups, count)
        for group, each in zip(groups, gradients, strict=True):
            group.correct(each, gate)
            for gradient in each:
                vars(gradient)[_MARK] = id(optimizer), gradient._version
        return True

    def result(self, names: dict[Tracked, str]) -> LocalResult:
        """All but the model, for the parameters in `names` and under those names."""
        steps: dict[str, float] = defaultdict(float)
        parts: dict[str, list[tuple[Group, int]]] = defaultdict(list)
        for group in (group for groups in self._groups.values() for group in groups):
            for index, tracked in enumerate(group.tracked):
                if tracked in names and (count := float(group.count)):
                    steps[names[tracked]] += count
                    parts[names[tracked]].append((group, index))
        if not steps:
            raise never_stepped()
        training = LocalResult(steps=round(max(steps.values())), mean_gradient={}, start={}, end={})
        if not self._correction.enabled:
            return training

        def mean(name: str, of: Callable[[Group], list[torch.Tensor]]) -> torch.Tensor:
            first, *others = (of(group)[index] for group, index in parts[name])
            return sum(others, first).div_(steps[name])

        stepped = {tracked: name for tracked, name in names.items() if name in steps}
        training.mean_gradient = {name: to_array(mean(name, lambda g: g.sums)) for name in steps}
        training.step_sums = {
            name: steps[name] * tracked.rate for tracked, name in stepped.items() if tracked.rate
        }
        if guarded := float(self._guarded_steps):
            training.gate = min(float(self._gates) / guarded, 1.0)
        if starts := {name: each.start for each, name in stepped.items() if each.start is not None}:
            offset = {name: to_array(mean(name, lambda g: g.offsets)) for name in starts}
            squares = sum(float(mean(name, lambda g: g.squares)) for name in starts)
            spread = max(squares - squared_norm(offset.values()), 0.0)
            training.anchors = AnchorSummary(to_arrays(starts, starts.values()), offset, spread)
        return training

    def release(self) -> None:
        """Let go of the model and the sums, which the hooks' reference cycles would keep."""
        self._known, self._groups = {}, {}

    def _make_groups(self, optimizer: Optimizer, parameters: list[torch.Tensor]) -> list[Group]:
        """Made at the first step, since a trainer may move the model before it starts."""
        rates, alike = plain_sgd_rates(optimizer), defaultdict(list)
        for parameter in parameters:
            if parameter not in self._known:
                self._known[parameter] = self._track(parameter, rates.get(parameter))
            if tracked := self._known[parameter]:
                alike[parameter.device, wide(parameter)].append(tracked)
        return [Group(tracked, self._correction) for tracked in alike.values()]

    def _track(self, parameter: torch.Tensor, rate: float | None) -> Tracked | None:
        if (name := self._name_of(parameter)) is None:
            return None
        start = None
        if self._correction.keeps_anchors:
            x = self._correction.model.get(name)
            start = parameter.detach() if x is None else to_tensor(x).to(parameter)
            start = start.to(wide(parameter), copy=x is None)
        return Tracked(parameter, name, start, rate)

    def _record(
        self, groups: list[Group], gradients: list[list[torch.Tensor]], taken: torch.Tensor | None
    ) -> None:
        for group, each in zip(groups, gradients, strict=True):
            group.record(each, taken)
        if self._correction.trace and (taken is None or taken):
            tracked = [each for group in groups for each in group.tracked]
            names = [each.name for each in tracked]
            anchor = to_arrays(names, (each.parameter for each in tracked))
            draw = to_arrays(names, (each for group in gradients for each in group))
            self._correction.trace.append(anchor, draw)

    def _gate(self, groups: list[Group], count: Count) -> torch.Tensor | None:
        """t = clip(⟨γ, c_i⟩ / ‖c_i‖², 0, 1): a control that γ does not bear out stops pushing."""
        if not self._correction.guard:
            return None
        gate = None
        if size := sum(group.squared_control for group in groups):
            first, *others = (group.product() for group in groups)
            gate = sum((each.to(first.device) for each in others), first).div_(size).clamp_(0, 1)
        share = 1.0 if gate is None else gate
        self._gates += share * count if isinstance(count, torch.Tensor) else share
        self._guarded_steps += count
        return gate


def _corrected_by_another(gradient: torch.Tensor | None, optimizer: Optimizer) -> bool:
    """Optimisers that share a parameter may step on one backward pass."""
    if gradient is None or not (mark := vars(gradient).get(_MARK)):
        return False
    corrected_by, version = mark
    return bool(corrected_by != id(optimizer) and version == gradient._version)


def never_stepped() -> ScaffoldError:
    return ScaffoldError(
        "The optimiser never stepped with a gradient. Check that the site has data, and that a "
        "GradScaler does not skip every step."
    )
