"""The best round so far by the metric that `monitor` names, and the early stop."""

import math
from collections.abc import Mapping

from pydantic import BaseModel, ConfigDict

from .._core.algorithm import Arrays
from .._core.errors import ScaffoldError, listed
from .._core.messages import Payload
from .settings import Settings


class Best(BaseModel):
    """A round, with its value of the metric and its model."""

    model_config = ConfigDict(arbitrary_types_allowed=True)

    monitor: str
    mode: str
    round: int
    value: float
    last_measured: int  # the latest round that gave the metric a value
    arrays: Payload = {}  # but for the frozen ones

    def is_for(self, settings: Settings) -> bool:
        return (self.monitor, self.mode) == (settings.monitor, settings.better)

    def is_out_of_patience(self, settings: Settings) -> bool:
        return self.last_measured - self.round >= (settings.patience or math.inf)


def better_of(
    best: Best | None, settings: Settings, number: int, metrics: Mapping[str, float], model: Arrays
) -> Best | None:
    """The best round, once this one is counted. A round without the metric changes nothing."""
    monitor, mode = settings.monitor, settings.better
    assert monitor and mode
    if (value := metrics.get(monitor)) is None:
        kind = monitor.partition("/")[0]
        if not best and (others := [name for name in metrics if name.startswith(f"{kind}/")]):
            raise ScaffoldError(
                f"monitor={monitor!r} names no metric of round {number}, which has "
                f"{listed(others)}. Name one of those. With a state_dir, a rerun goes on from here."
            )
        return best
    sign = 1 if mode == "max" else -1
    if math.isfinite(value) and (not best or sign * value > sign * best.value):
        return Best(
            monitor=monitor,
            mode=mode,
            round=number,
            value=value,
            last_measured=number,
            arrays=model,
        )
    return best and best.model_copy(update={"last_measured": number})
