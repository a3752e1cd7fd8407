"""The package's exceptions, and its log."""

import logging
from collections.abc import Sequence

logger = logging.getLogger("flwr.scaffold")

PAIRING = (
    "Give the ClientApp mods=[ScaffoldMod()], or use ScaffoldStrategy with ScaffoldClient (in a "
    "client_fn), or Scaffold with correct_drift (in an @app.train() handler)."
)
_LONGEST_TEXT = 4000  # characters
_MOST_LISTED = 10


class ScaffoldError(RuntimeError):
    """SCAFFOLD cannot go on correctly. The message gives the cause and the remedy."""


class RejectedError(Exception):
    """Why the server cannot use a reply. It is logged, and the run goes on."""


class NotFiniteError(RejectedError):
    """A reply holds NaN or overflows, which is a sign of divergence."""

    def __init__(self, what: str, name: str) -> None:
        super().__init__(
            f"Its {what} for {name!r} holds NaN or overflows. "
            "Check the site's data, and lower its learning rate."
        )


def shorten(text: str) -> str:
    """A long text cut to its two ends, since a traceback has its cause last."""
    half = _LONGEST_TEXT // 2
    return text if len(text) <= _LONGEST_TEXT else f"{text[:half]} [...] {text[-half:]}"


def listed(names: Sequence[object]) -> str:
    """Names for one line of the log: the first few, and how many more there are."""
    shown = ", ".join(map(repr, names[:_MOST_LISTED]))
    return shown if len(names) <= _MOST_LISTED else f"{shown} and {len(names) - _MOST_LISTED} more"


def naming(everyone: Sequence[str | int | None]) -> str:
    """Words such as "sites 'a', 'b' and node 7". A text is a site, and a number or None a node."""
    parts = [
        f"{noun}{'s' * (len(names) > 1)} {shorten(listed(names))}"
        for noun, kind in (("site", str), ("node", int))
        if (names := [who for who in everyone if isinstance(who, kind)])
    ]
    return " and ".join([*parts, "a node"] if None in everyone else parts)


def printable(text: str) -> str:
    """A text with its control characters escaped, so that it cannot pass for a line of the log."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in shorten(text))
