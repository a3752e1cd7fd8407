"""Under the mod: which Keras variable is which array.

A compiled step cannot ask, so each variable is given a name ahead of its steps. When the round is
over, its values before the first step and after the last show whether that name was right.
"""

import gc
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np

from .._core.algorithm import Arrays, NDArray, as_held, cast_like
from .._core.errors import ScaffoldError
from .._site import noise, notices, pause
from .._site.index import Index
from .._site.training import Correction, LocalResult
from .corrector import Corrector, Recorded, Variable, built, current_round, dtype_of, values_of

_LAST_NAME = "_scaffold_name"  # on a variable, for a model that is kept between rounds


@dataclass
class _Trained:
    """A variable, and what all its optimisers have recorded of it."""

    variable: Variable
    total: NDArray
    steps: int
    starts: list[NDArray] = field(default_factory=list)  # one for each optimiser
    ranges: list[noise.WeightRange] = field(default_factory=list)  # likewise

    def whole_range(self) -> noise.WeightRange:
        *others, whole = self.ranges
        for other in others:
            whole = whole.including(other.lowest).including(other.highest)
        return whole


class KerasMatcher:
    """Gives every corrected optimiser this round's correction, and reads back what it recorded."""

    def __init__(self, correction: Correction, on_first_step: Callable[[], None]) -> None:
        self._correction, self._on_first_step = correction, on_first_step
        self._thread, self._has_applied = threading.get_ident(), False
        self._correctors: list[Corrector] = []
        self._given: dict[int, str | None] = {}  # by a variable's id: whose correction it gets
        self._recorded: list[tuple[Corrector, Recorded]] = []
        self._received = Index(correction.model)

    @property
    def stepped(self) -> bool:
        return bool(self._recorded)

    @property
    def why_no_step(self) -> str | None:
        return notices.STATE_NOT_WRITTEN_BACK if self._has_applied else None

    @contextmanager
    def watching(self) -> Iterator[None]:
        if len(built) > 1:  # a model that was thrown away lingers in a cycle, and must not be kept
            gc.collect()
        for corrector in list(built):
            self._take_on(corrector, may_be_loaded=False)
        token = current_round.set(self)
        pause.listeners.append(self._follow_pause)
        try:
            yield
            found = ((each, each.recorded()) for each in self._correctors)
            self._recorded = [(each, recorded) for each, recorded in found if recorded]
        finally:
            pause.listeners.remove(self._follow_pause)
            current_round.reset(token)
            while self._correctors:
                self._correctors.pop().count_steps(False)

    def built(self, corrector: Corrector) -> None:
        self._take_on(corrector, may_be_loaded=True)

    def applying(self) -> None:
        if not self._has_applied:
            self._on_first_step()
        self._has_applied = True

    def result(self, returned: Arrays) -> LocalResult:
        """What was trained, under the names of the arrays that the handler returned."""
        correction = self._correction
        if correction.trace:
            raise ScaffoldError('A Keras optimiser does not keep its anchors. Drop anchors="full".')
        if not (trained := self._named(returned)):
            raise ScaffoldError(
                "None of the Keras variables that were trained started as an array that was "
                "received. Call set_weights before fit."
            )
        for corrector, _ in self._recorded:
            if name := corrector.foreign_step:
                if corrector.draws_random_numbers and correction.refuses_noise:
                    raise noise.random_step(name)
                correction.remark(notices.foreign_step(name))
        steps = sum(recorded.steps for _, recorded in self._recorded)
        guard_factor = min(
            sum(recorded.guard_factors for _, recorded in self._recorded) / steps, 1.0
        )
        means = {name: np.asarray(each.total / each.steps) for name, each in trained.items()}
        x = correction.model
        return LocalResult(
            steps=max(each.steps for each in trained.values()),
            mean_gradient=means if correction.enabled else {},
            start={
                k: cast_like(as_held(x[k], dtype_of(each.variable)), x[k])
                for k, each in trained.items()
            },
            end={name: returned[name] for name in trained},
            guard_factor=guard_factor if correction.guard else None,
            ranges={k: correction.widened(k, each.whole_range()) for k, each in trained.items()},
            adaptive=any(corrector.is_adaptive for corrector, _ in self._recorded),
        )

    def _take_on(self, corrector: Corrector, *, may_be_loaded: bool) -> None:
        self._give_names(corrector.variables, may_be_loaded)
        names = [self._given[id(each)] or "" for each in corrector.variables]
        corrector.load(self._correction, names)
        corrector.count_steps(not pause.is_paused(self._thread))
        self._correctors.append(corrector)

    def _follow_pause(self) -> None:
        for corrector in self._correctors:
            corrector.count_steps(not pause.is_paused(self._thread))

    def _give_names(self, variables: list[Variable], may_be_loaded: bool) -> None:
        """By the values, or else by the last round's name, or else by shape and order."""
        correction, model = self._correction, self._correction.model
        known = correction.control | correction.global_control
        free = {name: None for name in model if name in known}
        for variable in variables:
            free.pop(self._given.get(id(variable)) or "", None)
        by_shape = defaultdict(list)
        for name in free:
            by_shape[model[name].shape].append(name)

        def by_values(variable: Variable) -> list[str]:
            return (
                self._starting_as(variable, noise.sampled(values_of(variable)))
                if may_be_loaded
                else []
            )

        def by_last_name(variable: Variable) -> list[str]:
            name = getattr(variable, _LAST_NAME, None)
            return [name] if name in free and model[name].shape == tuple(variable.shape) else []

        def by_order(variable: Variable) -> list[str]:
            stays_here = getattr(variable, _LAST_NAME, "") is None
            return [] if stays_here else by_shape[tuple(variable.shape)]

        for guess in by_values, by_last_name, by_order:
            for variable in (each for each in variables if id(each) not in self._given):
                if (found := next((k for k in guess(variable) if k in free), None)) is not None:
                    self._given[id(variable)] = found
                    del free[found]
        self._given |= {id(each): None for each in variables if id(each) not in self._given}

    def _starting_as(self, variable: Variable, start: NDArray) -> list[str]:
        """The received arrays whose `sample` is this one."""
        return self._received.sampled_as(start, tuple(variable.shape), dtype_of(variable))

    def _named(self, returned: Arrays) -> dict[str, _Trained]:
        """Each trained variable under the name that its start and its end bear out."""
        named: dict[str, _Trained] = {}
        by_end, trained = Index(returned), self._trained()
        found = (by_end.equal_to(values_of(k.variable), dtype_of(k.variable)) for k in trained)
        # Those that were returned choose first: one that stays at the site may start like them.
        for each, equals in sorted(zip(trained, found, strict=True), key=lambda pair: not pair[1]):
            variable, given = each.variable, self._given[id(each.variable)]
            ends = equals.names if equals else {}
            starts = [k for start in each.starts for k in self._starting_as(variable, start)]
            free = [name for name in starts if name not in named]
            candidates = [name for name in free if name in ends] or free
            name = given if given in candidates else next(iter(candidates), None)
            self._check(given, name)
            if name is None and ends:
                self._correction.note(notices.changed_before_a_step(sorted(ends)))
            setattr(variable, _LAST_NAME, name)
            if name is not None:
                named[name] = each
        return named

    def _trained(self) -> list[_Trained]:
        found: dict[int, _Trained] = {}
        for corrector, recorded in self._recorded:
            parts = zip(
                corrector.variables, recorded.sums, recorded.starts, recorded.ranges, strict=True
            )
            for variable, total, start, weight_range in parts:
                each = found.setdefault(id(variable), _Trained(variable, np.zeros_like(total), 0))
                each.total += total
                each.steps += recorded.steps
                each.starts.append(start)
                each.ranges.append(weight_range)
        return list(found.values())

    def _check(self, given: str | None, name: str | None) -> None:
        """The correction that a variable got must be the one for the name that it ends with."""
        if given == name or self._correction.are_alike(given, name):
            return
        if name is None:
            self._correction.note(notices.corrected_in_vain(str(given)))
            return
        raise ScaffoldError(
            f"The Keras variable for {name!r} was not given its correction, as it could not be "
            "told from the others in time. Call set_weights before the optimiser is built."
        )
