"""Running a FedAvg handler of either API under the correction, and reading what it returns."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

import numpy as np
from flwr.app import Message
from flwr.common import Code, FitIns, Parameters

from .._core.algorithm import Arrays, cast_like, control_dtype
from .._core.errors import ScaffoldError
from .._core.layout import is_positional
from .._core.names import find
from .._site.gradients import GradientCorrector
from .._site.training import Correction, LocalResult
from . import compatibility, wire

Gradients = Mapping[str, Any] | Sequence[Any]

_active: ContextVar[GradientCorrector] = ContextVar("corrector")


def correct_gradients(gradients: Gradients) -> Any:
    """Add c − c_i to one step's gradients, in a handler that runs under ``ScaffoldMod``::

        gradients = correct_gradients(gradients)

    It is for loops without a torch optimiser, such as NumPy's or JAX's. Call it once for each
    step, outside ``jit``, with a dict by array name or a list in the model's order. The result is
    a new dict or list. Leave out an array that is not trained, or give ``None``.
    """
    if not (corrector := _active.get(None)):
        raise ScaffoldError(
            "correct_gradients works only in the thread of a train handler under the mod. "
            "Give the ClientApp mods=[ScaffoldMod()]."
        )
    if not corrector.steps:
        _refuse_inner_mods()
    return corrector(gradients)


def train(
    message: Message, correction: Correction, handler: Callable[[Message], Message]
) -> tuple[Message, LocalResult | None]:
    """Run the handler once. Return its reply and, unless that is an error, what it trained."""
    by_hand, matcher = GradientCorrector(correction), None
    if "torch" in sys.modules:
        from .._torch.matching import Matcher

        matcher = Matcher(correction, _refuse_inner_mods)
    with correction.discarding_on_error():
        with _activate(by_hand), matcher.watching() if matcher else nullcontext():
            reply = handler(_as_fedavg_sends_it(message, len(correction.model)))
        if (arrays := _arrays_in(reply, message)) is None:
            return reply, None
        returned = _aligned(arrays, correction.model)
        if matcher and matcher.stepped and by_hand.steps:
            raise ScaffoldError("The mod corrects torch's optimisers. Remove correct_gradients.")
        if matcher and matcher.stepped:
            training = matcher.result(returned)
        elif by_hand.steps:
            training = by_hand.result(returned)
        else:
            raise _nothing_corrected(saw_torch=matcher is not None)
    # A handler may train in another precision than the server's.
    training.end = {name: cast_like(y, training.start[name]) for name, y in training.end.items()}
    training.mean_gradient = {
        name: gradient.astype(control_dtype(training.start[name]), copy=False)
        for name, gradient in training.mean_gradient.items()
    }
    training.buffers = {
        name: cast_like(array, correction.model[name])
        for name, array in returned.items()
        if name not in training.end
        and name not in training.ties
        and not np.array_equal(array, correction.model[name], equal_nan=True)
    }
    return reply, training


def _refuse_inner_mods() -> None:
    """Refuse Flower's mods that clip or noise the reply, as they leave the control as it was."""
    compatibility.refuse_rewriters(up_to=f"{__package__}.mod")


@contextmanager
def _activate(corrector: GradientCorrector) -> Iterator[None]:
    token = _active.set(corrector)
    try:
        yield
    finally:
        _active.reset(token)


def _as_fedavg_sends_it(message: Message, arrays: int) -> Message:
    plain = compatibility.without(message, wire.is_ours)
    content = plain.content
    if compatibility.is_for_numpy_client(content):
        ins = compatibility.recorddict_to_fitins(content, keep_input=True)
        model = Parameters(ins.parameters.tensors[:arrays], ins.parameters.tensor_type)
        config = {key: value for key, value in ins.config.items() if key != wire.HEADER}
        content.update(compatibility.fitins_to_recorddict(FitIns(model, config), keep_input=True))
    return plain


def _arrays_in(reply: Message, message: Message) -> Arrays | None:
    if reply.has_error():
        return None
    if compatibility.is_for_numpy_client(message.content):
        result = compatibility.recorddict_to_fitres(reply.content, keep_input=True)
        tensors = enumerate(result.parameters.tensors)
        return (
            {str(k): wire.view(data) for k, data in tensors}
            if result.status.code == Code.OK
            else None
        )
    if len(records := list(reply.content.array_records.values())) != 1:
        raise ScaffoldError(f"The handler's reply has {len(records)} ArrayRecords. Return one.")
    return wire.from_record(records[0])


def _aligned(arrays: Arrays, model: Arrays) -> Arrays:
    """The returned arrays under the server's names. One that is left out has not changed."""
    if is_positional(arrays) or is_positional(model):
        if len(arrays) != len(model):
            raise ScaffoldError(
                f"The handler got {len(model)} arrays and returned {len(arrays)}. Start the "
                "strategy with the arrays that the sites return."
            )
        names = dict(zip(arrays, model, strict=True))
    else:
        names = find(arrays, model)
    for name, array in arrays.items():
        if name not in names or array.shape != model[names[name]].shape:
            raise ScaffoldError(
                f"The handler returned {name!r} {list(array.shape)}, which the server's model "
                "lacks. Start the strategy with the arrays that the sites return."
            )
    return model | {names[name]: array for name, array in arrays.items()}


def _nothing_corrected(*, saw_torch: bool) -> ScaffoldError:
    if not saw_torch:
        remedy = (
            "Import torch at the top of the ClientApp's module or, without torch, pass each "
            "step's gradients through correct_gradients."
        )
    else:
        remedy = (
            "Load the received arrays, and step a torch optimiser on them in the handler's own "
            "thread and process, or pass each step's gradients through correct_gradients."
        )
    return ScaffoldError(f"The handler corrected no gradient, so this would be FedAvg. {remedy}")
