"""Finds the calls of attention among the ops that Paddle has built for them."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from passes.analysis.dataflow import producers
from passes.ir import ATTENTION, FORWARD, Op, Program

_FLASH_2, _FLASH_3 = (
    ("flash_attn", "flashmask_attention"),
    ("flash_attn_v3", "flashmask_attention_v2"),
)
_BOUNDS = "startend_row_indices"
_PLAIN_FLASH = {"return_softmax": False, "rng_name": "", "softcap": 0}
_PLAIN_FLASH |= {"window_size_left": -1, "window_size_right": -1}


class AttentionCall(NamedTuple):
    """q, k and v are [rows, tokens, heads, size]."""

    parts: Sequence[Op]  # the last one gives the result
    operands: tuple[str, ...]  # q, k, v, and perhaps a mask
    entries: Sequence[Op]  # the ops that read q, k and v
    attrs: dict[str, Any]
    needs_flash: bool = False  # to be worth fusing, since it is one kernel already


def attention_calls(program: Program) -> Iterator[AttentionCall]:
    inside = producers(op for op in program.ops if op.part_of == ATTENTION)
    casts = [op for op in program.ops if op.type == "cast" and op.role == FORWARD]
    by_result, by_operand = producers(casts), {op.inputs[0]: op for op in casts}
    for op in program.ops:
        if flash := _flash(op, program):
            yield _with_casts(flash, by_result, by_operand, program)
        elif call := _spelt_out(op, inside) or _memory_efficient(op, inside):
            yield call


def _flash(op: Op, program: Program) -> AttentionCall | None:
    slots, given = op.slots[: len(op.inputs)], op.attrs
    if op.type not in _FLASH_2 + _FLASH_3 or not set(slots) <= {*"qkv", "attn_mask", _BOUNDS}:
        return None
    if any(given.get(name, usual) != usual for name, usual in _PLAIN_FLASH.items()):
        return None
    attrs = {"flash": program.types[op.inputs[0]].dtype, "sparse": _BOUNDS in slots}
    if op.type in _FLASH_3:
        attrs |= {"causal": given["is_causal"], "scale": given["softmax_scale"], "dropout": 0.0}
    else:
        attrs |= {name: given[name] for name in ("causal", "dropout", "is_test")}
    return AttentionCall([op], op.inputs, [op] * 3, attrs)


def _with_casts(
    call: AttentionCall, by_result: Mapping[str, Op], by_operand: Mapping[str, Op], program: Program
) -> AttentionCall:
    """A float32 model calls the kernel between casts, all from one line."""
    (op,) = call.parts
    before = [by_result[name] for name in call.operands[:3] if name in by_result]
    after = by_operand.get(op.outputs[0])
    if after is None or len(before) < 3 or any(x.source != op.source for x in (*before, after)):
        return call
    operands = tuple(each.inputs[0] for each in before)
    if any(program.types[name].dtype != "float32" for name in (*operands, *after.outputs)):
        return call
    return AttentionCall([*before, op, after], operands + call.operands[3:], before, call.attrs)


def _memory_efficient(op: Op, made_by: Mapping[str, Op]) -> AttentionCall | None:
    slots = set(op.slots[: len(op.inputs)])
    if op.type != "memory_efficient_attention" or not slots <= {"query", "key", "value", "bias"}:
        return None
    given = op.attrs
    attrs = {"causal": given["causal"], "dropout": given["dropout_p"], "is_test": given["is_test"]}
    if given["scale"] >= 0:
        attrs["scale"] = given["scale"]
    repeats = [_repeating(name, made_by) for name in op.inputs[:3]]
    entries = [[*ops, op][0] for ops in repeats]
    operands = [ops[0].inputs[0] if ops else name for ops, name in zip(repeats, op.inputs)]
    parts = [*(each for ops in repeats for each in ops), op]
    return AttentionCall(parts, (*operands, *op.inputs[3:]), entries, attrs, needs_flash=True)


def _repeating(name: str, made_by: Mapping[str, Op]) -> list[Op]:
    """The ops, in order, that have repeated grouped keys or values for each head."""
    ops: list[Op] = []
    for type in ("flatten", "expand", "unsqueeze"):
        if (maker := made_by.get(name)) and maker.type == type:
            ops.insert(0, maker)
            name = maker.inputs[0]
    return ops


def _spelt_out(last: Op, made_by: Mapping[str, Op]) -> AttentionCall | None:
    """Reads Paddle's `_math_attention` backwards, from its last transpose."""
    if last.part_of != ATTENTION or last.type != "transpose":
        return None
    parts = [last]

    def take(name: str, *types: str) -> Op | None:
        maker = made_by.get(name)
        if maker is None or maker.type not in types:
            return None
        parts.insert(0, maker)
        return maker

    if not (weighted := take(last.inputs[0], "matmul")):
        return None
    weights, values = weighted.inputs
    attrs: dict[str, Any] = {"dropout": 0.0}
    if dropout := take(weights, "dropout"):
        weights, attrs["dropout"] = dropout.inputs[0], dropout.attrs["p"]
        attrs.update((name, value) for name, value in dropout.attrs.items() if name == "is_test")
    if not (softmax := take(weights, "softmax", "fused_softmax_mask_upper_triangle")):
        return None
    scores, masks, attrs["causal"] = softmax.inputs[0], list[str](), softmax.type != "softmax"
    if masking := take(scores, "add"):
        scores, *masks = masking.inputs
        if triangle := take(masks[0], "triu"):
            take(triangle.inputs[0], "full_like")
            masks, attrs["causal"] = [], True
    product = take(scores, "matmul")
    scaling = product and take(product.inputs[0], "scale")
    if not product or not scaling or "scale" not in scaling.attrs:
        return None
    attrs["scale"] = scaling.attrs["scale"]
    entries = []
    for name in (scaling.inputs[0], product.inputs[1], values):
        if not (entry := take(name, "transpose")):
            return None
        repeats = _repeating(entry.inputs[0], made_by)
        parts[:0] = repeats
        entries.append([*repeats, entry][0])
    return AttentionCall(parts, (*(op.inputs[0] for op in entries), *masks), entries, attrs)
