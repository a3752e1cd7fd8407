"""A state folder, read without disturbing it, and its table of sites."""

import math
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .._core.errors import ScaffoldError
from .._server import checkpoint, history
from .._server.ledger import Ledger, Member

OUTCOMES = "accepted", "repaired", "missed"


@dataclass(frozen=True)
class Run:
    folder: Path
    progress: checkpoint.Progress
    members: dict[str, Member]
    lines: list[dict[str, Any]]
    sound: bool
    verdict: str

    @classmethod
    def read(cls, folder: Path) -> "Run":
        if not (folder / checkpoint.CHECKPOINT).is_file():
            cause = "holds no SCAFFOLD checkpoint" if folder.is_dir() else "is not a folder"
            raise ScaffoldError(f"{folder} {cause}. Name the state_dir of a strategy.")
        ledger = Ledger(folder / checkpoint.CONTROLS, durable=False)
        progress, _ = checkpoint.load(folder, ledger)
        try:
            sound, verdict = True, f"holds, with a relative error of {ledger.check():.1e}"
        except ScaffoldError as error:
            if checkpoint.load(folder, ledger)[0] != progress:  # a live run has moved on
                return cls.read(folder)
            sound, verdict = False, f"FAILS. {error}"
        lines = history.read(folder, progress.round)
        return cls(folder, progress, ledger.members, lines, sound, verdict)

    def series(self, kind: str, metric: str) -> dict[int, float]:
        return {
            line["round"]: line["metrics"][metric]
            for line in self.lines
            if line["kind"] == kind and metric in line["metrics"]
        }

    def events(self, outcome: str) -> list[tuple[int, str]]:
        return [(line["round"], site) for line in self.lines for site in line.get(outcome, [])]

    def sites(self) -> list[str]:
        """All that ever took part, with numbers in their natural order."""
        sites = {*self.members, *(site for each in OUTCOMES for _, site in self.events(each))}
        return sorted(sites, key=lambda site: (len(site) if site.isdigit() else math.inf, site))


def printable(text: str) -> str:
    """A site's id is untrusted: it must not steer a terminal."""
    return text if text.isprintable() else repr(text)


def describe(run: Run) -> str:
    counts = [Counter(site for _, site in run.events(outcome)) for outcome in OUTCOMES]
    rows = [["site", "weight", "control norm", "last heard", *OUTCOMES]]
    for site in run.sites():
        facts = ["retired", "-", "-"]
        if member := run.members.get(site):
            norm = math.sqrt(member.squared_norm)
            facts = [f"{member.weight:.10g}", f"{norm:.3g}", f"round {member.last_heard}"]
        rows.append([printable(site), *facts, *(str(count[site]) for count in counts)])
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    table = ["  ".join([site.ljust(first), *map(str.rjust, rest, widths)]) for site, *rest in rows]
    title = f"{printable(str(run.folder))}: {run.progress.round} rounds, {len(run.members)} members"
    return "\n".join([title, *table, f"L5 (c is the mean of the sites' controls) {run.verdict}"])
