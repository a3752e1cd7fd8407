"""What a few sampled weights tell about a loop: undone steps, and changes after the last one."""

from dataclasses import dataclass

import numpy as np

from .._core.algorithm import NDArray, sample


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

    def ends_at(self, returned: NDArray) -> bool:
        """Whether the returned array is what the last step left, or plainly harmless.

        Those are a rounding, a mask, a clamp, a common factor, and where an earlier step began.
        """
        last, now = self.after[-1], sample(returned).astype(float)
        has_16_bits = not (now.astype(np.float32).view(np.uint32) & 0x1FFF).any()
        rounding = np.abs(last) * (2.0**-7 if has_16_bits else 2.0**-21) + 2.0**-24 * has_16_bits
        changed = (np.abs(now - last) > rounding) & (now != 0) & (self.before != now).all(0)
        if not changed.any():
            return True
        for bound, is_beyond in (returned.min(), last < now), (returned.max(), last > now):
            if np.count_nonzero(returned == bound) > 1:
                changed &= ~(is_beyond & (now == bound))
        # One number is a multiple of any other, unless the loop scales it between steps too.
        is_telling = last.size > 1 or (self.before[1:] != self.after[:-1]).any()
        factor = now @ last / (last @ last or 1.0)
        is_scaled = is_telling and (np.abs(now - factor * last) <= 2 * rounding).all()
        return bool(is_scaled or not changed.any())
