"""Each site's last buffers, such as BatchNorm's statistics, for the rounds in which it is busy.

A control keeps a busy site's loss in the model. Buffers have no control, so these do that job.
"""

from collections.abc import Iterable

from ..._core.algorithm import Arrays, CohortMean
from ..._core.layout import Layout
from ..stored.spill import Spilled, SpillFile


class CachedBuffers:
    """Each site's last buffers of floats, on disk, with the weight that they counted with."""

    def __init__(self, file: SpillFile) -> None:
        self._file = file
        self._last: dict[str, tuple[float, Spilled]] = {}

    def keep(self, site: str, weight: float, buffers: Arrays) -> None:
        self._last.pop(site, None)
        floats = {name: buffer for name, buffer in buffers.items() if buffer.dtype.kind == "f"}
        if weight and floats:
            self._last[site] = weight, Spilled({"buffers": floats}, self._file)

    def add_to(self, mean: CohortMean, sites: Iterable[str], chance: float, layout: Layout) -> None:
        """Count each site with the `chance` that it would have been sampled, had it been idle."""
        for site in sorted(self._last.keys() & sites):
            weight, spilled = self._last[site]
            arrays = spilled.read()["buffers"].items()
            buffers = {name: array for name, array in arrays if layout.roles[name] == "buffer"}
            mean.add_cached(chance * weight, buffers)
