"""Under the mod: which parameter is which array, told by value.

Before its first step a parameter equals the array that was received, and after the handler the
array that is returned. So key names, wrappers and order do not matter.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch

from .._core.algorithm import Arrays, NDArray, squared_norm, widen
from .._core.errors import ScaffoldError, logger, shorten
from .._core.storage import fingerprint
from .._site.training import Correction, LocalResult
from .corrector import Corrector
from .group import Tracked
from .hooks import intercept_all
from .tensors import to_array, to_tensor


class Matcher:
    """Corrects every optimiser's steps on the parameters that it finds in the received model."""

    def __init__(self, correction: Correction, on_first_step: Callable[[], None]) -> None:
        self._correction, self._on_first_step = correction, on_first_step
        self._received = _Index(correction.model)
        self._corrector = Corrector(correction, self._name_at_start)
        self._at_start: dict[torch.Tensor, list[str]] = {}
        self._given: set[str] = set()

    @property
    def stepped(self) -> bool:
        return bool(self._corrector.tracked)

    @contextmanager
    def watching(self) -> Iterator[None]:
        with intercept_all(self._corrector.step):
            yield

    def result(self, returned: Arrays) -> LocalResult:
        index = _Index(returned)
        names, ties = self._names_at_end(returned, index)
        if not names:
            raise ScaffoldError(
                "None of the parameters that were trained can be found in the arrays that the "
                "handler returned. Return the trained model's weights."
            )
        for tracked in self._corrector.tracked:
            self._check(tracked, names.get(tracked))
        self._warn_of_strangers(index)
        if trace := self._correction.trace:
            trace.aliases = {each.name: name for each, name in names.items() if each.name != name}
        training = self._corrector.result(names)
        self._corrector.release()
        self._at_start.clear()
        trained = training.mean_gradient or names.values()
        training.start = {name: self._correction.model[name] for name in trained}
        training.end = {name: returned[name] for name in trained}
        training.ties = {name: first for name, first in ties.items() if first in trained}
        return training

    def _name_at_start(self, parameter: torch.Tensor) -> str | None:
        """The name whose correction the parameter gets."""
        if not self._at_start:
            self._on_first_step()
        _refuse_shards(parameter)
        candidates = self._at_start[parameter] = self._received.equal_to(parameter)
        if not candidates:
            return None
        if len(candidates) > 1:
            # Go by the order of the last round. `_check` holds that against the match at the end.
            equal = set(candidates) - self._given
            candidates = [name for name in self._correction.control if name in equal]
        if not candidates or candidates[0] in self._given:
            return f"?{len(self._at_start)}"
        self._given.add(candidates[0])
        return candidates[0]

    def _names_at_end(
        self, returned: Arrays, index: "_Index"
    ) -> tuple[dict[Tracked, str], dict[str, str]]:
        """The names of the controls, and the arrays that are tied to those."""
        model = self._correction.model
        certain: dict[tuple[str, ...], list[Tracked]] = defaultdict(list)
        by_start_alone: dict[tuple[str, ...], list[Tracked]] = defaultdict(list)
        for tracked in self._corrector.tracked:
            start, end = self._at_start[tracked.parameter], index.equal_to(tracked.parameter)
            both = tuple(name for name in start if name in end)
            if end and not both:
                raise ScaffoldError(
                    f"The handler loads {start[0]!r} into a parameter that it returns as "
                    f"{end[0]!r}. Return the arrays under the names, or in the order, received."
                )
            # Where the handler returns an average of its weights, nothing matches at the end.
            (certain[both] if both else by_start_alone[tuple(start)]).append(tracked)

        names: dict[Tracked, str] = {}
        ties: dict[str, str] = {}
        for candidates, claimants in [*certain.items(), *by_start_alone.items()]:
            taken = {*names.values(), *ties}
            if not (free := [name for name in candidates if name not in taken]):
                continue
            first, *others = free
            moved = not np.array_equal(returned[first], model[first])
            twins = moved and all(np.array_equal(returned[k], returned[first]) for k in others)
            if len(claimants) == 1 and (twins or not others):
                names[claimants[0]] = first
                ties |= dict.fromkeys(others, first)
            elif len(claimants) == len(free):
                names |= _share_out(claimants, {name: returned[name] for name in free})
        return {each: names[each] for each in self._corrector.tracked if each in names}, ties

    def _warn_of_strangers(self, returned: "_Index") -> None:
        strangers = [each for each, candidates in self._at_start.items() if not candidates]
        if names := sorted({name for each in strangers for name in returned.equal_to(each)}):
            logger.warning(
                "%s took steps with no correction, having been changed or copied before an "
                "optimiser's first step. That is right for a personal head. Otherwise train the "
                "received weights themselves, and clip or decay them after the step.",
                shorten(", ".join(map(repr, names))),
            )

    def _check(self, tracked: Tracked, name: str | None) -> None:
        """The correction that a parameter got must be the one for the name that it ends with."""
        if tracked.name == name:
            return
        got, due = self._correction.of(tracked.name), self._correction.of(name or "")
        if np.all((0 if got is None else got) == (0 if due is None else due)):
            return
        if got is not None and name:
            raise ScaffoldError(
                f"{name!r} was given the correction of {tracked.name!r}, which had the same "
                "values. Give the optimisers their parameters in the same order in each round."
            )
        if name:
            logger.warning(
                "%r had the same values as another parameter, so it was not corrected.", name
            )
        else:
            logger.warning(
                "A parameter that started as %r was corrected, but is not what the handler "
                "returned. If it belongs to a personal copy, train the global model first.",
                tracked.name,
            )


def _share_out(claimants: list[Tracked], returned: Arrays) -> dict[Tracked, str]:
    """Name parameters that started out equal. One left without a name is only averaged."""
    first, *others = returned.values()
    if all(np.array_equal(first, other) for other in others):  # they ended equal too
        if {each.name for each in claimants} == returned.keys():
            return {each: each.name for each in claimants}
        return dict(zip(claimants, returned, strict=True))

    def nearest(value: NDArray) -> str:
        return min(returned, key=lambda name: squared_norm([widen(returned[name]) - value]))

    names = {each: nearest(to_array(each.parameter)) for each in claimants}
    return names if len(set(names.values())) == len(names) else {}


class _Index:
    """Arrays by their values, as a parameter of some dtype would hold them."""

    def __init__(self, arrays: Arrays) -> None:
        self._by_shape: dict[tuple[int, ...], Arrays] = defaultdict(dict)
        for name, array in arrays.items():
            if array.dtype.kind == "f":
                self._by_shape[array.shape][name] = array
        self._names: dict[tuple[tuple[int, ...], torch.dtype], dict[str, list[str]]] = {}

    def equal_to(self, parameter: torch.Tensor) -> list[str]:
        shape, dtype = key = tuple(parameter.shape), parameter.dtype
        if not self._by_shape[shape]:
            return []
        if key not in self._names:
            self._names[key] = defaultdict(list)
            for name, array in self._by_shape[shape].items():
                self._names[key][fingerprint(to_array(to_tensor(array).to(dtype)))].append(name)
        return self._names[key][fingerprint(to_array(parameter))]


def _refuse_shards(parameter: torch.Tensor) -> None:
    sharded = hasattr(parameter, "device_mesh") or hasattr(parameter, "_fsdp_flattened")
    if sharded or hasattr(parameter, "_is_flat_param") or hasattr(parameter, "ds_id"):
        raise ScaffoldError(
            "FSDP, DTensor and DeepSpeed's ZeRO split the parameters, so the correction cannot "
            "find them. Use one device, DataParallel, or DistributedDataParallel."
        )
    if parameter.is_complex():
        raise ScaffoldError("A parameter is complex. Store it as torch.view_as_real gives it.")
