"""What happens at each step of a Keras optimiser: record the gradient, then correct it.

A compiled step is traced once, so all that changes between rounds is in the optimiser's variables.
This file has all that rests on Keras's internals: `_backend_update_step`, which is the one place
after accumulation, unscaling and clipping, and an optimiser's own lists of variables.
"""

import math
import secrets
import weakref
from collections.abc import Sequence
from contextlib import nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, Protocol

import keras
import numpy as np
from keras import ops

from .._core.algorithm import NDArray, sample_places
from .._core.errors import ScaffoldError
from .._site.monitor import StepMonitor
from .._site.noise import SAMPLES, WeightRange, sampled
from .._site.training import Correction

Tensor = Any
Variable = Any

PREFIX = "scaffold_"  # of our variables' names
# Adam and its kin each have one of these settings, and SGD has none.
_ADAPTIVE = "beta_2", "epsilon", "epsilon_2", "initial_accumulator_value"


class Round(Protocol):
    """What a round under the mod is told by the optimisers in its handler."""

    def built(self, corrector: "Corrector") -> None: ...

    def applying(self) -> None:
        """A step is being taken, or traced."""


built: "weakref.WeakSet[Corrector]" = weakref.WeakSet()
current_round: ContextVar[Round | None] = ContextVar("round", default=None)


@dataclass(frozen=True)
class Recorded:
    """What an optimiser has recorded in one round, for each of its variables in order."""

    steps: int
    guard_factors: float  # Σ t
    sums: list[NDArray]  # Σ γ
    starts: list[NDArray]  # the `sampled` weights before the first step
    ranges: list[WeightRange]


class Corrector:
    """Turns each gradient γ into γ + t·(c − c_i). All gradients are joined in one vector."""

    def __init__(self, optimizer: keras.optimizers.Optimizer) -> None:
        strategy = getattr(optimizer, "_distribution_strategy", None)
        if strategy and strategy.num_replicas_in_sync > 1:
            raise ScaffoldError(
                "Under tf.distribute each replica would be corrected on its own. Use one device."
            )
        self.variables: list[Variable] = []  # of the model
        self.foreign_step = _foreign_step(optimizer)
        self.draws_random_numbers = False  # known once a step has been taken or traced
        self._monitor: StepMonitor | None = None
        self._has_stepped = self._calls_were_watched = False
        self.is_adaptive = any(hasattr(optimizer, setting) for setting in _ADAPTIVE)
        self._optimizer, self._round_mark = optimizer, 0.0
        self._build, self._apply = optimizer.build, optimizer.apply
        self._update = optimizer._backend_update_step
        optimizer.build, optimizer.apply = self.build, self.apply
        optimizer._backend_update_step = self.step
        if optimizer.built:
            self._add_state(optimizer._trainable_variables)

    # In place of the optimiser's own methods.

    def build(self, variables: Sequence[Variable]) -> None:
        self._build(variables)
        if not self.variables:
            self._add_state(variables)

    def apply(self, grads: Sequence[Tensor], trainable_variables: Any = None) -> None:
        """Around a step: note where the variables start, and where they end."""
        if round := current_round.get():
            round.applying()
        if trainable_variables is not None and not self._optimizer.built:
            self.build(trainable_variables := list(trainable_variables))
        if not self.variables or all(each is None for each in grads):
            self._apply(grads, trainable_variables)
            return
        given = trainable_variables or self._optimizer._trainable_variables
        # A missing gradient is a zero gradient, which still needs its correction.
        grads, idle = list(grads), []
        for index, variable in enumerate(given):
            if grads[index] is None and (place := self._place_of(variable)) is not None:
                grads[index] = ops.zeros(variable.shape, dtype_of(variable))
                is_corrected = ops.any(
                    self._counts * self._correction[slice(*self._spans[place])] != 0
                )
                idle += [(is_corrected, each, each * 1) for each in self._with_slots(variable)]
        before_step = self._samples()
        self._watched_apply(grads, trainable_variables)
        # With no correction, Keras would have left such a variable alone.
        for is_corrected, each, before in idle:
            each.assign(ops.where(is_corrected, ops.convert_to_tensor(each), before))
        self._extend_ranges(before_step, self._samples())

    def step(self, grads: Sequence[Tensor], variables: Sequence[Variable], rate: Any) -> None:
        key = self._optimizer._var_key
        by_variable = dict(zip(map(key, variables), grads, strict=True))
        if len(by_variable) != len(self.variables):
            raise ScaffoldError(
                "The optimiser steps only some of the variables that it was built for. After "
                "freezing a layer, compile the model again with a new corrected(optimizer)."
            )
        draw = self._joined([by_variable[key(each)] for each in self.variables])
        # t = clip(⟨γ, c_i⟩ / ‖c_i‖², 0, 1), or 1 without the guard, or 0 outside a round.
        counts = self._counts * 1
        guard_factor = counts * ops.clip(
            ops.sum(draw * self._bearing.value) + self._unguarded, 0, 1
        )
        self._sums.assign_add(counts * draw)
        self._totals.assign_add(ops.stack([counts, guard_factor]))
        joined = draw + guard_factor * self._correction.value
        corrected = [
            ops.cast(ops.reshape(joined[start:end], each.shape), dtype_of(each))
            for (start, end), each in zip(self._spans, self.variables, strict=True)
        ]
        self._has_stepped = True
        if self._monitor:
            self._monitor.reset()
        self._update(corrected, self.variables, rate)

    def _watched_apply(self, grads: Sequence[Tensor], variables: Any) -> None:
        """The optimiser's own `apply`, with a monitor if it is foreign."""
        if not self.foreign_step:
            self._apply(grads, variables)
            return
        monitor = self._monitor = self._monitor or StepMonitor(self._optimizer)
        is_first, self._has_stepped = not self._calls_were_watched, False
        with monitor.watching_calls() if is_first else nullcontext():
            self._apply(grads, variables)
        if self._has_stepped:  # and has not only accumulated
            self._calls_were_watched = True
            self.draws_random_numbers |= monitor.saw_random_numbers

    def _extend_ranges(self, before: Tensor, after: Tensor) -> None:
        """Add a step to the rows that `recorded` reads."""
        rows = self._ranges * 1
        is_first = ops.equal(self._has_started, 0)
        start, lowest, highest = (ops.where(is_first, before, rows[k]) for k in range(3))
        lowest = ops.minimum(lowest, ops.minimum(before, after))
        highest = ops.maximum(highest, ops.maximum(before, after))
        longest_step = ops.maximum(rows[3], ops.abs(after - before))
        self._ranges.assign(ops.stack([start, lowest, highest, longest_step, after]))
        self._has_started.assign(1)

    # For the round, on the host.

    def load(self, correction: Correction, names: list[str]) -> None:
        """Start a round in which the variables stand for these arrays."""
        corrections = [correction.of(k) if k in correction.control else None for k in names]
        bearing = self._flat(list(map(correction.guarded_by, names)))
        size = correction.squared_control(names)
        self._correction.assign(self._flat(corrections))
        self._bearing.assign(bearing / (size or 1.0))
        self._unguarded.assign(float(not size))
        for each in self._sums, self._totals, self._ranges, self._has_started:
            each.assign(np.zeros(each.shape, self._dtype))
        self._round_mark = float(1 + secrets.randbits(23))
        self._mark.assign(self._round_mark)

    def count_steps(self, on: bool) -> None:
        self._counts.assign(float(on))

    def recorded(self) -> Recorded | None:
        """What the round has recorded, if the optimiser has stepped in it."""
        if values_of(self._mark) != self._round_mark:
            raise ScaffoldError(
                "The handler overwrote the optimiser's variables that hold this round's "
                'correction. Restore only those whose name does not start with "scaffold".'
            )
        steps, guard_factors = values_of(self._totals).tolist()
        if not steps:
            return None
        sums = np.split(values_of(self._sums), self._ends[:-1])
        shaped = [
            total.reshape(each.shape) for total, each in zip(sums, self.variables, strict=True)
        ]
        ends = list(accumulate(map(len, self._places)))
        tables = np.split(values_of(self._ranges).astype(float), ends[:-1], axis=1)
        ranges = [WeightRange(*table[1:]) for table in tables]
        if self._optimizer.use_ema:  # Keras's own average lasts as long as the optimiser
            averages = self._optimizer._model_variables_moving_average
            for index, variable in enumerate(self.variables):
                average = averages[self._optimizer._get_variable_index(variable)]
                ranges[index] = ranges[index].including(sampled(values_of(average)))
        return Recorded(round(steps), guard_factors, shaped, [table[0] for table in tables], ranges)

    def _add_state(self, variables: Sequence[Variable]) -> None:
        self.variables = [v for v in variables if not getattr(v, "overwrite_with_gradient", False)]
        if not self.variables:
            return
        sizes = [math.prod(each.shape) for each in self.variables]
        self._ends = list(accumulate(sizes))
        self._places = [sample_places(size, SAMPLES) for size in sizes]
        self._spans = list(pairwise([0, *self._ends]))
        is_wide = any(dtype_of(each) == "float64" for each in self.variables)
        self._dtype = "float64" if is_wide else "float32"

        def add(name: str, *shape: int) -> Variable:
            return self._optimizer.add_variable(shape, dtype=self._dtype, name=PREFIX + name)

        self._correction = add("correction", sum(sizes))  # c − c_i
        self._bearing = add("bearing", sum(sizes))  # c_i / ‖c_i‖²
        self._unguarded = add("unguarded")
        self._counts = add("counts")  # 1 in a round, and 0 outside it or in `uncorrected()`
        self._sums = add("sums", sum(sizes))
        self._totals = add("totals", 2)  # K and Σ t
        # The sampled weights: where they started, and then the four fields of a `WeightRange`.
        self._ranges = add("ranges", 5, sum(map(len, self._places)))
        self._has_started = add("has_started")
        self._mark = add("mark")  # shows that the others are still this round's
        built.add(self)
        if round := current_round.get():
            with _outside_the_graph():
                round.built(self)

    def _place_of(self, variable: Variable) -> int | None:
        key = self._optimizer._var_key
        return next(
            (k for k, each in enumerate(self.variables) if key(each) == key(variable)), None
        )

    def _with_slots(self, variable: Variable) -> list[Variable]:
        """A variable, with its moments. An optimiser has a list of each kind, in the same order."""
        optimizer = self._optimizer
        index, count = optimizer._get_variable_index(variable), len(optimizer._trainable_variables)
        lists = (each for name, each in vars(optimizer).items() if "moving_average" not in name)
        found = (each[index] for each in lists if isinstance(each, list) and len(each) == count)
        return [each for each in found if hasattr(each, "assign")]

    def _samples(self) -> Tensor:
        pairs = zip(self.variables, self._places, strict=True)
        return self._joined([ops.take(ops.reshape(each, (-1,)), places) for each, places in pairs])

    def _joined(self, tensors: list[Tensor]) -> Tensor:
        flat = [ops.cast(ops.reshape(each, (-1,)), self._dtype) for each in tensors]
        return ops.stop_gradient(ops.concatenate(flat))

    def _flat(self, arrays: list[NDArray | None]) -> NDArray:
        flat = np.zeros(self._ends[-1], self._dtype)
        for piece, array in zip(np.split(flat, self._ends[:-1]), arrays, strict=True):
            piece[:] = 0 if array is None else array.reshape(-1)
        return flat


def _foreign_step(optimizer: Any) -> str | None:
    """The optimiser's name, if some of the code that takes its step comes from outside Keras."""
    names = "apply", "_backend_apply_gradients", "_backend_update_step", "update_step"
    modules = (getattr(type(optimizer), name).__module__ for name in names)
    return None if all(name.startswith("keras.") for name in modules) else type(optimizer).__name__


def dtype_of(variable: Variable) -> str:
    """The name of its dtype, also for a raw ``tf.Variable``."""
    return str(keras.backend.standardize_dtype(variable.dtype))


def values_of(variable: Variable) -> NDArray:
    """A variable's values, in at least float32."""
    values = np.asarray(ops.convert_to_numpy(variable))
    return values.astype(np.float64 if dtype_of(variable) == "float64" else np.float32)


def _outside_the_graph() -> Any:
    """TensorFlow builds an optimiser while it traces the first step."""
    if keras.backend.backend() != "tensorflow":
        return nullcontext()
    import tensorflow

    return tensorflow.init_scope()
