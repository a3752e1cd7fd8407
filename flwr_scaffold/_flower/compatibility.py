"""All that rests on Flower's internals. `test_compatibility.py` runs on each supported Flower."""

import copy
import inspect
import re
import uuid
from collections.abc import Callable, Iterable
from typing import Any, cast

from flwr.app import ArrayRecord, ConfigRecord, Context, Error, Message, RecordDict
from flwr.app.message import make_message
from flwr.common.constant import SUPERLINK_NODE_ID, ErrorCode
from flwr.common.serde import message_from_proto, message_to_proto
from flwr.compat.common.recorddict_compat import (
    fitins_to_recorddict,
    fitres_to_recorddict,
    recorddict_to_fitins,
    recorddict_to_fitres,
)
from flwr.server import LegacyContext
from flwr.server.compat.grid_client_proxy import GridClientProxy
from flwr.server.strategy import Strategy
from flwr.server.workflow import SecAggPlusWorkflow
from flwr.serverapp import Grid
from flwr.supercore.run import Run
from flwr.supercore.task_identity import TaskIdentity

from .._core.errors import PAIRING, ScaffoldError

__all__ = [
    "SUPERLINK_NODE_ID",
    "Run",
    "fitins_to_recorddict",
    "fitres_to_recorddict",
    "recorddict_to_fitins",
    "recorddict_to_fitres",
]

# Flower's wrappers, mods and workflows that rewrite every array as if it were a weight.
_DP = r"DifferentialPrivacy\w+|DPFedAvg\w+|LocalDpMod|(fixed|adaptive)clipping_mod"
_REWRITERS = re.compile(rf"{_DP}|SecAgg(Plus)?Workflow|secaggplus_mod")
# A simulation quotes the traceback. A SuperNode writes <class 'the.Type'>:<'the text'>.
_OUR_ERROR = re.compile(r"ScaffoldError(?:: |'>:<')(.*)")
_STAGE = "secaggplus_configs"
_NO_STAGE = re.compile(rf"KeyError.{{,8}}'{_STAGE}'")
_OTHER_API = re.compile(r"KeyError.{,8}'(fitins.parameters|arrays|config)'")


def without(message: Message, unwanted: Callable[[str], bool]) -> Message:
    """The same message, less some records. No public constructor keeps its metadata."""
    records = {key: record for key, record in message.content.items() if not unwanted(key)}
    return make_message(message.metadata, RecordDict(records))


def is_for_numpy_client(content: RecordDict) -> bool:
    return "fitins.parameters" in content


def refuse_rewriters(up_to: str = f"{__package__}.links") -> None:
    """Raise if the caller runs inside one of them: they leave no trace but on the call stack.

    The search ends at the first frame of the module `up_to`. When sites run in the server's
    process, what lies beyond the links is the server's own stack.
    """
    frame = inspect.currentframe()
    while (frame := frame and frame.f_back) and frame.f_globals.get("__name__") != up_to:
        in_flower = frame.f_globals.get("__name__", "").startswith("flwr.")
        if in_flower and (rewriter := _REWRITERS.match(frame.f_code.co_qualname)):
            raise ScaffoldError(_refusal(rewriter[0]))


def cause_of(error: str) -> str:
    """What went wrong, from the text that Flower makes of a node's exception."""
    if ours := _OUR_ERROR.findall(error):
        return str(ours[-1]).removesuffix("'>")
    if _OTHER_API.search(error):
        return f"The node's ClientApp is written for Flower's other API. {PAIRING}"
    if _NO_STAGE.search(error):
        return _refusal("secaggplus_mod")
    # A traceback may pass through SecAgg+ where we use it ourselves.
    if rewriter := re.search(_DP, error):
        return _refusal(rewriter[0])
    return error


def _refusal(rewriter: str) -> str:
    return (
        f"Flower's {rewriter} would corrupt SCAFFOLD's controls, as it treats every array as a "
        "model weight. Remove it. For differential privacy, use Opacus in the local loop. "
        "For secure aggregation, use flwr_scaffold.serverapp.Scaffold(secure_aggregation=True)."
    )


# SecAgg+, which Flower offers as a whole round of the NumPyClient API.


class Workflow(SecAggPlusWorkflow):
    """Carries our records to the sites, survives early drop-outs, and may decline to unmask."""

    def __init__(
        self, contents: dict[int, RecordDict], may_unmask: Callable[[set[int]], bool], **given: Any
    ) -> None:
        super().__init__(**given)
        self._contents, self._may_unmask = contents, may_unmask

    def collect_masked_vectors_stage(self, grid: Grid, context: LegacyContext, state: Any) -> bool:
        # A node that has shared no keys would make the others raise KeyError at unmasking.
        state.sampled_node_ids = set(state.active_node_ids)
        for node in state.active_node_ids:
            state.nid_to_neighbours[node] &= state.active_node_ids
            state.nid_to_fitins[node].update(self._contents[node])
        enough = super().collect_masked_vectors_stage(grid, context, state)
        return enough and self._may_unmask(state.active_node_ids)


def workflow_context(strategy: Strategy) -> LegacyContext:
    state = RecordDict({"config": ConfigRecord({"current_round": 0}), "parameters": ArrayRecord()})
    return LegacyContext(Context(0, SUPERLINK_NODE_ID, {}, state, {}), strategy=strategy)


def proxies(grid: Grid, nodes: Iterable[int]) -> list[GridClientProxy]:
    return [GridClientProxy(node, grid, grid.run.run_id) for node in nodes]


def is_stage(content: RecordDict) -> bool:
    return _STAGE in content


def threshold_in(content: RecordDict, default: int) -> int:
    """Only the first stage names it."""
    return cast(int, content.config_records[_STAGE].get("threshold", default))


def without_stage(message: Message) -> Message:
    return without(message, lambda key: key == _STAGE or key.startswith("fitins."))


# What Flower's engines do to messages, for `flwr_scaffold.testing`.


def start_run(run_id: int) -> Run:
    """Make this process a run's ServerApp. Outside a run, Flower refuses to make a message."""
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
