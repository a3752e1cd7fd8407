"""A site's half of SCAFFOLD: a mod for any FedAvg app, or a block around your own loop."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Literal

from flwr.app import Context, Error, Message, MetricRecord

from ._core.messages import EnrolReply
from ._flower.site.handler import correct_gradients
from ._flower.site.mod import ScaffoldMod
from ._flower.site.own_state import OwnState
from ._flower.site.store import SiteStore, StateDir
from ._flower.wire import packets
from ._flower.wire.compatibility import refuse_rewriters
from ._site.pause import uncorrected
from ._site.round import SiteOptions

if TYPE_CHECKING:
    import torch

    from ._torch.session import Session

__all__ = ["ScaffoldMod", "correct_drift", "correct_gradients", "uncorrected"]


@contextmanager
def correct_drift(
    message: Message,
    context: Context,
    model: "torch.nn.Module",
    optimizer: "torch.optim.Optimizer",
    *,
    anchors: Literal["full", "summary", "off"] = "summary",
    state_dir: StateDir = None,
    send_raw_gradients: bool = False,
) -> Iterator["Local"]:
    """Load the global model, and add c − c_i to the gradients at every step of ``optimizer``::

        with correct_drift(msg, context, model, optimizer) as local:
            my_loop(model, optimizer, loader)
        return local.reply(num_examples=len(loader.dataset))

    The first time a node is asked, the block runs without changing the model, and its mean
    gradient becomes the site's first control.

    ``anchors``, ``state_dir`` and ``send_raw_gradients`` are as for ``ScaffoldMod``.
    """
    from ._torch.session import Session  # the rest of this module works without torch

    refuse_rewriters()
    instruction = packets.from_content(packets.INSTRUCTION, message.content)
    store, options = SiteStore(context, state_dir), SiteOptions(anchors, send_raw_gradients)
    options.check(store)
    own = OwnState(context, state_dir, instruction)
    session = Session(instruction, store, options, model, optimizer)
    with session.loop():
        yield Local(message, session, own)


class Local:
    """What ``correct_drift`` yields."""

    def __init__(self, message: Message, session: "Session", own: OwnState) -> None:
        self._message, self._session, self._own = message, session, own

    @property
    def enrolling(self) -> bool:
        """Whether this is the pass that leaves the model still, which a loop may cut short."""
        return self._session.enrolling

    def reply(self, num_examples: int, metrics: Mapping[str, Any] | None = None) -> Message:
        """The message to return. ``num_examples`` is the size of the site's data: its weight.

        This stores ``context.state``, so write to that first.
        """
        reply = self._session.reply(num_examples)
        if self._own.was_lost:  # the handler may have read it before the block put it back
            if not self.enrolling:
                return Message(Error(0, self._own.sit_out()), reply_to=self._message)
            self._own.put_back()
        reply.own_state = self._own.save()
        values = {**(metrics or {}), self._session.instruction.weight_key: num_examples}
        if isinstance(reply, EnrolReply) and not reply.init:
            values = {}  # the server has no use for them
        content = packets.Encoder().content(reply)
        content["metrics"] = MetricRecord({name: _plain(value) for name, value in values.items()})
        return Message(content, reply_to=self._message)


def _plain(value: Any) -> Any:
    """MetricRecord refuses NumPy's and torch's numbers."""
    return value.tolist() if hasattr(value, "tolist") else value
