"""SCAFFOLD for Flower: federated learning that copes with sites whose data differ.

``Scaffold`` is the strategy and ``ScaffoldMod`` the mod for the sites. ``ScaffoldStrategy`` and
``ScaffoldClient`` are their like for Flower's older ``Strategy`` / ``NumPyClient`` API.

The code calls a client a *site*, and its control variate a *control*. The server's *ledger* has a
copy of each control, named by its hash, its *version*. A new node *enrols* to say which site it is.
"""

from typing import TYPE_CHECKING

from ._core.errors import ScaffoldError
from ._flower.server.legacy_strategy import ScaffoldStrategy
from ._flower.site.store import read_site_state
from .clientapp import ScaffoldMod
from .serverapp import Scaffold

if TYPE_CHECKING:
    from ._flower.site.legacy_client import ScaffoldClient

__version__ = "0.5.0"
__all__ = [
    "Scaffold",
    "ScaffoldClient",
    "ScaffoldError",
    "ScaffoldMod",
    "ScaffoldStrategy",
    "read_site_state",
]


def __getattr__(name: str) -> object:
    # Imported on demand, so that a server needs no torch.
    if name == "ScaffoldClient":
        from ._flower.site.legacy_client import ScaffoldClient

        return ScaffoldClient
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
