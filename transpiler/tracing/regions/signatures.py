"""What the graph takes for granted of a region. Every run checks it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import paddle

from transpiler.bindings import pir
from transpiler.tracing import nests
from transpiler.tracing.nests import Trail

# A number, or where the region's operands have that size: see `place_of`.
Size = int | str


@dataclass(frozen=True)
class Signature:
    """Plain data, which ranks exchange."""

    form: str  # the result, with a dtype and a rank for each tensor
    sizes: list[list[list[Size]]]  # for each dim of each tensor, what it may be, likeliest first
    learns: list[bool]  # for each tensor, whether it has a gradient
    weights: list[str]
    written: list[str]  # those of the weights that it changes
    has_evidence: bool  # that it keeps rows apart

    def merged(self, other: Signature) -> Signature | None:
        """What holds of both, if anything does."""
        if self.form != other.form:
            return None
        sizes = [
            [[size for size in own if size in theirs] for own, theirs in zip(*dims)]
            for dims in zip(self.sizes, other.sizes)
        ]
        return Signature(
            self.form,
            sizes,
            [own or theirs for own, theirs in zip(self.learns, other.learns)],
            sorted({*self.weights, *other.weights}),
            sorted({*self.written, *other.written}),
            self.has_evidence and other.has_evidence,
        )

    def allows(self, seen: Signature, trains: bool) -> bool:
        """Whether a graph that was built for it is right for a run that has shown `seen`."""
        dims = (pair for each in zip(self.sizes, seen.sizes) for pair in zip(*each))
        return (
            self.form == seen.form
            and all(not own or own[0] in theirs for own, theirs in dims)
            and all(own or not (theirs and trains) for own, theirs in zip(self.learns, seen.learns))
            and set(seen.written) <= set(self.written)
            and (seen.has_evidence or not self.has_evidence)
        )

    def without_evidence(self) -> Signature:
        return replace(self, has_evidence=False)

    def shapes(self, known: Mapping[str, int]) -> list[tuple[int, ...]]:
        """Of its tensors, for operands with these sizes. It is -1 where the data decide."""
        return [
            tuple(_size(each[0], known) if each else -1 for each in dims) for dims in self.sizes
        ]


def tensors_in(result: Any) -> list[Any]:
    return [each for each in nests.leaves([result]).values() if isinstance(each, paddle.Tensor)]


def form_of(result: Any) -> str:
    def shown(leaf: Any) -> Any:
        return (pir.dtype_name(leaf.dtype), leaf.ndim) if isinstance(leaf, paddle.Tensor) else leaf

    return repr([(trail, shown(leaf)) for trail, leaf in nests.leaves([result]).items()])


def sizes_in(leaves: Mapping[Trail, Any]) -> dict[str, int]:
    """Those of a region's operands. A size that a graph leaves free is -1."""
    found = {}
    for trail, leaf in leaves.items():
        if type(leaf) is int:
            found[place_of(trail)] = leaf
        elif isinstance(leaf, paddle.Tensor | paddle.pir.Value):
            shape = pir.type_of(leaf).shape if pir.is_value(leaf) else leaf.shape
            found.update({place_of(trail, dim): size for dim, size in enumerate(shape)})
    return found


def place_of(trail: Trail, dim: int | None = None) -> str:
    return f"{trail}" if dim is None else f"{trail}:{dim}"


def explained(
    shape: Sequence[int], known: Mapping[str, int], exactly: bool = False
) -> list[list[Size]]:
    """For each dim, all that it equals. A wrong first guess costs a new trace, and no more."""
    found = []
    for dim, size in enumerate(shape):
        equal = [place for place, each in known.items() if each == size]
        ints = [place for place in equal if place.endswith(")")]
        alike = [place for place in equal if place.endswith(f":{dim}")]
        inner = [place for place in equal if not place.endswith(":0")]
        likely: list[Size]
        if exactly:
            likely = [size]
        elif dim == 0:  # where the data decide a size, it is mostly this one
            likely = [*alike, *([1] if size == 1 else []), *equal]
        elif size == 1:
            likely = [size]
        else:
            likely = [*alike, *ints, *(inner if dim < len(shape) - 1 else ()), size]
        found.append(list(dict.fromkeys([*likely, *equal])))
    return found


def _size(size: Size, known: Mapping[str, int]) -> int:
    return size if isinstance(size, int) else known.get(size, -1)
