"""All that rests on Flower's internals. `test_compatibility.py` runs on each supported Flower."""

import copy
import inspect
import re
import uuid

from flwr.app import Error, Message
from flwr.app.message import make_message
from flwr.common.constant import SUPERLINK_NODE_ID, ErrorCode
from flwr.common.serde import message_from_proto, message_to_proto
from flwr.supercore.run import Run
from flwr.supercore.task_identity import TaskIdentity

from .._core.errors import PAIRING, ScaffoldError

__all__ = ["SUPERLINK_NODE_ID", "Run"]

# Flower's wrappers, mods and workflows that rewrite every array as if it were a weight.
_REWRITERS = re.compile(
    r"DifferentialPrivacy\w+|DPFedAvg\w+|LocalDpMod|(fixed|adaptive)clipping_mod"
    r"|SecAgg(Plus)?Workflow|secaggplus"
)
# A simulation quotes the traceback. A SuperNode writes <class 'the.Type'>:<'the text'>.
_OUR_ERROR = re.compile(r"ScaffoldError(?:: |'>:<')(.*)")
_OTHER_API = re.compile(r"KeyError.{,8}'(fitins.parameters|arrays|config)'")


def refuse_rewriters() -> None:
    """Raise if the caller runs inside one of them: they leave no trace but on the call stack."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        in_flower = frame.f_globals.get("__name__", "").startswith("flwr.")
        if in_flower and (rewriter := _REWRITERS.match(frame.f_code.co_qualname)):
            raise ScaffoldError(_refusal(rewriter[0]))


def cause_of(error: str) -> str:
    """What went wrong, from the text that Flower makes of a node's exception."""
    if ours := _OUR_ERROR.findall(error):
        return str(ours[-1]).removesuffix("'>")
    if _OTHER_API.search(error):
        return f"The node's ClientApp is written for Flower's other API. {PAIRING}"
    if rewriter := _REWRITERS.search(error):
        return _refusal(rewriter[0])
    return error


def _refusal(rewriter: str) -> str:
    return (
        f"Flower's {rewriter} would corrupt SCAFFOLD's controls, as it treats every array as a "
        "model weight. Remove it. For differential privacy, use Opacus in the local loop."
    )


# What Flower's engines do to messages, for `flwr_scaffold.testing`.


def start_run(run_id: int) -> Run:
    """Outside a run, Flower refuses to make a message."""
    TaskIdentity.run_id, TaskIdentity.node_id, TaskIdentity.task_id = run_id, SUPERLINK_NODE_ID, 1
    return Run.create_empty(run_id)


def assign_id(message: Message) -> None:
    message.metadata.__dict__["_message_id"] = uuid.uuid4().hex


def over_the_wire(message: Message) -> Message:
    proto = message_to_proto(message)
    return message_from_proto(type(proto).FromString(proto.SerializeToString()))


def node_error(error: Exception, message: Message) -> Message:
    reason = f"{type(error)}:<'{error}'>"
    return Message(Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, reason), reply_to=message)


def lost(reply: Message, reason: str) -> Message:
    """The SuperLink's error in a reply's place, which does not come from the reply's node."""
    metadata = copy.copy(reply.metadata)
    metadata.__dict__["_src_node_id"] = SUPERLINK_NODE_ID
    return make_message(metadata, error=Error(ErrorCode.REPLY_MESSAGE_UNAVAILABLE, reason))
