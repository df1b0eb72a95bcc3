"""Finds each product with a large vocabulary whose logits go only into a cross entropy."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from passes.analysis.dataflow import producers
from passes.ir import BACKWARD, FORWARD, Op, Program, Trait

_LEAST_CHUNK, _MOST_CHUNKS, _LEAST_CHUNKS, _MULTIPLE = 4096, 16, 4, 128
_PASSING = ("reshape", "flatten", "cast")


@dataclass(frozen=True)
class Head:
    forward: tuple[Op, ...]  # from the product to the cross entropy
    backward: tuple[Op, ...]
    operands: tuple[str, ...]  # the weight, the product's other operand, the labels, and any bias
    gradients: tuple[str, ...]  # of the weight, that operand and the bias; "" for those not needed
    attrs: dict[str, Any]

    @property
    def loss(self) -> str:
        return self.forward[-1].outputs[1]

    @property
    def inner(self) -> set[str]:
        """The values that are as large as the logits."""
        made = {name for op in (*self.forward, *self.backward) for name in op.outputs}
        return made - {self.loss, "", *self.gradients}


def chunk_of(words: int) -> int:
    """How many words' logits exist at a time."""
    return max(_LEAST_CHUNK, -(-words // (_MOST_CHUNKS * _MULTIPLE)) * _MULTIPLE)


def heads_in(program: Program, rows: int | None = None) -> Iterator[Head]:
    """`rows` are those of a micro-batch, if they are known."""
    losses = [op for op in program.ops if op.role == FORWARD and _is_plain_loss(op, program)]
    if not losses:
        return
    makers, readers = producers(program.ops), defaultdict[str, list[Op]](list)
    for op in program.ops:
        for name in op.inputs:
            readers[name].append(op)
    for loss in losses:
        head = _head_before(loss, program, makers)
        if head and _is_worth_it(head, program, rows):
            own = {id(op) for op in (*head.forward, *head.backward)}
            if all(id(op) in own for name in head.inner for op in readers[name]):
                yield head


def _is_plain_loss(op: Op, program: Program) -> bool:
    if op.type != "cross_entropy_with_softmax" or op.key is None or len(op.outputs) != 2:
        return False
    logits, labels = (program.types[name].shape for name in op.inputs)
    is_last = op.attrs["axis"] in (-1, len(logits) - 1) and labels[len(logits) - 1 :] == (1,)
    is_plain = op.attrs["use_softmax"] and not op.attrs["soft_label"]
    return bool(is_plain and is_last and logits[-1] >= _LEAST_CHUNKS * _LEAST_CHUNK)


def _head_before(loss: Op, program: Program, makers: dict[str, Op]) -> Head | None:
    types, forward, bias = program.types, [loss], list[str]()
    words = types[loss.inputs[0]].shape[-1]
    while (op := makers.get(forward[0].inputs[0])) and op.type in (*_PASSING, "add"):
        if op.type == "add" and not bias and types[op.inputs[1]].shape == (words,):
            bias = [op.inputs[1]]
        elif op.type == "add" or len(op.inputs) > 1:
            return None
        if types[op.inputs[0]].shape[-1:] != (words,) or not types[op.inputs[0]].is_float:
            return None
        forward.insert(0, op)
    if op is None or op.type not in ("matmul", "linear_v2") or op.attrs.get("transpose_x"):
        return None
    x, weight, *own_bias = op.inputs
    forward, operands = [op, *forward], (weight, x, loss.inputs[1], *own_bias, *bias)
    is_matrix = len(types[weight].shape) == 2 and types[weight].is_static
    labels, leading = types[loss.inputs[1]].shape[:-1], types[x].shape[:-1]
    if not is_matrix or len(set(operands)) != len(operands) or len(operands) > 4:
        return None
    if len(labels) not in (1, len(leading)) or any(
        types[b].shape != (words,) for b in operands[3:]
    ):
        return None
    keys = {each.key for each in forward}
    backward = [each for each in program.ops if each.role == BACKWARD and each.forward in keys]
    if any(Trait.MAY_BE_EMPTY in each.traits for each in forward):
        return None
    if backward and sorted(each.forward or 0 for each in backward) != sorted(k or 0 for k in keys):
        return None  # as for a second derivative
    made = {program.primals.get(name): name for each in backward for name in each.outputs}
    attrs = {
        "product": op.key,
        "transposed": bool(op.attrs.get("transpose_y") or op.attrs.get("transpose_weight")),
        "dtype": next(iter(op.casts), "") or types[x].dtype,
        "ignore_index": loss.attrs["ignore_index"],
    }
    gradients = tuple(made.get(name, "") for name in (weight, x, *operands[3:]))
    return Head(tuple(forward), tuple(backward), operands, gradients, attrs)


def _is_worth_it(head: Head, program: Program, rows: int | None) -> bool:
    """Not if the logits are known to be smaller than the weight, which chunks must copy."""
    *tokens, width = program.types[head.operands[1]].shape
    if rows and len(tokens) > 1 and tokens[0] < 0:
        tokens[0] = rows
    return bool(tokens) and (min(tokens) < 0 or math.prod(tokens) >= width)
