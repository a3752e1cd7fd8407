"""The package's one exception."""

PAIRING = (
    "Use ScaffoldStrategy with ScaffoldClient (in a client_fn), "
    "or Scaffold with correct_drift (in an @app.train() handler)."
)


class ScaffoldError(RuntimeError):
    """SCAFFOLD cannot go on correctly. The message gives the cause and the remedy."""
