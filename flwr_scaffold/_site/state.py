"""What a site remembers between rounds, and where it keeps it."""

import hashlib
import json
import logging
import shutil
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

from flwr.app import ConfigRecord, Context

from .._core import storage
from .._core.algorithm import Arrays, NDArray, control_lag
from .._core.errors import ScaffoldError
from .._flower import wire
from .trace import Trace

logger = logging.getLogger("flwr.scaffold")

StateDir = str | PathLike[str] | None

# A SuperNode keeps 100 MB of Context.state, and drops 200 MB without a word.
_CONTEXT_LIMIT = 64 * 2**20
_KEY = "flwr-scaffold"


@dataclass(frozen=True)
class SiteState:
    """A site's control, and the anchors behind it, from the last time it was selected."""

    control: Arrays  # c_i
    round: int  # 0 until it has trained
    steps: int  # K
    mean_anchor: Arrays  # ᾱ; empty with anchors="off"
    spread: float  # (1/K) Σ‖α_k − ᾱ‖²
    displacement_gap: float | None  # ‖c_i − Option II's displacement formula‖, after plain SGD
    _trace: Trace | None

    def lag(self, model: Mapping[str, NDArray]) -> float:
        """(1/K) Σ‖α_k − x‖²: how far from the model x the control's gradients were taken."""
        if not self.mean_anchor:
            raise ScaffoldError(
                'The site keeps no anchors. Train with anchors="summary", and give a large model '
                "a state_dir."
            )
        return control_lag(self.mean_anchor, self.spread, model)

    def anchors_and_draws(self) -> Iterator[tuple[Arrays, Arrays]]:
        """The K pairs (α_k, γ_k) in order, read from disk one at a time."""
        if not self._trace:
            raise ScaffoldError('The site does not keep each anchor. Train with anchors="full".')
        return self._trace.read(self.steps)


def read_site_state(context: Context, state_dir: StateDir = None) -> SiteState | None:
    """What this site has stored in this run, if anything. Give the ``state_dir`` it trains with."""
    return SiteStore(context, state_dir).load()


def site_id(context: Context) -> str:
    site = context.node_config.get("site-id", context.node_config.get("partition-id", ""))
    if site == "":
        raise ScaffoldError(
            "This node has no site id. Give it one that stays the same across restarts: "
            """flower-supernode --node-config 'site-id="north"'."""
        )
    return str(site)


class SiteStore:
    """A folder for each run and site, or else ``Context.state``.

    Neither has to be reliable: the server has the control, and repairs a site that loses it.
    """

    def __init__(self, context: Context, state_dir: StateDir) -> None:
        self.site = site_id(context)
        self._records = context.state
        self.folder = None
        if state_dir:
            name = hashlib.sha256(self.site.encode()).hexdigest()[:32]  # an id is no safe path
            self.folder = Path(state_dir).expanduser() / f"run-{context.run_id}" / f"site-{name}"

    def load(self) -> SiteState | None:
        try:
            if not (stored := self._read()):
                return None
            groups, facts = stored[0], json.loads(stored[1])
            trace = facts.pop("trace")
            trace = Trace(self.folder / trace) if trace and self.folder else None
            return SiteState(
                groups["control"], **facts, mean_anchor=groups.get("mean", {}), _trace=trace
            )
        except (ScaffoldError, EOFError, KeyError, TypeError, ValueError) as error:
            logger.warning(
                "Site %r cannot read its state, and will be repaired: %s", self.site, error
            )
            return None

    def save(self, state: SiteState) -> bool:
        """Store the state in place of the last one. Return whether that was possible."""
        groups = {"control": state.control, "mean": state.mean_anchor}
        facts = {
            name: getattr(state, name) for name in ("round", "steps", "spread", "displacement_gap")
        }
        facts["trace"] = state._trace and state._trace.folder.name
        try:
            self._write(groups, json.dumps(facts))
        except ScaffoldError as error:
            logger.warning(
                "Site %r keeps no state, so the server will send it: %s", self.site, error
            )
            return False
        for folder in self.folder.glob(Trace.PATTERN) if self.folder else []:
            if folder.name != facts["trace"]:
                shutil.rmtree(folder, ignore_errors=True)
        return True

    def _read(self) -> tuple[dict[str, Arrays], str] | None:
        if self.folder:
            path = self.folder / "state.safetensors"
            return storage.read(path) if path.exists() else None
        if not (header := self._records.config_records.get(_KEY)):
            return None
        storage.check_format(header["format"], "Context.state")
        arrays = wire.from_record(self._records.array_records[_KEY + ".arrays"])
        return storage.unflatten(arrays), str(header["facts"])

    def _write(self, groups: dict[str, Arrays], facts: str) -> None:
        if self.folder:
            storage.write(self.folder / "state.safetensors", groups, facts)
            return
        self._records.pop(_KEY, None)
        self._records.pop(_KEY + ".arrays", None)
        in_use = sum(record.count_bytes() for record in self._records.values())
        for kept in groups, {"control": groups["control"]}:  # the anchors give way first
            arrays = storage.flatten(kept)
            if (size := in_use + sum(each.nbytes for each in arrays.values())) <= _CONTEXT_LIMIT:
                break
        else:
            raise ScaffoldError(
                f"{size / 1e6:.0f} MB is more than Context.state can be trusted with. "
                "Give the site a state_dir."
            )
        self._records[_KEY] = ConfigRecord({"format": storage.FORMAT, "facts": facts})
        self._records[_KEY + ".arrays"] = wire.to_record(arrays)
