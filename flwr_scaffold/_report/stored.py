"""A state folder, read without disturbing it."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .._core.errors import ScaffoldError
from .._server.reported import history
from .._server.state import State
from .._server.stored import checkpoint
from .._server.stored.ledger import Ledger

OUTCOMES = "accepted", "repaired", "missed"
_TRIES = 3  # to check a live run between two of its commits


@dataclass(frozen=True)
class StoredRun:
    """A run's checkpoint and history, and whether its controls add up."""

    folder: Path
    state: State
    lines: list[dict[str, Any]]
    sound: bool
    verdict: str

    @classmethod
    def read(cls, folder: Path) -> "StoredRun":
        state, sound, verdict = _load_and_check(folder)
        kept = "round", "kind", "metrics", *OUTCOMES
        lines = [
            {key: line[key] for key in kept if key in line}
            for line in history.read(folder, state.round)
        ]
        return cls(folder, state, lines, sound, verdict)

    def series(self, kind: str, metric: str) -> dict[int, float]:
        """One metric's values, by round."""
        return {
            line["round"]: line["metrics"][metric]
            for line in self.lines
            if line["kind"] == kind and metric in line["metrics"]
        }

    def own_metrics(self) -> list[tuple[str, str]]:
        """The user's metrics by kind and name, evaluations before training."""
        found = {
            (kind, name): None
            for kind in ("central", "federated", "train")
            for line in self.lines
            for name in (line["metrics"] if line["kind"] == kind else ())
            if not name.startswith("scaffold/")
        }
        return list(found)

    def traffic(self, last_round: int) -> float | None:
        """Bytes down and up, to the end of a round. Format 1 did not record them."""
        sent, received = (self.series("train", f"scaffold/bytes-{k}") for k in ("sent", "received"))
        rounds = range(1, last_round + 1)
        return sum(sent[k] + received[k] for k in rounds) if sent.keys() >= set(rounds) else None

    def events(self, outcome: str) -> list[tuple[int, str]]:
        """Each round and site with this outcome."""
        return [(line["round"], site) for line in self.lines for site in line.get(outcome, [])]

    def sites(self) -> list[str]:
        """All that ever took part, with numbers in their natural order."""
        sites = {site for outcome in OUTCOMES for _, site in self.events(outcome)}
        sites |= self.state.members.sites.keys()
        return sorted(sites, key=lambda site: (len(site) if site.isdigit() else math.inf, site))


def _load_and_check(folder: Path) -> tuple[State, bool, str]:
    state, _ = checkpoint.load(folder)
    if not state.settings.controls:
        return state, True, "there is none, as the run has controls=False."
    for _ in range(_TRIES):
        if not isinstance(state.controls, Ledger):
            hidden = "secure aggregation hides each site's weight and control"
            return state, True, f"not checked, as {hidden}."
        try:
            return state, True, f"holds, with a relative error of {state.controls.check():.1e}"
        except ScaffoldError as error:
            latest, _ = checkpoint.load(folder)
            if latest.controls.metadata() == state.controls.metadata():
                return state, False, f"FAILS. {error}"
            state = latest
    return state, True, "not checked, as the run is live and kept moving on. Try when it has ended."
