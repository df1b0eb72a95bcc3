"""Dense tensors: the values that scopes hold."""

from __future__ import annotations

from typing import Any

import numpy as np
from paddle.base import core

Tensor = Any


def from_array(array: np.ndarray, place: Any) -> Tensor:
    """Copies an array to a place. As everywhere in Paddle, uint16 stands for bfloat16."""
    tensor = core.DenseTensor()
    tensor.set(array, place)
    return tensor


def to_array(tensor: Tensor) -> np.ndarray:
    """Copies a tensor to the host."""
    return np.array(tensor)
