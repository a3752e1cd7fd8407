"""What a few sampled weights tell about a loop: undone steps, and changes after the last one."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from .._core.algorithm import NDArray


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

    def has_strayed(self, returned: NDArray) -> bool:
        """Whether the returned values are no mix of the path's, as after noise.

        An average of the steps, an earlier step, a clamp and a mask all pass.
        """
        points = np.concatenate([self.before, self.after])
        # A loop that moves the weights between its steps may also do so after the last.
        habit = 4 * np.abs(self.before[1:] - self.after[:-1]).max(initial=0)
        has_16_bits = not (returned.astype(np.float32).view(np.uint32) & 0x1FFF).any()
        margin = habit + np.abs(points).max(0) * (2.0**-7 if has_16_bits else 2.0**-18)
        outside = (returned < points.min(0) - margin) | (returned > points.max(0) + margin)
        return bool((outside & (returned != 0)).any())

    def was_clipped(self, returned: NDArray, norm: Callable[[], float]) -> bool:
        """Whether the returned move is the path's, scaled down. `norm` gives the model's move."""
        if (self.before[1:] != self.after[:-1]).any():  # it may shrink them after each step
            return False
        start = self.before[0]
        whole, kept = self.after[-1] - start, returned - start
        if not (size := whole @ whole) or not 0 < (share := kept @ whole / size) < 0.999:
            return False
        rounding = 2.0**-20 * np.abs(start).max()
        if np.abs(kept - share * whole).max() > rounding + 1e-4 * np.abs(kept).max():
            return False
        # An average of the steps looks the same on a straight path, and so does a fixed mix with x.
        moves = self.after - start
        bend = np.abs(moves - np.outer(moves @ whole / size, whole)).max()
        is_bent = bend > 100 * rounding + 0.1 * np.abs(whole).max()
        return not _is_round(share) and (bool(is_bent) or _is_round(norm()))


def _is_round(number: float) -> bool:
    """Whether someone could have chosen it: it has two digits."""
    return math.isclose(number, float(f"{number:.2g}"), rel_tol=2e-5)
