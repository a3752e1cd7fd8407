"""Seeing whether an optimiser's step draws random numbers, in any library.

There are two signs. A generator that existed before the step changes its state. One that is made
inside the step, or a draw that is only traced for compilation, shows in the step's function calls.
"""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

import numpy as np

_PACKAGE = __name__.partition(".")[0]
_RANDOM_MODULES = "keras.src.random.", "jax._src.random", "tensorflow.python.ops.random_ops"
_RANDOM_BUILTINS = "random", "getrandbits", "urandom", "seed", "manual_seed"


class StepMonitor:
    """Watches the steps of one optimiser. Only `reset` forgets a draw."""

    def __init__(self, optimizer: object) -> None:
        self._module = type(optimizer).__module__
        self._states: dict[Any, object] = {}  # by generator
        self._saw_a_call = False
        self._follow([np.random, *_torch_generators(), *vars(optimizer).values()])
        self._follow(getattr(optimizer, "defaults", {}).values())
        self._follow(getattr(sys.modules.get(self._module), "__dict__", {}).values())

    @property
    def saw_random_numbers(self) -> bool:
        changes = (_state_of(generator) != state for generator, state in self._states.items())
        return self._saw_a_call or any(changes)

    def reset(self) -> None:
        """Call it once the gradient is recorded. Noise that came before that is in the control."""
        self._states = {generator: _state_of(generator) for generator in self._states}
        self._saw_a_call = False

    @contextmanager
    def watching_calls(self) -> Iterator[None]:
        """A block in which this thread's calls are watched. That is slow, so do it for one step."""
        # A profiler that is running could not be put back, so then use a tracer.
        is_profiling = sys.getprofile() is not None
        install: Any = sys.settrace if is_profiling else sys.setprofile
        previous = sys.gettrace() if is_profiling else None
        install(self._on_event)
        try:
            yield
        finally:
            install(previous)

    def _on_event(self, frame: FrameType, event: str, function: Any) -> None:
        if event == "c_call" and function.__name__ in _RANDOM_BUILTINS:
            self._saw_a_call |= self._is_users(frame)
        if event != "call":
            return
        module = frame.f_globals.get("__name__") or ""
        if module.startswith(_RANDOM_MODULES):
            self._saw_a_call = True
        elif module == "random" and frame.f_back:  # NumPy also seeds a new generator from there
            is_draw = frame.f_code.co_name not in ("getstate", "setstate")  # torch.compile's
            self._saw_a_call |= is_draw and self._is_users(frame.f_back)
        elif self._is_users(frame):
            self._follow([*frame.f_locals.values(), *frame.f_globals.values()])

    def _is_users(self, frame: FrameType) -> bool:
        """Whether this is no library's code. A compiler draws its own names for temporary files."""
        module = frame.f_globals.get("__name__") or ""
        package = module.partition(".")[0]
        is_library = package in sys.stdlib_module_names or "-packages" in frame.f_code.co_filename
        return module == self._module or not (is_library or package == _PACKAGE)

    def _follow(self, values: Iterable[Any]) -> None:
        kinds: tuple[type, ...] = np.random.Generator, np.random.RandomState
        if torch := sys.modules.get("torch"):
            kinds += (torch.Generator,)
        for value in values:
            if value is np.random or issubclass(type(value), kinds):
                self._states.setdefault(value, _state_of(value))


def _torch_generators() -> list[Any]:
    """The default generator of each device, if torch is in use."""
    if not (torch := sys.modules.get("torch")):
        return []
    generators = [torch.default_generator, *torch.cuda.default_generators]
    if torch.backends.mps.is_available():
        generators.append(torch.mps._get_default_mps_generator())
    return generators


def _state_of(generator: Any) -> object:
    if isinstance(generator, np.random.Generator):
        return repr(generator.bit_generator.state)
    state = generator.get_state()
    if isinstance(state, tuple):  # NumPy's older kind, whose keys change only now and then
        return state[1].tobytes(), state[2:]
    return repr(state) if isinstance(state, dict) else state.numpy().tobytes()
