"""Running a FedAvg handler of either API under the correction, and reading what it returns."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any, Protocol

import numpy as np
from flwr.app import Context, Message
from flwr.common import Code, FitIns, Parameters

from ..._core.algorithm import Arrays, NDArray, as_held, cast_like, control_dtype, sample
from ..._core.errors import ScaffoldError
from ..._core.layout import is_positional, may_become
from ..._core.messages import EnrolInstruction, TrainInstruction
from ..._core.names import find
from ..._site import advice, pause
from ..._site.gradients import GradientCorrector, OnHost
from ..._site.imports import when_imported
from ..._site.training import Correction, LocalResult
from ..wire import compatibility, packets

Next = Callable[[Message, Context], Message]

_active: ContextVar[GradientCorrector] = ContextVar("corrector")


class Corrector(Protocol):
    """One of the ways in which a handler's steps can be corrected."""

    @property
    def stepped(self) -> bool: ...

    @property
    def why_no_step(self) -> str | None: ...

    def result(self, returned: Arrays) -> LocalResult: ...


def correct_gradients(gradients: Any) -> Any:
    """Add c − c_i to one step's gradients, in a handler that runs under ``ScaffoldMod``::

        gradients = correct_gradients(gradients)

    It is for loops without a torch or Keras optimiser. Call it once for each step, outside ``jit``.
    It takes any tree of dicts, lists and tuples whose leaves are NumPy, JAX or torch arrays, and
    returns a new one of the same kind. Leave out an array that is not trained, or give ``None``.

    Leaves are matched to the model's arrays by name, or else by order, or else by shape. A tree
    that could be matched in two ways is refused.

    **The mean of the gradients that you pass is the site's control, and is sent to the server.**
    So for privacy, clip them and add noise before this call. Noise that is added later, to the
    update or to the returned arrays, does not protect them, and the site cannot notice it.
    """
    if not (corrector := _active.get(None)):
        raise ScaffoldError(
            "correct_gradients works only in the thread of a train handler under the mod. "
            "Give the ClientApp mods=[ScaffoldMod()]."
        )
    if pause.is_paused(threading.get_ident()):
        return gradients
    if not corrector.stepped:
        _refuse_inner_mods()
    return corrector(gradients)


def instruction_in(ins: FitIns) -> EnrolInstruction | TrainInstruction:
    """Our instruction, from a message of the NumPyClient API."""
    arrays = map(packets.view, ins.parameters.tensors)
    return packets.from_list(packets.INSTRUCTION, ins.config, arrays)


def train(
    message: Message, context: Context, handler: Next, correction: Correction
) -> tuple[Message, LocalResult | None]:
    """Run the handler once. Return its reply and, unless that is an error, what it trained."""
    x, pauses = correction.model, pause.blocks_begun[threading.get_ident()]
    with correction.discarding_on_error():
        with _correcting(correction) as correctors:
            reply = handler(_as_fedavg_sends_it(message, len(x)), context)
        was_paused = pause.blocks_begun[threading.get_ident()] > pauses
        try:
            arrays = _arrays_in(reply, message)
        except ValueError as error:
            raise ScaffoldError(f"The handler's reply cannot be read: {error}.") from error
        if arrays is None:
            return reply, None
        returned = _aligned(arrays, x)
        if len(used := [corrector for corrector in correctors if corrector.stepped]) > 1:
            raise ScaffoldError(
                "The mod corrects the optimisers of torch and of Keras, so the model was corrected "
                "twice. Remove correct_gradients, and train with one library."
            )
        training = used[0].result(returned) if used else LocalResult(steps=0)
        if not training.steps:
            training = _without_steps(returned, correction, correctors, was_paused)
    # A handler may train in another precision than the server's.
    training.end = {name: cast_like(y, x[name]) for name, y in training.end.items()}
    for name, gradient in training.mean_gradient.items():
        training.mean_gradient[name] = gradient.astype(control_dtype(x[name]), copy=False)
    for name, array in returned.items():
        if name not in training.end and name not in training.ties and _has_changed(array, x[name]):
            training.buffers[name] = cast_like(array, x[name])
    correction.check(training)
    return reply, training


def _without_steps(
    returned: Arrays, correction: Correction, correctors: list[Corrector], was_paused: bool
) -> LocalResult:
    """The result of a handler that corrected no step: it had nothing to train, or it is wrong."""
    model = correction.model
    changed = [name for name, x in model.items() if _has_changed(returned[name], x)]
    if not correction.enabled:  # this is FedAvg, which needs no optimiser
        floats = (name for name in changed if model[name].dtype.kind == "f")
        end = {name: returned[name] for name in floats if returned[name].shape == model[name].shape}
        return LocalResult(steps=int(bool(changed)), start={k: model[k] for k in end}, end=end)
    # A skipped step still changes BatchNorm's statistics, so only the weights count here. Until
    # some site has a control, those are taken to be the matrices, if the model has any.
    matrices = {name for name, x in model.items() if x.ndim > 1}
    changed = [name for name in changed if name in (correction.global_control or matrices or model)]
    causes = [corrector.why_no_step for corrector in correctors if corrector.why_no_step]
    if not changed and advice.NOT_THE_RECEIVED_WEIGHTS not in causes:
        return LocalResult(steps=0)
    causes += [advice.ALL_UNCORRECTED if was_paused else advice.no_step_seen(changed)]
    raise ScaffoldError(f"The handler corrected no gradient, so this would be FedAvg. {causes[0]}")


def _has_changed(returned: NDArray, sent: NDArray) -> bool:
    """Whether an array differs by more than the rounding of a model with fewer bits."""
    if returned.shape != sent.shape or sent.dtype.kind != "f":
        return not np.array_equal(returned, sent)
    return not any(
        np.array_equal(sample(returned), as_held(sample(sent), dtype), equal_nan=True)
        and np.array_equal(returned, as_held(sent, dtype), equal_nan=True)
        for dtype in ("float64", "float32", "float16", "bfloat16")
    )


def _library_of(gradient: object) -> OnHost:
    if (torch := sys.modules.get("torch")) and isinstance(gradient, torch.Tensor):
        from ..._torch.gradients import OnDevice

        return OnDevice()
    return OnHost()


def _refuse_inner_mods() -> None:
    """Refuse Flower's mods that clip or noise the reply, since they would miss the control."""
    compatibility.refuse_rewriters(up_to=f"{__package__}.mod")


@contextmanager
def _correcting(correction: Correction) -> Iterator[list[Corrector]]:
    """A block in which steps are corrected, even if the library is first imported inside it."""
    by_hand = GradientCorrector(correction, _library_of)
    correctors: list[Corrector] = [by_hand]

    def watch_torch() -> None:
        from ..._torch.matching import Matcher

        correctors.append(matcher := Matcher(correction, _refuse_inner_mods))
        stack.enter_context(matcher.hooks.installed())

    def watch_keras() -> None:
        from ..._keras.matching import KerasMatcher

        correctors.append(matcher := KerasMatcher(correction, _refuse_inner_mods))
        stack.enter_context(matcher.watching())

    with ExitStack() as stack:
        stack.callback(_active.reset, _active.set(by_hand))
        stack.enter_context(when_imported("torch", watch_torch))
        stack.enter_context(when_imported("flwr_scaffold.keras", watch_keras))
        yield correctors


def _as_fedavg_sends_it(message: Message, arrays: int) -> Message:
    plain = compatibility.without(message, packets.is_ours)
    content = plain.content
    if compatibility.is_for_numpy_client(content):
        ins = compatibility.fit_ins(content)
        model = Parameters(ins.parameters.tensors[:arrays], ins.parameters.tensor_type)
        config = {key: value for key, value in ins.config.items() if key != packets.HEADER}
        content.update(compatibility.records_of(FitIns(model, config)))
    return plain


def _arrays_in(reply: Message, message: Message) -> Arrays | None:
    if reply.has_error():
        return None
    if compatibility.is_for_numpy_client(message.content):
        result = compatibility.fit_res(reply.content)
        if result.status.code != Code.OK:
            return None
        return {str(k): packets.view(data) for k, data in enumerate(result.parameters.tensors)}
    if len(records := list(reply.content.array_records.values())) != 1:
        raise ScaffoldError(f"The handler's reply has {len(records)} ArrayRecords. Return one.")
    return packets.from_record(records[0])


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
        if name not in names:
            raise ScaffoldError(
                f"The handler returned {name!r}, which the server's model lacks. "
                "Start the strategy with the arrays that the sites return."
            )
        if not may_become(shape := model[names[name]].shape, array.shape):
            raise ScaffoldError(
                f"The handler returned {name!r} in the shape {list(array.shape)}, and received it "
                f"in {list(shape)}. Give every site the server's model, with all its classes."
            )
    return model | {names[name]: array for name, array in arrays.items()}
