"""What a few weights, sampled before and after each step, show of a loop.

The samples stay on their device, and are read once, when the loop has ended.
"""

import numpy as np
import torch

from .._core.algorithm import NDArray, sample_places
from .._site import noise
from .tensors import to_array

_STACK = 512  # samples that are joined into one tensor, as each tensor has a large overhead
_JUMPS_LOOKED_AT = 16  # later on, the range is so wide that noise seldom leaves it


def probes_for(parameters: list[torch.Tensor]) -> dict[int, "Probe"]:
    """Probes for the first, the largest and the last, by id. More would slow every step down."""
    chosen = parameters[0], max(parameters, key=torch.numel), parameters[-1]
    return {id(parameter): Probe(parameter) for parameter in chosen if parameter.numel()}


class Probe:
    """Samples one parameter, at the places of `noise.sampled`."""

    def __init__(self, parameter: torch.Tensor) -> None:
        self._parameter, self._address = parameter, -1
        self._samples: list[torch.Tensor] = []
        self._stacks: list[torch.Tensor] = []
        self._is_corrected: list[bool] = []  # for each sample

    def look(self, *, corrected: bool = True) -> None:
        """Take a sample. Call it once before each step, and once after."""
        self._is_corrected.append(corrected)
        if len(self._samples) == _STACK:
            self._stacks, self._samples = [*self._stacks, torch.stack(self._samples)], []
        if self._parameter.data_ptr() != self._address:  # a loop may assign to `.data`
            self._locate()
        self._samples.append(self._flat.index_select(0, self._offsets))

    def inspect(self, name: str, *, refuses_noise: bool) -> tuple[noise.WeightRange, bool]:
        """The weights' range over all steps, and whether the loop has undone corrected steps."""
        rows = to_array(torch.cat([*self._stacks, torch.stack(self._samples)])).astype(np.float64)
        before, after, corrected = rows[::2], rows[1::2], rows[self._is_corrected]
        if noise.has_diverged(rows):  # the server will say so
            return noise.WeightRange(*np.full((4, rows.shape[1]), np.nan)), False
        found = noise.WeightRange(rows.min(0), rows.max(0), abs(after - before).max(0), after[-1])
        if refuses_noise and _keeps_leaving_its_range(before, after):
            raise noise.refusal(f"between steps, {name!r} keeps leaving the range of those steps")
        return found, _has_undone_steps(corrected[::2], corrected[1::2])

    def _locate(self) -> None:
        """Find the places in the parameter's memory. `Tensor.take` has no kernel on Apple's MPS."""
        parameter = torch.atleast_1d(self._parameter.detach())
        places = np.unravel_index(sample_places(parameter.numel(), noise.SAMPLES), parameter.shape)
        offsets = np.dot(parameter.stride(), places)
        self._offsets = torch.from_numpy(offsets).to(parameter.device)
        self._flat = parameter.as_strided((int(offsets.max()) + 1,), (1,))
        self._address = parameter.data_ptr()


def _jumps(before: NDArray, after: NDArray) -> NDArray:
    """The steps that did not begin where the last one ended. Each step has a row in the arrays."""
    return np.flatnonzero((before[1:] != after[:-1]).any(1)) + 1


def _keeps_leaving_its_range(before: NDArray, after: NDArray) -> bool:
    """Whether most jumps take the weights out of the range that they have had so far.

    Noise does that. A projection may do it once, to weights that began outside its bounds.
    """
    jumps = _jumps(before, after)[:_JUMPS_LOOKED_AT]
    lowest = np.minimum.accumulate(np.minimum(before, after).clip(max=0))[jumps - 1]
    highest = np.maximum.accumulate(np.maximum(before, after).clip(min=0))[jumps - 1]
    moved = before[jumps]
    margin = noise.step_margin(abs(after - before).max(0)) + noise.ROUNDING * abs(moved)
    leaves = ((moved < lowest - margin) | (moved > highest + margin)).any(1)
    return bool(leaves.sum() > max(1, len(jumps) / 2))


def _has_undone_steps(before: NDArray, after: NDArray) -> bool:
    """Whether the weights were put back to where they had been, and went on from there."""
    if not (jumps := _jumps(before, after).tolist()):
        return False
    first_at = {row.tobytes(): k for k, row in reversed(list(enumerate(before)))}

    def goes_elsewhere(k: int) -> bool:  # a projection that has converged repeats the same step
        first = first_at[before[k].tobytes()]
        step, change = after[first] - before[first], after[k] - after[first]
        return bool(abs(change).max() > 1e-3 * abs(step).max())

    returns = np.array(list(filter(goes_elsewhere, jumps)), np.intp)
    # A clamp or a mask also takes a step back, but only that one, and to a bound or to zero.
    restored, undone, start = before[returns], after[returns - 1], before[returns - 1]
    further = (restored < np.minimum(start, undone)) | (restored > np.maximum(start, undone))
    return bool(further.any() or np.unique(restored[restored != undone]).size > 2)
