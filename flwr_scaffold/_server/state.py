"""What the server carries from round to round."""

from dataclasses import dataclass
from statistics import fmean
from typing import Generic, TypeVar

import numpy as np

from .._core.algorithm import Arrays, control_dtype
from .._core.layout import Layout
from .best import Best
from .members import Members
from .model import Model
from .settings import Settings
from .stored.ledger import Ledger
from .stored.totals import Totals

C = TypeVar("C", Ledger, Totals)


@dataclass
class State(Generic[C]):
    """A run's model, members and controls: all that a checkpoint holds."""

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
    stored_best: Best | None = None  # it may be by a metric that the run monitors no longer
    is_adaptive: bool = False  # a site has trained with Adam or its kin
    is_edited: bool = False  # a subclass changes the result, so x is kept equal to that
    has_old_step: bool = False  # it began before format 5, and keeps the "auto" rules of then
    is_resumed: bool = False  # it was started before, even if that left no checkpoint

    @property
    def best(self) -> Best | None:
        """The best round by the metric that the run monitors."""
        best = self.stored_best
        return best if best and best.is_for(self.settings) else None

    def final_model(self) -> Arrays:
        """The best round's model if the run monitors a metric, and otherwise the last round's."""
        return self.model.result | (self.best.arrays if self.best else {})

    def trust(self, site: str | None) -> float:
        """The share of its weight that a site counts with, under `outlier_limit`."""
        entry = self.controls.entries.get(site or "")
        return entry.trust if entry else 1.0

    def shares(self) -> dict[str, float]:
        """w_i / Σ w for each member that is not dormant. An unknown weight counts as average."""
        sites, entries = self.members.sites.keys() - self.members.dormant(), self.controls.entries
        known = {site: entries[site].weight for site in sites & entries.keys()}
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
