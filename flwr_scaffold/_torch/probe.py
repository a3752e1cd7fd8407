"""A few weights, sampled on their device before and after each step, and read once."""

import numpy as np
import torch

from .._core.algorithm import sample_places
from .._site.path import Path
from .tensors import to_array

_STACK = 512  # samples, as a tensor takes far more room than a few values


class Probe:
    """Samples one parameter at the places of `algorithm.sample`."""

    def __init__(self, parameter: torch.Tensor) -> None:
        self._parameter = parameter
        self._places = torch.from_numpy(sample_places(parameter.numel())).to(parameter.device)
        self._samples: list[torch.Tensor] = []
        self._stacks: list[torch.Tensor] = []

    def look(self) -> None:
        """Take a sample. Call it once before each step, and once after."""
        if len(self._samples) == _STACK:
            self._stacks, self._samples = [*self._stacks, torch.stack(self._samples)], []
        self._samples.append(self._parameter.take(self._places))

    def path(self) -> Path:
        rows = to_array(torch.cat([*self._stacks, torch.stack(self._samples)])).astype(np.float64)
        return Path(before=rows[::2], after=rows[1::2])
