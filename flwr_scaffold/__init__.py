"""Exact SCAFFOLD for Flower.

This module has the names for Flower's ``Strategy`` / ``NumPyClient`` API. Those for the Message API
are in ``flwr_scaffold.serverapp`` and ``flwr_scaffold.clientapp``.
"""

from typing import TYPE_CHECKING

from ._core.errors import ScaffoldError
from ._flower.server.legacy_strategy import ScaffoldStrategy
from ._flower.site.store import read_site_state

if TYPE_CHECKING:
    from ._flower.site.legacy_client import ScaffoldClient

__all__ = ["ScaffoldClient", "ScaffoldError", "ScaffoldStrategy", "read_site_state"]


def __getattr__(name: str) -> object:
    # Imported on demand, so that a server needs no torch.
    if name == "ScaffoldClient":
        from ._flower.site.legacy_client import ScaffoldClient

        return ScaffoldClient
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
