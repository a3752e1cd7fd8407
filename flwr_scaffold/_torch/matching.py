"""Under the mod: finding which torch parameter is which of the model's arrays.

Before its first step a parameter equals an array that was received, and after the handler one
that is returned. So key names, wrappers and order do not matter.
"""

from collections import defaultdict, deque
from collections.abc import Callable

import numpy as np
import torch

from .._core.algorithm import Arrays, NDArray
from .._core.errors import ScaffoldError
from .._site import advice
from .._site.index import Index, Names
from .._site.training import Correction, LocalResult
from .corrector import Corrector
from .group import Tracked
from .hooks import Hooks
from .tensors import dtype_of, refuse_unusable, to_array

Named = dict[Tracked, str]
Ties = dict[str, str]  # a tied name → the name that its values travel under


class Matcher:
    """Corrects every optimiser's steps on the parameters that it finds in the received model."""

    def __init__(self, correction: Correction, on_first_step: Callable[[], None]) -> None:
        self._correction, self._on_first_step = correction, on_first_step
        self._received = Index(correction.model)
        self._corrector = Corrector(correction, self._name_at_start, self._look_up)
        self.hooks = Hooks(
            self._corrector, None, refuses_noise=correction.refuses_noise, strict=correction.enabled
        )
        self._at_start: dict[torch.Tensor, Names] = {}
        self._stepped: list[torch.Tensor] = []
        self._rank = {name: rank for rank, name in enumerate(correction.control)}
        self._unused: dict[Names, deque[str]] = {}

    @property
    def stepped(self) -> bool:
        return bool(self._corrector.tracked)

    @property
    def why_no_step(self) -> str | None:
        if self._stepped and not self.stepped:
            return advice.NOT_THE_RECEIVED_WEIGHTS
        return advice.ANOTHER_THREAD if self.hooks.saw_another_thread else None

    def result(self, returned: Arrays) -> LocalResult:
        """What was trained, under the names of the arrays that the handler returned."""
        correction, index = self._correction, Index(returned)
        names, ties = self._names_at_end(returned, index)
        for tracked in self._corrector.tracked:
            self._check(tracked.name, names.get(tracked))
        unmatched = (parameter for parameter in self._stepped if not self._at_start[parameter])
        if found := {name for p in unmatched for name in index.equal_to(*_values(p))}:
            correction.warn(advice.changed_before_a_step(sorted(found)))
        if correction.trace:
            correction.trace.aliases = {k.name: name for k, name in names.items() if k.name != name}
        training = self._corrector.result(names)
        for tracked, name in names.items():
            if name in training.mean_gradient or not correction.enabled:
                training.start[name] = correction.as_loaded(name, dtype_of(tracked.parameter))
                training.end[name] = returned[name]
        training.ties = {name: first for name, first in ties.items() if first in training.end}
        self._at_start, self._stepped = {}, []  # let go of the model
        return training

    def _look_up(self, parameter: torch.Tensor) -> Names:
        if parameter not in self._at_start:
            refuse_unusable(parameter)
            self._at_start[parameter] = self._received.close_to(*_values(parameter))
        return self._at_start[parameter]

    def _name_at_start(self, parameter: torch.Tensor) -> str | None:
        """The name of the array whose correction the parameter gets."""
        if not self._stepped:
            self._on_first_step()
        self._stepped.append(parameter)
        if not (names := self._look_up(parameter)):
            return None
        if names not in self._unused:
            # Equal arrays go in the order of the last round. `_check` confirms that at the end.
            known = sorted(self._rank.keys() & names, key=self._rank.__getitem__)
            self._unused[names] = deque(known if len(names) > 1 else names)
        unused = self._unused[names]
        return unused.popleft() if unused else f"?{len(self._stepped)}"

    def _names_at_end(self, returned: Arrays, index: Index) -> tuple[Named, Ties]:
        """Each parameter's name, now that its end is known too, and the arrays that are tied."""
        certain: dict[Names, list[Tracked]] = defaultdict(list)
        by_start_alone: dict[Names, list[Tracked]] = defaultdict(list)
        for tracked in self._corrector.tracked:
            start = self._at_start[tracked.parameter]
            if end := index.equal_to(*_values(tracked.parameter)):
                certain[_in_both(start, end)].append(tracked)
            else:  # the handler returns an average of its weights, for instance
                by_start_alone[start].append(tracked)

        names: Named = {}
        ties: Ties = {}
        taken: set[str] = set()
        for candidates, claimants in [*certain.items(), *by_start_alone.items()]:
            if free := [name for name in candidates if name not in taken]:
                found, tied = _share_out(claimants, free, self._correction.model, returned)
                names |= found
                ties |= tied
                taken.update(found.values(), tied)
        if not names and not certain:
            raise ScaffoldError(
                "None of the parameters that were trained can be found in the arrays that the "
                "handler returned. Return the trained model's weights."
            )
        return {k: names[k] for k in self._corrector.tracked if k in names}, ties

    def _check(self, given: str, name: str | None) -> None:
        """The correction that a parameter was given must be the one for the name it ends with."""
        if given == name or self._correction.are_alike(given, name):
            return
        if not name:
            self._correction.warn(advice.corrected_in_vain(given))
        elif given not in self._correction.control:
            self._correction.warn(
                f"{name!r} had the same values as another parameter, so it was not corrected."
            )
        else:
            raise ScaffoldError(
                f"{name!r} was given the correction of {given!r}, which had the same values. "
                "Give the optimisers their parameters in the same order in each round."
            )


def _in_both(start: Names, end: Names) -> Names:
    """The names that a parameter can have, by its values at the start and at the end."""
    if not (names := tuple(filter(set(start).__contains__, end))):
        raise ScaffoldError(
            f"The handler loads {start[0]!r} into a parameter that it returns as {end[0]!r}. "
            "Return the arrays under the names, or in the order, received."
        )
    return names


def _share_out(
    claimants: list[Tracked], names: list[str], model: Arrays, returned: Arrays
) -> tuple[Named, Ties]:
    """Name the parameters that started out equal. Spare names that end equal too are ties."""
    first, *others = names
    if not all(np.array_equal(returned[name], returned[first]) for name in others):
        return _by_end(claimants, names, returned) if len(claimants) == len(names) else {}, {}
    if len(claimants) == 1 and not (others and np.array_equal(returned[first], model[first])):
        return {claimants[0]: first}, dict.fromkeys(others, first)
    # They ended as equal as they started, and a guess could swap their controls.
    if {tracked.name for tracked in claimants} <= set(names):
        return {tracked: tracked.name for tracked in claimants}, {}
    alike = all(torch.equal(other.draws.cpu(), claimants[0].draws.cpu()) for other in claimants)
    if alike and len(claimants) == len(names):
        return dict(zip(claimants, names, strict=True)), {}
    return {}, {}


def _by_end(claimants: list[Tracked], names: list[str], returned: Arrays) -> Named:
    """Name each parameter after the nearest returned array, unless two are nearest to one."""
    arrays = np.stack([returned[name].ravel() for name in names], dtype=float)
    arrays -= (centre := arrays.mean(0))
    sizes, found = np.square(arrays).sum(1), {}
    for tracked in claimants:
        values = to_array(tracked.parameter).ravel() - centre
        found[tracked] = names[np.argmin(sizes - 2 * (arrays @ values))]
    return found if len(set(found.values())) == len(found) else {}


def _values(parameter: torch.Tensor) -> tuple[NDArray, str]:
    return to_array(parameter), dtype_of(parameter)
