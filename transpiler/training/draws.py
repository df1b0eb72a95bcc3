"""Draws a region of a lazy parameter, with the numbers that the whole would have there."""

import hashlib
from collections.abc import Mapping
from itertools import product
from typing import Any

import numpy as np

from passes.ir import Type
from transpiler.bindings import eager, tensors
from transpiler.bindings.arrays import array_dtype, converted
from transpiler.bindings.tensors import Tensor
from transpiler.devices import accelerator
from transpiler.runtime.regions import Region

_TILE = 256  # rows and columns. Each tile has a generator of its own.


def drawn(parameter: Any, type: Type, region: Region, seed: int, key: str) -> Tensor:
    """On the device. It depends on the seed and the key alone."""
    device = accelerator()
    array = _drawn_in_tiles(parameter, type, region, seed, key)
    if array is None:
        before = device.get_rng_state()
        device.manual_seed(int.from_bytes(_digest(seed, key)[:7], "little"))
        try:
            whole = eager.drawn(parameter, device.place)
        finally:
            device.set_rng_state(before)
        if region == Region():
            return whole
        array = region.of(tensors.to_array(whole))
    return tensors.from_array(np.ascontiguousarray(array), device.place)


def _digest(seed: int, key: str) -> bytes:
    return hashlib.blake2s(repr((seed, key)).encode()).digest()


def _drawn_in_tiles(
    parameter: Any, type: Type, region: Region, seed: int, key: str
) -> np.ndarray | None:
    """None unless it is a matrix whose initialiser draws every element alike, and by itself."""
    found = eager.initialiser_op(parameter) if len(type.shape) == 2 else None
    if found is None or found[0] not in _DRAWS or found[1].get("seed") or "complex" in type.dtype:
        return None
    draw, attrs = _DRAWS[found[0]], found[1]
    entropy = int.from_bytes(_digest(seed, key), "little")
    array = np.empty(region.shape_in(type.shape), array_dtype(type.dtype))
    touched = (
        sorted({n for start, stop in each for n in range(start // _TILE, -(-stop // _TILE))})
        for each in region.ranges(type.shape)
    )
    for place in product(*touched):
        rows, columns = (
            (n * _TILE, min(n * _TILE + _TILE, size)) for n, size in zip(place, type.shape)
        )
        tile = Region(((0, (rows,)), (1, (columns,))))
        values = draw(np.random.default_rng([entropy, *place]), tile.shape_in(type.shape), attrs)
        for own, theirs in region.shared_with(tile, type.shape):
            array[own] = converted(values[theirs], type.dtype)
    return array


def _uniform(rng: np.random.Generator, shape: tuple[int, ...], attrs: Mapping[str, Any]) -> Any:
    return rng.uniform(attrs["min"], attrs["max"], shape)


def _normal(rng: np.random.Generator, shape: tuple[int, ...], attrs: Mapping[str, Any]) -> Any:
    return rng.normal(attrs["mean"], attrs["std"], shape)


def _constant(rng: np.random.Generator, shape: tuple[int, ...], attrs: Mapping[str, Any]) -> Any:
    return np.full(shape, attrs["value"])


_DRAWS = {"uniform": _uniform, "gaussian": _normal, "full": _constant}
