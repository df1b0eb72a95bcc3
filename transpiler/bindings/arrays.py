"""NumPy arrays as Paddle gives and takes them: uint16 stands for bfloat16."""

import numpy as np
from ml_dtypes import bfloat16


def array_dtype(name: str) -> np.dtype:
    return np.dtype("uint16" if name == "bfloat16" else name)


def typed(array: np.ndarray) -> np.ndarray:
    """The same memory, with bfloat16 as itself."""
    return array.view(bfloat16) if array.dtype == np.uint16 else array


def widened(array: np.ndarray) -> np.ndarray:
    """bfloat16 as float32, and any other array as it is."""
    return array.view(bfloat16).astype(np.float32) if array.dtype == np.uint16 else array


def converted(array: np.ndarray, dtype: str | np.dtype) -> np.ndarray:
    """Rounds to the nearest value of that dtype. It is the same array if that changes nothing."""
    wanted = array_dtype(dtype) if isinstance(dtype, str) else dtype
    if wanted != np.uint16 or array.dtype == wanted:
        return array if array.dtype == wanted else widened(array).astype(wanted, copy=False)
    with np.errstate(invalid="ignore"):  # NaN stays NaN
        return array.astype(bfloat16).view(np.uint16)


def along(axis: int, start: int, stop: int) -> tuple[slice, ...]:
    return (*[slice(None)] * axis, slice(start, stop))


def take(array: np.ndarray, axis: int, ranges: tuple[tuple[int, int], ...]) -> np.ndarray:
    """These ranges of an axis, end to end."""
    pieces = [array[along(axis, *each)] for each in ranges]
    return pieces[0] if len(pieces) == 1 else np.concatenate(pieces, axis)
