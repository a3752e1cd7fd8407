"""All that rests on Flower's internals. `test_compatibility.py` runs on each supported Flower.

Private names are imported where they are used, so that losing one breaks that feature alone.
"""

import copy
import inspect
import re
import uuid
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Context, Error, Message, RecordDict
from flwr.common import FitIns, FitRes, bytes_to_ndarray, ndarray_to_bytes
from flwr.server import LegacyContext
from flwr.server.client_proxy import ClientProxy
from flwr.server.strategy import Strategy
from flwr.server.workflow import SecAggPlusWorkflow
from flwr.serverapp import Grid

from ..._core.algorithm import NDArray
from ..._core.errors import PAIRING, ScaffoldError, shorten

if TYPE_CHECKING:
    from flwr.supercore.run import Run as Run

SUPERLINK_NODE_ID = 1
SECAGG_STATE = "secaggplus_state"  # the keys of a sum under way, in a site's Context.state
_SIMULATED_GRIDS = "InMemoryGrid", "InProcessGrid"

# Flower's wrappers, mods and workflows that rewrite every array as if it were a weight.
_DP = r"DifferentialPrivacy\w+|DPFedAvg\w+|LocalDpMod|(fixed|adaptive)clipping_mod"
_REWRITERS = re.compile(rf"{_DP}|SecAgg(Plus)?Workflow|secaggplus_mod")
# A simulation quotes the traceback. A SuperNode writes <class 'the.Type'>:<'the text'>.
_OUR_ERROR = re.compile(r"ScaffoldError(?:: |'>:<')(.*)")
_STAGE = "secaggplus_configs"
_NO_STAGE = re.compile(rf"KeyError.{{,8}}'{_STAGE}'")
_MASKED = "masked_params"
# The errors of a node whose app is written for one Flower API, when the server uses the other.
_NO_FIT_INS = re.compile(r"KeyError.{,8}'fitins.parameters'")
_NO_RECORD = re.compile(r"KeyError.{,8}'(arrays|config)'")


def with_records(message: Message, records: Mapping[str, Any]) -> Message:
    """The same message with other records. No public constructor keeps its metadata."""
    from flwr.app.message import make_message

    return make_message(message.metadata, RecordDict(dict(records)))


def without(message: Message, unwanted: Callable[[str], bool]) -> Message:
    """The same message, without the records whose keys are unwanted."""
    records = {key: record for key, record in message.content.items() if not unwanted(key)}
    return with_records(message, records)


def is_for_numpy_client(content: RecordDict) -> bool:
    return "fitins.parameters" in content


def fit_ins(content: RecordDict) -> FitIns:
    from flwr.compat.common.recorddict_compat import recorddict_to_fitins

    return recorddict_to_fitins(content, keep_input=True)


def fit_res(content: RecordDict) -> FitRes:
    from flwr.compat.common.recorddict_compat import recorddict_to_fitres

    return recorddict_to_fitres(content, keep_input=True)


def records_of(fit: FitIns | FitRes) -> RecordDict:
    """An instruction or a result of the NumPyClient API, as it travels."""
    from flwr.compat.common.recorddict_compat import fitins_to_recorddict, fitres_to_recorddict

    if isinstance(fit, FitIns):
        return fitins_to_recorddict(fit, keep_input=True)
    return fitres_to_recorddict(fit, keep_input=False)


def grid_behind(proxies: Iterable[ClientProxy]) -> object:
    """The grid through which the NumPyClient API's proxies send, if they have one."""
    return getattr(next(iter(proxies), None), "grid", None)


def answers_at_once(grid: Grid) -> bool:
    """Whether a grid's pulls only look into this process's memory, as a simulation's do."""
    owner = getattr(grid.pull_messages, "__qualname__", "").partition(".")[0]
    return owner in _SIMULATED_GRIDS


def is_simulation(grid: object) -> bool:
    """Whether a grid's nodes are simulated. A grid that we do not know counts as a deployment."""
    return any(kind.__name__ in _SIMULATED_GRIDS for kind in type(grid).__mro__)


def refuse_rewriters(up_to: str = "flwr_scaffold._flower.server.mailbox") -> None:
    """Raise if the caller runs inside one of the `_REWRITERS`, which only the call stack shows.

    The search ends at the first frame of the module `up_to`. So a site that runs in the server's
    process does not search the server's part of the stack.
    """
    frame = inspect.currentframe()
    while (frame := frame and frame.f_back) and frame.f_globals.get("__name__") != up_to:
        in_flower = frame.f_globals.get("__name__", "").startswith("flwr.")
        if in_flower and (rewriter := _REWRITERS.match(frame.f_code.co_qualname)):
            raise ScaffoldError(_refusal(rewriter[0]))


def rounds_planned() -> int | None:
    """The `num_rounds` of Flower's loop around the caller, which it does not tell a strategy."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_qualname in ("Server.fit", "Strategy.start"):
            return cast(int | None, frame.f_locals.get("num_rounds"))
    return None


def cause_of(text: str | None, *, message_api: bool = True) -> str:
    """What went wrong, from the text that Flower makes of a node's exception."""
    error = shorten(text or "It gave no reason. Check the node's log.")
    if our_errors := _OUR_ERROR.findall(error):
        return str(our_errors[-1]).removesuffix("'>")
    if message_api and _NO_FIT_INS.search(error):
        return f"The node's ClientApp is written for Flower's other API. {PAIRING}"
    if not message_api and _NO_RECORD.search(error):
        return f"{error} If the node's ClientApp is written for Flower's other API: {PAIRING}"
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
    """SecAgg+, changed to carry our records, to survive early drop-outs and to ask to unmask."""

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


class RunningSum:
    """The sum of the masked vectors so far. Flower's workflow would hold them all in memory."""

    def __init__(self) -> None:
        self._total: list[NDArray] = []
        self._last: ConfigRecord | None = None

    def take_from(self, content: RecordDict) -> None:
        """Add a reply's masked vector to the sum, and leave single zeros in its place."""
        if _MASKED not in (record := cast(ConfigRecord, content.get(_STAGE, {}))):
            return
        pieces = cast(list[bytes], record[_MASKED])
        if self._last is None:
            self._total = list(map(bytes_to_ndarray, pieces))
        else:
            for total, piece in zip(self._total, pieces, strict=True):
                total += bytes_to_ndarray(piece)
        record[_MASKED] = [ndarray_to_bytes(np.zeros(1, np.int64))] * len(pieces)
        self._last = record

    def give_back(self) -> None:
        """Put the sum into the last reply, so that the workflow arrives at the same total."""
        if self._last is not None:
            self._last[_MASKED] = list(map(ndarray_to_bytes, self._total))


def workflow_context(strategy: Strategy) -> LegacyContext:
    state = RecordDict({"config": ConfigRecord({"current_round": 0}), "parameters": ArrayRecord()})
    return LegacyContext(Context(0, SUPERLINK_NODE_ID, {}, state, {}), strategy=strategy)


def proxies(grid: Grid, nodes: Iterable[int]) -> list[ClientProxy]:
    from flwr.server.compat.grid_client_proxy import GridClientProxy

    return [GridClientProxy(node, grid, grid.run.run_id) for node in nodes]


def is_stage(content: RecordDict) -> bool:
    return _STAGE in content


def threshold_in(content: RecordDict, default: int) -> int:
    """How many shares recover a site's key. Only the first stage of SecAgg+ names that."""
    return cast(int, content.config_records[_STAGE].get("threshold", default))


def without_stage(message: Message) -> Message:
    return without(message, lambda key: key == _STAGE or key.startswith("fitins."))


# What Flower's engines do to messages, for `flwr_scaffold.testing`.


def start_run(run_id: int) -> "Run":
    """Make this process a run's ServerApp. Outside a run, Flower refuses to make a message."""
    from flwr.supercore.run import Run
    from flwr.supercore.task_identity import TaskIdentity

    TaskIdentity.run_id, TaskIdentity.node_id, TaskIdentity.task_id = run_id, SUPERLINK_NODE_ID, 1
    return Run.create_empty(run_id)


def assign_id(message: Message) -> None:
    message.metadata.__dict__["_message_id"] = uuid.uuid4().hex


def over_the_wire(message: Message) -> Message:
    from flwr.common.serde import message_from_proto, message_to_proto

    proto = message_to_proto(message)
    return message_from_proto(type(proto).FromString(proto.SerializeToString()))


def node_error(error: Exception, message: Message) -> Message:
    from flwr.common.constant import ErrorCode

    reason = f"{type(error)}:<'{error}'>"
    return Message(Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, reason), reply_to=message)


def lost(reply: Message, reason: str) -> Message:
    """The error that the SuperLink, as its sender, gives in place of a reply that it has lost."""
    from flwr.app.message import make_message
    from flwr.common.constant import ErrorCode

    metadata = copy.copy(reply.metadata)
    metadata.__dict__["_src_node_id"] = SUPERLINK_NODE_ID
    return make_message(metadata, error=Error(ErrorCode.REPLY_MESSAGE_UNAVAILABLE, reason))
