"""Under the mod: which parameter is which array, told by value.

Before its first step a parameter equals the array that was received, and after the handler the
array that is returned. So key names, wrappers and order do not matter.
"""

from collections import defaultdict, deque
from collections.abc import Callable
from functools import cache

import numpy as np
import torch

from .._core.algorithm import Arrays, NDArray, as_held, cast_like
from .._core.errors import ScaffoldError
from .._site import notices
from .._site.index import Equals, Index
from .._site.training import Correction, LocalResult
from .corrector import Corrector
from .group import Tracked
from .hooks import Hooks
from .tensors import dtype_of, refuse_unusable, to_array


class Matcher:
    """Corrects every optimiser's steps on the parameters that it finds in the received model."""

    def __init__(self, correction: Correction, on_first_step: Callable[[], None]) -> None:
        self._correction, self._on_first_step = correction, on_first_step
        self._received = Index(correction.model)
        self._corrector = Corrector(correction, self._name_at_start, self._look_up)
        self.hooks = Hooks(
            self._corrector, None, refuses_noise=correction.refuses_noise, strict=correction.enabled
        )
        self._at_start: dict[torch.Tensor, Equals | None] = {}
        self._stepped: list[torch.Tensor] = []
        self._rank = {name: rank for rank, name in enumerate(correction.control)}
        self._unused: dict[Equals, deque[str]] = {}

    @property
    def stepped(self) -> bool:
        return bool(self._corrector.tracked)

    @property
    def why_no_step(self) -> str | None:
        if self._stepped and not self.stepped:
            return notices.NOT_THE_RECEIVED_WEIGHTS
        return notices.ANOTHER_THREAD if self.hooks.saw_another_thread else None

    def result(self, returned: Arrays) -> LocalResult:
        """What was trained, under the names of the arrays that the handler returned."""
        model, index = self._correction.model, Index(returned)
        names, ties = self._names_at_end(returned, index)
        for tracked in self._corrector.tracked:
            self._check(tracked, names.get(tracked))
        self._note_strangers(index)
        if trace := self._correction.trace:
            trace.aliases = {each.name: name for each, name in names.items() if each.name != name}
        training = self._corrector.result(names)
        trained = {
            name: dtype_of(each.parameter)
            for each, name in names.items()
            if name in training.mean_gradient or not self._correction.enabled
        }
        self._corrector.release()
        self._at_start.clear()
        self._stepped.clear()
        # Rounding x to fewer bits is no move.
        training.start = {
            name: cast_like(as_held(model[name], dtype), model[name])
            for name, dtype in trained.items()
        }
        training.end = {name: returned[name] for name in trained}
        training.ties = {name: first for name, first in ties.items() if first in trained}
        return training

    def _look_up(self, parameter: torch.Tensor) -> Equals | None:
        if parameter not in self._at_start:
            refuse_unusable(parameter)
            self._at_start[parameter] = self._received.close_to(*_values(parameter))
        return self._at_start[parameter]

    def _name_at_start(self, parameter: torch.Tensor) -> str | None:
        """The name whose correction the parameter gets."""
        if not self._stepped:
            self._on_first_step()
        self._stepped.append(parameter)
        if not (equals := self._look_up(parameter)):
            return None
        if equals not in self._unused:
            # Equal ones go by the order of the last round. `_check` holds that against the end.
            known = sorted(equals.names.keys() & self._rank.keys(), key=self._rank.__getitem__)
            self._unused[equals] = deque(known if len(equals.names) > 1 else equals.names)
        unused = self._unused[equals]
        return unused.popleft() if unused else f"?{len(self._stepped)}"

    def _names_at_end(
        self, returned: Arrays, index: Index
    ) -> tuple[dict[Tracked, str], dict[str, str]]:
        """The names of the controls, and the arrays that are tied to those."""
        model, in_both = self._correction.model, cache(_in_both)
        certain: dict[Equals, list[Tracked]] = defaultdict(list)
        by_start_alone: dict[Equals, list[Tracked]] = defaultdict(list)
        for tracked in self._corrector.tracked:
            start, end = (
                self._at_start[tracked.parameter],
                index.equal_to(*_values(tracked.parameter)),
            )
            if start and end:
                certain[in_both(start, end)].append(tracked)
            elif start:  # the handler returns an average of its weights, for instance
                by_start_alone[start].append(tracked)

        names: dict[Tracked, str] = {}
        ties: dict[str, str] = {}
        taken: set[str] = set()
        for candidates, claimants in [*certain.items(), *by_start_alone.items()]:
            if not (free := [name for name in candidates.names if name not in taken]):
                continue
            found, tied = _share_out(claimants, free, model, returned)
            names |= found
            ties |= tied
            taken.update(found.values(), tied)
        if not names and not certain:
            raise ScaffoldError(
                "None of the parameters that were trained can be found in the arrays that the "
                "handler returned. Return the trained model's weights."
            )
        return {each: names[each] for each in self._corrector.tracked if each in names}, ties

    def _note_strangers(self, returned: Index) -> None:
        strangers = (each for each in self._stepped if not self._at_start[each])
        found = (returned.equal_to(*_values(each)) for each in strangers)
        if names := sorted({name for each in set(found) if each for name in each.names}):
            self._correction.note(notices.changed_before_a_step(names))

    def _check(self, tracked: Tracked, name: str | None) -> None:
        """The correction that a parameter got must be the one for the name that it ends with."""
        if tracked.name == name or self._correction.are_alike(tracked.name, name):
            return
        if tracked.name in self._correction.control and name:
            raise ScaffoldError(
                f"{name!r} was given the correction of {tracked.name!r}, which had the same "
                "values. Give the optimisers their parameters in the same order in each round."
            )
        if name:
            self._correction.note(
                f"{name!r} had the same values as another parameter, so it was not corrected."
            )
        else:
            self._correction.note(notices.corrected_in_vain(tracked.name))


def _in_both(start: Equals, end: Equals) -> Equals:
    """The names that a parameter can have, by its values at the start and at the end."""
    few, many = sorted([start.names, end.names], key=len)
    if not (names := {name: None for name in few if name in many}):
        raise ScaffoldError(
            f"The handler loads {start.first!r} into a parameter that it returns as "
            f"{end.first!r}. Return the arrays under the names, or in the order, received."
        )
    return Equals(names)


def _share_out(
    claimants: list[Tracked], names: list[str], model: Arrays, returned: Arrays
) -> tuple[dict[Tracked, str], dict[str, str]]:
    """Give parameters that started equal their names. Return those, and any that are ties."""
    first, *others = names
    if not all(np.array_equal(returned[name], returned[first]) for name in others):
        return _by_end(claimants, names, returned) if len(claimants) == len(names) else {}, {}
    if len(claimants) == 1 and not (others and np.array_equal(returned[first], model[first])):
        return {claimants[0]: first}, dict.fromkeys(others, first)
    # They ended as equal as they started, and a guess could swap their controls.
    if {each.name for each in claimants} <= set(names):
        return {each: each.name for each in claimants}, {}
    alike = all(torch.equal(each.draws.cpu(), claimants[0].draws.cpu()) for each in claimants)
    if alike and len(claimants) == len(names):
        return dict(zip(claimants, names, strict=True)), {}
    return {}, {}


def _by_end(claimants: list[Tracked], names: list[str], returned: Arrays) -> dict[Tracked, str]:
    """Name each parameter after the array that is nearest. One without a name is only averaged."""
    arrays = np.stack([returned[name].ravel() for name in names], dtype=float)
    centre = arrays.mean(0)
    arrays -= centre
    sizes = np.square(arrays).sum(1)
    found = {
        each: names[np.argmin(sizes - 2 * (arrays @ (to_array(each.parameter).ravel() - centre)))]
        for each in claimants
    }
    return found if len(set(found.values())) == len(found) else {}


def _values(parameter: torch.Tensor) -> tuple[NDArray, str]:
    return to_array(parameter), dtype_of(parameter)
