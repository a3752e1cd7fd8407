"""SCAFFOLD for a Keras 3 model, on any of its back ends."""

import keras

from ._keras.wrappers import correct

__all__ = ["corrected"]


def corrected(optimizer: keras.optimizers.Optimizer | str) -> keras.optimizers.Optimizer:
    """Let a Keras optimiser take the correction, in a handler that runs under ``ScaffoldMod``::

        model.compile(corrected(keras.optimizers.SGD(0.05)), loss)

    It takes an optimiser or its name, and returns that optimiser. The correction runs inside the
    compiled train step, and the model may be kept between rounds. Outside a round, the optimiser
    steps as it did before.
    """
    found = keras.optimizers.get(optimizer)
    correct(found)
    return found
