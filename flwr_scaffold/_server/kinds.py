"""The two kinds of run. Which one it is gets decided here, and nowhere else."""

from pathlib import Path
from typing import Any, cast

from .._core.algorithm import Arrays
from .._core.errors import ScaffoldError, logger, naming
from .members import Backoff
from .reported.report import Report
from .rounds.cached_buffers import CachedBuffers
from .rounds.common import CohortSize
from .rounds.enrolment import Enrolment
from .rounds.link import Link, SecureLink
from .rounds.plain import PlainRound
from .rounds.secure import SecureRound, check_size
from .run import Run
from .settings import Settings
from .stored.checkpoint import CONTROLS
from .stored.ledger import Ledger, LedgerMetadata
from .stored.spill import SpillFile
from .stored.totals import Totals


def open_run(settings: Settings, model: Arrays, sampling: dict[str, Any]) -> Run[Any]:
    return (SecureRun if settings.secure_aggregation else PlainRun)(settings, model, sampling)


class PlainRun(Run[Ledger]):
    """A run that keeps each site's control in a ledger."""

    def __init__(self, settings: Settings, model: Arrays, sampling: dict[str, Any]) -> None:
        super().__init__(settings, model, sampling)
        ledger = self.state.controls
        with self.locked():
            if damaged := ledger.drop_damaged():
                logger.warning(
                    "The stored control of %s is damaged, and was dropped. A site without one "
                    "trains once without correction, which gives it a new one.",
                    naming(damaged),
                )
            ledger.check()
            ledger.prune()
        self._enrolment = Enrolment(self.state, ledger)
        self._spill_file = SpillFile()
        self._cached_buffers = CachedBuffers(self._spill_file)

    def check_control(self) -> float:
        return self.state.controls.check()

    def _no_controls(self, folder: Path | None) -> Ledger:
        return Ledger(folder and folder / CONTROLS, {}, LedgerMetadata())

    def _new_round(self, link: Link, report: Report, size: CohortSize) -> PlainRound:
        return PlainRound(
            self.state,
            link,
            report,
            size,
            file=self._spill_file,
            cached_buffers=self._cached_buffers,
            quorum=self.quorum,
        )

    def _save(self) -> None:
        """The checkpoint names controls, so they are on disk before it, and go only after it."""
        self.state.controls.flush()
        super()._save()
        self.state.controls.prune()


class SecureRun(Run[Totals]):
    """A run that sees only sums."""

    def __init__(self, settings: Settings, model: Arrays, sampling: dict[str, Any]) -> None:
        check_size(model, settings.controls)
        super().__init__(settings, model, sampling)
        self._enrolment = Enrolment(self.state, None)
        self._untrained: dict[str, Backoff] = {}

    def check_control(self) -> float:
        raise ScaffoldError(
            "check_control needs each site's control, which secure aggregation hides. "
            "Check a trial run without secure_aggregation."
        )

    def _no_controls(self, folder: Path | None) -> Totals:
        return Totals()

    def _new_round(self, link: Link, report: Report, size: CohortSize) -> SecureRound:
        return SecureRound(
            self.state,
            cast(SecureLink, link),
            report,
            size,
            is_resuming=self.state.round == self.resumed > 0,
            untrained=self._untrained,
        )
