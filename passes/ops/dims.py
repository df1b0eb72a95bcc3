"""Describes an op by a label for each dimension of its operands and results.

A label that a result has is *kept*: cutting the operands along it cuts that result. One that is
`summed` makes the first result a sum over it, and any other is *needed whole*. So is a dimension
without a label. An operand of size 1 along a label is broadcast.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from passes.ir import Op, Type
from passes.ops.structures import Index, Structure

Types = Mapping[str, Type]
Labels = tuple[str | None, ...]
_ELLIPSIS, _ANY, _TRAILING = "...", "*", "~"


@dataclass(frozen=True)
class Dims:
    inputs: tuple[Labels, ...]
    outputs: tuple[Labels, ...]
    summed: frozenset[str] = frozenset()
    needed: frozenset[str] = frozenset()  # whole, although a result has that dimension too
    mean: bool = False  # the sum is divided by the number of its terms
    counter: Op | None = None  # or by the result of this op
    structure: Structure | None = None
    indexes: tuple[Index, ...] = ()
    unread: tuple[int, ...] = ()  # the operands of which it needs no more than the shape
    unchanged: bool = False  # it lists state among its results, but leaves that as it was
    slots: tuple[tuple[str, Labels], ...] = ()  # until it is bound: operands by their slot

    @staticmethod
    def parse(text: str, **slots: str) -> Dims:
        """Reads "b m k+, b k+ n -> b m n". Keywords give operands by Paddle's names for them.

        `k+` is summed and `k!` is needed whole. `_` is a dimension without a label, and `*` any
        number of them. `...` is any number of labels, aligned at their end as in broadcasting.
        `~` starts an operand that may lack its first dimensions. What is left out has no labels.
        """
        return _parse(text, tuple(slots.items()))

    @staticmethod
    def elementwise(op: Op, types: Types) -> Dims:
        """All operands are broadcast against each other, and give results of that shape."""
        return _elementwise(_ranks(op.inputs, types), _ranks(op.outputs, types))

    @staticmethod
    def reduction(op: Op, types: Types, axes: Iterable[int], summed: bool = False) -> Dims:
        """The first operand loses these axes, or keeps them with size 1."""
        x = labels_for(rank_of(op, types))
        gone = {x[axis] for axis in axes if x}
        without = tuple(label for label in x if label not in gone)
        kept = tuple(None if label in gone else label for label in x)
        ranks = _ranks(op.outputs, types)
        outputs = [
            kept if n == len(x) else without if n == len(without) else (_ANY,) for n in ranks
        ]
        return Dims((x,), tuple(outputs), frozenset(filter(None, gone) if summed else ()))

    def whole(self, *axes: int) -> Dims:
        """With these axes of the first operand needed whole."""
        first = self.inputs[0]
        labels = (first[int(axis)] for axis in axes if first)
        return replace(self, needed=self.needed.union(filter(None, labels)))

    def bind(self, op: Op, types: Types) -> Dims:
        """With exactly one label for each dimension. Raises a ValueError if the ranks differ."""
        slots = op.slots[: len(op.inputs)] if self.slots else ()
        return _bind(self, _ranks(op.inputs, types), _ranks(op.outputs, types), slots)


@functools.cache
def labels_for(rank: int) -> Labels:
    """The labels that `...` stands for."""
    return tuple(f".{n}" for n in reversed(range(rank)))


def rank_of(op: Op, types: Types, operand: int = 0) -> int:
    return len(types[op.inputs[operand]].shape)


def axes_of(op: Op, rank: int, name: str = "axis") -> tuple[int, ...]:
    """An attribute as axes from 0. If a tensor holds them, they are unknown: it raises KeyError."""
    given = op.attrs[name]
    axes = given if isinstance(given, tuple) else (given,)
    return tuple(int(axis) % max(rank, 1) for axis in axes)


def _ranks(names: Iterable[str], types: Types) -> tuple[int, ...]:
    return tuple([len(types[name].shape) if name else 0 for name in names])


@functools.cache
def _elementwise(inputs: tuple[int, ...], outputs: tuple[int, ...]) -> Dims:
    results = (labels_for(rank) if rank == outputs[0] else (_ANY,) for rank in outputs)
    return Dims(tuple(map(labels_for, inputs)), tuple(results))


@functools.cache
def _parse(text: str, slots: tuple[tuple[str, str], ...]) -> Dims:
    def labels(operand: str) -> Labels:
        return tuple(None if word == "_" else word.rstrip("+!") for word in operand.split())

    given, results = text.split("->")
    words = " ".join([given, results, *(each for _, each in slots)]).replace(",", " ").split()
    return Dims(
        tuple(map(labels, given.split(","))) if given.strip() else (),
        tuple(map(labels, results.split(","))),
        frozenset(word[:-1] for word in words if word.endswith("+")),
        frozenset(word[:-1] for word in words if word.endswith("!")),
        slots=tuple((slot, labels(each)) for slot, each in slots),
    )


def _bind(
    dims: Dims, inputs: tuple[int, ...], outputs: tuple[int, ...], slots: tuple[str, ...]
) -> Dims:
    if (tuple(map(len, dims.inputs)), tuple(map(len, dims.outputs))) == (inputs, outputs):
        open_ended = {_ELLIPSIS, _ANY, _TRAILING}
        if not dims.slots and all(map(open_ended.isdisjoint, (*dims.inputs, *dims.outputs))):
            return dims
    by_slot, rest = dict(dims.slots), [(_ANY,)] * max(len(inputs), len(outputs))
    given = [*dims.inputs, *rest]
    given[: len(slots)] = [by_slot.get(slot, each) for slot, each in zip(slots, given)]
    bound = tuple(map(_fit, given, inputs))
    dots = set(filter(None, labels_for(max(inputs, default=0))))
    summed, needed = (s.union(dots) if _ELLIPSIS in s else s for s in (dims.summed, dims.needed))
    results = tuple(map(_fit, [*dims.outputs, *rest], outputs))
    return replace(dims, inputs=bound, outputs=results, summed=summed, needed=needed, slots=())


@functools.cache
def _fit(labels: Labels, rank: int) -> Labels:
    if labels[:1] == (_TRAILING,):
        labels = labels[max(1, len(labels) - rank) :]
    for at, label in enumerate(labels):
        if label in (_ELLIPSIS, _ANY) and rank >= len(labels) - 1:
            count = rank - len(labels) + 1
            middle = labels_for(count) if label == _ELLIPSIS else (None,) * count
            return (*labels[:at], *middle, *labels[at + 1 :])
    if len(labels) != rank:
        raise ValueError(f"{labels} does not describe {rank} dimensions")
    return labels
