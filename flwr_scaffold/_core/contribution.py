"""What a site puts into a secure sum, as one vector of whole numbers.

Each value is written as digits of 29 bits, which add up exactly. In the first sum a value takes
three digits. Later sums take each array's range from the sum before, so one digit is enough.
Nothing is clipped.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from .algorithm import Arrays, NDArray
from .errors import ScaffoldError

FEWEST_SITES = 3  # in one sum. Of two, each could subtract its own part and learn the other's.
MOST_SITES = 1023  # with more, the sum of the digits could overflow SecAgg+'s modulus
DIGIT = 2**29  # the base
MOST_METRICS = 64  # the vector has room for so many values of the user's metrics
LONGEST_VECTOR = 2.1e9  # bytes. With the rest of its message it must fit gRPC's 2 GiB.

# A site that drops out says why. The server acts on these.
LOST_CONTROL = "It no longer holds the control that was counted, so the controls are summed afresh."
OUT_OF_RANGE = "Its values have outgrown the range of the sum, which is taken again, wider."
NOTHING_TO_TRAIN = "It has nothing to train."

Ranges = dict[str, int] | None  # by key, an e with |value| ≤ 2**e. The first sum has none.

# The digits' place values: for an array whose range is not known, and for a scalar.
_WIDE = [2.0**24, 2.0**-5, 2.0**-34]
_SCALAR = [2.0 ** (63 - 29 * digit) for digit in range(6)]
_FIGURES = (
    "weight",  # w_i
    "examples",
    "weight change",  # of w_i, since the site was last counted
    "norm change",  # of w_i‖c_i‖², likewise
    "drift",  # w_i‖y − x‖²
    "guard_factor",  # w_i times the guard's mean factor
    "guarded",  # w_i if the guard was on
    "adaptive",  # above 0 if the site trains with Adam or its kin
)


@dataclass
class Contribution:
    """One site's part of a secure sum. The sum of several has the same form."""

    arrays: Arrays  # w_i(y − x) as "move/NAME", and the change of w_i·c_i as "control/NAME"
    figures: dict[str, float]  # the single numbers that `_FIGURES` names
    trained: dict[str, float]  # by name, 1 if the site has trained the array
    metrics: list[float]  # each multiplied by the site's number of examples
    peaks: dict[str, float]  # by key, the largest magnitude. A total has the sum of the sites'.


def shapes_of(model: Arrays, controls: bool) -> dict[str, tuple[int, ...]]:
    """The keys and shapes of a contribution's arrays, which are the same whatever a site trains."""
    floats = [name for name, array in model.items() if controls and array.dtype.kind == "f"]
    moves = {f"move/{name}": array.shape for name, array in model.items()}
    return moves | {f"control/{name}": model[name].shape for name in floats}


def rounded(array: NDArray, key: str, ranges: Ranges) -> NDArray:
    """The array as the sum will count it."""
    unit = _units(key, ranges)[-1]
    return np.asarray(np.rint(array / unit) * unit)


def encode(contribution: Contribution, ranges: Ranges) -> NDArray:
    """A contribution as one vector of whole numbers."""
    scalars = [
        *(contribution.figures[name] for name in _FIGURES),
        *contribution.trained.values(),
        *contribution.peaks.values(),
        *contribution.metrics,
        *[0.0] * (MOST_METRICS - len(contribution.metrics)),
    ]
    parts = [
        (np.array(scalars), _SCALAR),
        *((array, _units(key, ranges)) for key, array in contribution.arrays.items()),
    ]
    for array, units in parts:
        peak = np.abs(array).max(initial=0)
        if not peak <= DIGIT * (_WIDE[0] if len(units) == 1 else units[0]):
            raise ScaffoldError(
                "Its update holds NaN or overflows, so it drops out. "
                "Check the site's data, and lower its learning rate."
            )
    if any(np.abs(array).max(initial=0) > DIGIT * units[0] for array, units in parts):
        raise ScaffoldError(OUT_OF_RANGE)  # too large only for this range
    return np.concatenate([digits for part in parts for digits in _digits(*part)])


def most_bytes(model: Arrays, controls: bool) -> int:
    """The size of the first masked vector, which is the largest. A masked digit has 8 bytes."""
    return 8 * len(_WIDE) * sum(map(math.prod, shapes_of(model, controls).values()))


def decode(total: NDArray, model: Arrays, controls: bool, ranges: Ranges) -> Contribution:
    """The contribution that a sum of such vectors stands for."""
    shapes, rest = shapes_of(model, controls), total

    def take(size: int, units: list[float]) -> NDArray:
        nonlocal rest
        digits, rest = np.split(rest, [size * len(units)])
        return np.asarray(np.array(units) @ digits.reshape(len(units), size))

    scalars = iter(take(len(_FIGURES) + len(model) + len(shapes) + MOST_METRICS, _SCALAR).tolist())
    figures, trained, peaks = (
        {key: next(scalars) for key in keys} for keys in (_FIGURES, model, shapes)
    )
    arrays = {
        key: take(math.prod(shape), _units(key, ranges)).reshape(shape)
        for key, shape in shapes.items()
    }
    return Contribution(arrays, figures, trained, list(scalars), peaks)


def next_ranges(peaks: dict[str, float], last: Ranges) -> Ranges:
    """The next sum's ranges. Each covers 256 times the last peak, and shrinks by half at most."""
    return {
        key: max(math.frexp(256 * peak + 2.0**-70)[1], last[key] - 1 if last else -70)
        for key, peak in peaks.items()
    }


def _units(key: str, ranges: Ranges) -> list[float]:
    return [2.0 ** ranges[key] / DIGIT] if ranges else _WIDE


def _digits(array: NDArray, units: list[float]) -> Iterator[NDArray]:
    rest = array.reshape(-1)
    for unit in units:
        digits = np.rint(rest / unit)
        yield digits.astype(np.int32)
        rest = rest - digits * unit
