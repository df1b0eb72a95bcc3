"""A batch as a trace sees it: named arrays, and around them what the trace takes as it is."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import paddle

from passes.errors import FeedError
from transpiler.tracing import nests


class Input(NamedTuple):
    name: str
    dtype: str


def name_of(trail: nests.Trail) -> str:
    return ("input_" if isinstance(trail[0], int) else "") + ".".join(map(str, trail))


@dataclass(frozen=True)
class ModelBatch:
    """An array is named by its key, or `input_0` by its position, and `a.b` further inside."""

    arrays: dict[str, np.ndarray]
    inputs: dict[nests.Trail, Input]
    nest: Any  # with None for each array
    sides: frozenset[str] = frozenset()  # the arrays that do not go by the batch's rows

    @classmethod
    def read(cls, batch: Any) -> "ModelBatch":
        if not isinstance(batch, list | tuple) and not hasattr(batch, "keys"):
            raise FeedError(
                f"The batch is a {type(batch).__name__}. Give a tuple or a list of the model's "
                "arguments, such as (x,), or a dict of its keywords."
            )
        arrays, inputs = {}, {}

        def take(trail: nests.Trail, leaf: Any) -> Any:
            if not isinstance(leaf, np.ndarray | np.generic | paddle.Tensor):
                return leaf
            array = leaf.numpy() if isinstance(leaf, paddle.Tensor) else np.asarray(leaf)
            name = name_of(trail)
            if array.dtype.kind not in "biufc" or array.dtype.name in ("uint32", "uint64"):
                raise FeedError(f"`{name}` is {array.dtype}, which Paddle lacks. Convert it.")
            arrays[name] = array
            inputs[trail] = Input(name, array.dtype.name.replace("uint16", "bfloat16"))
            return None

        nest = nests.map_leaves(take, batch)
        if not arrays:
            raise FeedError("The batch has no arrays or tensors. Convert its lists with np.array.")
        return cls(arrays, inputs, nest)

    @property
    def form(self) -> tuple[Any, ...]:
        """Equal for batches that differ only in their arrays' sizes and contents."""
        return self.inputs, self.sides, nests.leaves(self.nest)

    def holding(self, values: dict[str, Any]) -> Any:
        """The user's batch with these, by name, in the place of its arrays."""
        return nests.map_leaves(
            lambda trail, leaf: values[self.inputs[trail].name] if trail in self.inputs else leaf,
            self.nest,
        )
