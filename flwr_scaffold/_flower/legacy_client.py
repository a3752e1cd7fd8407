"""SCAFFOLD as a client of Flower's ``Strategy`` / ``NumPyClient`` API."""

from collections.abc import Callable, Iterator, Sized
from numbers import Integral
from typing import Any, Literal

import torch
from flwr.app import Context
from flwr.client import NumPyClient
from flwr.common import NDArrays, Scalar

from .._core.algorithm import Arrays
from .._core.errors import ScaffoldError
from .._core.messages import Instruction
from .._site.audit import Audit, audit
from .._site.state import SiteStore, StateDir
from .._site.turn import check_anchors
from .._torch import batches
from .._torch.binding import Binding, named_tensors, untouched
from .._torch.corrector import Holder
from .._torch.hooks import innermost, intercept
from .._torch.local import LocalRound
from .._torch.tensors import assign, to_array
from . import wire
from .compatibility import refuse_rewriters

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
        Batches for federated evaluation. The default is the training data.
    anchors, state_dir
        As for ``flwr_scaffold.clientapp.correct_drift``.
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
        anchors: Literal["full", "summary", "off"] = "summary",
        state_dir: StateDir = None,
    ) -> None:
        if epochs is not None and steps is not None:
            raise ValueError("Give epochs or steps, not both.")
        for name, value in ("epochs", epochs), ("steps", steps):
            if value is not None and not (isinstance(value, Integral) and value >= 1):
                raise ValueError(f"{name} must be a whole number, 1 or more, not {value!r}.")
        if not isinstance(context, Context) or not isinstance(model, torch.nn.Module):
            raise TypeError("ScaffoldClient takes client_fn's context first, then a torch model.")
        if isinstance(train_loader, Iterator):
            raise TypeError("train_loader is read more than once. Give a DataLoader or a list.")
        self._inner_optimizer = innermost(optimizer)
        self._store = SiteStore(context, state_dir)
        check_anchors(anchors, self._store)
        self.model, self.loss_fn, self.optimizer = model, loss_fn, optimizer
        self.train_loader = train_loader
        self.eval_loader = train_loader if eval_loader is None else eval_loader
        self._epochs, self._steps, self._anchors = int(epochs or 1), steps and int(steps), anchors
        self._holder: Holder | None = None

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
        if self._holder:
            source = self._exact_pass(self._holder)
        else:
            source = batches.for_round(self.train_loader, self._epochs, self._steps)
        losses = [self.train_step(batch).detach() for batch in source]
        return {"loss": torch.stack(losses).double().mean().item()} if losses else {}

    def audit(self) -> Audit:
        """Recompute the full gradient at each stored anchor, and compare the control with them.

        This needs ``anchors="full"``, costs K passes over the data, and changes nothing.
        """
        if not (state := self._store.load()):
            raise ScaffoldError(f"Site {self._store.site!r} has no control to audit yet.")
        if self._is_private:
            raise ScaffoldError("The audit needs exact gradients. Run it without Opacus.")
        trained = Binding(self.model, self._inner_optimizer, state.control, []).trained

        def full_gradient(anchor: Arrays) -> Arrays:
            for name, parameter in trained.items():
                assign(parameter, anchor[name])
            holder = Holder(trained)
            with intercept(self._inner_optimizer, holder):
                for batch in self._exact_pass(holder):
                    self.train_step(batch)
            return holder.result()

        with torch.random.fork_rng(), untouched(self.model, trained), torch.enable_grad():
            self.model.train()
            return audit(state, full_gradient)

    def get_parameters(self, config: Scalars) -> NDArrays:
        return [to_array(tensor).copy() for tensor in named_tensors(self.model).values()]

    def fit(self, parameters: NDArrays, config: Scalars) -> tuple[NDArrays, int, Scalars]:
        refuse_rewriters()
        instruction = wire.from_list(Instruction, config, parameters)
        steps = self._steps
        if not steps and isinstance(self.train_loader, Sized):
            steps = self._epochs * len(self.train_loader)
        local = LocalRound(
            instruction, self._store, self.model, self.optimizer, self._anchors, steps
        )
        metrics: Scalars = {}
        if instruction.warm_start or not local.enrolling:
            with local.steps():
                # Under Opacus, only the loader's own batches have a privacy guarantee.
                self._holder = None if self._is_private else local.holder
                try:
                    metrics = self.train_loop({k: v for k, v in config.items() if k != wire.HEADER})
                finally:
                    self._holder = None
        # Under Opacus the batches' sizes are random, and must not be given away.
        loader: Any = self.train_loader
        examples = len(loader.dataset) if self._is_private else batches.count_examples(loader)
        reply = local.reply()
        return (
            wire.to_list(reply),
            examples,
            {**(metrics or {}), wire.HEADER: wire.header(reply)},
        )

    def evaluate(self, parameters: NDArrays, config: Scalars) -> tuple[float, int, Scalars]:
        """The mean loss on ``eval_loader`` and, for a classifier, the accuracy."""
        arrays = {str(index): array for index, array in enumerate(parameters)}
        Binding(self.model, self._inner_optimizer, arrays, []).load()
        self.model.eval()
        loss, examples, hits = 0.0, 0, []
        with torch.no_grad():
            for batch in batches.every_example_once(self.eval_loader):
                inputs, targets = self._to_device(batch)
                outputs, size = self.model(inputs), batches.size_of(batch)
                loss += size * float(self.loss_fn(outputs, targets))
                examples += size
                if _is_classification(outputs, targets):
                    hits.append(int((outputs.argmax(1) == targets).sum()))
        if not examples:
            raise ScaffoldError("eval_loader gave no batch. Check its data.")
        return loss / examples, examples, {"accuracy": sum(hits) / examples} if hits else {}

    @property
    def _is_private(self) -> bool:
        return hasattr(self.optimizer, "noise_multiplier")

    def _exact_pass(self, holder: Holder) -> Iterator[Any]:
        """Each example once, weighted so that the held gradients average to ∇f_i."""
        for batch in batches.every_example_once(self.train_loader):
            holder.weight = batches.size_of(batch)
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
