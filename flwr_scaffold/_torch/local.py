"""One instruction carried out on a model, around a loop that someone else runs."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from .._core.algorithm import widen
from .._core.errors import ScaffoldError
from .._core.messages import Instruction, Reply
from .._core.storage import fingerprint
from .._site.state import SiteStore, logger
from .._site.turn import Outcome, Turn
from .binding import Binding, untouched
from .corrector import Corrector, Holder
from .hooks import innermost, intercept, plain_sgd_rates
from .summary import AnchorSummary
from .tensors import to_array


class LocalRound:
    def __init__(
        self,
        instruction: Instruction,
        store: SiteStore,
        model: torch.nn.Module,
        optimizer: torch.optim.Optimizer,
        anchors: str,
        steps: int | None = None,
    ) -> None:
        """Load the global model. `steps` is K, if it is known ahead."""
        self._instruction, self._site, self._anchors = instruction, store.site, anchors
        self._model, self._optimizer, self._steps = model, innermost(optimizer), steps
        self.enrolling = instruction.task == "enrol"
        self.holder: Holder | None = None  # while the parameters are held
        self._outcome = Outcome(steps or 1, {})

        arrays = instruction.model | instruction.frozen
        absent = [name for name in instruction.fingerprints if name not in arrays]
        self._binding = Binding(model, self._optimizer, arrays, absent)
        self._needs_frozen = self.enrolling and self._frozen_differs()
        self._binding.load()
        self._fingerprints = self._binding.fingerprints()
        if not self.enrolling:
            self._check_roles()
        self._turn = Turn(instruction, store, anchors, self._binding.layout, steps)

    @contextmanager
    def steps(self) -> Iterator[None]:
        """Correct the optimiser's steps within the block or, on enrolment, hold them."""
        try:
            with self._held() if self.enrolling else self._corrected():
                yield
                self._check_frozen_unchanged()
        except BaseException:
            if self._turn.trace:
                self._turn.trace.discard()
            raise

    def reply(self) -> Reply:
        """Store the site's new state, and say what the server needs to know of it."""
        if self.enrolling:
            return self._turn.enrol(self._outcome, self._needs_frozen)
        return self._turn.report(self._outcome)

    @contextmanager
    def _held(self) -> Iterator[None]:
        holder = self.holder = Holder(self._binding.trained)
        with untouched(self._model, self._binding.trained), intercept(self._optimizer, holder):
            yield
        gradient = holder.result() if self._instruction.warm_start else {}
        self._outcome = Outcome(self._steps or round(holder.count) or 1, gradient)

    @contextmanager
    def _corrected(self) -> Iterator[None]:
        trained, turn = self._binding.trained, self._turn
        start = {name: widen(self._binding.as_loaded(name)) for name in trained}
        summary = None if self._anchors == "off" else AnchorSummary(trained, start)
        guarded = turn.control if self._instruction.guard else None
        corrector = Corrector(trained, turn.correction(), guarded, summary, turn.trace)
        rates: dict[torch.Tensor, float] | None = None

        def on_gradients(taken: torch.Tensor | None) -> None:
            nonlocal rates
            if rates is None:  # not earlier or later: the loop may set the step size, or decay it
                rates = plain_sgd_rates(self._optimizer)
            corrector(taken)

        with intercept(self._optimizer, on_gradients):
            yield
        self._outcome = outcome = Outcome(round(corrector.count), corrector.result())
        outcome.moves = {
            name: np.asarray(to_array(each) - start[name]) for name, each in trained.items()
        }
        outcome.buffers = self._binding.changed_buffers()
        outcome.rates = {
            name: rates[each] for name, each in trained.items() if rates and each in rates
        }
        outcome.gate = corrector.mean_gate
        if summary:
            outcome.mean_anchor, outcome.spread = summary.result(corrector.count)

    def _frozen_differs(self) -> bool:
        for name, tensor in self._binding.frozen.items():
            if fingerprint(to_array(tensor)) != fingerprint(self._binding.arrays[name]):
                logger.warning(
                    "Site %r starts with other values for the frozen %r than the server, which "
                    "will send the frozen parameters each round. To save that, load them here.",
                    self._site,
                    name,
                )
                return True
        return False

    def _check_roles(self) -> None:
        instruction = self._instruction
        for name in sorted(self._binding.trained.keys() ^ instruction.global_control.keys()):
            raise ScaffoldError(
                f"{name!r} is trained at this site and frozen in the federation, or the reverse. "
                "Freeze the same parameters at every site and in every round."
            )
        for name, expected in instruction.fingerprints.items():
            if not instruction.frozen and self._fingerprints.get(name) != expected:
                raise ScaffoldError(
                    f"The frozen {name!r} no longer has the server's values at this site. "
                    "Load the same frozen weights for every message."
                )

    def _check_frozen_unchanged(self) -> None:
        for name, now in self._binding.fingerprints().items():
            if now != self._fingerprints[name]:
                raise ScaffoldError(
                    f"{name!r} changed, and the change would be lost. Train all parameters with "
                    "this one optimiser, and give the server every buffer that changes."
                )
