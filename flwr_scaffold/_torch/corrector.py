"""What happens at each local step: record the gradient, then correct it.

A step makes the same few torch calls however many tensors there are, and reads none on the host.
"""

import secrets
from collections import defaultdict
from collections.abc import Callable
from itertools import chain

import torch
from torch.optim import Optimizer

from .._core.algorithm import squared_norm
from .._core.errors import ScaffoldError
from .._site import advice
from .._site.state import AnchorSummary
from .._site.training import Correction, LocalResult
from .group import Group, Pool, Tracked
from .optimizers import is_adaptive, parameters_of
from .probe import Probe, probes_for
from .tensors import Count, Taken, beside, clipped, to_array, total

_MARK = "_scaffold_corrected"  # an attribute of a gradient that has its correction


class Corrector:
    """Turns each gradient γ into γ + guard_factor·(c − c_i). Without the guard, the factor is 1."""

    def __init__(
        self,
        correction: Correction,
        name_of: Callable[[torch.Tensor], str | None],
        look_up: Callable[[torch.Tensor], object] = id,
    ) -> None:
        """`name_of` is asked once for each parameter, and gives None for one that stays here.

        `look_up` is shown each parameter before an uncorrected step changes it.
        """
        self._correction, self._name_of, self._look_up = correction, name_of, look_up
        self._known: dict[torch.Tensor, Tracked | None] = {}
        self._groups: dict[tuple[int, ...], list[Group]] = {}  # by the parameters of a step
        self._guard_factors: Count = 0.0
        self._guarded_steps: Count = 0.0
        self._probes: dict[int, Probe] = {}  # by the parameter's id
        self._probing: list[Probe] = []  # those of the step under way
        self._in_backward = self._adaptive = False
        self._token = secrets.randbits(62)  # tells this round's marks from older ones

    @property
    def tracked(self) -> list[Tracked]:
        return list(filter(None, self._known.values()))

    def step(self, optimizer: Optimizer, taken: Taken) -> bool:
        """Record and correct the gradients. Return whether the step trains the global model."""
        parameters = parameters_of(optimizer)
        uncorrected = [p for p in parameters if not self._is_corrected(p, optimizer)]
        has_gradients = any(parameter.grad is not None for parameter in uncorrected)
        if groups := self._groups_of(optimizer, uncorrected) if has_gradients else []:
            self._correct(optimizer, groups, taken)
        elif len(uncorrected) == len(parameters):
            return False
        self._probing = self._probes_of(parameters)
        for probe in self._probing:
            probe.look()
        return True

    def after_step(self, optimizer: Optimizer, *, is_foreign: bool) -> None:
        for probe in self._probing:
            probe.look()
        self._in_backward |= torch._C._current_graph_task_id() != -1
        if is_foreign:
            self._correction.mention_foreign_step(type(optimizer).__name__)

    def around_uncorrected_step(self, optimizer: Optimizer) -> None:
        for parameter in (parameters := parameters_of(optimizer)):
            self._look_up(parameter)
        for probe in self._probes_of(parameters):
            probe.look(corrected=False)

    def result(self, names: dict[Tracked, str]) -> LocalResult:
        """What the steps recorded for these parameters, under these names. Ask only once."""
        counts: dict[Tracked, float] = defaultdict(float)
        for group in chain.from_iterable(self._groups.values()):
            count = float(group.count)
            for tracked in group.tracked:
                counts[tracked] += count
        stepped = {name: tracked for tracked, name in names.items() if counts[tracked]}
        steps = round(max((counts[tracked] for tracked in stepped.values() or counts), default=0))
        result = LocalResult(steps=steps, adaptive=self._adaptive)
        if self._correction.enabled:
            self._fill(result, stepped, counts)
        # Reference cycles would keep the model and the sums in memory.
        for tracked in self.tracked:
            tracked.pool.tracked.clear()
        self._known, self._groups, self._probes, self._probing = {}, {}, {}, []
        return result

    def _fill(
        self, result: LocalResult, stepped: dict[str, Tracked], counts: dict[Tracked, float]
    ) -> None:
        correction = self._correction
        for name, tracked in stepped.items():
            result.mean_gradient[name] = to_array(tracked.draws.div_(counts[tracked]))
            if tracked.rate:
                result.step_sums[name] = counts[tracked] * tracked.rate
            if probe := self._probes.get(id(tracked.parameter)):
                found, was_undone = probe.inspect(name, refuses_noise=correction.refuses_noise)
                result.ranges[name] = found
                if was_undone:
                    correction.warn(advice.UNDONE)
        if guarded := float(self._guarded_steps):
            result.guard_factor = min(float(self._guard_factors) / guarded, 1.0)
        result.anchors = _summary(stepped, counts)
        if self._in_backward and len({counts[tracked] for tracked in stepped.values()}) > 1:
            correction.warn(advice.UNEVEN_BACKWARD)

    def _correct(self, optimizer: Optimizer, groups: list[Group], taken: Taken) -> None:
        count = 1.0 if taken is None else taken
        for group in groups:
            group.count = total([group.count, count])
        if not self._correction.enabled:
            return
        gradients = {group: group.gradients() for group in groups}
        for group in groups:
            group.record(gradients[group], taken)
        pairs = [pair for g in groups for pair in zip(g.tracked, gradients[g], strict=True)]
        if self._correction.trace and count:
            anchor = {tracked.name: to_array(tracked.parameter) for tracked, _ in pairs}
            draw = {tracked.name: to_array(gradient) for tracked, gradient in pairs}
            self._correction.trace.append(anchor, draw)
        guard_factor = self._guard_factor(groups, count) if self._correction.guard else 1.0
        for group in groups:
            group.correct(gradients[group], guard_factor)
        for tracked, gradient in pairs:  # numbers only, since torch.save stores attributes too
            vars(gradient)[_MARK] = self._stamp(gradient), id(optimizer), id(tracked.parameter)

    def _guard_factor(self, groups: list[Group], count: Count) -> Count:
        """clip(⟨γ, c_i⟩ / ‖c_i‖², 0, 1), so a control that disagrees with γ stops pushing."""
        factor: Count = 1.0
        if size := sum(group.squared_control for group in groups):
            factor = clipped(total(pool.product() for g in groups for pool in g.pools) / size)
        self._guard_factors = total([self._guard_factors, factor * beside(count, factor)])
        self._guarded_steps = total([self._guarded_steps, count])
        return factor

    def _groups_of(self, optimizer: Optimizer, parameters: list[torch.Tensor]) -> list[Group]:
        """The groups of a step, made at its first: until then, a trainer may move the model."""
        if (key := tuple(map(id, parameters))) in self._groups:
            return self._groups[key]
        new: dict[object, dict[torch.Tensor, str]] = defaultdict(dict)
        for parameter in parameters:
            if parameter not in self._known:
                self._known[parameter] = None
                if (name := self._name_of(parameter)) is not None:
                    new[parameter.device, parameter.dtype][parameter] = name
        for names in new.values():
            pool = Pool(names, optimizer, self._correction)
            self._known |= {tracked.parameter: tracked for tracked in pool.tracked}
            self._probes |= probes_for(list(names)) if self._correction.enabled else {}
        alike = defaultdict(list)
        for tracked in filter(None, map(self._known.get, parameters)):
            alike[tracked.parameter.device, tracked.parameter.dtype].append(tracked)
        self._adaptive |= bool(alike) and is_adaptive(optimizer)
        self._groups[key] = [Group(members, self._correction) for members in alike.values()]
        return self._groups[key]

    def _probes_of(self, parameters: list[torch.Tensor]) -> list[Probe]:
        return list(filter(None, map(self._probes.get, map(id, parameters))))

    def _is_corrected(self, parameter: torch.Tensor, optimizer: Optimizer) -> bool:
        """Whether the gradient has its correction from another optimiser of this parameter."""
        if (gradient := parameter.grad) is None or not (mark := vars(gradient).get(_MARK)):
            return False
        stamp, corrected_by, corrected_for = mark
        if stamp != self._stamp(gradient):
            return False
        if corrected_for != id(parameter):
            raise ScaffoldError(
                "Parameters of two optimisers share one gradient tensor, which can hold only one "
                "correction. Give each parameter its own: p.grad = gradient.clone()."
            )
        return bool(corrected_by != id(optimizer))

    def _stamp(self, gradient: torch.Tensor) -> tuple[int, int, int]:
        return self._token, id(gradient), gradient._version


def _summary(stepped: dict[str, Tracked], counts: dict[Tracked, float]) -> AnchorSummary:
    start, offset, squares = {}, {}, 0.0
    for name, tracked in stepped.items():
        if not (sums := tracked.anchors):
            return AnchorSummary()
        start[name] = to_array(sums.start)
        offset[name] = to_array(sums.offsets.div_(counts[tracked]))
        squares += float(sums.squares) / counts[tracked]
    return AnchorSummary(start, offset, max(squares - squared_norm(offset.values()), 0.0))
