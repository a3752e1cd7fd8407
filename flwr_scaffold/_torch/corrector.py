"""What happens at each local step: record the gradient, then correct it.

A step makes the same few torch calls however many tensors there are, and reads none on the host.
"""

import secrets
from collections import defaultdict
from collections.abc import Callable

import torch
from torch.optim import Optimizer

from .._core.algorithm import squared_norm
from .._core.errors import ScaffoldError
from .._site import notices
from .._site.noise import WeightRange
from .._site.state import AnchorSummary
from .._site.training import Correction, LocalResult
from .group import Group, Pool, Tracked
from .optimizers import is_adaptive, parameters_of, plain_sgd_rates
from .probe import Probe, worth_probing
from .tensors import Count, beside, clipped, to_array, to_arrays, total

_MARK = "_scaffold_corrected"


class Corrector:
    """Turns each gradient γ into γ + t·(c − c_i). Without the guard, t is 1."""

    def __init__(
        self,
        correction: Correction,
        name_of: Callable[[torch.Tensor], str | None],
        look_up: Callable[[torch.Tensor], object] = id,
    ) -> None:
        """`name_of` is asked once for each parameter, and gives None for the site's own.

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
        return [each for each in self._known.values() if each]

    def step(self, optimizer: Optimizer, taken: torch.Tensor | None) -> bool:
        """Return whether the optimiser trains any of the global model."""
        own = parameters_of(optimizer)
        parameters = [each for each in own if not self._is_corrected(each, optimizer)]
        is_ours = self._correct(optimizer, parameters, taken) or len(parameters) < len(own)
        self._probing = self._probes_of(own) if is_ours else []
        for probe in self._probing:
            probe.look()
        return is_ours

    def _correct(
        self, optimizer: Optimizer, parameters: list[torch.Tensor], taken: torch.Tensor | None
    ) -> bool:
        if all(parameter.grad is None for parameter in parameters):
            return False
        if (groups := self._groups.get(key := tuple(map(id, parameters)))) is None:
            groups = self._groups[key] = self._make_groups(optimizer, parameters)
            self._adaptive |= bool(groups) and is_adaptive(optimizer)
        if not groups:
            return False
        count = 1.0 if taken is None else taken
        for group in groups:
            group.count = total([group.count, count])
        if not self._correction.enabled:
            return True
        gradients = [group.gradients() for group in groups]
        self._record(groups, gradients, taken)
        guard_factor = self._guard_factor(groups, count)
        for group, each in zip(groups, gradients, strict=True):
            group.correct(each, guard_factor)
            for tracked, gradient in zip(group.tracked, each, strict=True):
                # Numbers only, as torch.save stores a tensor's attributes with it.
                mark = self._stamp(gradient), id(optimizer), id(tracked.parameter)
                vars(gradient)[_MARK] = mark
        return True

    def after_step(self, optimizer: Optimizer, *, is_foreign: bool) -> None:
        for probe in self._probing:
            probe.look()
        self._in_backward |= torch._C._current_graph_task_id() != -1
        if is_foreign:
            self._correction.remark(notices.foreign_step(type(optimizer).__name__))

    def around_uncorrected_step(self, optimizer: Optimizer) -> None:
        for parameter in (parameters := parameters_of(optimizer)):
            self._look_up(parameter)
        for probe in self._probes_of(parameters):
            probe.look(corrected=False)

    def result(self, names: dict[Tracked, str]) -> LocalResult:
        """All but the model, for the parameters in `names` and under those names."""
        counts: dict[Tracked, float] = defaultdict(float)
        for group in (group for groups in self._groups.values() for group in groups):
            count = float(group.count)
            for each in group.tracked:
                counts[each] += count
        stepped = {name: each for each, name in names.items() if counts[each]}
        if not any(counts.values()):
            return LocalResult(steps=0)
        steps = round(max(map(counts.__getitem__, stepped.values() or counts)))
        result = LocalResult(steps=steps, adaptive=self._adaptive)
        if not self._correction.enabled:
            return result
        for name, each in stepped.items():
            result.mean_gradient[name] = to_array(each.draws.div_(counts[each]))
            if each.rate:
                result.step_sums[name] = counts[each] * each.rate
        if guarded := float(self._guarded_steps):
            result.guard_factor = min(float(self._guard_factors) / guarded, 1.0)
        result.anchors = _summary(stepped, counts)
        result.ranges = self._inspect(stepped)
        if self._in_backward and len({counts[each] for each in stepped.values()}) > 1:
            self._correction.note(notices.UNEVEN_BACKWARD)
        return result

    def release(self) -> None:
        """Let go of the model and the sums, which reference cycles would keep."""
        for each in self.tracked:
            each.pool.tracked.clear()
        self._known, self._groups, self._probes, self._probing = {}, {}, {}, []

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

    def _inspect(self, stepped: dict[str, Tracked]) -> dict[str, WeightRange]:
        """Return the probed weights' ranges, and warn of steps that were undone."""
        ranges, correction = {}, self._correction
        for name, tracked in stepped.items():
            if probe := self._probes.get(id(tracked.parameter)):
                found, undone = probe.inspect(name, refuses_noise=correction.refuses_noise)
                ranges[name] = correction.widened(name, found)
                if undone:
                    correction.note(notices.UNDONE)
        return ranges

    def _make_groups(self, optimizer: Optimizer, parameters: list[torch.Tensor]) -> list[Group]:
        """Lay out a new set of parameters. A trainer may move the model until its first step."""
        new: dict[object, dict[torch.Tensor, str]] = defaultdict(dict)
        for parameter in parameters:
            if parameter not in self._known:
                self._known[parameter] = None
                if (name := self._name_of(parameter)) is not None:
                    new[parameter.device, parameter.dtype][parameter] = name
        for names in new.values():
            pool = Pool(names, plain_sgd_rates(optimizer), self._correction)
            self._known |= {each.parameter: each for each in pool.tracked}
            if self._correction.enabled:
                self._probes |= {id(weight): Probe(weight) for weight in worth_probing(list(names))}
        alike = defaultdict(list)
        for parameter in parameters:
            if tracked := self._known[parameter]:
                alike[parameter.device, parameter.dtype].append(tracked)
        return [Group(tracked, self._correction) for tracked in alike.values()]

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

    def _guard_factor(self, groups: list[Group], count: Count) -> Count:
        """t = clip(⟨γ, c_i⟩ / ‖c_i‖², 0, 1): a control that γ does not bear out stops pushing."""
        if not self._correction.guard:
            return 1.0
        guard_factor: Count = 1.0
        if size := sum(group.squared_control for group in groups):
            guard_factor = clipped(
                total(pool.product() for each in groups for pool in each.pools) / size
            )
        self._guard_factors = total(
            [self._guard_factors, guard_factor * beside(count, guard_factor)]
        )
        self._guarded_steps = total([self._guarded_steps, count])
        return guard_factor


def _summary(stepped: dict[str, Tracked], counts: dict[Tracked, float]) -> AnchorSummary:
    start, offset, squares = {}, {}, 0.0
    for name, each in stepped.items():
        if each.start is None or each.offsets is None or each.squares is None:
            return AnchorSummary()
        start[name], offset[name] = to_array(each.start), to_array(each.offsets.div_(counts[each]))
        squares += float(each.squares) / counts[each]
    return AnchorSummary(start, offset, max(squares - squared_norm(offset.values()), 0.0))
