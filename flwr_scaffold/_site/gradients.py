"""The correction for a loop that hands over its gradients, as one in NumPy or JAX does."""

from collections import Counter
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from .._core.algorithm import Arrays, NDArray, zero_control
from .._core.errors import ScaffoldError
from . import advice, trees
from .training import Correction, LocalResult

_NO_GRADIENT = "correct_gradients was given no gradient. Call it after the backward pass."


class OnHost:
    """The few operations that differ between array libraries. JAX's arrays pass through NumPy."""

    def read(self, name: str, gradient: Any) -> Any:
        try:
            return np.asarray(gradient)
        except TypeError as error:
            raise ScaffoldError(
                f"correct_gradients cannot read a {type(gradient).__name__}. Call it outside jit, "
                "between the gradient and the update."
            ) from error

    def beside(self, array: NDArray, gradient: Any) -> Any:
        """One of our arrays, in the gradient's library and on its device."""
        return array

    def guard_factor(self, pairs: list[tuple[Any, Any]], size: float) -> Any:
        """The guard's factor, from each array's γ and c_i, and from ‖c_i‖²."""
        return min(max(sum(float(np.vdot(*pair)) for pair in pairs) / size, 0.0), 1.0)

    def add(self, gradient: Any, guard_factor: Any, correction: Any) -> Any:
        """The corrected gradient, as the gradient's own kind of array."""
        return gradient + (guard_factor * correction).astype(np.asarray(gradient).dtype)

    def zeros(self, name: str, model: Arrays, example: Any) -> Any:
        """A zero gradient for an array, in the library of another gradient."""
        library = example.__array_namespace__() if hasattr(example, "__array_namespace__") else np
        return library.asarray(np.zeros_like(model[name]))

    def to_numpy(self, total: Any) -> NDArray:
        return np.asarray(total)


class GradientCorrector:
    """Records each step's gradients γ, and returns γ + guard_factor·(c − c_i)."""

    why_no_step = None

    def __init__(self, correction: Correction, library_of: Callable[[object], OnHost]) -> None:
        self._correction, self._library_of = correction, library_of
        self._library, self._steps = OnHost(), 0
        self._names: dict[tuple[Any, ...], dict[trees.Path, str]] = {}  # for each form of tree
        self._corrections: dict[str, Any] = {}  # c − c_i, in the gradients' library
        self._controls: dict[str, Any] = {}  # c_i likewise, under the guard
        self._sums: dict[str, Any] = {}
        self._counts: Counter[str] = Counter()  # of the steps that named an array, even with None
        self._steps_with: dict[str, int] = {}  # by array: a hash of the names in its first step
        self._guard_factors: list[Any] = []

    @property
    def stepped(self) -> bool:
        return self._steps > 0

    def __call__(self, tree: Any) -> Any:
        leaves: dict[trees.Path, Any] = {}
        trees.map_leaves(leaves.setdefault, tree)
        example = next((leaf for leaf in leaves.values() if leaf is not None), None)
        if not self._sums:
            self._library = self._library_of(example)
        library, correction, names = self._library, self._correction, self._match(leaves)
        given = {name: leaves[path] for path, name in names.items() if leaves[path] is not None}
        draws = {name: library.read(name, gradient) for name, gradient in given.items()}
        self._record(names.values(), draws)
        guard_factor = self._guard_factor(names.values(), draws)

        def corrected(path: trees.Path, gradient: Any) -> Any:
            if (name := names.get(path)) not in correction.control:
                return gradient
            if gradient is None:  # a zero gradient, which still needs its correction
                gradient = library.zeros(name, correction.model, example)
            if name not in self._corrections:
                self._corrections[name] = library.beside(correction.of(name), gradient)
            return library.add(gradient, guard_factor, self._corrections[name])

        return trees.map_leaves(corrected, tree)

    def result(self, returned: Arrays) -> LocalResult:
        correction, model = self._correction, self._correction.model
        if not self._sums:
            raise ScaffoldError(_NO_GRADIENT)
        sums = {name: self._library.to_numpy(total) for name, total in self._sums.items()}
        for name in self._corrections:
            # An array that had no gradient counts as trained if its correction has moved it.
            if name not in sums and not np.array_equal(returned[name], model[name]):
                sums |= zero_control({name: model[name]})
        for name, total in sums.items():
            total /= self._counts[name]
        guard_factor = sum(map(float, self._guard_factors)) / self._steps
        return LocalResult(
            steps=max(self._counts.values()),
            mean_gradient=sums if correction.enabled else {},
            start={name: model[name] for name in sums},
            end={name: returned[name] for name in sums},
            guard_factor=guard_factor if correction.guard else None,
        )

    def _match(self, leaves: dict[trees.Path, Any]) -> dict[trees.Path, str]:
        shapes = {k: None if leaf is None else tuple(np.shape(leaf)) for k, leaf in leaves.items()}
        if (form := tuple(shapes.items())) not in self._names:
            self._names[form] = trees.match(shapes, self._correction.model) if shapes else {}
        if not self._names[form]:
            raise ScaffoldError(_NO_GRADIENT)
        return self._names[form]

    def _record(self, names: Collection[str], draws: dict[str, Any]) -> None:
        correction, library = self._correction, self._library
        if correction.trace:
            raise ScaffoldError('correct_gradients does not see the anchors. Drop anchors="full".')
        for name, draw in draws.items():
            if name not in self._sums:
                zeros = zero_control({name: correction.model[name]})[name]
                self._sums[name] = library.beside(zeros, draw)
                if (control := correction.guarded_by(name)) is not None:
                    self._controls[name] = library.beside(control, draw)
            self._sums[name] += draw
        together = hash(frozenset(names))
        for name in names:
            if self._steps_with.setdefault(name, together) != together:
                correction.warn(advice.OMITTED)
        self._counts.update(names)
        self._steps += 1

    def _guard_factor(self, names: Collection[str], draws: dict[str, Any]) -> Any:
        if not self._correction.guard:
            return 1.0
        size = self._correction.squared_control(names)
        pairs = [(draws[name], c_i) for name, c_i in self._controls.items() if name in draws]
        self._guard_factors.append(self._library.guard_factor(pairs, size) if size else 1.0)
        return self._guard_factors[-1]
