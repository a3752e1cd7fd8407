"""What a site remembers between rounds.

It need not be reliable: the server has the control, and repairs a site that loses it.
"""

import json
import shutil
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Protocol

import numpy as np

from .._core.algorithm import Arrays, NDArray, in_blocks, squared_norm
from .._core.errors import ScaffoldError, logger
from .trace import Trace


class Store(Protocol):
    """Where a site keeps groups of arrays, with some metadata, under a name."""

    site: str
    folder: Path | None

    def read(self, name: str) -> tuple[dict[str, Arrays], str] | None: ...

    def write(self, name: str, groups: dict[str, Arrays], metadata: str) -> None: ...


@dataclass(frozen=True)
class AnchorSummary:
    """The mean anchor ᾱ = start + offset, kept in two parts for precision, and their spread."""

    start: Arrays = field(default_factory=dict)
    offset: Arrays = field(default_factory=dict)
    spread: float = 0.0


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
    _previous: str = ""  # the version of the control that this one has replaced
    _returned: dict[str, list[float]] = field(default_factory=dict)  # a few of the weights sent

    @cached_property
    def mean_anchor(self) -> Arrays:
        """ᾱ. It is empty with anchors="off"."""
        start, offset = self._anchors.start, self._anchors.offset
        return {
            name: np.asarray(each.astype(float) + offset.get(name, 0))
            for name, each in start.items()
        }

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
        offset = self._anchors.offset or {name: np.zeros_like(each) for name, each in start.items()}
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
        groups, metadata = stored[0], json.loads(stored[1])
        start = groups.get("start") or groups.get("mean", {})  # format 1 has ᾱ itself
        control, trace = groups["control"], None
        if metadata["trace"] and store.folder:
            trace = Trace(store.folder / metadata["trace"], metadata.get("aliases", {}))
        return SiteState(
            control={name: control[name] for name in metadata.get("order", control)},
            round=metadata["round"],
            steps=metadata["steps"],
            displacement_gap=metadata["displacement_gap"],
            rounding=metadata.get("rounding", 0.0),
            _anchors=AnchorSummary(start, groups.get("offset", {}), metadata["spread"]),
            _trace=trace,
            _previous=metadata.get("previous", ""),
            _returned=metadata.get("returned", {}),
        )
    except (ScaffoldError, KeyError, TypeError, ValueError) as error:
        logger.warning("Site %r cannot read its state, and will be repaired: %s", store.site, error)
        return None


def save_state(store: Store, state: SiteState) -> bool:
    """Store the state in place of the last one. Return whether that was possible."""
    anchors, trace = state._anchors, state._trace
    metadata = {
        "round": state.round,
        "steps": state.steps,
        "spread": state.spread,
        "displacement_gap": state.displacement_gap,
        "rounding": state.rounding,
        "order": list(state.control),
        "trace": trace and trace.folder.name,
        "aliases": trace.aliases if trace else {},
        "previous": state._previous,
        "returned": state._returned,
    }
    groups = {"control": state.control, "start": anchors.start, "offset": anchors.offset}
    try:
        store.write("state", groups, json.dumps(metadata))
    except ScaffoldError as error:
        logger.warning("Site %r keeps no state, so the server will send it: %s", store.site, error)
        return False
    for folder in store.folder.glob(Trace.PATTERN) if store.folder else []:
        if folder.name != metadata["trace"]:
            shutil.rmtree(folder, ignore_errors=True)
    return True
