"""SCAFFOLD as a client of Flower's ``Strategy`` / ``NumPyClient`` API."""

import json
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from numbers import Integral
from typing import Any, Literal

import torch
from flwr.app import Context
from flwr.client import Client, NumPyClient
from flwr.common import (
    Code,
    EvaluateIns,
    EvaluateRes,
    FitIns,
    FitRes,
    NDArrays,
    Parameters,
    Scalar,
    Status,
)

from ..._core.algorithm import Arrays
from ..._core.errors import ScaffoldError
from ..._site.audit import Audit, audit
from ..._site.round import SiteOptions
from ..._site.state import load_state
from ..._torch import batches
from ..._torch.binding import Binding, named_tensors
from ..._torch.gradient_pass import GradientPass
from ..._torch.optimizers import innermost, is_private
from ..._torch.session import Session
from ..._torch.tensors import assign, to_array
from ..wire import packets
from ..wire.compatibility import refuse_rewriters
from .handler import instruction_in
from .own_state import OwnState
from .store import SiteStore, StateDir

Scalars = dict[str, Scalar]


class ScaffoldClient(NumPyClient):
    """A site that trains a torch model for ``ScaffoldStrategy``::

        def client_fn(context):
            return ScaffoldClient(context, model, loader, loss_fn, optimizer, epochs=1).to_client()

    To bring your own code, override ``train_step`` or ``train_loop``. The correction is attached
    to the optimiser, so neither has to know about it.

    Parameters
    ----------
    train_loader
        Batches of (inputs, targets). They are moved to the model's device.
    loss_fn
        Gives a batch's mean loss from (outputs, targets).
    epochs, steps
        The length of a round, in passes or in optimiser steps. The default is one pass.
    eval_loader
        Batches for federated evaluation. The default is the training data, except under Opacus.
    num_examples
        The size of the site's data, which is its weight. The default is to count the loader's.
    anchors, state_dir, send_raw_gradients
        As for ``flwr_scaffold.clientapp.ScaffoldMod``.
    """

    def __init__(
        self,
        context: Context,
        model: torch.nn.Module,
        train_loader: batches.Loader,
        loss_fn: Callable[[Any, Any], torch.Tensor],
        optimizer: torch.optim.Optimizer,
        *,
        epochs: int | None = None,
        steps: int | None = None,
        eval_loader: batches.Loader | None = None,
        num_examples: int | None = None,
        anchors: Literal["full", "summary", "off"] = "summary",
        state_dir: StateDir = None,
        send_raw_gradients: bool = False,
    ) -> None:
        if epochs is not None and steps is not None:
            raise ValueError("Give epochs or steps, not both.")
        for name, value in ("epochs", epochs), ("steps", steps), ("num_examples", num_examples):
            if value is not None and not (isinstance(value, Integral) and value >= 1):
                raise ValueError(f"{name} must be a whole number, 1 or more, not {value!r}.")
        if not isinstance(context, Context) or not isinstance(model, torch.nn.Module):
            raise TypeError("ScaffoldClient takes client_fn's context first, then a torch model.")
        if isinstance(train_loader, Iterator) and not num_examples:
            raise TypeError("An iterator cannot be counted and then read. Give num_examples.")
        self._inner_optimizer = innermost(optimizer)
        self._store = SiteStore(context, state_dir)
        self._own_state = partial(OwnState, context, state_dir)
        self._options = SiteOptions(anchors, send_raw_gradients)
        self._options.check(self._store)
        self.model, self.loss_fn, self.optimizer = model, loss_fn, optimizer
        self.train_loader = train_loader
        self.eval_loader = train_loader if eval_loader is None else eval_loader
        self._epochs, self._steps, self._round = int(epochs or 1), steps and int(steps), 1
        self._num_examples = num_examples and int(num_examples)
        self._first_pass: GradientPass | None = None  # while the site enrols

    @property
    def enrolling(self) -> bool:
        """Whether this is the pass that leaves the model still, and gives the first control."""
        return self._first_pass is not None

    def train_step(self, batch: Any) -> torch.Tensor:
        """Take one optimiser step on the batch, and return its loss."""
        inputs, targets = self._to_device(batch)
        self.optimizer.zero_grad()
        loss = self.loss_fn(self.model(inputs), targets)
        loss.backward()
        self.optimizer.step()
        return loss

    def train_loop(self, config: Scalars) -> Scalars:
        """Train for one round, and return the metrics to report."""
        self.model.train()
        if self._first_pass:
            source = self._exact_pass(self._first_pass)
        else:
            source = batches.for_round(self.train_loader, self._epochs, self._steps, self._round)
        losses = [self.train_step(batch).detach() for batch in source]
        if not losses or is_private(self.optimizer):  # no accountant has counted the loss
            return {}
        return {"loss": torch.stack(losses).cpu().double().mean().item()}

    def audit(self) -> Audit:
        """Recompute the full gradient at each stored anchor, and compare the control with them.

        This needs ``anchors="full"``, costs K passes over the data, and changes nothing.
        """
        if not (state := load_state(self._store)):
            raise ScaffoldError(f"Site {self._store.site!r} has no control to audit yet.")
        if is_private(self.optimizer):
            raise ScaffoldError("The audit needs exact gradients. Run it without Opacus.")
        trained = Binding(self.model, self._inner_optimizer, state.control).trained

        def full_gradient(anchor: Arrays) -> Arrays:
            one_pass = GradientPass(self._inner_optimizer, trained, refuses_noise=False)
            with one_pass.running(self.model):
                for name, parameter in trained.items():
                    assign(parameter, anchor[name])
                self.model.train()
                for batch in self._exact_pass(one_pass):
                    self.train_step(batch)
            if not (gradient := one_pass.mean_gradient()):
                raise ScaffoldError("The audit got no gradient. Check the data of train_loader.")
            return gradient

        with torch.random.fork_rng(), torch.enable_grad():
            return audit(state, full_gradient)

    def to_client(self) -> Client:
        """The client, which stores ``context.state`` after a subclass's ``fit`` or ``evaluate``."""
        client = super().to_client()
        vars(client).update(
            fit=partial(self._fit_and_save, client.fit),
            evaluate=partial(self._evaluate_and_save, client.evaluate),
        )
        return client

    def get_parameters(self, config: Scalars) -> NDArrays:
        return [to_array(tensor).copy() for tensor in named_tensors(self.model).values()]

    def fit(self, parameters: NDArrays, config: Scalars) -> tuple[NDArrays, int, Scalars]:
        refuse_rewriters()
        instruction = packets.from_list(packets.INSTRUCTION, config, parameters)
        self._round, examples = instruction.round, self._count_examples()
        steps = self._steps or self._epochs * (batches.length(self.train_loader) or 0)
        session = Session(instruction, self._store, self._options, self.model, self.optimizer)
        config = {key: value for key, value in config.items() if key != packets.HEADER}
        with session.loop(steps) as self._first_pass:
            try:
                metrics = self.train_loop(config) if session.needs_loop else {}
            finally:
                self._first_pass = None
        reply = session.reply(examples)
        metrics = {**(metrics or {}), packets.HEADER: packets.header(reply)}
        return packets.to_list(reply), examples, metrics

    def evaluate(self, parameters: NDArrays, config: Scalars) -> tuple[float, int, Scalars]:
        """The mean loss on ``eval_loader`` and, for a classifier, the accuracy."""
        own_data = self.eval_loader is self.train_loader
        if own_data and is_private(self.optimizer):
            raise ScaffoldError(
                "Under Opacus, a loss on the training data is not private. Give an eval_loader "
                "with data that may be reported on, or the strategy fraction_evaluate=0."
            )
        arrays = {str(index): array for index, array in enumerate(parameters)}
        Binding(self.model, self._inner_optimizer, arrays).load()
        self.model.eval()
        loss, examples, hits, guesses = 0.0, 0, 0, 0
        with torch.no_grad():
            for batch, size in self._one_pass() if own_data else batches.sized(self.eval_loader):
                inputs, targets = self._to_device(batch)
                outputs = self.model(inputs)
                loss += size * float(self.loss_fn(outputs, targets))
                examples += size
                if _is_classification(outputs, targets):
                    hits += int((outputs.argmax(1) == targets).sum())
                    guesses += len(targets)
        if not examples:
            return 0.0, 0, {}
        weight = self._num_examples if own_data and self._num_examples else examples
        return loss / examples, weight, {"accuracy": hits / guesses} if guesses else {}

    def _fit_and_save(self, fit: Callable[[FitIns], FitRes], ins: FitIns) -> FitRes:
        refuse_rewriters()
        own = self._own_state(instruction := instruction_in(ins))
        if own.was_lost and instruction.task == "train":  # `client_fn` may have read it too early
            status = Status(Code.FIT_NOT_IMPLEMENTED, own.sit_out())
            return FitRes(status, Parameters([], ""), 0, {})
        result = fit(ins)
        if own.was_lost:
            own.put_back()
        if (own_state := own.save()) and (header := result.metrics.get(packets.HEADER)):
            fields = json.loads(str(header)) | {"own_state": own_state.model_dump()}
            result.metrics[packets.HEADER] = json.dumps(fields)
        return result

    def _evaluate_and_save(
        self, evaluate: Callable[[EvaluateIns], EvaluateRes], ins: EvaluateIns
    ) -> EvaluateRes:
        if (own := self._own_state()).was_lost:
            return EvaluateRes(Status(Code.EVALUATE_NOT_IMPLEMENTED, own.sit_out()), 0.0, 0, {})
        result = evaluate(ins)
        own.save()
        return result

    def _count_examples(self) -> int:
        if self._num_examples:
            return self._num_examples
        if is_private(self.optimizer):  # the batches' sizes are random, and must not be given away
            loader: Any = self.train_loader
            return len(loader.dataset)
        return batches.count_examples(self.train_loader, self._steps)

    def _one_pass(self) -> Iterator[tuple[Any, int]]:
        """The batches with their sizes. A loader that may be endless gives one round's steps."""
        loader, is_stated = self.train_loader, bool(self._num_examples)
        most = self._steps if is_stated and batches.length(loader) is None else None
        return islice(batches.sized(loader, exact=not is_stated), most)

    def _exact_pass(self, gradient_pass: GradientPass) -> Iterator[Any]:
        """Each example once, weighted so that the gradients average to ∇f_i."""
        if batches.length(self.train_loader) == 0:  # a site that will never train gives no control
            return
        for batch, size in self._one_pass():
            gradient_pass.weight = size
            yield batch

    def _to_device(self, batch: Any) -> list[Any]:
        if not (isinstance(batch, list | tuple) and len(batch) == 2):
            raise ScaffoldError(
                "A batch must be (inputs, targets). For others, override train_step and evaluate."
            )
        device = next(self.model.parameters()).device
        return [part.to(device) if isinstance(part, torch.Tensor) else part for part in batch]


def _is_classification(outputs: Any, targets: Any) -> bool:
    return (
        isinstance(outputs, torch.Tensor)
        and isinstance(targets, torch.Tensor)
        and (outputs.ndim, targets.ndim, targets.dtype) == (2, 1, torch.int64)
        and outputs.shape[1] > 1
    )
