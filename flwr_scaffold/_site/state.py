"""What a site remembers between rounds.

It need not be reliable: the server has the control, and repairs a site that loses it.
"""

import shutil
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from pydantic import BaseModel

from .._core.algorithm import Arrays, NDArray, in_blocks, squared_norm
from .._core.errors import ScaffoldError, logger
from .trace import Trace


class Store(Protocol):
    """Where a site keeps groups of arrays, with some metadata, under a name."""

    site: str
    folder: Path | None

    def read(self, name: str) -> tuple[dict[str, Arrays], str] | None: ...

    def write(self, name: str, groups: dict[str, Arrays], metadata: str) -> None: ...

    def before_resumes(self, run_id: str) -> Iterator["Store"]: ...


@dataclass(frozen=True)
class AnchorSummary:
    """The anchors' spread, and their mean ᾱ = start + offset, in two parts for precision."""

    start: Arrays = field(default_factory=dict)
    offset: Arrays = field(default_factory=dict)
    spread: float = 0.0


class StateMetadata(BaseModel, ser_json_inf_nan="constants"):
    """What is stored beside the arrays of a `SiteState`."""

    round: int
    steps: int
    spread: float
    displacement_gap: float | None = None
    rounding: float = 0.0
    order: list[str] = []  # of the control's arrays
    trace: str | None = None  # the name of its folder
    aliases: dict[str, str] = {}
    previous: str = ""  # the version of the control that this one has replaced
    returned: dict[str, list[float]] = {}  # a few of the weights that the site returned


@dataclass(frozen=True, kw_only=True)
class SiteState:
    """A site's control, and the anchors behind it, from the last time it was selected."""

    control: Arrays  # c_i
    round: int  # 0 until it has trained
    steps: int  # K
    displacement_gap: float | None = None  # ‖c_i − Option II's formula‖, after plain SGD
    rounding: float = 0.0  # the most that `bits` can have moved c_i from the mean of its draws
    _anchors: AnchorSummary
    _trace: Trace | None
    _metadata: StateMetadata

    @cached_property
    def mean_anchor(self) -> Arrays:
        """ᾱ. It is empty with anchors="off"."""
        start, offset = self._anchors.start, self._anchors.offset
        return {k: np.asarray(x.astype(float) + offset.get(k, 0)) for k, x in start.items()}

    @property
    def spread(self) -> float:
        """(1/K) Σ‖α_k − ᾱ‖²."""
        return self._anchors.spread

    def lag(self, model: Mapping[str, NDArray]) -> float:
        """(1/K) Σ‖α_k − x‖²: how far from the model x the control's gradients were taken."""
        if not (start := self._anchors.start):
            raise ScaffoldError(
                'The site keeps no anchors. Train with anchors="summary", and give a large model '
                "a state_dir."
            )
        offset = self._anchors.offset or {name: np.zeros_like(x) for name, x in start.items()}
        return self.spread + squared_norm(
            origin - x + step
            for name in start
            for origin, x, step in in_blocks(start[name], np.asarray(model[name]), offset[name])
        )

    def anchors_and_draws(self) -> Iterator[tuple[Arrays, Arrays]]:
        """The K pairs (α_k, γ_k) in order, read from disk one at a time."""
        if not self._trace:
            raise ScaffoldError('The site does not keep each anchor. Train with anchors="full".')
        return self._trace.read(self.steps)


def load_state(store: Store) -> SiteState | None:
    """The site's stored state, or None if it has none that can be read."""
    try:
        if not (stored := store.read("state")):
            return None
        groups, metadata = stored[0], StateMetadata.model_validate_json(stored[1])
        control = {name: groups["control"][name] for name in metadata.order or groups["control"]}
    except (ScaffoldError, KeyError, ValueError) as error:
        logger.warning("Site %r cannot read its state, and will be repaired: %s", store.site, error)
        return None
    start = groups.get("start") or groups.get("mean", {})  # format 1 has ᾱ itself
    anchors = AnchorSummary(start, groups.get("offset", {}), metadata.spread)
    folder = store.folder / metadata.trace if store.folder and metadata.trace else None
    public = metadata.model_dump(include={"round", "steps", "displacement_gap", "rounding"})
    trace = Trace(folder, metadata.aliases) if folder else None
    return SiteState(control=control, **public, _anchors=anchors, _trace=trace, _metadata=metadata)


def save_state(
    store: Store, control: Arrays, anchors: AnchorSummary, trace: Trace | None, **fields: Any
) -> bool:
    """Store a state in place of the last one. Return whether that was possible."""
    metadata = StateMetadata(**fields, spread=anchors.spread, order=list(control))
    if trace:
        metadata.trace, metadata.aliases = trace.folder.name, trace.aliases
    groups = {"control": control, "start": anchors.start, "offset": anchors.offset}
    try:
        store.write("state", groups, metadata.model_dump_json())
    except ScaffoldError as error:
        logger.warning("Site %r keeps no state, so the server will send it: %s", store.site, error)
        return False
    if store.folder:
        for folder in set(store.folder.glob("anchors-*")) - {trace and trace.folder}:
            shutil.rmtree(folder, ignore_errors=True)
    return True
