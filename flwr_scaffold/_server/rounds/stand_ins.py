"""Buffers have no control to speak for a busy site, so its last ones stand in for it."""

from collections.abc import Iterable

from ..._core.algorithm import Arrays, CohortMean
from ..._core.layout import Layout
from ..stored.scratch import Parked, Scratch


class StandIns:
    """Each site's last buffers of floats, on disk, with the weight that they counted with."""

    def __init__(self) -> None:
        self._disk = Scratch()
        self._last: dict[str, tuple[float, Parked]] = {}

    def keep(self, site: str, weight: float, buffers: Arrays) -> None:
        self._last.pop(site, None)
        floats = {name: each for name, each in buffers.items() if each.dtype.kind == "f"}
        if weight and floats:
            self._last[site] = weight, Parked({"buffers": floats}, self._disk)

    def add_to(self, mean: CohortMean, sites: Iterable[str], chance: float, layout: Layout) -> None:
        """Each counts with the `chance` that it would have been sampled, had it been free."""
        for site in sorted(self._last.keys() & sites):
            weight, parked = self._last[site]
            buffers = parked.read()["buffers"].items()
            mean.stand_in(
                chance * weight, {k: v for k, v in buffers if layout.roles[k] == "buffer"}
            )
