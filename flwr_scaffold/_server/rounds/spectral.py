"""The spectral step: evening out the singular values of a layer's mean update.

When sites hold different labels, nearly all of the mean update lies in the few directions in which
they fight. What they have learnt in common lies in the many small ones. Muon does the like to a
gradient, and Iso-C (arXiv:2502.04959) to merged models.
"""

import math

import numpy as np

from ..._core.algorithm import NDArray

# A matrix whose smaller side is longer is taken in blocks, so that the time grows no faster than
# the model does.
_LONGEST_SIDE = 1024


def even_out(update: NDArray, share: float) -> None:
    """M += share · (F − M) in place, where F is M with evened singular values and M's norm."""
    if update.ndim < 2 or not update.size:
        return
    matrix = _as_wide_matrix(update)
    for block in np.array_split(matrix, math.ceil(len(matrix) / _LONGEST_SIDE)):
        largest = max(block.max(), -block.min())
        if len(block) > 1 and 0 < largest < math.inf:
            block /= largest  # so that no square overflows or vanishes
            evened = _evened(block)
            evened *= share * largest
            block *= (1 - share) * largest
            block += evened


def _as_wide_matrix(array: NDArray) -> NDArray:
    """A view that sets the longer of the first and last axes against all the others.

    That axis holds a convolution's outputs, which torch puts first, and Keras and JAX last.
    """
    first, last = array.shape[0], array.shape[-1]
    matrix = array.reshape(first, -1) if first >= last else array.reshape(-1, last)
    return matrix if matrix.shape[0] <= matrix.shape[1] else matrix.T


def _evened(matrix: NDArray) -> NDArray:
    """F = W·M, but 0 wherever M is 0, and scaled to M's norm."""
    length = np.linalg.norm(matrix)
    evened: NDArray = np.matmul(_whitening(matrix), matrix, out=np.empty_like(matrix))
    if not matrix.all():  # a weight that no site has moved stays where it is
        for evened_row, row in zip(evened, matrix, strict=True):
            evened_row[row == 0] = 0
    evened *= length / np.linalg.norm(evened)
    return evened


def _whitening(matrix: NDArray) -> NDArray:
    """W = U (λ + floor)^(−1/2) Uᵀ, where U λ Uᵀ is M·Mᵀ over its largest eigenvalue."""
    values, vectors = np.linalg.eigh(matrix @ matrix.T)
    values = np.maximum(values / values[-1], 0)
    # A flat spectrum is noise, as under DP-SGD. It raises the floor, and so stays as it is.
    floor = 0.001 + (4 * np.median(values)) ** 3
    vectors *= (values + floor) ** -0.25
    return np.asarray(vectors @ vectors.T)
