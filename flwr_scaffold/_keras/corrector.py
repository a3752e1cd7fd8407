"""What happens at each step of a Keras optimiser: record the gradient, then correct it.

A compiled step is traced once, so all that changes between rounds is in the optimiser's variables.
Only this file uses Keras's internals: an optimiser's lists of variables, and its method
`_backend_update_step`, the one place that comes after accumulation, unscaling and clipping.
"""

import math
import secrets
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from itertools import accumulate, pairwise, starmap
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
# Each optimiser that scales a weight's step, as Adam does, has one of these settings.
_ADAPTIVE = "beta_2", "epsilon", "epsilon_2", "initial_accumulator_value"


class Round(Protocol):
    """The mod's current round. An optimiser tells it when it is built and when it steps."""

    def built(self, corrector: "Corrector") -> None: ...

    def applying(self) -> None:
        """A step is being taken, or traced."""


built: "weakref.WeakSet[Corrector]" = weakref.WeakSet()
current_round: ContextVar[Round | None] = ContextVar("round", default=None)


@dataclass
class Recorded:
    """What has been recorded of one variable in one round."""

    variable: Variable
    steps: int
    total: NDArray  # the sum of its gradients
    starts: list[NDArray]  # for each optimiser, a sample of the weights before its first step
    range: WeightRange  # of that sample. Returned weights outside it have had noise added.

    def add(self, other: "Recorded") -> None:
        """Take in what a second optimiser of the variable has recorded."""
        self.steps, self.total = self.steps + other.steps, self.total + other.total
        self.starts += other.starts
        self.range = other.range.including(self.range.lowest, self.range.highest)


class Corrector:
    """Turns each gradient γ into γ + guard_factor·(c − c_i), on all gradients joined as one."""

    def __init__(self, optimizer: keras.optimizers.Optimizer) -> None:
        strategy = getattr(optimizer, "_distribution_strategy", None)
        if strategy and strategy.num_replicas_in_sync > 1:
            raise ScaffoldError(
                "Under tf.distribute each replica would be corrected on its own. Use one device."
            )
        self.variables: list[Variable] = []  # of the model
        self.foreign_step = _foreign_step(optimizer)
        self.draws_random_numbers = False  # known once a step has been taken or traced
        self._monitor = StepMonitor(optimizer) if self.foreign_step else None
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
        """Take a step, and sample the variables before and after it."""
        if round := current_round.get():
            round.applying()
        if trainable_variables is not None and not self._optimizer.built:
            self.build(trainable_variables := list(trainable_variables))
        if not self.variables or all(gradient is None for gradient in grads):
            self._apply(grads, trainable_variables)
            return
        # A missing gradient is a zero gradient, which still needs its correction.
        grads, idle, optimizer = list(grads), [], self._optimizer
        for index, variable in enumerate(trainable_variables or optimizer._trainable_variables):
            if grads[index] is None and (span := self._spans.get(optimizer._var_key(variable))):
                grads[index] = ops.zeros(variable.shape, dtype_of(variable))
                is_corrected = ops.any(self._counting * self._correction[span] != 0)
                # `* 1` takes a snapshot of a variable.
                idle += [(is_corrected, slot, slot * 1) for slot in self._with_slots(variable)]
        before_step = self._samples()
        self._watched_apply(grads, trainable_variables)
        # With no correction, Keras would have left such a variable alone.
        for is_corrected, slot, before in idle:
            slot.assign(ops.where(is_corrected, ops.convert_to_tensor(slot), before))
        self._extend_ranges(before_step, self._samples())

    def step(self, grads: Sequence[Tensor], variables: Sequence[Variable], rate: Any) -> None:
        by_key = dict(zip(map(self._optimizer._var_key, variables), grads, strict=True))
        if len(by_key) != len(self.variables):
            raise ScaffoldError(
                "The optimiser steps only some of the variables that it was built for. After "
                "freezing a layer, compile the model again with a new corrected(optimizer)."
            )
        gradients, counting = self._joined([by_key[key] for key in self._spans]), self._counting * 1
        # The guard weakens a correction whose control no longer agrees with the gradient. Its
        # factor is clip(⟨γ, c_i⟩ / ‖c_i‖², 0, 1), or 1 if it is off. Outside a round it is 0.
        agreement = ops.sum(gradients * self._scaled_control.value) + self._unguarded
        guard_factor = counting * ops.clip(agreement, 0, 1)
        self._sums.assign_add(counting * gradients)
        self._totals.assign_add(ops.stack([counting, guard_factor]))
        joined = gradients + guard_factor * self._correction.value
        corrected = [
            ops.cast(ops.reshape(joined[span], variable.shape), dtype_of(variable))
            for span, variable in zip(self._spans.values(), self.variables, strict=True)
        ]
        self._has_stepped = True
        if self._monitor:
            self._monitor.reset()
        self._update(corrected, self.variables, rate)

    def _watched_apply(self, grads: Sequence[Tensor], variables: Any) -> None:
        """The optimiser's own `apply`. If that is not Keras's, watch it for random numbers."""
        monitor, self._has_stepped = self._monitor, False
        with (
            monitor.watching_calls() if monitor and not self._calls_were_watched else nullcontext()
        ):
            self._apply(grads, variables)
        if monitor and self._has_stepped:  # not if this call only accumulated gradients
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

    # Called by the round in plain Python, outside the compiled step.

    def load(self, correction: Correction, names: list[str]) -> None:
        """Start a round in which the variables are the arrays of these names."""
        corrections = [correction.of(k) if k in correction.control else None for k in names]
        size = correction.squared_control(names)
        self._correction.assign(self._flat(corrections))
        self._scaled_control.assign(self._flat(map(correction.guarded_by, names)) / (size or 1.0))
        self._unguarded.assign(float(not size))
        for variable in self._sums, self._totals, self._ranges, self._has_started:
            variable.assign(np.zeros(variable.shape, self._dtype))
        self._round_mark = float(1 + secrets.randbits(23))
        self._mark.assign(self._round_mark)

    def count_steps(self, on: bool) -> None:
        self._counting.assign(float(on))

    def totals(self) -> tuple[int, float]:
        """The number of steps in this round, and the sum of their guard factors."""
        if values_of(self._mark) != self._round_mark:
            raise ScaffoldError(
                "The handler overwrote the optimiser's variables that hold this round's "
                'correction. Restore only those whose name does not start with "scaffold".'
            )
        steps, guard_factors = values_of(self._totals).tolist()
        return round(steps), guard_factors

    def recorded(self) -> Iterator[Recorded]:
        optimizer, (steps, _), sums = self._optimizer, self.totals(), values_of(self._sums)
        ends = list(accumulate(map(len, self._places)))
        tables = np.split(values_of(self._ranges).astype(float), ends[:-1], axis=1)
        for variable, span, table in zip(self.variables, self._spans.values(), tables, strict=True):
            found = WeightRange(*table[1:])
            if optimizer.use_ema:  # it spans rounds, and its values count as within the range
                index = optimizer._get_variable_index(variable)
                average = optimizer._model_variables_moving_average[index]
                found = found.including(sampled(values_of(average)))
            yield Recorded(variable, steps, sums[span].reshape(variable.shape), [table[0]], found)

    def _add_state(self, variables: Sequence[Variable]) -> None:
        self.variables = [v for v in variables if not getattr(v, "overwrite_with_gradient", False)]
        if not self.variables:
            return
        sizes = [math.prod(variable.shape) for variable in self.variables]
        spans = starmap(slice, pairwise([0, *accumulate(sizes)]))  # in the joined vector
        self._spans = dict(zip(map(self._optimizer._var_key, self.variables), spans, strict=True))
        self._places = [sample_places(size, SAMPLES) for size in sizes]
        self._dtype = "float64" if "float64" in map(dtype_of, self.variables) else "float32"

        def add(name: str, *shape: int) -> Variable:
            return self._optimizer.add_variable(shape, dtype=self._dtype, name=PREFIX + name)

        self._correction = add("correction", sum(sizes))  # c − c_i
        self._scaled_control = add("scaled_control", sum(sizes))  # c_i / ‖c_i‖²
        self._unguarded = add("unguarded")  # 1 if the guard is off or c_i is 0
        self._counting = add("counting")  # 1 in a round, and 0 outside it or in `uncorrected()`
        self._sums = add("sums", sum(sizes))
        self._totals = add("totals", 2)  # the number of steps, and the sum of their guard factors
        # The sampled weights: where they started, and then the four fields of a `WeightRange`.
        self._ranges = add("ranges", 5, sum(map(len, self._places)))
        self._has_started = add("has_started")
        self._mark = add("mark")  # a random number, which shows if a handler overwrites these
        built.add(self)
        if round := current_round.get():
            with _outside_the_graph():
                round.built(self)

    def _with_slots(self, variable: Variable) -> list[Variable]:
        """A variable and its moments.

        An optimiser has a list of each, in the order of its list of trainable variables.
        """
        optimizer = self._optimizer
        index, count = optimizer._get_variable_index(variable), len(optimizer._trainable_variables)
        others = "_variables", "_model_variables_moving_average"
        values = (value for name, value in vars(optimizer).items() if name not in others)
        slots = (kind[index] for kind in values if isinstance(kind, list) and len(kind) == count)
        return [slot for slot in slots if hasattr(slot, "assign")]

    def _samples(self) -> Tensor:
        pairs = zip(self.variables, self._places, strict=True)
        return self._joined([ops.take(ops.reshape(v, (-1,)), places) for v, places in pairs])

    def _joined(self, tensors: list[Tensor]) -> Tensor:
        flat = [ops.cast(ops.reshape(tensor, (-1,)), self._dtype) for tensor in tensors]
        return ops.stop_gradient(ops.concatenate(flat))

    def _flat(self, arrays: Iterable[NDArray | None]) -> NDArray:
        flat = np.zeros(self._sums.shape, self._dtype)
        for span, array in zip(self._spans.values(), arrays, strict=True):
            flat[span] = 0 if array is None else array.reshape(-1)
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
