"""The warning that a linear model's features have very different scales.

A weight's gradient is its feature times the error. So how much it varies from site to site is in
proportion to the feature's scale, whether or not the feature predicts anything.
"""

import math
from statistics import median_low
from typing import Any

import numpy as np

from ..._core.errors import logger
from ..choices import why_network
from ..state import State

_MOST_SITES = 20  # whose controls are read
_FEWEST_DIFFERENCES = 6  # between the sites' gradients. With fewer, a ratio may be chance.


def warn_of_scales(state: State[Any]) -> None:
    """After the first round, warn if one feature's gradient dwarfs the median feature's."""
    if state.round != 1 or len(state.model.x) > 2 or why_network(state):
        return
    name, weights = max(state.model.x.items(), key=lambda item: item[1].size)
    entries = [entry for entry in state.controls.counted().values() if entry.squared_norm]
    controls = [state.controls.view(entry.version) for entry in entries[:_MOST_SITES]]
    gradients = [control[name] for control in controls if name in control]
    if weights.ndim not in (1, 2) or len(gradients) < 2:
        return
    variances = np.atleast_2d(np.var(gradients, axis=0, dtype=float))
    # Libraries differ in which axis has the outputs. It is as long as the bias, or the shorter.
    bias = [array.size for array in state.model.x.values() if array is not weights]
    outputs = min((0, 1), key=lambda axis: ((size := variances.shape[axis]) not in bias, size))
    scales = np.sqrt(variances.sum(axis=outputs))
    if scales.size * (len(gradients) - 1) < _FEWEST_DIFFERENCES:
        return
    # On standardised features, sampling n examples alone keeps the ratio within about √n.
    limit = 3 * math.sqrt(max(100, *(entry.examples for entry in entries)))
    if 0 < (usual := median_low(scales)) < scales.max() / limit:
        logger.warning(
            "The features have very different scales: the gradient of feature %d varies %.0f "
            "times as much as the median feature's. A linear model may then stay far from its "
            "optimum. Standardise the features, by the same means and scales at all sites.",
            scales.argmax(),
            scales.max() / usual,
        )
