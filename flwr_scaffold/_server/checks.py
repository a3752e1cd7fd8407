"""What a reply must satisfy before any of it is used. Each check raises `RejectedError`."""

import math

import numpy as np

from .._core import codec
from .._core.algorithm import Arrays, squared_norm, widen, zero_control
from .._core.layout import Layout, is_positional
from .._core.messages import HEAVIEST, LIGHTEST, Enrol, Enrolled, Reply, Trained
from .._core.storage import digest

LARGEST_NORM = 1e19  # its square fits float32

_REWRITTEN = "Remove any mod or wrapper that changes replies."
_SAME_MODEL = "Give every site the server's model, and remove any mod that changes replies."


class RejectedError(Exception):
    """Why a reply cannot be used."""


class NotFiniteError(RejectedError):
    def __init__(self, what: str, name: str) -> None:
        super().__init__(
            f"Its {what} for {name!r} holds NaN or overflows. "
            "Check the site's data, and lower its learning rate."
        )


def weight_of(reply: Reply, weighting: str) -> float:
    examples = reply.num_examples
    if not (isinstance(examples, int | float) and LIGHTEST <= examples <= HEAVIEST):
        raise RejectedError(
            f"Its weight is {examples!r}. Give the number of the site's examples, from "
            f"{LIGHTEST:g} to {HEAVIEST:g}, under the strategy's weighted_by_key if it has one."
        )
    return float(examples) if weighting == "examples" else 1.0


def check_enrolment(reply: Enrolled, instruction: Enrol) -> Arrays:
    """Return the site's first control, if it gave one."""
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
    check_control(reply, control)
    return control


def check_update(
    reply: Trained, model: Arrays, layout: Layout, bits: codec.Bits, controls: bool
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
    if not trained or reply.step_sums.keys() - reply.delta.keys():
        raise RejectedError(f"It does not say what it trained. {_REWRITTEN}")
    buffers = {
        name: (array.shape, array.dtype)
        for name, array in changeable.items()
        if name in reply.buffers and name not in trained
    }
    _check_forms("buffer", reply.buffers, buffers)
    for name, first in reply.ties.items():
        known = layout.ties.get(name) == first
        new = not layout.declared and layout.roles.get(name) == "buffer" and first in trained
        if name in trained or not (known or (new and np.array_equal(model[name], model[first]))):
            raise RejectedError(f"It ties {name!r} to {first!r}, unlike the others. {_SAME_MODEL}")
    return trained


def check_values(reply: Trained, moves: Arrays, model: Arrays, control_norms: float) -> None:
    """`control_norms` bounds ‖Δc_i‖ + ‖c‖, and so the moves that follow from them."""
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


def check_control(reply: Reply, control: Arrays) -> float:
    """Check the control that the reply leads to, and return its squared norm."""
    size = 0.0
    for name, array in sorted(control.items()):
        if not (size := size + squared_norm([array])) <= LARGEST_NORM**2:
            raise NotFiniteError("control", name)
    if reply.version != digest(control):
        raise RejectedError(f"Its control is not the one that the site stored. {_REWRITTEN}")
    return size


def _fits(layout: Layout, model: Arrays, *, rename: bool) -> bool:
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
