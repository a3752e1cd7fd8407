"""What a site's local steps are given, and what they give back, as plain arrays."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np

from .._core.algorithm import Arrays, NDArray, as_held, cast_like, squared_norm
from . import advice, noise
from .state import AnchorSummary
from .trace import Trace


@dataclass(kw_only=True)
class LocalResult:
    """What the local steps gave: the new control, and where the model went."""

    steps: int  # K. It is 0 if the site had nothing to train.
    mean_gradient: Arrays = field(default_factory=dict)  # (1/K) Σ γ_k: the new control (L1)
    start: Arrays = field(default_factory=dict)  # x, for the arrays that were trained
    end: Arrays = field(default_factory=dict)  # y
    buffers: Arrays = field(default_factory=dict)  # the other arrays that changed
    ties: dict[str, str] = field(default_factory=dict)
    step_sums: dict[str, float] = field(default_factory=dict)  # Kη, under plain SGD
    guard_factor: float | None = None  # its mean over the steps
    adaptive: bool = False  # the optimiser is Adam, or scales each weight's step as Adam does
    anchors: AnchorSummary = field(default_factory=AnchorSummary)
    ranges: dict[str, noise.WeightRange] = field(default_factory=dict)  # of some trained arrays

    def returned_samples(self) -> dict[str, list[float]]:
        """A few of the returned weights, which become the next round's `last_returned`."""
        samples = {name: noise.sampled(self.end[name]) for name in self.ranges}
        return {name: row.tolist() for name, row in samples.items() if np.isfinite(row).all()}


@dataclass(kw_only=True)
class Correction:
    """What the local steps need: x, c and c_i, and what to record."""

    model: Arrays  # x
    global_control: Arrays  # c
    control: Arrays  # the site's own c_i, in the order in which it trained the arrays
    enabled: bool  # false with controls=False
    guard: bool
    refuses_noise: bool = False  # false with send_raw_gradients=True
    last_returned: dict[str, list[float]] = field(default_factory=dict)
    keeps_anchors: bool = False
    trace: Trace | None = None
    warnings: list[str] = field(default_factory=list)  # for the server's log
    infos: list[str] = field(default_factory=list)  # likewise
    _squares: dict[str, float] = field(default_factory=dict)

    def of(self, name: str) -> NDArray:
        """c − c_i, for an array that has a control. Any other array needs no correction."""
        return np.asarray(self.global_control.get(name, 0) - self.control[name])

    def as_loaded(self, name: str, dtype: str) -> NDArray:
        """x as a model of this dtype holds it. That rounding must not count as an update."""
        return cast_like(as_held(self.model[name], dtype), self.model[name])

    def guarded_by(self, name: str) -> NDArray | None:
        """An array's part of the c_i in the guard's factor, clip(⟨γ, c_i⟩ / ‖c_i‖², 0, 1).

        Each library computes the factor itself, and `tests/step_cases.py` checks them all.
        """
        return self.control.get(name, self.global_control.get(name)) if self.guard else None

    def squared_control(self, names: Iterable[str]) -> float:
        """The guard's ‖c_i‖², for a step on these arrays. Where it is 0, the factor is 1."""
        names = sorted(names)
        for name in set(names) - self._squares.keys():
            control = self.guarded_by(name)
            self._squares[name] = 0.0 if control is None else squared_norm([control])
        return sum(self._squares[name] for name in names)

    def are_alike(self, one: str | None, other: str | None) -> bool:
        """Whether two arrays have the same correction. None is an array that stays at the site."""
        first, second = (self.of(name) if name in self.control else 0.0 for name in (one, other))
        return bool(np.allclose(first, second, rtol=1e-6, atol=0))

    def warn(self, warning: str) -> None:
        """Send a warning with the reply. With controls=False none applies."""
        if self.enabled and warning not in self.warnings:
            self.warnings.append(warning)

    def mention_foreign_step(self, optimizer: str) -> None:
        info = f"{optimizer} has a step of its own. What that does inside is not in the control."
        if self.enabled and info not in self.infos:
            self.infos.append(info)

    def check(self, training: LocalResult) -> None:
        """Refuse noise on the weights and warn of a moving mask, whichever library has trained."""
        for name, weight_range in training.ranges.items():
            # An average of the weights may have been kept from the site's last round.
            last = np.array(self.last_returned.get(name, 0.0))
            training.ranges[name] = weight_range.including(noise.sampled(self.model[name]), last)
        if self.refuses_noise:
            noise.refuse_outside(training.ranges, training.end)
        if advice.mask_has_moved(self.control, training.mean_gradient):
            self.warn(advice.MOVING_MASK)

    @contextmanager
    def discarding_on_error(self) -> Iterator[None]:
        """A block that deletes the anchors it has recorded, if it fails."""
        try:
            yield
        except BaseException:
            self.discard_trace()
            raise

    def discard_trace(self) -> None:
        if self.trace:
            self.trace.discard()
