"""A site's round: from the instruction to the correction, and from the training to the reply."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._core import algorithm, codec
from .._core.algorithm import Arrays, in_blocks, sgd_move, squared_norm, widen, zero_control
from .._core.errors import ScaffoldError
from .._core.messages import MOST_WARNINGS, Source, TrainInstruction, TrainReply
from .._core.storage import digest
from .state import SiteState, Store, load_state, save_state
from .trace import Trace
from .training import Correction, LocalResult


@dataclass(frozen=True)
class SiteOptions:
    """The options that every kind of site has."""

    anchors: str
    send_raw_gradients: bool

    def check(self, store: Store | None = None) -> None:
        if self.anchors not in ("full", "summary", "off"):
            raise ValueError(f'anchors must be "full", "summary" or "off", not {self.anchors!r}.')
        if self.anchors == "full" and store and not store.folder:
            raise ValueError('anchors="full" writes every step to disk. Give the site a state_dir.')

    def new_trace(self, store: Store, trained: Arrays, steps: int) -> Trace | None:
        """A place for each step's anchor and draw, if the site has anchors="full"."""
        if self.anchors != "full" or not store.folder:
            return None
        size = 2 * sum(array.size * max(array.itemsize, 4) for array in trained.values())
        return Trace.create(store.folder, steps, size)


class SiteRound:
    """One instruction at a site: the `correction` for its local steps, and then their `reply`."""

    def __init__(
        self, instruction: TrainInstruction, store: Store, options: SiteOptions, steps: int = 0
    ) -> None:
        """`steps` is K, if it is known ahead."""
        self._instruction, self._store = instruction, store
        x, controls = instruction.model, instruction.controls
        if digest(x) != instruction.model_digest:
            raise ScaffoldError(
                "A subclass or a mod changed the model in the message. All sites must start from "
                "the server's: change the arrays before you pass them to super()."
            )
        state = load_state(store) if controls else None
        # c_i is the control that the server has counted, which the site may no longer hold.
        self._source, control = _choose_control(instruction, state)
        keeps_anchors = controls and options.anchors != "off"
        self._lag = _lag(state, x) if self._source == "own" and keeps_anchors else None
        c, steps = instruction.decoded_control(), steps or (state.steps if state else 1)
        self.correction = Correction(
            model=x,
            global_control=c,
            control=control,
            enabled=controls,
            guard=instruction.guard,
            refuses_noise=controls and not options.send_raw_gradients,
            last_returned=state._metadata.returned if state else {},
            keeps_anchors=keeps_anchors,
            trace=options.new_trace(store, c or x, steps) if controls else None,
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
        old = algorithm.starting_control(correction.control, correction.global_control, gradient)
        step_sums, gap = _derivable(training, old, correction.global_control)
        delta = {name: np.subtract(new, old[name], out=new) for name, new in gradient.items()}
        # The site keeps what the server will compute from the delta as sent (L5).
        sent = codec.encode(delta, bits, f"{seed}/delta")
        control = algorithm.next_control(old, codec.decode(sent, bits, correction.model))
        control |= algorithm.untrained_part(correction.control, gradient, instruction.forget)
        stored = not control or save_state(
            self._store,
            control,
            training.anchors,
            correction.trace,
            round=instruction.round,
            steps=training.steps,
            displacement_gap=gap,
            rounding=codec.step_norm(sent, bits, correction.model),
            previous=instruction.version,
            returned=training.returned_samples(),
        )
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
            warnings=self.correction.warnings[:MOST_WARNINGS],
            infos=self.correction.infos[:MOST_WARNINGS],
            **fields,
        )
        reply.checksum = reply.compute_checksum()
        return reply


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
    training: LocalResult, old: Arrays, c: Arrays
) -> tuple[dict[str, float], float | None]:
    """Kη for each array whose y − x follows from the controls, and the `displacement_gap`.

    That holds after plain SGD. It is checked here, since a schedule or a clamp breaks it.
    """
    step_sums, gaps = {}, []
    for name, step_sum in training.step_sums.items():
        start, end, new = training.start[name], training.end[name], training.mean_gradient[name]
        mean = c[name] if name in c else zero_control({name: new})[name]
        errors = weights = gradients = 0.0
        for x, y, after, before, global_control in in_blocks(start, end, new, old[name], mean):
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
    return step_sums, math.hypot(*gaps) if gaps and len(gaps) == len(old) else None
