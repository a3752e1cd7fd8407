"""One instruction carried out on a given model and optimiser, around someone else's loop."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from .._core.algorithm import widen
from .._core.errors import ScaffoldError, logger
from .._core.messages import EnrolInstruction, Reply, TrainInstruction
from .._core.storage import fingerprint
from .._site import enrolment, noise
from .._site.round import SiteRound
from .._site.state import Store
from . import hooks
from .binding import Binding
from .corrector import Corrector
from .holder import Holder, hold
from .optimizers import innermost, is_adaptive, is_private
from .tensors import to_array, to_arrays


class Session:
    """One instruction for a site that is given its model and optimiser."""

    def __init__(
        self,
        instruction: EnrolInstruction | TrainInstruction,
        store: Store,
        model: torch.nn.Module,
        optimizer: torch.optim.Optimizer,
        *,
        anchors: str,
        send_raw_gradients: bool,
        steps: int | None = None,
    ) -> None:
        """Load the global model. `steps` is K, if it is known ahead."""
        self.enrolling = isinstance(instruction, EnrolInstruction)
        self._reply: Reply | None = None  # once the loop has ended
        self.instruction, self._store, self._anchors = instruction, store, anchors
        self._model, self._optimizer, self._steps = model, innermost(optimizer), steps
        self._send_raw_gradients = send_raw_gradients
        self._ranges: dict[str, noise.WeightRange] = {}  # that the weights must end in
        self._steps_begun = 0  # by any optimiser, when the loop ended
        # Under Opacus a first gradient could share its noise with round 1, and cancel it.
        self._init = None
        if isinstance(instruction, EnrolInstruction):
            enrolment.check_mode(server=instruction.secure, site=False)
            self._init = None if is_private(optimizer) else instruction.init
            self._binding = Binding(
                model, self._optimizer, instruction.model, rename=instruction.names_open
            )
        else:
            absent = [name for name in instruction.fingerprints if name not in instruction.model]
            self._binding = Binding(model, self._optimizer, instruction.model, absent=absent)
        self._whole_model = self.enrolling and self._frozen_differs()
        self._binding.load()
        self._fingerprints = self._binding.fingerprints()

    @property
    def needs_loop(self) -> bool:
        return not self.enrolling or self._init == "gradient"

    @contextmanager
    def steps(self) -> Iterator[Holder | None]:
        """Correct the optimiser's steps within the block or, on enrolment, hold them."""
        if isinstance(self.instruction, EnrolInstruction):
            yield from self._enrol(self.instruction)
        else:
            yield from self._train(self.instruction)
        self._steps_begun = hooks.steps_begun

    def finished(self, examples: float) -> Reply:
        """The reply, once the loop has ended. A site with no examples gives no first control."""
        if not self._reply:
            raise ScaffoldError("Call reply() after the `with correct_drift(...)` block has ended.")
        if hooks.steps_begun == self._steps_begun:  # fine-tuning after the loop is no noise
            self._refuse_noise()
        if self.enrolling and not examples:
            return self._reply.model_copy(update={"init": None, "delta": {}})
        return self._reply

    def _enrol(self, instruction: EnrolInstruction) -> Iterator[Holder]:
        binding = self._binding
        refuses_noise = self._init == "gradient" and not self._send_raw_gradients
        with hold(
            self._model, self._optimizer, binding.trained, refuses_noise=refuses_noise
        ) as holder:
            yield holder
            self._check_frozen_unchanged()
            if refuses_noise and holder.count:
                self._ranges = {
                    name: found.including(noise.sampled(binding.arrays[name]))
                    for name, found in holder.ranges().items()
                }
                self._refuse_noise()
        reply = enrolment.without_control(
            instruction, self._store, binding.layout, whole_model=self._whole_model
        )
        reply.adaptive = is_adaptive(self._optimizer)
        gradient = holder.result() if self._init == "gradient" else {}
        if gradient or self._init == "zeros":
            reply = enrolment.with_control(
                reply,
                instruction,
                self._store,
                start=binding.layout.select(binding.arrays, "trained"),
                gradient=gradient,
                steps=self._steps or round(float(holder.count)) or 1,
                anchors=self._anchors,
            )
        self._reply = reply

    def _train(self, instruction: TrainInstruction) -> Iterator[None]:
        self._check_frozen(instruction)
        binding = self._binding
        site_round = SiteRound(
            instruction,
            self._store,
            self._anchors,
            self._steps,
            send_raw_gradients=self._send_raw_gradients,
        )
        names = {parameter: name for name, parameter in binding.trained.items()}
        corrector = Corrector(site_round.correction, names.get)
        correction = site_round.correction
        with correction.discarding_on_error():
            with hooks.Hooks(
                corrector, self._optimizer, refuses_noise=correction.refuses_noise
            ).installed():
                yield
            self._check_frozen_unchanged()
            stepped = {each.name: each.parameter for each in corrector.tracked}
            training = corrector.result({each: each.name for each in corrector.tracked})
            corrector.release()
            if not training.steps:
                self._check_trained_unchanged()
                stepped = {}
            training.start = {name: widen(binding.as_loaded(name)) for name in stepped}
            training.end = to_arrays(stepped, stepped.values())
            training.buffers, training.ties = binding.changed_buffers(), binding.layout.ties
            correction.look_over(training)
        self._ranges = training.ranges if correction.refuses_noise else {}
        self._reply = site_round.reply(training)

    def _refuse_noise(self) -> None:
        weights = {name: to_array(self._binding.trained[name]) for name in self._ranges}
        noise.refuse_outside(self._ranges, weights)

    def _frozen_differs(self) -> bool:
        for name, tensor in self._binding.frozen.items():
            if fingerprint(to_array(tensor)) != fingerprint(self._binding.arrays[name]):
                logger.warning(
                    "Site %r starts with other values for the frozen %r than the server, which "
                    "will send the frozen parameters each round. To save that, load them here.",
                    self._store.site,
                    name,
                )
                return True
        return False

    def _check_frozen(self, instruction: TrainInstruction) -> None:
        trained, frozen = self._binding.trained.keys(), self._binding.frozen.keys()
        swapped = (
            trained & instruction.fingerprints.keys() | frozen & instruction.global_control.keys()
        )
        for name in sorted(swapped):
            raise ScaffoldError(
                f"{name!r} is trained at this site and frozen in the federation, or the reverse. "
                "Freeze the same parameters at every site and in every round."
            )
        for name, expected in instruction.fingerprints.items():
            if name not in instruction.model and self._fingerprints.get(name) != expected:
                raise ScaffoldError(
                    f"The frozen {name!r} no longer has the server's values at this site. "
                    "Load the same frozen weights for every message."
                )

    def _check_trained_unchanged(self) -> None:
        for name, tensor in self._binding.trained.items():
            if not np.array_equal(to_array(tensor), self._binding.as_loaded(name)):
                raise ScaffoldError(
                    f"{name!r} changed, but the optimiser never stepped with a gradient. "
                    "Train with the optimiser that the site was given."
                )

    def _check_frozen_unchanged(self) -> None:
        for name, now in self._binding.fingerprints().items():
            if now != self._fingerprints[name]:
                raise ScaffoldError(
                    f"{name!r} changed, and the change would be lost. Train all parameters with "
                    "this one optimiser, and give the server every buffer that changes."
                )
