"""What can be seen of a step that is not Keras's own.

A compiled step has no values to look at. But it is traced in Python, and so its calls show.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

_RANDOM = "keras.src.random.", "jax._src.random", "tensorflow.python.ops.random_ops"


def foreign_step(optimizer: Any) -> str | None:
    """The optimiser's name, if the code that updates a variable comes from outside Keras."""
    methods = type(optimizer).update_step, type(optimizer)._backend_update_step
    is_own = all(method.__module__.startswith("keras.") for method in methods)
    return None if is_own else type(optimizer).__name__


class Witness:
    """Watches for a random draw, and for another gradient being handed to Keras's own step."""

    def __init__(self, gradients: list[Any]) -> None:
        self.saw_interference = False
        self._given = set(map(id, gradients))

    def __call__(self, frame: FrameType, event: str, _: object) -> None:
        module = frame.f_globals.get("__name__", "")
        if event == "call" and module.startswith(_RANDOM):
            self.saw_interference = True
        elif event == "call" and module.startswith("keras."):
            is_step = frame.f_code.co_name == "update_step"
            self.saw_interference |= is_step and id(frame.f_locals["gradient"]) not in self._given


@contextmanager
def witnessed(gradients: list[Any]) -> Iterator[Witness]:
    """A block that takes a step on these gradients."""
    before, witness = sys.getprofile(), Witness(gradients)
    sys.setprofile(witness)
    try:
        yield witness
    finally:
        sys.setprofile(before if callable(before) else None)
