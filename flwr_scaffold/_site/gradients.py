"""The correction for a loop that hands over its gradients, as one in NumPy or JAX does."""

import sys
from collections import Counter
from collections.abc import Collection
from typing import Any

import numpy as np

from .._core.algorithm import Arrays, NDArray, squared_norm, zero_control
from .._core.errors import ScaffoldError
from . import notices, trees
from .training import Correction, LocalResult

_NO_GRADIENT = "correct_gradients was given no gradient. Call it after the backward pass."


class OnHost:
    """The few operations that differ between array libraries. JAX's arrays pass through NumPy."""

    def read(self, gradient: Any) -> Any:
        try:
            return np.asarray(gradient)
        except TypeError as error:
            raise ScaffoldError(
                f"correct_gradients cannot read a {type(gradient).__name__}. Call it outside jit, "
                "between the gradient and the update."
            ) from error

    def beside(self, array: NDArray, draw: Any) -> Any:
        """One of our arrays, where it can meet the draw."""
        return array

    def dot(self, draw: Any, control: Any) -> Any:
        return float(np.vdot(draw, control))

    def clip(self, gate: Any) -> Any:
        return min(max(gate, 0.0), 1.0)

    def add(self, gradient: Any, correction: Any) -> Any:
        """The sum, as the gradient's own kind of array."""
        return gradient + correction.astype(np.asarray(gradient).dtype)

    def zeros(self, array: NDArray, like: Any) -> Any:
        """A zero gradient for the array, of the same kind as another."""
        library = like.__array_namespace__() if hasattr(like, "__array_namespace__") else np
        return library.asarray(np.zeros_like(array))

    def to_numpy(self, total: Any) -> NDArray:
        return np.asarray(total)


class GradientCorrector:
    """Records each step's gradients γ, and returns γ + t·(c − c_i). Without the guard, t is 1."""

    def __init__(self, correction: Correction) -> None:
        self._correction, self._library, self._steps = correction, OnHost(), 0
        self._names: dict[tuple[Any, ...], dict[trees.Path, str]] = {}  # for each form of tree
        self._corrections: dict[str, Any] = {}  # c − c_i, or None where that is sure to be zero
        self._controls: dict[str, Any] = {}  # c_i, for the guard
        self._sums: dict[str, Any] = {}
        self._counts: Counter[str] = Counter()  # of the steps that named an array, even with None
        self._company: dict[str, int] = {}  # for each array, which ones its steps have named
        self._gates: Any = 0.0

    @property
    def stepped(self) -> bool:
        return self._steps > 0

    def __call__(self, tree: Any) -> Any:
        leaves: dict[trees.Path, Any] = {}
        trees.map_leaves(leaves.setdefault, tree)
        example = next((each for each in leaves.values() if each is not None), None)
        if not self._sums:
            self._library = _library_of(example)
        library, model, names = self._library, self._correction.model, self._match(leaves)
        draws = {
            name: library.read(leaves[k]) for k, name in names.items() if leaves[k] is not None
        }
        self._record(names.values(), draws, example)
        gate = self._gate(set(names.values()), draws)
        self._gates = self._gates + gate

        def corrected(path: trees.Path, gradient: Any) -> Any:
            if path not in names or (correction := self._corrections[names[path]]) is None:
                return gradient
            if gradient is None:  # a zero gradient, which still needs its correction
                gradient = library.zeros(model[names[path]], example)
            return library.add(gradient, gate * correction)

        return trees.map_leaves(corrected, tree)

    def result(self, returned: Arrays) -> LocalResult:
        correction, model = self._correction, self._correction.model
        if not self._sums:
            raise ScaffoldError(_NO_GRADIENT)
        sums = {name: self._library.to_numpy(total) for name, total in self._sums.items()}
        for name, each in self._corrections.items():
            # It has had no gradient, and has moved by its correction alone. Otherwise it rests.
            idle = name not in sums and each is not None
            if idle and not np.array_equal(returned[name], model[name]):
                sums |= zero_control({name: model[name]})
        for name, total in sums.items():
            total /= self._counts[name]
        return LocalResult(
            steps=max(self._counts.values()),
            mean_gradient=sums if correction.enabled else {},
            start={name: model[name] for name in sums},
            end={name: returned[name] for name in sums},
            gate=min(float(self._gates) / self._steps, 1.0) if correction.guard else None,
        )

    def _match(self, leaves: dict[trees.Path, Any]) -> dict[trees.Path, str]:
        shapes = {k: None if each is None else tuple(np.shape(each)) for k, each in leaves.items()}
        if (form := tuple(shapes.items())) not in self._names:
            self._names[form] = trees.match(shapes, self._correction.model) if shapes else {}
        if not self._names[form]:
            raise ScaffoldError(_NO_GRADIENT)
        return self._names[form]

    def _record(self, names: Collection[str], draws: dict[str, Any], example: Any) -> None:
        correction, library = self._correction, self._library
        if correction.trace:
            raise ScaffoldError('correct_gradients does not see the anchors. Drop anchors="full".')
        for name, draw in draws.items():
            if name not in self._sums:
                zeros = zero_control({name: correction.model[name]})[name]
                self._sums[name] = library.beside(zeros, draw)
            self._sums[name] += draw
        company = hash(frozenset(names))
        for name in names:
            if name not in self._corrections:
                self._prepare(name, draws.get(name, example))
            if self._company.setdefault(name, company) != company:
                correction.note(notices.OMITTED)
        self._counts.update(names)
        self._steps += 1

    def _prepare(self, name: str, draw: Any) -> None:
        self._corrections[name] = None
        if (difference := self._correction.of(name)) is not None:
            self._corrections[name] = self._library.beside(difference, draw)
            if self._correction.guard:
                self._controls[name] = self._library.beside(self._correction.control[name], draw)

    def _gate(self, names: set[str], draws: dict[str, Any]) -> Any:
        """t = clip(⟨γ, c_i⟩ / ‖c_i‖², 0, 1), as in `_torch.corrector` and `_keras.corrector`."""
        own = {name: each for name, each in self._correction.control.items() if name in names}
        if not self._correction.guard or not (size := squared_norm(own.values())):
            return 1.0
        products = (self._library.dot(draws[k], self._controls[k]) for k in own if k in draws)
        return self._library.clip(sum(products) / size)


def _library_of(gradient: object) -> OnHost:
    if (torch := sys.modules.get("torch")) and isinstance(gradient, torch.Tensor):
        from .._torch.gradients import OnDevice

        return OnDevice()
    return OnHost()
