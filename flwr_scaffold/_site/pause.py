"""`uncorrected`, and which threads are inside it."""

import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

# Not a ContextVar: on a GPU, a step inside `backward` runs in a thread of autograd's.
_paused: list[int] = []
blocks_begun: Counter[int] = Counter()  # by thread
listeners: list[Callable[[], None]] = []  # called at each change, for compiled Keras steps


@contextmanager
def uncorrected() -> Iterator[None]:
    """A block whose steps are neither corrected nor counted in the site's control::

        with uncorrected():
            trial_run(model)

    Use it for steps that are not steps on the site's loss from the global model: a trial that is
    thrown away, the inner step of meta-learning, or the training of a personal copy.
    """
    _paused.append(thread := threading.get_ident())
    blocks_begun[thread] += 1
    try:
        _call_listeners()
        yield
    finally:
        _paused.remove(thread)
        _call_listeners()


def is_paused(thread: int) -> bool:
    return thread in _paused


def _call_listeners() -> None:
    for listener in list(listeners):
        listener()
