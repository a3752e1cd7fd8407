"""What the server carries from round to round."""

from dataclasses import dataclass
from statistics import fmean
from typing import Generic, TypeVar

import numpy as np

from .._core.algorithm import Arrays, control_dtype
from .._core.layout import Layout
from .members import Members
from .model import Model
from .settings import Settings
from .stored.ledger import Ledger
from .stored.totals import Totals

C = TypeVar("C", Ledger, Totals)


@dataclass
class State(Generic[C]):
    """All that a checkpoint holds."""

    settings: Settings
    seed: int
    run_id: str  # names the run at the sites, through all its resumes
    round: int  # rounds completed
    layout: Layout
    fingerprints: dict[str, str]  # of the frozen arrays
    model: Model
    members: Members
    controls: C  # each site's control or, under secure aggregation, only their sum
    train_config: dict[str, str] | None = None  # a digest of each value; unknown before format 3
    is_adaptive: bool = False  # a site has trained with Adam or its kin
    has_old_step: bool = False  # it began before format 5, and keeps the "auto" rules of then
    is_resumed: bool = False  # it was started before, even if that left no checkpoint

    def shares(self) -> dict[str, float]:
        """w_i / Σ w for each member that is not dormant. An unknown weight counts as average."""
        sites = self.members.sites.keys() - self.members.dormant()
        known = {site: each.weight for site, each in self.controls.entries.items() if site in sites}
        average = fmean(known.values()) if known else 1.0
        return {site: known.get(site, average) / (average * len(sites)) for site in sites}

    def global_control(self, *, exact: bool) -> Arrays:
        """c, in float64 if `exact`, and otherwise in the precision that the sites use."""
        weight, x = self.controls.weight or 1.0, self.model.x
        return {
            name: np.divide(
                total, weight, out=np.empty(total.shape, float if exact else control_dtype(x[name]))
            )
            for name, total in self.controls.total.items()
        }
