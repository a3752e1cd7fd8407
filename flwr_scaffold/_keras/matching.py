"""Under the mod: finding which Keras variable is which of the model's arrays.

A compiled step cannot look a name up, so each variable is given one ahead of its steps. When the
round is over, its values before the first step and after the last show whether that was right.
"""

import gc
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

from .._core.algorithm import Arrays, NDArray
from .._core.errors import ScaffoldError
from .._site import advice, noise, pause
from .._site.index import Index, Names
from .._site.training import Correction, LocalResult
from .corrector import Corrector, Recorded, Variable, built, current_round, dtype_of, values_of

_LAST_NAME = "_scaffold_name"  # on a variable, for a model that is kept between rounds


class KerasMatcher:
    """Gives every corrected optimiser this round's correction, and reads back what it recorded."""

    def __init__(self, correction: Correction, on_first_step: Callable[[], None]) -> None:
        self._correction, self._on_first_step = correction, on_first_step
        self._thread, self._received = threading.get_ident(), Index(correction.model)
        self._correctors: list[Corrector] = []
        self._given: dict[int, str | None] = {}  # by a variable's id: whose correction it gets
        self.stepped = False
        self.why_no_step: str | None = None

    @contextmanager
    def watching(self) -> Iterator[None]:
        """A block for the handler."""
        if len(built) > 1:  # a model that was thrown away lingers in a cycle, and must not be kept
            gc.collect()
        for corrector in list(built):
            self.built(corrector, may_be_loaded=False)
        token = current_round.set(self)
        pause.listeners.append(self._follow_pause)
        try:
            yield
        finally:
            pause.listeners.remove(self._follow_pause)
            current_round.reset(token)
            for corrector in self._correctors:
                corrector.count_steps(False)
        self._correctors = [corrector for corrector in self._correctors if corrector.totals()[0]]
        self.stepped = bool(self._correctors)

    def built(self, corrector: Corrector, *, may_be_loaded: bool = True) -> None:
        self._give_names(corrector.variables, may_be_loaded)
        corrector.load(self._correction, [self._given[id(v)] or "" for v in corrector.variables])
        corrector.count_steps(not pause.is_paused(self._thread))
        self._correctors.append(corrector)

    def applying(self) -> None:
        if not self.why_no_step and not pause.is_paused(self._thread):
            self._on_first_step()
            self.why_no_step = advice.STATE_NOT_WRITTEN_BACK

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
        result = LocalResult(steps=max(recorded.steps for recorded in trained.values()))
        for corrector in self._correctors:
            result.adaptive |= corrector.is_adaptive
            if optimizer := corrector.foreign_step:
                if corrector.draws_random_numbers and correction.refuses_noise:
                    raise noise.random_step(optimizer)
                correction.mention_foreign_step(optimizer)
        if correction.guard:
            steps, factors = np.sum([corrector.totals() for corrector in self._correctors], 0)
            result.guard_factor = min(float(factors / steps), 1.0)
        for name, recorded in trained.items():
            if correction.enabled:
                result.mean_gradient[name] = np.asarray(recorded.total / recorded.steps)
            result.start[name] = correction.as_loaded(name, dtype_of(recorded.variable))
            result.end[name], result.ranges[name] = returned[name], recorded.range
        return result

    def _follow_pause(self) -> None:
        for corrector in self._correctors:
            corrector.count_steps(not pause.is_paused(self._thread))

    def _give_names(self, variables: list[Variable], may_be_loaded: bool) -> None:
        """Name each by its values, or else as in the last round, or else by shape and order."""
        correction, model = self._correction, self._correction.model
        known = correction.control | correction.global_control
        free = set(known) - {self._given.get(id(variable)) for variable in variables}
        by_shape: dict[tuple[int, ...], Names] = defaultdict(tuple)
        for name in filter(free.__contains__, model):
            by_shape[model[name].shape] += (name,)

        def by_values(variable: Variable) -> Names:
            return self._starting_as(variable, noise.sampled(values_of(variable)))

        def by_last_name(variable: Variable) -> Names:
            name = getattr(variable, _LAST_NAME, "")
            return (name,) if name in by_shape[tuple(variable.shape)] else ()

        def by_order(variable: Variable) -> Names:
            stays_here = getattr(variable, _LAST_NAME, "") is None
            return () if stays_here else by_shape[tuple(variable.shape)]

        for guess in (by_values, by_last_name, by_order)[0 if may_be_loaded else 1 :]:
            for variable in (v for v in variables if id(v) not in self._given):
                if (found := next(filter(free.__contains__, guess(variable)), None)) is not None:
                    self._given[id(variable)] = found
                    free.remove(found)
        self._given = dict.fromkeys(map(id, variables)) | self._given

    def _starting_as(self, variable: Variable, start: NDArray) -> Names:
        """The received arrays whose sampled weights are these."""
        return self._received.sampled_as(start, tuple(variable.shape), dtype_of(variable))

    def _named(self, returned: Arrays) -> dict[str, Recorded]:
        """Each trained variable, under the name that fits both its start and its end."""
        trained: dict[int, Recorded] = {}
        for recorded in (found for corrector in self._correctors for found in corrector.recorded()):
            if (first := trained.setdefault(id(recorded.variable), recorded)) is not recorded:
                first.add(recorded)
        index, named = Index(returned), dict[str, Recorded]()
        ends = {
            key: set(index.equal_to(values_of(recorded.variable), dtype_of(recorded.variable)))
            for key, recorded in trained.items()
        }
        # Those that were returned choose first: one that stays at the site may start like them.
        for key in sorted(trained, key=lambda key: not ends[key]):
            recorded = trained[key]
            variable, given = recorded.variable, self._given[key]
            starts = [k for start in recorded.starts for k in self._starting_as(variable, start)]
            free = [name for name in starts if name not in named]
            candidates = [name for name in free if name in ends[key]] or free
            name = given if given in candidates else next(iter(candidates), None)
            self._check(given, name)
            setattr(variable, _LAST_NAME, name)
            if name is not None:
                named[name] = recorded
            elif ends[key]:
                self._correction.warn(advice.changed_before_a_step(sorted(ends[key])))
        return named

    def _check(self, given: str | None, name: str | None) -> None:
        """The correction that a variable was given must be the one for the name it ends with."""
        if given == name or self._correction.are_alike(given, name):
            return
        if name is not None:
            raise ScaffoldError(
                f"The Keras variable for {name!r} was not given its correction, as it could not be "
                "told from the others in time. Call set_weights before the optimiser is built."
            )
        self._correction.warn(advice.corrected_in_vain(str(given)))
