"""What can be seen of a step that is not Keras's own.

A compiled step has no values to look at. But it is traced in Python, and so its calls show.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

_STEPS = "update_step", "_backend_update_step"
_RANDOM = "keras.src.random.", "jax._src.random", "tensorflow.python.ops.random_ops"


def foreign_step(optimizer: Any) -> str | None:
    """The optimiser's name, if the code that updates a variable comes from outside Keras."""
    methods = type(optimizer).update_step, type(optimizer)._backend_update_step
    is_own = all(method.__module__.startswith("keras.") for method in methods)
    return None if is_own else type(optimizer).__name__


class Witness:
    """Watches for a random draw, and for another gradient being handed to Keras's own step."""

    def __init__(self) -> None:
        self.saw_interference = False
        self._given: dict[str, list[Any]] = {}  # to the foreign method of each name, the last time

    def __call__(self, frame: FrameType, event: str, _: object) -> None:
        if event != "call":
            return
        module, code = frame.f_globals.get("__name__", ""), frame.f_code
        self.saw_interference |= module.startswith(_RANDOM)
        if (method := code.co_name.removeprefix("tf__")) not in _STEPS or code.co_argcount < 2:
            return
        given = frame.f_locals[code.co_varnames[1]]
        gradients = list(given) if isinstance(given, list | tuple) else [given]
        if not module.startswith("keras."):
            self._given[method] = gradients
        elif method in self._given:
            known = set(map(id, self._given[method]))
            self.saw_interference |= not known.issuperset(map(id, gradients))


@contextmanager
def witnessed() -> Iterator[Witness]:
    """A block that takes a step."""
    before, witness = sys.getprofile(), Witness()
    sys.setprofile(witness)
    try:
        yield witness
    finally:
        sys.setprofile(before if callable(before) else None)
