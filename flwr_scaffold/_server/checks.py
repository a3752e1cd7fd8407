"""What a reply must satisfy before any of it is used. Each check raises `RejectedError`."""

import math

import numpy as np

from .._core.algorithm import Arrays, control_dtype, squared_norm, zero_control
from .._core.messages import Layout, Reply, is_positional
from .._core.storage import digest

_REWRITTEN = "Remove any mod or wrapper that changes replies."


class RejectedError(Exception):
    """Why a reply cannot be used."""


class NotFiniteError(RejectedError):
    """The reply holds a NaN or an infinity."""

    def __init__(self, what: str, name: str) -> None:
        super().__init__(
            f"Its {what} for {name!r} holds NaN or overflows. "
            "Check the site's data, and lower its learning rate."
        )


def weight_of(reply: Reply, weighting: str) -> float:
    examples = reply.num_examples
    if not (isinstance(examples, int | float) and 0 < examples < math.inf):
        raise RejectedError(
            f"Its weight is {examples!r}. Give the number of the site's examples, above 0."
        )
    return float(examples) if weighting == "examples" else 1.0


def check_enrolment(reply: Reply, model: Arrays, warm_start: bool) -> Arrays:
    """Return the site's first control."""
    layout = reply.layout
    if layout is None or not _fits(layout, list(model)):
        raise RejectedError(f"It does not describe the server's model. {_REWRITTEN}")
    trained = layout.select(dict(zip(layout.roles, model.values(), strict=True)), "trained")
    _check_arrays("control", reply.delta, trained if warm_start else {})
    return reply.delta or zero_control(trained)


def check_update(reply: Reply, trained: Arrays, buffers: Arrays) -> None:
    _check_arrays("control delta", reply.delta, trained)
    explicit = {name: array for name, array in trained.items() if name not in reply.spans}
    _check_arrays("update", reply.moves, explicit)
    changed = {name: array for name, array in buffers.items() if name in reply.buffers}
    _check_arrays("buffer", reply.buffers, changed, widened=False)
    _finite_norm("update", reply.moves)
    for name, buffer in reply.buffers.items():
        if not np.isfinite(buffer).all():
            raise NotFiniteError("buffer", name)
    if reply.seal != reply.compute_seal():
        raise RejectedError(f"Its arrays were changed after training. {_REWRITTEN}")


def check_control(reply: Reply, control: Arrays) -> float:
    """Check the control that the reply leads to, and return its squared norm."""
    size = _finite_norm("control", control)
    if reply.version != digest(control):
        raise RejectedError(f"Its control is not the one that the site stored. {_REWRITTEN}")
    return size


def _finite_norm(what: str, arrays: Arrays) -> float:
    """A finite squared norm also rules out values so large that the sums would overflow."""
    total = 0.0
    for name, array in sorted(arrays.items()):
        if not math.isfinite(total := total + squared_norm([array])):
            raise NotFiniteError(what, name)
    return total


def _fits(layout: Layout, names: list[str]) -> bool:
    tied = {name for name, role in layout.roles.items() if role == "tied"}
    return (
        (len(layout.roles) == len(names) if is_positional(names) else list(layout.roles) == names)
        and "trained" in layout.roles.values()
        and set(layout.ties) == tied
        and set(layout.ties.values()) <= set(layout.roles) - tied
    )


def _check_arrays(what: str, arrays: Arrays, like: Arrays, *, widened: bool = True) -> None:
    remedy = "Give every site the server's model, and remove any mod that changes replies."
    if unknown := sorted(arrays.keys() - like.keys()):
        raise RejectedError(f"It has an unexpected {what} for {unknown[0]!r}. {remedy}")
    for name, expected in like.items():
        if (array := arrays.get(name)) is None:
            raise RejectedError(f"It lacks the {what} for {name!r}. {remedy}")
        dtype = control_dtype(expected) if widened else expected.dtype
        if (array.shape, array.dtype) != (expected.shape, dtype):
            raise RejectedError(
                f"Its {what} for {name!r} is {array.dtype}{list(array.shape)}, "
                f"not {dtype}{list(expected.shape)}. {remedy}"
            )
