"""Running an action when the user imports a module, which we must not import ourselves."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


@contextmanager
def when_imported(module: str, action: Callable[[], None]) -> Iterator[None]:
    """A block that runs the action at once if the module is loaded, or else as soon as it is."""
    if module in sys.modules:
        action()
        yield
        return
    sys.meta_path.insert(0, finder := _Finder(module, action))
    try:
        yield
    finally:
        sys.meta_path.remove(finder)


class _Finder:
    """Lets Python's own finders find the module, and adds the action to its loading."""

    def __init__(self, module: str, action: Callable[[], None]) -> None:
        self._module, self._action = module, action

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name != self._module:
            return None
        others = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (other.find_spec(name, path, target) for other in others)), None)
        if spec and spec.loader:
            load = spec.loader.exec_module

            def load_and_act(module: ModuleType) -> None:
                load(module)
                if module.__name__ == name and self in sys.meta_path:
                    self._action()

            vars(spec.loader)["exec_module"] = load_and_act
        return spec
