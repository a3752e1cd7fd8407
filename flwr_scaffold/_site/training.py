"""What the local steps are given, and what they give back. Arrays only."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np

from .._core.algorithm import Arrays, NDArray
from . import notices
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
    keeps_anchors: bool = False
    trace: Trace | None = None
    notices: list[str] = field(default_factory=list)  # see `notices`

    def note(self, notice: str) -> None:
        """Keep a notice for the user. Without controls there is nothing to tell."""
        if self.enabled and notice not in self.notices:
            self.notices.append(notice)

    def look_over(self, training: "LocalResult") -> None:
        """Note what the result shows of the loop, whichever library has trained."""
        if notices.mask_has_moved(self.control, training.mean_gradient):
            self.note(notices.MOVING_MASK)

    def control_of(self, name: str) -> NDArray | None:
        """An array's c_i. Where the site has none it takes c, so that nothing is corrected."""
        return self.control.get(name, self.global_control.get(name))

    def of(self, name: str) -> NDArray | None:
        """c − c_i, unless that is sure to be zero."""
        if name not in self.control:
            return None
        return np.asarray(self.global_control.get(name, 0) - self.control[name])

    def are_alike(self, one: str | None, other: str | None) -> bool:
        """Whether two arrays have the same correction. None stands for a site's own array."""
        pair = (self.of(one or ""), self.of(other or ""))
        first, second = (np.zeros(()) if each is None else each for each in pair)
        return bool(np.allclose(first, second, rtol=1e-6, atol=0))

    @contextmanager
    def discarding_on_error(self) -> Iterator[None]:
        """A block whose failure deletes the anchors that it has recorded."""
        try:
            yield
        except BaseException:
            if self.trace:
                self.trace.discard()
            raise


@dataclass(kw_only=True)
class LocalResult:
    """What the local steps gave: the new control, and where the model went."""

    steps: int  # K
    mean_gradient: Arrays  # (1/K) Σ γ_k, which is the new control (L1)
    start: Arrays  # x, for the arrays that were trained
    end: Arrays  # y
    buffers: Arrays = field(default_factory=dict)  # the other arrays that changed
    ties: dict[str, str] = field(default_factory=dict)
    step_sums: dict[str, float] = field(default_factory=dict)  # Kη, under plain SGD
    gate: float | None = None  # the guard's mean t
    anchors: AnchorSummary = field(default_factory=AnchorSummary)
