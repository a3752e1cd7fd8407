"""A site that is given its model and optimiser, as under `correct_drift` and `ScaffoldClient`."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from .._core.algorithm import widen
from .._core.errors import ScaffoldError, logger
from .._core.messages import EnrolInstruction, Reply, TrainInstruction
from .._core.storage import fingerprint
from .._site import enrolment, noise
from .._site.round import SiteOptions, SiteRound
from .._site.state import Store
from . import hooks
from .binding import Binding
from .corrector import Corrector
from .gradient_pass import GradientPass
from .optimizers import innermost, is_adaptive, is_private
from .tensors import to_array, to_arrays


class Session:
    """One instruction, carried out around the user's loop. Making it loads the global model."""

    def __init__(
        self,
        instruction: EnrolInstruction | TrainInstruction,
        store: Store,
        options: SiteOptions,
        model: torch.nn.Module,
        optimizer: torch.optim.Optimizer,
    ) -> None:
        self.instruction, self._store, self._options = instruction, store, options
        self._model, self._optimizer = model, innermost(optimizer)
        self._reply: Reply | None = None  # once the loop has ended
        self._ranges: dict[str, noise.WeightRange] = {}  # that the weights must end in
        self._steps_begun = 0  # by any optimiser, when the loop ended
        self._init, x = None, instruction.model
        if isinstance(instruction, EnrolInstruction):
            enrolment.check_mode(server=instruction.secure, site=False)
            # Under Opacus a first gradient could share its noise with round 1, and cancel it.
            self._init = None if is_private(optimizer) else instruction.init
            self._binding = Binding(model, self._optimizer, x, rename=instruction.names_open)
        else:
            absent = [name for name in instruction.fingerprints if name not in x]
            self._binding = Binding(model, self._optimizer, x, absent=absent)
        self.enrolling = isinstance(instruction, EnrolInstruction)
        self.needs_loop = not self.enrolling or self._init == "gradient"
        self._whole_model = self.enrolling and self._frozen_differs()
        self._binding.load()
        self._fingerprints = self._binding.fingerprints()

    @contextmanager
    def loop(self, steps: int = 0) -> Iterator[GradientPass | None]:
        """A block for the loop: corrected, or at enrolment a gradient-only pass. K may be given."""
        if isinstance(self.instruction, EnrolInstruction):
            yield from self._enrol(self.instruction, steps)
        else:
            yield from self._train(self.instruction, steps)
        self._steps_begun = hooks.steps_begun

    def reply(self, examples: float) -> Reply:
        """The reply, once the loop has ended. A site with no examples gives no first control."""
        if not self._reply:
            raise ScaffoldError("Call reply() after the `with correct_drift(...)` block has ended.")
        if hooks.steps_begun == self._steps_begun:  # fine-tuning after the loop is no noise
            self._refuse_noise()
        if self.enrolling and not examples:
            return self._reply.model_copy(update={"init": None, "delta": {}})
        return self._reply

    def _enrol(self, instruction: EnrolInstruction, steps: int) -> Iterator[GradientPass]:
        binding, store = self._binding, self._store
        refuses_noise = self._init == "gradient" and not self._options.send_raw_gradients
        first_pass = GradientPass(self._optimizer, binding.trained, refuses_noise=refuses_noise)
        with first_pass.running(self._model):
            yield first_pass
            self._check_frozen_unchanged()
            if refuses_noise and first_pass.count:
                for name, found in first_pass.ranges().items():
                    self._ranges[name] = found.including(noise.sampled(binding.arrays[name]))
                self._refuse_noise()
        reply = enrolment.without_control(instruction, store, binding.layout, self._whole_model)
        reply.adaptive = is_adaptive(self._optimizer)
        gradient = first_pass.mean_gradient() if self._init == "gradient" else {}
        if gradient or self._init == "zeros":
            start = binding.layout.select(binding.arrays, "trained")
            steps = steps or round(float(first_pass.count)) or 1
            enrolment.add_control(reply, instruction, store, self._options, start, gradient, steps)
        self._reply = reply

    def _train(self, instruction: TrainInstruction, steps: int) -> Iterator[None]:
        self._check_frozen(instruction)
        site_round = SiteRound(instruction, self._store, self._options, steps)
        binding, correction = self._binding, site_round.correction
        corrector = Corrector(correction, {p: name for name, p in binding.trained.items()}.get)
        our_hooks = hooks.Hooks(corrector, self._optimizer, refuses_noise=correction.refuses_noise)
        with correction.discarding_on_error():
            with our_hooks.installed():
                yield
            self._check_frozen_unchanged()
            stepped = {tracked.name: tracked.parameter for tracked in corrector.tracked}
            training = corrector.result({tracked: tracked.name for tracked in corrector.tracked})
            if not training.steps:
                self._check_trained_unchanged()
            training.start = {name: widen(binding.as_loaded(name)) for name in stepped}
            training.end = to_arrays(stepped, stepped.values())
            training.buffers, training.ties = binding.changed_buffers(), binding.layout.ties
            correction.check(training)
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
        swapped = self._binding.trained.keys() & instruction.fingerprints.keys()
        if swapped := swapped | self._binding.frozen.keys() & instruction.global_control.keys():
            raise ScaffoldError(
                f"{min(swapped)!r} is trained at this site and frozen in the federation, or the "
                "reverse. Freeze the same parameters at every site and in every round."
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
