"""The controls when the server may see only sums."""

from typing import Any

import numpy as np
from pydantic import BaseModel, ConfigDict

from ..._core.contribution import Contribution, Ranges
from ..._core.messages import Payload
from .ledger import Entry


class Totals(BaseModel):
    """Σ w_i c_i and Σ w_i, and for each site the id of the last sum that counted it."""

    model_config = ConfigDict(arbitrary_types_allowed=True)

    total: Payload = {}  # Σ w_i c_i, in float64
    weight: float = 0.0
    squared_norms: float = 0.0  # Σ w_i‖c_i‖²
    ids: dict[str, str] = {}
    admitted: set[str] = set()  # any other member is waiting to join
    stale: bool = False  # the total holds a part that no site has
    ranges: Ranges = None  # of the values that the next sum has room for

    def add(self, summed: Contribution, ids: dict[str, str]) -> None:
        """Count one secure sum, and note its id for the sites in it."""
        for name, trainers in summed.trained.items():
            if (key := f"control/{name}") in summed.arrays and (trainers or name in self.total):
                self.total[name] = np.asarray(self.total.get(name, 0) + summed.arrays[key])
        self.weight += summed.figures["weight change"]
        self.squared_norms += summed.figures["norm change"]
        self.ids |= ids

    @property
    def entries(self) -> dict[str, Entry]:
        """What is known of each site's part: the sums hide it all."""
        return {}

    def counted(self) -> dict[str, Entry]:
        return self.entries

    def clear(self) -> None:
        """Forget every site's part, before all are summed afresh."""
        self.total, self.weight, self.squared_norms = {}, 0.0, 0.0
        self.ids, self.stale = {}, False

    def remove(self, site: str) -> None:
        """Mark the total as stale, since nobody's part can be taken out of it."""
        self.stale |= self.ids.pop(site, None) is not None

    suspend = remove

    def metadata(self) -> dict[str, Any]:
        """What a checkpoint must hold besides `total`."""
        return self.model_dump() | {"admitted": sorted(self.admitted)}
