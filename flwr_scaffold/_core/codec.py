"""Arrays as they travel: unchanged, or rounded without bias to 8 or 4 bits.

A packed array is bytes: a scale for each 256 values, then the values as multiples of their scale.
"""

import math
from typing import Any, Literal

import numpy as np
import xxhash

from .algorithm import BLOCK, Arrays, NDArray, blocks, control_dtype, in_blocks, widen

Bits = Literal[8, 4] | None
Form = tuple[tuple[int, ...], np.dtype[Any]]

_GROUP = 256  # values that share a scale


def encode(arrays: Arrays, bits: Bits, seed: str) -> Arrays:
    """The arrays as they travel. `seed` fixes the random rounding."""
    if not bits:
        return arrays
    return {name: _pack(array, bits, f"{seed}/{name}") for name, array in arrays.items()}


def decode(arrays: Arrays, bits: Bits, model: Arrays) -> Arrays:
    """The arrays that `encode` has packed, in the model's shapes. Both sides get the same bits."""
    if not bits:
        return arrays
    return {name: _unpack(array, bits, model[name]) for name, array in arrays.items()}


def encode_control(
    control: Arrays, bits: Bits, seed: str, model: Arrays
) -> tuple[Arrays, dict[str, float]]:
    """c + λx packed, and λ for each array.

    The rounding error grows with the largest value in a group, so what is packed must tend to 0.
    Under weight decay c tends to −λx, so λx is added. Where a mask holds x at 0, c stays large, so
    those values are packed apart. Where no site has a gradient, c stays exactly 0.
    """
    if not bits:
        return control, {}
    packed: Arrays = {}
    decays: dict[str, float] = {}
    for name, array in control.items():
        c, x = array.reshape(-1), widen(model[name]).reshape(-1)
        decay = decays[name] = _fit_decay(c, x)
        parts = (
            _pack(c[part] + decay * x[part], bits, f"{seed}/{name}", c[part] == 0)
            for part in _free_and_pruned(x)
        )
        packed[name] = np.concatenate(list(parts))
    return packed, decays


def decode_control(packed: Arrays, decays: dict[str, float], bits: Bits, model: Arrays) -> Arrays:
    """c, from what `encode_control` gave."""
    if not bits:
        return packed
    control = {}
    for name, rest in packed.items():
        x = widen(model[name]).reshape(-1)
        c = np.empty_like(x)
        for part in _free_and_pruned(x):
            piece, rest = np.split(rest, form(x[part], bits)[0])
            c[part] = _unpack(piece, bits, x[part], decays[name])
        control[name] = c.reshape(model[name].shape)
    return control


def form(parameter: NDArray, bits: Bits) -> Form:
    """The shape and dtype in which the parameter's update or control travels."""
    dtype = control_dtype(parameter)
    if not bits:
        return parameter.shape, dtype
    size = _ceil(parameter.size, _GROUP) * dtype.itemsize + _ceil(parameter.size * bits, 8)
    return (size,), np.dtype(np.uint8)


def step_norm(packed: Arrays, bits: Bits, model: Arrays) -> float:
    """A bound on the norm of the rounding error: each value is off by at most its scale."""
    if not bits:
        return 0.0
    total = 0.0
    for name, array in packed.items():
        scales, _ = _split(array, model[name])
        sizes = np.minimum(_GROUP, np.arange(model[name].size, 0, -_GROUP))
        total += float(np.square(scales, dtype=float) @ sizes)
    return math.sqrt(total)


def _free_and_pruned(x: NDArray) -> list[Any]:
    """Indices of the weights that are not zero, and of those that are."""
    return [slice(None)] if (free := x != 0).all() else [free, ~free]


def _fit_decay(control: NDArray, parameter: NDArray) -> float:
    """The λ that makes c + λx smallest, where c is not zero."""
    product = size = 0.0
    with np.errstate(over="ignore", invalid="ignore"):
        for c, x in in_blocks(control, parameter):
            x = x * (c != 0)
            product, size = product + float(np.sum(c * x)), size + float(np.sum(x * x))
    decay = -product / size if size else 0.0
    return decay if math.isfinite(decay) else 0.0


def _pack(array: NDArray, bits: int, seed: str, zeros: NDArray | None = None) -> NDArray:
    """An array as bytes. Values marked in `zeros` get a spare code, and unpack to exactly 0."""
    marks = blocks(zeros) if zeros is not None and zeros.any() else None
    random, levels = np.random.default_rng(xxhash.xxh3_64_intdigest(seed.encode())), _levels(bits)
    all_scales, all_codes = [], []
    for index, block in enumerate(blocks(array)):
        groups = _grouped(np.where(marks[index], 0, block) if marks else block)
        scales = np.abs(groups).max(1, keepdims=True) / levels
        with np.errstate(invalid="ignore"):  # a NaN stays in its scale, and is rejected there
            steps = groups / np.where(scales, scales, 1)
            steps += random.random(groups.shape, np.float32)
            codes = np.floor(steps, out=steps).astype(np.int16).reshape(-1)
        codes = (codes.clip(-levels, levels) + levels).astype(np.uint8)
        if marks:
            codes[: block.size][marks[index]] = 2 * levels + 1
        if bits == 4:
            pairs = codes.view("<u2")
            codes = (pairs | pairs >> 4).astype(np.uint8)
        all_scales.append(scales.reshape(-1).view(np.uint8))
        all_codes.append(codes[: _ceil(block.size * bits, 8)])
    return np.concatenate([np.zeros(0, np.uint8), *all_scales, *all_codes])


def _unpack(packed: NDArray, bits: int, parameter: NDArray, decay: float = 0.0) -> NDArray:
    """The packed values, minus `decay` times the parameter."""
    scales, all_codes = _split(packed, parameter)
    values = np.empty(scales.size * _GROUP, scales.dtype)
    for index, block in enumerate(blocks(values)):
        codes = all_codes[index * BLOCK * bits // 8 :][: BLOCK * bits // 8]
        if bits == 4:
            pairs = codes.astype("<u2")
            codes = ((pairs | pairs << 4) & 0x0F0F).view(np.uint8)
        steps = _grouped((codes - np.uint8(_levels(bits))).view(np.int8))
        groups = block.reshape(steps.shape)
        groups[:] = steps
        with np.errstate(invalid="ignore", over="ignore"):
            groups *= scales[index * BLOCK // _GROUP :][: len(groups), None]
            if decay:
                x = parameter[index * BLOCK :][:BLOCK]
                block[: x.size] -= decay * x
        block[: codes.size][codes > 2 * _levels(bits)] = 0
    return values[: parameter.size].reshape(parameter.shape)


def _split(packed: NDArray, parameter: NDArray) -> tuple[NDArray, NDArray]:
    """A packed array's scales and its codes."""
    dtype = control_dtype(parameter)
    end = _ceil(parameter.size, _GROUP) * dtype.itemsize
    return packed[:end].view(dtype), packed[end:]


def _grouped(values: NDArray) -> NDArray:
    if padding := -values.size % _GROUP:
        values = np.concatenate([values, np.zeros(padding, values.dtype)])
    return values.reshape(-1, _GROUP)


def _levels(bits: int) -> int:
    return (1 << (bits - 1)) - 1  # on each side of 0


def _ceil(count: int, size: int) -> int:
    return -(-count // size)
