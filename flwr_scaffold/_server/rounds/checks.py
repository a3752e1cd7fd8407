"""Checking a site's reply against its request. Nothing here changes any state."""

import math

import numpy as np

from ..._core import codec
from ..._core.algorithm import (
    Arrays,
    next_control,
    squared_norm,
    starting_control,
    too_old,
    untrained_part,
    widen,
    zero_control,
)
from ..._core.errors import NotFiniteError, RejectedError
from ..._core.layout import Layout, is_positional, may_become
from ..._core.messages import HEAVIEST, LIGHTEST, EnrolInstruction, EnrolReply, Reply, TrainReply
from ..._core.storage import digest
from ..state import State
from ..stored.ledger import Ledger
from .requests import TrainRequest
from .update import Update

LARGEST_NORM = 1e19  # its square fits float32

_REWRITTEN = "Remove any mod or wrapper that changes replies."
_SAME_MODEL = "Give every site the server's model, and remove any mod that changes replies."


def check_reply(reply: TrainReply, request: TrainRequest, state: State[Ledger]) -> Update:
    """Decode a reply against what its site was sent, or raise `RejectedError`."""
    ledger, bits, (x, c) = state.controls, request.broadcast.bits, request.broadcast.arrays()
    weight_of(reply, state.settings.weighting)  # raises if the weight is unusable
    trained = _check_names(reply, x, state.layout, bits, state.settings.controls)
    delta, moves = codec.decode(reply.delta, bits, x), codec.decode(reply.moves, bits, x)

    # c_i += Δc_i. The new c_i must hash to the reply's version, which shows that the old one was
    # intact too. So `view` will do, unless the sum leaves some of the old one out.
    old, had_control = ledger.entries.get(reply.site), reply.source in ("own", "ledger")
    before = ledger.view(old.version) if old else {}
    if old and not (had_control and before.keys() == delta.keys()):
        before = ledger.read(old.version)
    start = starting_control(before if had_control else {}, c, trained if delta else {})
    with np.errstate(over="ignore", invalid="ignore"):
        control = next_control(start, delta)
    control |= untrained_part(
        before if had_control else {}, delta, too_old(ledger.ages_of(reply.site))
    )
    size = _check_control(reply, control)

    own_norms = math.sqrt(size) + math.sqrt(old.squared_norm if old else 0)
    _check_values(reply, moves, x, own_norms + 2 * request.broadcast.control_norm)
    arrays = {"control": control, "delta": delta, "moves": moves, "buffers": reply.buffers}
    return Update(reply, request, arrays, size)


def check_shapes(buffers: Arrays, shapes: dict[str, tuple[int, ...]]) -> None:
    """Refuse a buffer whose shape differs from the one that earlier sites have sent."""
    for name, buffer in buffers.items():
        if shapes.get(name, buffer.shape) != buffer.shape:
            raise RejectedError(f"Its {name!r} has another shape than the others'. {_SAME_MODEL}")


def weight_of(reply: Reply, weighting: str) -> float:
    """The site's w_i, from the number of examples that its reply gives."""
    examples = reply.num_examples
    if not (isinstance(examples, int | float) and LIGHTEST <= examples <= HEAVIEST):
        raise RejectedError(
            f"Its weight is {examples!r}. Give the number of the site's examples, from "
            f"{LIGHTEST:g} to {HEAVIEST:g}, under the strategy's weighted_by_key if it has one."
        )
    return float(examples) if weighting == "examples" else 1.0


def check_enrolment(reply: EnrolReply, instruction: EnrolInstruction) -> Arrays:
    """Check a reply to enrolment. Return the site's first control, if it gave one."""
    layout, model = reply.layout, instruction.model
    if reply.init not in (None, instruction.init) or (reply.init and not layout):
        raise RejectedError(f"It does not follow its instruction. {_REWRITTEN}")
    if not layout:
        return {}
    if not _fits(layout, model, rename=instruction.names_open and is_positional(model)):
        raise RejectedError(f"It does not describe the server's model. {_REWRITTEN}")
    trained = layout.select(dict(zip(layout.roles, model.values(), strict=True)), "trained")
    _check_floats(trained)
    if not reply.init:
        return {}
    expected = trained if reply.init == "gradient" else {}
    _check_forms("control", reply.delta, _forms(expected, instruction.bits))
    control = codec.decode(reply.delta, instruction.bits, trained) or zero_control(trained)
    _check_control(reply, control)
    return control


def _check_names(
    reply: TrainReply, model: Arrays, layout: Layout, bits: codec.Bits, controls: bool
) -> Arrays:
    """Check names, shapes and dtypes. Return the arrays that the site has trained."""
    trainable = layout.select(model, "trained") if layout.declared else model
    changeable = layout.select(model, "trained", "buffer") if layout.declared else model
    named = reply.delta if controls else reply.moves
    trained = {name: array for name, array in trainable.items() if name in named}
    _check_floats(trained)
    _check_forms("control delta", reply.delta, _forms(trained if controls else {}, bits))
    explicit = {name: array for name, array in trained.items() if name not in reply.step_sums}
    _check_forms("update", reply.moves, _forms(explicit, bits))
    if reply.step_sums.keys() - reply.delta.keys():
        raise RejectedError(f"It has a step sum for an array without a control. {_REWRITTEN}")
    buffers = {
        name: (new.shape if may_become(x.shape, new.shape) else x.shape, x.dtype)
        for name, x in changeable.items()
        if (new := reply.buffers.get(name)) is not None and name not in trained
    }
    _check_forms("buffer", reply.buffers, buffers)
    for name, first in reply.ties.items():
        known = layout.ties.get(name) == first
        is_new = not layout.declared and layout.roles.get(name) == "buffer" and first in trained
        if name in trained or not (known or (is_new and np.array_equal(model[name], model[first]))):
            raise RejectedError(f"It ties {name!r} to {first!r}, unlike the others. {_SAME_MODEL}")
    return trained


def _check_values(reply: TrainReply, moves: Arrays, model: Arrays, control_norms: float) -> None:
    """Refuse an update that overflows or was changed. `control_norms` bounds ‖Δc_i‖ + ‖c‖."""
    sizes = {
        "update": {name: step_sum * control_norms for name, step_sum in reply.step_sums.items()}
        | {name: math.sqrt(squared_norm([move])) for name, move in moves.items()},
        "buffer": {
            name: float(np.abs(widen(buffer)).max(initial=0))
            for name, buffer in reply.buffers.items()
        },
    }
    for what, by_name in sizes.items():
        for name, size in by_name.items():
            half_precision = what == "update" and model[name].dtype == np.float16
            if not size <= (np.finfo(np.float16).max if half_precision else LARGEST_NORM):
                raise NotFiniteError(what, name)
    if reply.checksum != reply.compute_checksum():
        raise RejectedError(f"Its arrays were changed after training. {_REWRITTEN}")


def _check_control(reply: Reply, control: Arrays) -> float:
    """Check the control that the reply leads to, and return its squared norm."""
    size = 0.0
    for name, array in sorted(control.items()):
        if not (size := size + squared_norm([array])) <= LARGEST_NORM**2:
            raise NotFiniteError("control", name)
    if reply.version != digest(control):
        raise RejectedError(f"Its control is not the one that the site stored. {_REWRITTEN}")
    return size


def _fits(layout: Layout, model: Arrays, *, rename: bool) -> bool:
    """Whether a site's layout describes the server's model."""
    tied = {name for name, role in layout.roles.items() if role == "tied"}
    if len(layout.roles) != len(model) or not (rename or list(layout.roles) == list(model)):
        return False
    named = dict(zip(layout.roles, model.values(), strict=True))
    return (
        layout.declared
        and "trained" in layout.roles.values()
        and set(layout.ties) == tied
        and set(layout.ties.values()) <= set(layout.roles) - tied
        and all(np.array_equal(named[name], named[first]) for name, first in layout.ties.items())
    )


def _check_floats(trained: Arrays) -> None:
    for name, array in trained.items():
        if array.dtype.kind != "f":
            raise RejectedError(f"It trains {name!r}, which holds {array.dtype}. {_SAME_MODEL}")


def _forms(parameters: Arrays, bits: codec.Bits) -> dict[str, codec.Form]:
    return {name: codec.form(array, bits) for name, array in parameters.items()}


def _check_forms(what: str, arrays: Arrays, forms: dict[str, codec.Form]) -> None:
    if unknown := sorted(arrays.keys() - forms.keys()):
        raise RejectedError(f"It has an unexpected {what} for {unknown[0]!r}. {_SAME_MODEL}")
    for name, (shape, dtype) in forms.items():
        if (array := arrays.get(name)) is None:
            raise RejectedError(f"It lacks the {what} for {name!r}. {_SAME_MODEL}")
        if (array.shape, array.dtype) != (shape, dtype):
            raise RejectedError(
                f"Its {what} for {name!r} is {array.dtype}{list(array.shape)}, "
                f"not {dtype}{list(shape)}. {_SAME_MODEL}"
            )
