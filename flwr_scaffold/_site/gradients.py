"""The correction for a loop that hands over its gradients, as one in NumPy or JAX does."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from .._core.algorithm import Arrays, NDArray, cast_like, squared_norm, zero_control
from .._core.errors import ScaffoldError
from . import notices
from .training import Correction, LocalResult


class GradientCorrector:
    """Records each step's gradients γ, and returns γ + t·(c − c_i). Without the guard, t is 1."""

    def __init__(self, correction: Correction) -> None:
        self.steps = 0
        self._correction = correction
        self._corrections: dict[str, NDArray | None] = {}
        self._sums: Arrays = {}
        self._counts: Counter[str] = Counter()  # of the steps that named an array, even with None
        self._company: dict[str, int] = {}  # for each array, which ones its steps have named
        self._gates = 0.0

    def __call__(self, gradients: Mapping[str, Any] | Sequence[Any]) -> dict[str, Any] | list[Any]:
        named = self._named(gradients)
        draws = {name: np.asarray(each) for name, each in named.items() if each is not None}
        self._record(named.keys(), draws)
        gate = self._gate(named.keys(), draws)
        self._gates += gate
        for name, gradient in named.items():
            if (correction := self._corrections[name]) is None:
                continue
            if gradient is None:  # a zero gradient, which still needs its correction
                named[name] = cast_like(gate * correction, self._correction.model[name])
            else:
                named[name] = gradient + (gate * correction).astype(draws[name].dtype)
        return named if isinstance(gradients, Mapping) else list(named.values())

    def result(self, returned: Arrays) -> LocalResult:
        correction, model = self._correction, self._correction.model
        for name, each in self._corrections.items():
            # It has had no gradient, and has moved by its correction alone. Otherwise it rests.
            idle = name not in self._sums and each is not None
            if idle and not np.array_equal(returned[name], model[name]):
                self._sums |= zero_control({name: model[name]})
        for name, total in self._sums.items():
            total /= self._counts[name]
        return LocalResult(
            steps=max(self._counts.values()),
            mean_gradient=self._sums if correction.enabled else {},
            start={name: model[name] for name in self._sums},
            end={name: returned[name] for name in self._sums},
            gate=min(self._gates / self.steps, 1.0) if correction.guard else None,
        )

    def _named(self, gradients: Mapping[str, Any] | Sequence[Any]) -> dict[str, Any]:
        model = self._correction.model
        if isinstance(gradients, Mapping):
            return dict(gradients)
        if not isinstance(gradients, Sequence) or len(gradients) != len(model):
            raise ScaffoldError(
                f"correct_gradients takes a dict by array name, or a list of {len(model)} in the "
                "model's order, with None for an array that is not trained."
            )
        return dict(zip(model, gradients, strict=True))

    def _record(self, names: Collection[str], draws: Arrays) -> None:
        model = self._correction.model
        if self._correction.trace:
            raise ScaffoldError('correct_gradients does not see the anchors. Drop anchors="full".')
        if not names:
            raise ScaffoldError("correct_gradients was given no gradient.")
        for name, draw in draws.items():
            if name not in model or draw.shape != model[name].shape:
                shapes = ", ".join(f"{key!r} {list(each.shape)}" for key, each in model.items())
                raise ScaffoldError(
                    f"The gradient {name!r} {list(draw.shape)} fits none of the model's arrays. "
                    f"Give it under one of their names, and in its shape: {shapes}."
                )
            if name not in self._sums:
                self._sums |= zero_control({name: model[name]})
            self._sums[name] += draw
        company = hash(frozenset(names))
        for name in names:
            if name not in self._corrections:
                self._corrections[name] = self._correction.of(name)
            if self._company.setdefault(name, company) != company:
                self._correction.note(notices.OMITTED)
        self._counts.update(names)
        self.steps += 1

    def _gate(self, names: Collection[str], draws: Arrays) -> float:
        """t = clip(⟨γ, c_i⟩ / ‖c_i‖², 0, 1), as in `_torch.corrector`."""
        own = {name: each for name, each in self._correction.control.items() if name in names}
        if not self._correction.guard or not (size := squared_norm(own.values())):
            return 1.0
        product = sum(float(np.vdot(draws[k], control)) for k, control in own.items() if k in draws)
        return min(max(product / size, 0.0), 1.0)
