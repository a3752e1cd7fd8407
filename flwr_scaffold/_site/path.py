"""What a few sampled weights tell about a loop: their range, undone steps, and noise."""

from dataclasses import dataclass

import numpy as np

from .._core.algorithm import NDArray
from .noise import ROUNDING, WeightRange, step_margin

_JUMPS_LOOKED_AT = 16  # later on, the range is so wide that noise seldom leaves it


@dataclass(frozen=True)
class Path:
    """Some weights before and after each step, with a row for each step."""

    before: NDArray
    after: NDArray

    @property
    def is_finite(self) -> bool:
        return bool((np.abs(self.after) < 1e19).all())

    def has_undone_steps(self) -> bool:
        """Whether the weights were put back to where they had been, and went on from there."""
        before, after = self.before, self.after
        jumps = np.flatnonzero((before[1:] != after[:-1]).any(1)) + 1
        if not jumps.size:
            return False
        first_at = {row.tobytes(): k for k, row in reversed(list(enumerate(before)))}

        def goes_elsewhere(k: int) -> bool:  # a projection that has come to rest repeats its step
            first = first_at[before[k].tobytes()]
            step, change = after[first] - before[first], after[k] - after[first]
            return bool(np.abs(change).max() > 1e-3 * np.abs(step).max())

        returns = np.array([k for k in jumps.tolist() if goes_elsewhere(k)], np.intp)
        # A clamp or a mask also takes a step back, but only that one, and to a bound or to zero.
        restored, undone, start = before[returns], after[returns - 1], before[returns - 1]
        further = (restored < np.minimum(start, undone)) | (restored > np.maximum(start, undone))
        return bool(further.any() or np.unique(restored[restored != undone]).size > 2)

    def weight_range(self) -> WeightRange:
        rows, steps = np.concatenate([self.before, self.after]), np.abs(self.after - self.before)
        return WeightRange(rows.min(0), rows.max(0), steps.max(0), self.after[-1])

    def has_noise_between_steps(self) -> bool:
        """Whether the loop keeps moving the weights out of the range that they have had so far.

        A projection may do that once, to weights that did not start where it wants them.
        """
        before, after = self.before, self.after
        jumps = np.flatnonzero((before[1:] != after[:-1]).any(1))[:_JUMPS_LOOKED_AT]
        lowest = np.minimum.accumulate(np.minimum(before, after).clip(max=0))[jumps]
        highest = np.maximum.accumulate(np.maximum(before, after).clip(min=0))[jumps]
        moved = before[jumps + 1]
        margin = step_margin(np.abs(after - before).max(0)) + ROUNDING * np.abs(moved)
        leaves = ((moved < lowest - margin) | (moved > highest + margin)).any(1)
        return bool(leaves.sum() > max(1, len(jumps) / 2))
