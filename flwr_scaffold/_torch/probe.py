"""A few weights, sampled on their device before and after each step, and read once."""

import numpy as np
import torch

from .._core.algorithm import sample_places
from .._site import noise
from .._site.path import Path
from .tensors import to_array

_STACK = 512  # samples, as a tensor takes far more room than a few values


def worth_probing(parameters: list[torch.Tensor]) -> list[torch.Tensor]:
    """The first, the largest and the last. Probing all of them would slow every step down."""
    chosen = dict.fromkeys([parameters[0], max(parameters, key=torch.numel), parameters[-1]])
    return [parameter for parameter in chosen if parameter.numel()]


class Probe:
    """Samples one parameter at the places of `noise.sampled`."""

    def __init__(self, parameter: torch.Tensor) -> None:
        self._parameter = parameter
        self._samples: list[torch.Tensor] = []
        self._stacks: list[torch.Tensor] = []
        self._is_corrected: list[bool] = []  # for each sample
        self._locate()

    def look(self, *, corrected: bool = True) -> None:
        """Take a sample. Call it once before each step, and once after."""
        self._is_corrected.append(corrected)
        if len(self._samples) == _STACK:
            self._stacks, self._samples = [*self._stacks, torch.stack(self._samples)], []
        if self._parameter.data_ptr() != self._address:  # a loop may assign to `.data`
            self._locate()
        self._samples.append(self._flat.index_select(0, self._offsets))

    def inspect(self, name: str, *, refuses_noise: bool) -> tuple[noise.WeightRange, bool]:
        """The weights' range over all steps, and whether the loop has undone corrected ones."""
        rows = to_array(torch.cat([*self._stacks, torch.stack(self._samples)])).astype(np.float64)
        corrected = rows[self._is_corrected]
        path, corrected_path = Path(rows[::2], rows[1::2]), Path(corrected[::2], corrected[1::2])
        with np.errstate(invalid="ignore", over="ignore"):
            if refuses_noise and path.is_finite and path.has_noise_between_steps():
                raise noise.refusal(
                    f"between steps, {name!r} keeps leaving the range of those steps"
                )
            return path.weight_range(), path.is_finite and corrected_path.has_undone_steps()

    def _locate(self) -> None:
        """Find the places in the parameter's memory. `Tensor.take` has no kernel on Apple's MPS."""
        parameter = torch.atleast_1d(self._parameter.detach())
        places = np.unravel_index(sample_places(parameter.numel(), noise.SAMPLES), parameter.shape)
        offsets = np.dot(parameter.stride(), places)
        self._offsets = torch.from_numpy(offsets).to(parameter.device)
        self._flat = parameter.as_strided((int(offsets.max()) + 1,), (1,))
        self._address = parameter.data_ptr()
