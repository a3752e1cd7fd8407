"""SCAFFOLD as a mod, around an unchanged FedAvg handler of either API."""

from functools import partial
from typing import Literal

from flwr.app import Context, Message, MessageType, RecordDict
from flwr.common import Code, FitRes, Parameters, Status

from ..._core.errors import ScaffoldError
from ..._core.messages import EnrolInstruction, Reply, SecureInstruction, SecureReply
from ..._site import enrolment
from ..._site.round import SiteOptions, SiteRound
from ..._site.secure import SecureRound
from ..wire import compatibility, packets
from . import handler, secagg
from .handler import Next
from .own_state import OwnState
from .secagg import VectorAndReply
from .store import SiteStore, StateDir


class ScaffoldMod:
    """Makes a FedAvg ``ClientApp`` a SCAFFOLD site, with its training code as it is::

        app = ClientApp(mods=[ScaffoldMod()])

    The handler runs once for each selection and gets what FedAvg would have sent. Meanwhile every
    step of a torch optimiser on the received weights is corrected. For Keras, see
    ``flwr_scaffold.keras.corrected``, and for any other loop ``correct_gradients``. A site's first
    round has no correction, and gives its control.

    Parameters
    ----------
    anchors
        What to keep of the points at which gradients were taken: a "summary" that gives the
        control lag, the "full" record with each gradient, or nothing ("off").
    state_dir
        A folder for the site's control, and for a copy of what your handlers keep in
        ``context.state``, which then outlasts a restart and a resume. The default is ``state-dir``
        in the node config.
    secure_aggregation
        Give the server nothing but a contribution to Flower's SecAgg+ sums, and refuse to train
        otherwise. Such a site keeps no anchors.
    send_raw_gradients
        Send the control although the handler seems to add noise, to the returned weights or inside
        a step of its own. The control is the mean gradient before that noise, so by default such
        a site refuses to reply.
    """

    def __init__(
        self,
        *,
        anchors: Literal["full", "summary", "off"] = "summary",
        state_dir: StateDir = None,
        secure_aggregation: bool = False,
        send_raw_gradients: bool = False,
    ) -> None:
        self._options = SiteOptions(anchors, send_raw_gradients)
        self._options.check()
        if secure_aggregation and anchors == "full":
            raise ValueError(
                'Under secure_aggregation a site keeps no anchors. Drop anchors="full".'
            )
        self._state_dir, self._secure = state_dir, bool(secure_aggregation)

    def __call__(self, message: Message, context: Context, call_next: Next) -> Message:
        category, _, action = message.metadata.message_type.partition(".")
        if category != MessageType.TRAIN or not (self._secure or action in ("", "default")):
            own = OwnState(context, self._state_dir)
            answer = call_next(message, context)
            own.save()
            return answer
        compatibility.refuse_rewriters()
        if self._secure and compatibility.is_stage(message.content):
            train = partial(self._contribute, context=context, call_next=call_next)
            return secagg.answer_stage(message, context, train)

        if compatibility.is_for_numpy_client(message.content):
            instruction = handler.instruction_in(compatibility.fit_ins(message.content))
        else:
            instruction = packets.from_content(packets.INSTRUCTION, message.content)
        store = SiteStore(context, self._state_dir)
        self._options.check(store)
        secure = isinstance(instruction, EnrolInstruction) and instruction.secure
        enrolment.check_mode(server=secure, site=self._secure)
        own = OwnState(context, self._state_dir, instruction)
        if isinstance(instruction, EnrolInstruction):
            enrolled = enrolment.without_control(instruction, store, None, whole_model=True)
            enrolled.own_state = own.save()
            return _answer(message, enrolled, None)
        site_round = SiteRound(instruction, store, self._options)
        returned, training = handler.train(message, context, call_next, site_round.correction)
        own_state = own.save()
        if not training:
            return returned
        reply = site_round.reply(training)
        reply.own_state = own_state
        return _answer(message, reply, returned)

    def _contribute(self, message: Message, context: Context, call_next: Next) -> VectorAndReply:
        """Train, for a secure sum."""
        instruction = packets.from_content(SecureInstruction.model_validate, message.content)
        own = OwnState(context, self._state_dir, instruction)
        store = SiteStore(context, self._state_dir, instruction.run_id)
        secure_round = SecureRound(instruction, store, self._options)
        returned, training = handler.train(message, context, call_next, secure_round.correction)
        own_state = own.save()
        if not training:
            raise ScaffoldError(f"The handler returned an error: {returned.error.reason}")
        if not training.steps:
            raise secagg.NothingToTrainError
        vector, names = secure_round.contribute(training, packets.metrics_in(returned.content))
        return vector, SecureReply(metric_names=names, own_state=own_state)


def _answer(message: Message, reply: Reply, returned: Message | None) -> Message:
    """Our reply in place of the handler's arrays. Its metrics and other records stay."""
    content = RecordDict(packets.handlers_records(returned.content) if returned else {})
    if not compatibility.is_for_numpy_client(message.content):
        content.update(packets.Encoder().content(reply))
        return Message(content, reply_to=message)
    result = FitRes(Status(Code.OK, ""), Parameters([], packets.NPY), 0, {})
    if returned:
        result = compatibility.fit_res(returned.content)
    result.parameters = Parameters(packets.Encoder().tensors(reply), packets.NPY)
    result.metrics = {**result.metrics, packets.HEADER: packets.header(reply)}
    is_empty = not result.parameters.tensors
    content.update(compatibility.records_of(result))
    if is_empty:  # Flower's placeholder for no arrays breaks its own arrays_size_mod
        for record in content.array_records.values():
            record.clear()
    return Message(content, reply_to=message)
