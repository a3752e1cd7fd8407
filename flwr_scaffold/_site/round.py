"""A site's round: from the instruction to the correction, and from the training to the reply."""

import math
from typing import Any

import numpy as np

from .._core import codec
from .._core.algorithm import (
    Arrays,
    in_blocks,
    next_control,
    norm,
    sgd_move,
    squared_norm,
    starting_control,
    untrained_part,
    widen,
    zero_control,
)
from .._core.errors import ScaffoldError
from .._core.messages import MOST_WARNINGS, Source, TrainInstruction, TrainReply
from .._core.storage import digest
from .state import SiteState, Store, load_state, save_state
from .trace import Trace
from .training import Correction, LocalResult


class SiteRound:
    """One instruction at a site: `correction` for the local steps, and then their `reply`."""

    def __init__(
        self,
        instruction: TrainInstruction,
        store: Store,
        anchors: str,
        steps: int | None,
        *,
        send_raw_gradients: bool,
    ) -> None:
        """`steps` is K, if it is known ahead."""
        self._instruction, self._store = instruction, store
        x, controls = instruction.model, instruction.controls
        _check_model(instruction)
        state = load_state(store) if controls else None
        # c_i is the control that the server has counted, which the site may no longer hold.
        self._source, control = _choose_control(instruction, state)
        self._lag = _lag(state, x) if self._source == "own" and anchors != "off" else None
        # Every local step adds c − c_i to its gradient.
        mean = instruction.decoded_control()
        self.correction = Correction(
            model=x,
            global_control=mean,
            control=control,
            enabled=controls,
            guard=instruction.guard,
            refuses_noise=controls and not send_raw_gradients,
            last_returned=state._returned if state else {},
            keeps_anchors=controls and anchors != "off",
            trace=start_trace(store, anchors, mean or x, steps, state) if controls else None,
        )

    def reply(self, training: LocalResult) -> TrainReply:
        """Store the site's new state, and say what the server needs to know of it."""
        if not training.steps:  # the site had nothing to train, and its state stays as it is
            self.correction.discard_trace()
            return self._reply(self.correction.control, steps=0, stored=self._source == "own")
        instruction, correction = self._instruction, self.correction
        bits, seed = instruction.bits, f"{instruction.seed}/{self._store.site}"
        # c_i⁺ is the mean of the K gradients, and Δc_i = c_i⁺ − c_i.
        gradient = training.mean_gradient
        old = starting_control(correction.control, correction.global_control, gradient)
        step_sums, gap = _derivable(training, old, correction.global_control)
        delta = {name: np.subtract(new, old[name], out=new) for name, new in gradient.items()}
        # The site keeps what the server will compute from the delta as sent (L5).
        sent = codec.encode(delta, bits, f"{seed}/delta")
        control = next_control(old, codec.decode(sent, bits, correction.model))
        control |= untrained_part(correction.control, gradient, instruction.forget)
        state = SiteState(
            control=control,
            round=instruction.round,
            steps=training.steps,
            displacement_gap=gap,
            rounding=codec.step_norm(sent, bits, correction.model),
            _anchors=training.anchors,
            _trace=correction.trace,
            _previous=instruction.version,
            _returned=training.returned_samples(),
        )
        stored = not control or save_state(self._store, state)
        # y − x is sent only where the server cannot derive it from the controls.
        moves = {
            name: np.asarray(widen(y) - training.start[name])
            for name, y in training.end.items()
            if name not in step_sums
        }
        # A site that has diverged still replies, so that the server can say what went wrong.
        factor = training.guard_factor
        return self._reply(
            control,
            steps=training.steps,
            stored=stored,
            delta=sent,
            moves=codec.encode(moves, bits, seed),
            step_sums=step_sums,
            buffers=training.buffers,
            ties=training.ties,
            guard_factor=1.0 if factor and math.isnan(factor) else factor,
            adaptive=training.adaptive,
            lag=self._lag,
        )

    def _reply(self, control: Arrays, **fields: Any) -> TrainReply:
        reply = TrainReply(
            request_id=self._instruction.request_id,
            site=self._store.site,
            source=self._source,
            version=digest(control),
            warnings=self.correction.notices[:MOST_WARNINGS],
            infos=self.correction.remarks[:MOST_WARNINGS],
            **fields,
        )
        reply.checksum = reply.compute_checksum()
        return reply


def check_anchors(anchors: str, store: Store | None = None) -> None:
    if anchors not in ("full", "summary", "off"):
        raise ValueError(f'anchors must be "full", "summary" or "off", not {anchors!r}.')
    if anchors == "full" and store and not store.folder:
        raise ValueError('anchors="full" writes every step to disk. Give the site a state_dir.')


def start_trace(
    store: Store, anchors: str, trained: Arrays, steps: int | None, state: SiteState | None
) -> Trace | None:
    """A place for each step's anchor and draw, if the site has anchors="full"."""
    if anchors != "full" or not store.folder:
        return None
    size = 2 * sum(array.size * max(array.itemsize, 4) for array in trained.values())
    expected = steps or (state.steps if state else 1)  # an unseen loop is like the last
    return Trace.create(store.folder, expected, size)


def _check_model(instruction: TrainInstruction) -> None:
    if digest(instruction.model) != instruction.model_digest:
        raise ScaffoldError(
            "A subclass or a mod changed the model in the message. All sites must start from the "
            "server's: change the arrays before you pass them to super()."
        )


def _choose_control(
    instruction: TrainInstruction, state: SiteState | None
) -> tuple[Source, Arrays]:
    """The c_i to train with, and where it came from."""
    if instruction.version in ("", digest({})) or not instruction.controls:
        return "new", {}
    if state and digest(state.control) == instruction.version:
        return "own", {name: array.copy() for name, array in state.control.items()}
    return ("ledger", dict(instruction.control)) if instruction.control else ("lost", {})


def _lag(state: SiteState | None, model: Arrays) -> float | None:
    lag = state.lag(model) if state and state._anchors.start else math.nan
    return lag if lag < 1e100 else None


def _derivable(
    training: LocalResult, old: Arrays, mean: Arrays
) -> tuple[dict[str, float], float | None]:
    """Kη for each move that the server can derive, and the displacement formula's distance.

    The identity is checked, not assumed: a schedule or a hand-made update breaks it.
    """
    step_sums, gaps = {}, []
    for name, step_sum in training.step_sums.items():
        start, end, new = training.start[name], training.end[name], training.mean_gradient[name]
        c = mean[name] if name in mean else zero_control({name: new})[name]
        errors = weights = gradients = 0.0
        for x, y, after, before, global_control in in_blocks(start, end, new, old[name], c):
            error = sgd_move(after - before, after, global_control, step_sum, training.guard_factor)
            x, move = widen(x), widen(y) - x
            errors += squared_norm([np.subtract(error, move, out=error)])
            weights += squared_norm([x, move])
            gradients += squared_norm([after, before, global_control])
        gaps.append(math.sqrt(errors) / step_sum)
        rounding = float(np.finfo(new.dtype).eps) * math.sqrt(training.steps)
        size = math.sqrt(weights) + step_sum * math.sqrt(gradients)
        if math.sqrt(errors) <= 2 * rounding * size < math.inf:
            step_sums[name] = step_sum
    return step_sums, norm([np.array(gaps)]) if gaps and len(gaps) == len(old) else None
