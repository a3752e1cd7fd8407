"""A site's turn: from the instruction to the correction, and from the training to the reply."""

import math
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from .._core.algorithm import Arrays, next_control, sgd_move, squared_norm, widen, zero_control
from .._core.messages import Instruction, Layout, Reply
from .._core.storage import digest
from .state import SiteState, SiteStore
from .trace import Trace


@dataclass
class Outcome:
    """What the local steps produced."""

    steps: int  # K
    mean_gradient: Arrays  # (1/K) Σ γ_k, which is the new control (L1)
    moves: Arrays = field(default_factory=dict)  # y − x
    buffers: Arrays = field(default_factory=dict)  # those that changed
    rates: dict[str, float] = field(default_factory=dict)  # η, where the optimiser is plain SGD
    gate: float = 1.0
    mean_anchor: Arrays = field(default_factory=dict)
    spread: float = 0.0


class Turn:
    def __init__(
        self,
        instruction: Instruction,
        store: SiteStore,
        anchors: str,
        layout: Layout,
        steps: int | None,
    ) -> None:
        self.instruction, self._store, self._anchors = instruction, store, anchors
        self._layout = layout
        # By position, since the server may not know the names yet.
        named = dict(zip(layout.roles, instruction.model.values(), strict=False))
        self._start = layout.select(named, "trained")

        state = store.load()
        self._has_state = state is not None
        self._lag: float | None = None
        self._source: Literal["own", "ledger", "global"]
        if state and digest(state.control) == instruction.version:
            self._source, self.control = "own", state.control
            if state.mean_anchor and anchors != "off":
                self._lag = state.lag(instruction.model)
        elif instruction.control:
            self._source, self.control = "ledger", instruction.control
        else:  # c_i := c, so no correction
            self._source, self.control = "global", instruction.global_control

        self.trace: Trace | None = None
        if anchors == "full" and store.folder:
            size = 2 * sum(widen(array).nbytes for array in self._start.values())
            expected = steps or (state.steps if state else 1)  # an unseen loop is like the last
            self.trace = Trace.create(store.folder, expected, size)

    def correction(self) -> Arrays:
        """c − c_i."""
        mean = self.instruction.global_control
        return {name: np.asarray(mean[name] - own) for name, own in self.control.items()}

    def enrol(self, outcome: Outcome, needs_frozen: bool) -> Reply:
        delta = outcome.mean_gradient  # none with init="zeros"
        control = delta or zero_control(self._start)
        kept = False
        # A site that has state is a member whose node is new. It keeps control and anchors (L4).
        if not self._has_state:
            if self.trace:
                self.trace.mark_start(self._start, control)
            anchor = {} if self._anchors == "off" else self._start
            state = SiteState(control, 0, outcome.steps, anchor, 0.0, None, self.trace)
            kept = self._store.save(state)
        return Reply(
            ticket=self.instruction.ticket,
            site=self._store.site,
            version=digest(control),
            kept=kept,
            delta=delta,
            layout=self._layout,
            needs_frozen=needs_frozen,
        )

    def report(self, outcome: Outcome) -> Reply:
        delta = {
            name: np.asarray(outcome.mean_gradient[name] - old)
            for name, old in self.control.items()
        }
        control = next_control(self.control, delta)
        spans, gap = self._derivable(outcome, delta, control)
        state = SiteState(
            control,
            self.instruction.round,
            outcome.steps,
            outcome.mean_anchor,
            outcome.spread,
            gap,
            self.trace,
        )
        reply = Reply(
            ticket=self.instruction.ticket,
            site=self._store.site,
            version=digest(control),
            kept=self._store.save(state),
            delta=delta,
            source=self._source,
            spans=spans,
            # A diverged site still replies, so that the server can say what went wrong.
            gate=outcome.gate if math.isfinite(outcome.gate) else 1.0,
            lag=self._lag if self._lag is not None and math.isfinite(self._lag) else None,
            moves={name: move for name, move in outcome.moves.items() if name not in spans},
            buffers=outcome.buffers,
        )
        reply.seal = reply.compute_seal()
        return reply

    def _derivable(
        self, outcome: Outcome, delta: Arrays, control: Arrays
    ) -> tuple[dict[str, float], float | None]:
        """Kη for each move that the server can derive, and the displacement formula's distance.

        The identity is checked, not assumed: a schedule or a hand-made update breaks it.
        """
        spans, gaps = {}, []
        for name, rate in outcome.rates.items():
            span, move = outcome.steps * rate, outcome.moves[name]
            mean = self.instruction.global_control[name]
            error = sgd_move(delta[name], control[name], mean, span, outcome.gate) - move
            distance = math.sqrt(squared_norm([error]))
            gaps.append(distance / span)
            sizes = [self.instruction.model[name], move], [control[name], self.control[name], mean]
            weights, gradients = (math.sqrt(squared_norm(map(widen, each))) for each in sizes)
            rounding = float(np.finfo(move.dtype).eps) * math.sqrt(outcome.steps)
            if distance <= 2 * rounding * (weights + span * gradients) < math.inf:
                spans[name] = span
        return spans, math.hypot(*gaps) if len(gaps) == len(delta) else None


def check_anchors(anchors: str, store: SiteStore) -> None:
    if anchors not in ("full", "summary", "off"):
        raise ValueError(f'anchors must be "full", "summary" or "off", not {anchors!r}.')
    if anchors == "full" and not store.folder:
        raise ValueError('anchors="full" writes every step to disk. Give the site a state_dir.')
