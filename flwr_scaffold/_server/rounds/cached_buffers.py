"""Buffers have no control to speak for a busy site, so its last ones stand in for it."""

from collections.abc import Iterable

from ..._core.algorithm import Arrays, CohortMean
from ..._core.layout import Layout
from ..stored.spill import Spilled, SpillFile


class CachedBuffers:
    """Each site's last buffers of floats, on disk, with the weight that they counted with."""

    def __init__(self) -> None:
        self._disk = SpillFile()
        self._last: dict[str, tuple[float, Spilled]] = {}

    def keep(self, site: str, weight: float, buffers: Arrays) -> None:
        self._last.pop(site, None)
        floats = {name: each for name, each in buffers.items() if each.dtype.kind == "f"}
        if weight and floats:
            self._last[site] = weight, Spilled({"buffers": floats}, self._disk)

    def add_to(self, mean: CohortMean, sites: Iterable[str], chance: float, layout: Layout) -> None:
        """Each counts with the `chance` that it would have been sampled, had it been free."""
        for site in sorted(self._last.keys() & sites):
            weight, spilled = self._last[site]
            buffers = spilled.read()["buffers"].items()
            mean.stand_in(
                chance * weight, {k: v for k, v in buffers if layout.roles[k] == "buffer"}
            )
