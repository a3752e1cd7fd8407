"""The warnings and errors about a user's training loop.

A warning travels in the site's reply, and the server logs it once.
"""

import sys
from collections.abc import Sequence

import numpy as np

from .._core.algorithm import Arrays, sample
from .._core.errors import listed

UNDONE = (
    "The loop takes optimiser steps and then undoes them. Their gradients are in the site's "
    "control, which leads to another optimum. Put such steps inside `with uncorrected():`."
)
MOVING_MASK = (
    "The weights that have a gradient change from round to round, as under a moving mask. A "
    "control corrects only those of the site's last round, so the rest drift as under FedAvg. "
    "Keep a mask for several rounds, or freeze whole parameters."
)
UNEVEN_BACKWARD = (
    "Optimisers step inside backward, and some parameters were left out of some steps. Those are "
    "corrected as if the missing steps had not been taken. Step one optimiser after backward."
)
OMITTED = (
    "correct_gradients got an array in some steps and not in others. For a step in which it has "
    "no gradient, give None, and apply what comes back."
)

# Why a handler has corrected no gradient.
NOT_THE_RECEIVED_WEIGHTS = (
    "An optimiser stepped, but its weights had changed before the first step, or were never "
    "loaded: none equals an array that was received. Load those arrays, and train from them as "
    "they are."
)
ALL_UNCORRECTED = (
    "It took no step outside `with uncorrected():`. Train the received weights outside that block."
)
ANOTHER_THREAD = "An optimiser stepped in another thread. Train in the handler's own thread."
STATE_NOT_WRITTEN_BACK = (
    "The Keras optimiser stepped, but its variables have recorded nothing. After stateless_apply, "
    "assign the optimiser's new state to its variables, as they hold the control."
)
_REMEDIES = {  # by the library that the handler may have trained with
    "keras": "With Keras, use model.compile(corrected(optimizer), ...), from flwr_scaffold.keras.",
    "fastai": "With fastai, add the callback Corrected(), from flwr_scaffold.fastai.",
    "torch": "With torch, step a torch optimiser in the handler's own process.",
    "sklearn": "scikit-learn's solvers give no gradients, so nothing in them can be corrected: see "
    'the recipe under "scikit-learn" in the manual\'s docs/convert.md.',
    "numpy": "In a loop of your own, as with NumPy or JAX, pass each step's gradients through "
    "correct_gradients.",
}


def no_step_seen(changed: Sequence[str]) -> str:
    remedies = " ".join(text for library, text in _REMEDIES.items() if library in sys.modules)
    return f"It changed {listed(changed)} with no step that the mod could see. {remedies}"


def changed_before_a_step(names: Sequence[str]) -> str:
    return (
        f"{listed(names)} took steps with no correction, having been changed or copied "
        "before an optimiser's first step. That is right for a personal head. Otherwise "
        "train the received weights themselves, and clip them after the step."
    )


def corrected_in_vain(name: str) -> str:
    return (
        f"A parameter that started as {name!r} was corrected, but is not what the "
        "handler returned. If it belongs to a personal copy, train that inside "
        "`with uncorrected():`."
    )


def mask_has_moved(old: Arrays, new: Arrays) -> bool:
    """Whether two mean gradients are zero in different places, in all of a model's matrices."""
    names = [name for name in new if name in old]
    matrices = [name for name in names if new[name].ndim > 1]
    # Sparse features move the zeros of a single matrix too, though never all of them.
    names, share = (matrices, 0.25) if len(matrices) > 1 else (names, 1.0)

    def has_moved(name: str) -> bool:
        before, now = (sample(gradient[name], 1024) != 0 for gradient in (old, new))
        came, went = np.sum(now & ~before), np.sum(before & ~now)
        return bool(came >= share * now.sum() > 0 and went >= share * before.sum() > 0)

    return bool(names) and all(map(has_moved, names))
