"""What the two strategies have in common."""

from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType

from .._core.algorithm import Arrays
from .._core.errors import ScaffoldError
from .coordinator import Coordinator
from .settings import Settings


@dataclass(frozen=True)
class Membership:
    weight: float
    last_heard: int  # the round of the site's last accepted reply


class StrategyBase:
    _settings: Settings
    _opened: Coordinator | None = None
    _to_retire: tuple[str, ...] = ()

    @property
    def control(self) -> Arrays:
        """A copy of the global control c, in float64, by parameter name."""
        return dict(self._run.ledger.mean())

    @property
    def members(self) -> Mapping[str, Membership]:
        """The enrolled sites by id, each with its ``weight`` and ``last_heard`` round."""
        members = self._run.ledger.members.items()
        return MappingProxyType(
            {site: Membership(each.weight, each.last_heard) for site, each in members}
        )

    def check_control(self) -> float:
        """Check that c is the weighted mean of all members' controls (L5).

        This reads every control in the ledger. It returns the relative error, and raises
        ``ScaffoldError`` if that is more than rounding.
        """
        return self._run.ledger.check()

    def retire(self, site: str | int) -> None:
        """Take a site out of c, and out of the run, for good.

        Call it from ``evaluate_fn``, or before resuming a run.
        """
        if self._opened:
            self._opened.retire(str(site))
        else:
            self._to_retire += (str(site),)

    @property
    def _run(self) -> Coordinator:
        if not self._opened:
            raise ScaffoldError("The strategy has no sites yet. Ask once its run has started.")
        return self._opened

    def _open(self, model: Arrays, fraction: float, minimum: int) -> Coordinator:
        run = self._opened = Coordinator(self._settings, model, float(fraction), int(minimum))
        with run.working():
            for site in self._to_retire:
                run.retire(site)
        return run
