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
        self._samples: list[torch.Tensor] = []
        self._stacks: list[torch.Tensor] = []
        self._locate()

    def look(self) -> None:
        """Take a sample. Call it once before each step, and once after."""
        if len(self._samples) == _STACK:
            self._stacks, self._samples = [*self._stacks, torch.stack(self._samples)], []
        if self._parameter.data_ptr() != self._address:  # a loop may assign to `.data`
            self._locate()
        self._samples.append(self._flat.index_select(0, self._offsets))

    def path(self) -> Path:
        rows = to_array(torch.cat([*self._stacks, torch.stack(self._samples)])).astype(np.float64)
        return Path(before=rows[::2], after=rows[1::2])

    def _locate(self) -> None:
        """Find the places in the parameter's memory. `Tensor.take` has no kernel on Apple's MPS."""
        parameter = torch.atleast_1d(self._parameter.detach())
        places = np.unravel_index(sample_places(parameter.numel()), parameter.shape)
        offsets = np.dot(parameter.stride(), places)
        self._offsets = torch.from_numpy(offsets).to(parameter.device)
        self._flat = parameter.as_strided((int(offsets.max()) + 1,), (1,))
        self._address = parameter.data_ptr()
