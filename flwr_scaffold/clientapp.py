"""SCAFFOLD around your own training loop, in Flower's Message API."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Literal

import numpy as np
import torch
from flwr.app import Context, Message, MetricRecord

from ._core.errors import ScaffoldError
from ._core.messages import Instruction
from ._flower import wire
from ._flower.compatibility import refuse_rewriters
from ._site.state import SiteStore, StateDir
from ._site.turn import check_anchors
from ._torch.local import LocalRound

__all__ = ["correct_drift"]


@contextmanager
def correct_drift(
    message: Message,
    context: Context,
    model: torch.nn.Module,
    optimizer: torch.optim.Optimizer,
    *,
    anchors: Literal["full", "summary", "off"] = "summary",
    state_dir: StateDir = None,
) -> Iterator["Local"]:
    """Load the global model, and add c − c_i to the gradients at every step of ``optimizer``::

        with correct_drift(msg, context, model, optimizer) as local:
            my_loop(model, optimizer, loader)
        return local.reply(num_examples=len(loader.dataset))

    The first time a node is asked, the block runs with the parameters held still, and its mean
    gradient becomes the site's first control.

    Parameters
    ----------
    anchors
        What to keep of the points at which gradients were taken: a "summary" that gives the
        control lag, the "full" record with each gradient, or nothing ("off").
    state_dir
        A folder for the site's state, which otherwise lives in ``context.state``.
    """
    refuse_rewriters()
    instruction = wire.from_content(Instruction, message.content)
    store = SiteStore(context, state_dir)
    check_anchors(anchors, store)
    local = Local(message, LocalRound(instruction, store, model, optimizer, anchors))
    with local._round.steps():
        yield local
    local._finished = True


class Local:
    """What ``correct_drift`` yields."""

    def __init__(self, message: Message, local_round: LocalRound) -> None:
        self._message, self._round, self._finished = message, local_round, False

    @property
    def enrolling(self) -> bool:
        """Whether this is the pass with the parameters held, which a loop may cut short."""
        return self._round.enrolling

    def reply(self, num_examples: int, metrics: Mapping[str, Any] | None = None) -> Message:
        """The message to return. ``num_examples`` is the size of the site's data: its weight."""
        if not self._finished:
            raise ScaffoldError("Call reply() after the `with correct_drift(...)` block has ended.")
        values = {**(metrics or {}), "num-examples": num_examples}
        record = MetricRecord({name: _plain(value) for name, value in values.items()})
        content = wire.Encoder().content(self._round.reply())
        content["metrics"] = record
        return Message(content, reply_to=self._message)


def _plain(value: Any) -> Any:
    """MetricRecord refuses NumPy's and torch's numbers."""
    return value.tolist() if isinstance(value, np.generic | np.ndarray | torch.Tensor) else value
