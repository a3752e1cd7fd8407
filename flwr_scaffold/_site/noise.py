"""Refusing to send a control that the user's own noise has missed.

The control is the mean of the gradients that the optimiser was given. Noise that is added later
hides the weights, and leaves the control exact. This file finds such noise in the weights, and
`monitor` finds it inside a step.
"""

from dataclasses import dataclass

import numpy as np

from .._core.algorithm import Arrays, NDArray, sample
from .._core.errors import ScaffoldError

SAMPLES = 64  # the weights that are followed in one array
ROUNDING = 1 / 250  # just over the relative error of rounding to 8 bits


def refusal(what_was_seen: str) -> ScaffoldError:
    return ScaffoldError(
        f"The site will not send its gradient: {what_was_seen}. If that is noise for privacy, it "
        "does not protect the control, which is the mean of the raw gradients. Add the noise "
        "before the optimiser's step, as Opacus does. If the server may see those gradients, give "
        "the site send_raw_gradients=True."
    )


def random_step(optimizer: str) -> ScaffoldError:
    return refusal(f"{optimizer} draws random numbers inside its step")


def sampled(array: NDArray) -> NDArray:
    """The weights that are followed in this array."""
    return sample(array, SAMPLES).astype(float)


def has_diverged(weights: NDArray) -> bool:
    return not (np.abs(weights) < 1e19).all()


@dataclass(frozen=True)
class WeightRange:
    """Where the `sampled` weights of one array went during a round's steps."""

    lowest: NDArray
    highest: NDArray
    longest_step: NDArray
    last: NDArray  # where the last step left them

    def including(self, *weights: NDArray) -> "WeightRange":
        rows = np.stack(np.broadcast_arrays(self.lowest, self.highest, *weights))
        return WeightRange(rows.min(0), rows.max(0), self.longest_step, self.last)

    def holds(self, returned: NDArray) -> bool:
        """Whether the returned array shows no noise.

        An average, an earlier model, a mask and a shrinkage all stay between zero and the steps.
        A rounding, a clamp and a common factor may not, so each of those has a test of its own.
        """
        if has_diverged(self.last):  # the server will say so
            return True
        weights, margin = sampled(returned), step_margin(self.longest_step)
        nearest = weights.clip(self.lowest.clip(max=0) - margin, self.highest.clip(min=0) + margin)
        if np.array_equal(weights, nearest):
            return True
        is_outside = np.abs(weights - nearest) > ROUNDING * float(np.abs(returned).max())
        pairs = zip(weights[is_outside], nearest[is_outside], strict=True)
        are_levels = all(_is_next_level(weight, edge, returned) for weight, edge in pairs)
        return are_levels or _is_multiple(weights, self.last)


def refuse_outside(ranges: dict[str, WeightRange], returned: Arrays) -> None:
    """Raise if an array lies outside the range that its steps went through."""
    for name, weight_range in ranges.items():
        if not weight_range.holds(returned[name]):
            raise refusal(f"{name!r} ends outside the range that its steps went through")


def step_margin(longest_step: NDArray) -> NDArray:
    """How far each weight may lie outside its range: one step of its own, or an average one."""
    return np.asarray(np.maximum(longest_step, longest_step.mean()))


def _is_next_level(weight: float, edge: float, array: NDArray) -> bool:
    """Whether a weight was moved to a clamp's bound, or rounded to the next point of a grid.

    Such a value is a short decimal, is shared with other weights, or is a simple fraction of the
    largest one. And the array has no value between it and the edge of the range.
    """
    value, share = array.dtype.type(weight), abs(weight) / np.abs(array).max()
    multiples = share * np.arange(2, 128)
    is_level = (
        value == array.dtype.type(round(weight, 3))
        or np.count_nonzero(np.abs(array) == abs(value)) > 1
        or (share < 1 and np.isclose(multiples, multiples.round(), rtol=1e-6).any())
    )
    low, high = sorted([value, array.dtype.type(edge)])
    return bool(is_level and not ((low < array) & (array < high)).any())


def _is_multiple(weights: NDArray, last: NDArray) -> bool:
    """Whether the weights were all scaled by one factor. For a single number that says nothing."""
    factor = weights @ last / (last @ last or 1.0)
    return weights.size > 1 and np.allclose(weights, factor * last, rtol=ROUNDING / 4, atol=0)
