"""What the two strategies have in common."""

from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

from .._core.algorithm import Arrays
from .._core.errors import ScaffoldError
from .._server.run import Run
from .._server.settings import Settings
from .._server.state import global_control


@dataclass(frozen=True)
class Membership:
    weight: float | None  # 0 until the site has a control, and None under secure aggregation
    last_heard: int  # the round of the site's last accepted reply
    dormant: bool = False  # silent for so long that it is left out of c


class StrategyBase:
    def __init__(self, settings: Settings, **fedavg: Any) -> None:
        super().__init__(**fedavg)
        self._settings = settings
        self._opened: Run | None = None
        self._retired: dict[str, bool] = {}  # site → whether it is known to have been a member

    @property
    def control(self) -> Arrays:
        """A copy of the global control c, in float64, by parameter name."""
        return global_control(self._run.state.controls)

    @property
    def members(self) -> Mapping[str, Membership]:
        """The enrolled sites by id, each with ``weight``, ``last_heard`` and ``dormant``."""
        state = self._run.state
        return MappingProxyType(
            {
                site: Membership(state.controls.weight_of(site), member.last_heard, member.dormant)
                for site, member in state.members.sites.items()
            }
        )

    def check_control(self) -> float:
        """Check that c is the weighted mean of the controls of all members that are not dormant.

        This reads every control in the ledger. It returns the relative error, and raises
        ``ScaffoldError`` if that is more than rounding.
        """
        return self._run.state.controls.check()

    def retire(self, site: str | int) -> None:
        """Take a site out of c, and out of the run, for good.

        Call it from ``evaluate_fn``, or before resuming a run.
        """
        if self._opened:
            self._retire(self._opened, str(site))
        else:
            self._retired[str(site)] = False

    def stop(self) -> None:
        """Train no further round, and let the run return its result. For ``evaluate_fn``."""
        self._run.stopped = True

    @property
    def _run(self) -> Run:
        if not self._opened:
            raise ScaffoldError("The strategy has no sites yet. Ask once its run has started.")
        return self._opened

    def _open(self, model: Arrays, fraction: float, minimum: int) -> Run:
        if self._opened:
            with self._opened.ending():  # an interrupt may have left its round open
                self._opened = None
        run = self._opened = Run(self._settings, model, sampling(fraction, minimum))
        for site in list(self._retired):
            self._retire(run, site)
        return run

    def _retire(self, run: Run, site: str) -> None:
        members = run.state.members
        if not (self._retired.pop(site, False) or site in members.sites or site in members.retired):
            raise ValueError(f"Cannot retire {site!r}: it is not one of the strategy's members.")
        self._retired[site] = True
        run.retire(site)


def sampling(fraction: float, minimum: int) -> dict[str, float]:
    return {"fraction": float(fraction), "minimum": int(minimum)}


def cohort_size(sites: int, fraction: float, minimum: int) -> int:
    return max(int(sites * float(fraction) + 1e-9), int(minimum))  # 0.29 · 100 is just below 29


def refuse_other_strategies(kind: type, ours: type, fedavg: type, methods: tuple[str, str]) -> None:
    """Raise if a class also inherits training from a strategy that cannot work with ours."""
    (_, aggregate), order = methods, kind.__mro__
    for other in order:
        if other in ours.__mro__ or other in fedavg.__mro__:
            continue
        ignored = order.index(other) > order.index(ours) and vars(other).keys() & set(methods)
        if ignored or (other.__module__.startswith("flwr.") and aggregate in vars(other)):
            raise TypeError(
                f"{kind.__name__} cannot inherit from both {ours.__name__} and {other.__name__}. "
                f"Inherit from {ours.__name__} alone, which takes server_momentum and "
                'server_optimizer="adam".'
            )
