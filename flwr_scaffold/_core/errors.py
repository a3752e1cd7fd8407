"""The package's one exception, and the set-ups that it refuses by name."""

import inspect
import re

PAIRING = (
    "Use ScaffoldStrategy with ScaffoldClient (in a client_fn), "
    "or Scaffold with correct_drift (in an @app.train() handler)."
)

# Flower's wrappers, mods and workflows that rewrite every array as if it were a weight.
_REWRITERS = re.compile(
    r"DifferentialPrivacy\w+|DPFedAvg\w+|LocalDpMod|\w+clipping_mod|SecAgg\w*Workflow|secaggplus"
)


class ScaffoldError(RuntimeError):
    """SCAFFOLD cannot go on correctly. The message gives the cause and the remedy."""


def explain_rewriter(text: str) -> str | None:
    """If `text` names one of Flower's array rewriters, say why it cannot be used."""
    match = _REWRITERS.search(text)
    return match and (
        f"Flower's {match[0]} would corrupt SCAFFOLD's controls, as it treats every array as a "
        "model weight. Remove it. For differential privacy, use Opacus in the local loop."
    )


def refuse_rewriters() -> None:
    """Raise if the caller runs inside one of them: they leave no trace but on the call stack."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        in_flower = frame.f_globals.get("__name__", "").startswith("flwr.")
        if in_flower and (explanation := explain_rewriter(frame.f_code.co_qualname)):
            raise ScaffoldError(explanation)
