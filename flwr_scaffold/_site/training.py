"""What the local steps are given, and what they give back. Arrays only."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np

from .._core.algorithm import Arrays, NDArray, squared_norm
from . import noise, notices
from .state import AnchorSummary
from .trace import Trace


@dataclass(kw_only=True)
class Correction:
    """What the local steps need: x, c and c_i, and what to record."""

    model: Arrays  # x
    global_control: Arrays  # c
    control: Arrays  # the site's own c_i, in the order in which it trained them
    enabled: bool  # false with controls=False
    guard: bool
    refuses_noise: bool = False  # false with send_raw_gradients=True
    last_returned: dict[str, list[float]] = field(default_factory=dict)  # `sampled`, by array
    keeps_anchors: bool = False
    trace: Trace | None = None
    notices: list[str] = field(default_factory=list)  # see `notices`
    remarks: list[str] = field(default_factory=list)
    _squares: dict[str, float] = field(default_factory=dict)

    def note(self, notice: str) -> None:
        """Keep a notice for the user. Without controls there is nothing to tell."""
        if self.enabled and notice not in self.notices:
            self.notices.append(notice)

    def look_over(self, training: "LocalResult") -> None:
        """Note what the result shows of the loop, whichever library has trained."""
        if self.refuses_noise:
            noise.refuse_outside(training.ranges, training.end)
        if notices.mask_has_moved(self.control, training.mean_gradient):
            self.note(notices.MOVING_MASK)

    def widened(self, name: str, weight_range: noise.WeightRange) -> noise.WeightRange:
        """A range with x in it, and with the last round's y, as an average may outlast a round."""
        earlier = np.array(self.last_returned.get(name, 0.0))
        return weight_range.including(noise.sampled(self.model[name])).including(earlier)

    def remark(self, remark: str) -> None:
        """As `note`, for what is no cause for a warning."""
        if self.enabled and remark not in self.remarks:
            self.remarks.append(remark)

    def of(self, name: str) -> NDArray:
        """c − c_i, for an array that has a control. Any other takes c as its c_i."""
        return np.asarray(self.global_control.get(name, 0) - self.control[name])

    def guarded_by(self, name: str) -> NDArray | None:
        """An array's part of the c_i in the guard's t = clip(⟨γ, c_i⟩ / ‖c_i‖², 0, 1).

        Each library takes that product itself, and `tests/step_cases.py` holds them all to it.
        """
        return self.control.get(name, self.global_control.get(name)) if self.guard else None

    def squared_control(self, names: Iterable[str]) -> float:
        """The guard's ‖c_i‖², for a step on these arrays. Where it is 0, t is 1."""
        names = sorted(names)
        for name in names:
            if name not in self._squares:
                control = self.guarded_by(name)
                self._squares[name] = 0.0 if control is None else squared_norm([control])
        return sum(self._squares[name] for name in names)

    def are_alike(self, one: str | None, other: str | None) -> bool:
        """Whether two arrays have the same correction. None stands for a site's own array."""
        first, second = (self.of(name) if name in self.control else 0.0 for name in (one, other))
        return bool(np.allclose(first, second, rtol=1e-6, atol=0))

    @contextmanager
    def discarding_on_error(self) -> Iterator[None]:
        """A block whose failure deletes the anchors that it has recorded."""
        try:
            yield
        except BaseException:
            self.discard_trace()
            raise

    def discard_trace(self) -> None:
        if self.trace:
            self.trace.discard()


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
    guard_factor: float | None = None  # the guard's mean t
    adaptive: bool = False  # the optimiser is Adam, or scales each weight's step as Adam does
    anchors: AnchorSummary = field(default_factory=AnchorSummary)
    ranges: dict[str, noise.WeightRange] = field(default_factory=dict)  # of some trained arrays

    def returned_samples(self) -> dict[str, list[float]]:
        """The next round's `Correction.last_returned`."""
        samples = {name: noise.sampled(self.end[name]) for name in self.ranges}
        return {name: row.tolist() for name, row in samples.items() if np.isfinite(row).all()}
