"""The best round so far by the metric that `monitor` names, and the early stop."""

import math

from pydantic import BaseModel, ConfigDict

from .._core.messages import Payload
from .settings import Settings

_MOST_INCOMPLETE = 10  # evaluations in a row that lack a site, before it counts as gone


class Best(BaseModel):
    """A round, with its value of the metric and its model."""

    model_config = ConfigDict(arbitrary_types_allowed=True)

    monitor: str
    mode: str
    round: int
    value: float
    sites: set[str]  # that the value is the mean of, where an evaluation asks them all
    last_compared: int  # the latest round that it has been compared with
    incomplete: int = 0  # evaluations since then, which lacked some of the sites
    arrays: Payload = {}  # but for the frozen ones

    def is_for(self, settings: Settings) -> bool:
        return (self.monitor, self.mode) == (settings.monitor, settings.better)

    def is_out_of_patience(self, settings: Settings) -> bool:
        return self.last_compared - self.round >= (settings.patience or math.inf)


def better_of(best: Best | None, new: Best) -> Best | None:
    """The better of two rounds. Means over different sites cannot be compared.

    So a round that lacks a site is passed over. If the sites have changed for good, the new round
    takes over.
    """
    is_finite = math.isfinite(new.value)
    if not best:
        return new if is_finite else None
    if is_finite and new.sites < best.sites and best.incomplete < _MOST_INCOMPLETE:
        return best.model_copy(update={"incomplete": best.incomplete + 1})
    is_better = new.value > best.value if best.mode == "max" else new.value < best.value
    if is_finite and (is_better or new.sites != best.sites):
        return new
    return best.model_copy(update={"last_compared": new.round, "incomplete": 0})
