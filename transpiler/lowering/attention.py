"""Builds the ops of `fuse-attention`: from the device's flash kernel, or else from single ops."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

import paddle

from passes.ir import Op, Type
from passes.rewrites.graph.fuse_attention import runs_of_heads
from transpiler.bindings import pir
from transpiler.bindings.precision import cast, set_dtype, widen
from transpiler.devices import accelerator
from transpiler.devices.cuda import FLASH_3_DEFAULTS
from transpiler.frontend.amp import lacks_kernel

FORMS = ("attention", "attention_grad")
_MASKED = -1e4  # what Paddle's own causal mask adds to a score
_BLOCKS = 4
_DROPOUT = "upscale_in_train"
_ops = pir.ops


def lower(op: Op, types: Mapping[str, Type], operands: list[pir.Value]) -> list[pir.Value]:
    if op.type == "attention":
        results = _flash(op, *operands) if "flash" in op.attrs else _plain_in_parts(op, *operands)
    else:
        mask = operands.pop(3) if op.attrs["masked"] else None
        if "flash" in op.attrs:
            gradients = _flash_grad(op, mask, *operands)
        else:
            gradients = _plain_grad_in_parts(op, mask, *operands)
        results = [gradients[position] for position in op.attrs["wanted"]]
    results = [cast(each, types[name].dtype) for name, each in zip(op.outputs, results)]
    for name, each in zip(op.outputs, results):
        pir.set_shape(each, types[name].shape)
    return results


def _scaled(x: pir.Value, factor: float) -> pir.Value:
    return x if abs(factor - 1) < 1e-6 else _ops.scale(x, factor, 0.0, True)


def _scale(op: Op, q: pir.Value) -> float:
    return float(op.attrs.get("scale", q.shape[-1] ** -0.5))


def _excess_scale(op: Op, q: pir.Value) -> float:
    """Version 2 of the flash kernel has no scale but the usual one."""
    return float(_scale(op, q) * q.shape[-1] ** 0.5)


def _flash_operands(
    op: Op, q: pir.Value, k: pir.Value, v: pir.Value, mask: pir.Value | None
) -> tuple[list[pir.Value], pir.Value | None]:
    dtype = op.attrs["flash"]
    if mask is not None and not op.attrs.get("sparse"):
        mask = mask.unsqueeze(list(range(4 - mask.ndim))) if mask.ndim < 4 else mask
        rows, queries = paddle.shape(q)[0], paddle.shape(q)[1]
        if 1 in (mask.shape[0], mask.shape[2]):
            mask = mask.expand([rows, -1, queries, -1])
        # A row that is masked throughout must not turn to -inf, and so to NaN.
        mask = cast(mask.clip(min=paddle.finfo(dtype).min), dtype)
    if op.attrs["version"] == 2:
        q = _scaled(q, _excess_scale(op, q))
    return [cast(each, dtype) for each in (q, k, v)], mask


def _flash(
    op: Op, q: pir.Value, k: pir.Value, v: pir.Value, mask: pir.Value | None = None
) -> list[pir.Value]:
    operands, mask = _flash_operands(op, q, k, v, mask)
    causal, is_sparse = op.attrs["causal"], op.attrs.get("sparse")
    if op.attrs["version"] == 3 and is_sparse:
        return list(_ops.flashmask_attention_v2(*operands, mask, None, _scale(op, q), causal))
    if op.attrs["version"] == 3:
        settings = _scale(op, q), causal, *FLASH_3_DEFAULTS
        return list(_ops.flash_attn_v3(*operands, None, None, None, None, *settings))
    rest = op.attrs["dropout"], causal, False, op.attrs.get("is_test", False), ""
    if is_sparse:
        result, _, sums, seed = _ops.flashmask_attention(*operands, mask, None, *rest)
    else:
        result, _, sums, seed = _ops.flash_attn(*operands, None, mask, *rest)
    set_dtype(sums, "float32")  # as the kernel gives it, though Paddle declares 16 bits
    return [result, sums, seed]


def _flash_grad(op: Op, mask: pir.Value | None, *given: pir.Value) -> list[pir.Value]:
    q, k, v, result, sums, *seed, gradient = given
    operands, mask = _flash_operands(op, q, k, v, mask)
    result, gradient = (cast(each, op.attrs["flash"]) for each in (result, gradient))
    causal, is_sparse = op.attrs["causal"], op.attrs.get("sparse")
    if op.attrs["version"] == 3:
        last = gradient, _scale(op, q), causal
        if is_sparse:
            return list(
                _ops.flashmask_attention_v2_grad(*operands, result, sums, mask, None, *last)
            )
        return list(_ops.flash_attn_v3_grad(*operands, result, sums, *last, -1, -1, 0.0, 0))
    last = gradient, 0.0 if op.attrs.get("is_test") else op.attrs["dropout"], causal
    if is_sparse:
        of_q, of_k, of_v = _ops.flashmask_attention_grad(
            *operands, mask, result, sums, *seed, *last
        )
    else:
        of_q, of_k, of_v = _ops.flash_attn_grad(*operands, result, sums, *seed, mask, *last)
    return [_scaled(of_q, _excess_scale(op, q)), of_k, of_v]


def for_products(x: pir.Value) -> pir.Value:
    return widen(x) if lacks_kernel("matmul", pir.type_of(x).dtype) else x


def _swapped(x: pir.Value) -> pir.Value:
    """Between [rows, tokens, heads, size] and [rows, heads, tokens, size]."""
    return _ops.transpose(x, [0, 2, 1, 3])


def _heads(x: pir.Value) -> int | pir.Value:
    return x.shape[2] if x.shape[2] > 0 else paddle.shape(x)[2]


def _regrouped(op: Op, x: pir.Value, heads: int | pir.Value) -> pir.Value:
    """The queries of the heads that share a key are stacked, so that no key is copied.

    It takes over the memory of `x`.
    """
    return _ops.reshape_(x, _sizes([0, heads, -1, 0])) if op.attrs["grouped"] else x


def _sizes(sizes: list[int | pir.Value]) -> list[int] | list[pir.Value]:
    if not any(map(pir.is_value, sizes)):
        return sizes
    return [each if pir.is_value(each) else paddle.full([], each, "int64") for each in sizes]


def _weights(
    op: Op, q: pir.Value, k: pir.Value, mask: pir.Value | None, heads: int | pir.Value, queries: int
) -> pir.Value:
    """The softmax of the scores, for queries that have been scaled and regrouped."""
    lengths = [queries, k.shape[2]]
    scores = widen(_regrouped(op, _ops.matmul(q, k, False, True), heads))
    if op.attrs["causal"]:
        sizes = lengths if min(lengths) > 0 else paddle.shape(scores)[2:]
        mask = _ops.triu(paddle.full(sizes, _MASKED, scores.dtype), 1 + op.attrs.get("start", 0))
    if mask is not None:
        mask = cast(mask, pir.type_of(scores).dtype)
        if accelerator().name == "cpu":  # whose `add` broadcasts slowly
            mask = _ops.expand(mask, _ops.shape64(scores))
        scores = _ops.add(scores, mask)
    return cast(_ops.softmax(scores, -1), pir.type_of(k).dtype)


def _runs_of_heads(op: Op, q: pir.Value, k: pir.Value, mask: pir.Value | None) -> int:
    """Long attention takes a few heads at a time, so that fewer scores exist at once."""
    if op.attrs["keeps_scores"] or min(q.shape[2], k.shape[2]) < 1 or _has_unknown_heads(mask):
        return 1
    return runs_of_heads(k.shape[2])


class _Queries(NamedTuple):
    """A run of the queries of causal attention. No key after it is computed with."""

    op: Op
    stop: int

    def queries(self, x: pir.Value) -> pir.Value:
        return _ops.slice(x, [1], [self.op.attrs["start"]], [self.stop], [1], [])

    def keys(self, x: pir.Value) -> pir.Value:
        return _ops.slice(x, [1], [0], [self.stop], [1], [])

    def gradients(
        self, q: pir.Value, k: pir.Value, v: pir.Value, gradient: pir.Value
    ) -> list[pir.Value]:
        """Of its queries, and of all keys and values."""
        given = self.queries(q), self.keys(k), self.keys(v), self.queries(gradient)
        of_q, *others = _plain_grad(self.op, None, *given)
        zeros = [0, 0, 0, k.shape[1] - self.stop, 0, 0, 0, 0]
        return [of_q, *(_ops.pad(each, zeros, 0.0) for each in others)]


def _causal_blocks(op: Op, q: pir.Value, k: pir.Value) -> list[_Queries]:
    """For long rows of a known length. They skip three eighths of the scores."""
    is_plain = op.attrs["causal"] and not (op.attrs["keeps_scores"] or op.attrs["dropout"])
    if not (is_plain and q.shape[1] == k.shape[1] > _BLOCKS):
        return []
    bounds = pairwise(q.shape[1] * number // _BLOCKS for number in range(_BLOCKS + 1))
    return [_Queries(replace(op, attrs={**op.attrs, "start": a}), b) for a, b in bounds]


def _cut(x: pir.Value | None, dim: int, runs: int) -> list[Any]:
    """A mask may be the same for all heads."""
    if x is None or x.ndim < -dim or x.shape[dim] == 1:
        return [x] * runs
    return list(paddle.split(x, runs, dim))


def _plain_in_parts(
    op: Op, q: pir.Value, k: pir.Value, v: pir.Value, mask: pir.Value | None = None
) -> list[pir.Value]:
    if blocks := _causal_blocks(op, q, k):
        found = (_plain(each.op, each.queries(q), each.keys(k), each.keys(v)) for each in blocks)
        return [paddle.concat([result for (result,) in found], 1)]
    runs = _runs_of_heads(op, q, k, mask)
    if runs == 1:
        return _plain(op, q, k, v, mask)
    parts = zip(*(_cut(each, -2, runs) for each in (q, k, v)), _cut(mask, -3, runs))
    results, *kept = zip(*(_plain(op, *each) for each in parts))
    return [paddle.concat(results, 2), *(paddle.concat(each, 1) for each in kept)]


def _plain_grad_in_parts(op: Op, mask: pir.Value | None, *given: pir.Value) -> list[pir.Value]:
    q, k, v, *kept, gradient = given
    if blocks := _causal_blocks(op, q, k):
        of_q, *of_keys = zip(*(each.gradients(q, k, v, gradient) for each in blocks))
        return [paddle.concat(of_q, 1), *(paddle.add_n(list(each)) for each in of_keys)]
    runs = _runs_of_heads(op, q, k, mask)
    if runs == 1:
        return _plain_grad(op, mask, *given)
    parts = zip(
        _cut(mask, -3, runs),
        *(_cut(each, -2, runs) for each in (q, k, v)),
        *(_cut(each, -3, runs) for each in kept),
        _cut(gradient, -2, runs),
    )
    return [paddle.concat(each, 2) for each in zip(*(_plain_grad(op, *each) for each in parts))]


def _has_unknown_heads(mask: pir.Value | None) -> bool:
    return mask is not None and mask.ndim > 2 and mask.shape[-3] < 0


def _plain(
    op: Op, q: pir.Value, k: pir.Value, v: pir.Value, mask: pir.Value | None = None
) -> list[pir.Value]:
    heads, groups, queries = _heads(q), _heads(k), q.shape[1]
    q, k, v = (_swapped(for_products(each)) for each in (q, k, v))
    q = _regrouped(op, _scaled(q, op.attrs["scale"]), groups)
    weights = used = _weights(op, q, k, mask, heads, queries)
    saved = [weights] if op.attrs["keeps_scores"] else []
    if rate := op.attrs["dropout"]:
        is_test = op.attrs.get("is_test", False)
        used = _ops.dropout(weights, None, rate, is_test, _DROPOUT, 0, False)
        saved.append(used.get_defining_op().result(1))
    elif op.attrs["grouped"] and saved:
        used = _ops.assign(weights)
    result = _ops.matmul(_regrouped(op, used, groups), v, False, False)
    return [_swapped(_regrouped(op, result, heads)), *saved]


def _plain_grad(op: Op, mask: pir.Value | None, *given: pir.Value) -> list[pir.Value]:
    q, k, v, *kept, gradient = given
    heads, groups, queries, scale = _heads(q), _heads(k), q.shape[1], op.attrs["scale"]
    q, k, v, gradient = (_swapped(for_products(each)) for each in (q, k, v, gradient))
    q, gradient = _regrouped(op, q, groups), _regrouped(op, gradient, groups)
    if op.attrs["keeps_scores"]:
        weights = cast(kept.pop(0), pir.type_of(v).dtype)
    else:
        weights = _weights(op, _scaled(q, scale), k, mask, heads, queries)

    def dropped(x: pir.Value) -> pir.Value:
        """Dropout is linear, so its gradient op repeats it."""
        if not kept or op.attrs.get("is_test"):
            return x
        return _ops.dropout_grad(kept[0], x, op.attrs["dropout"], False, _DROPOUT)

    of_weights = dropped(_regrouped(op, _ops.matmul(gradient, v, False, True), heads))
    of_scores = _ops.softmax_grad(widen(weights), widen(of_weights), -1)
    of_scores = _regrouped(op, cast(of_scores, pir.type_of(v).dtype), groups)
    used = dropped(weights)
    if op.attrs["grouped"]:
        used = _ops.reshape(used, _sizes([0, groups, -1, 0]))
    of_q = _scaled(_regrouped(op, _ops.matmul(of_scores, k, False, False), heads), scale)
    of_k = _scaled(_ops.matmul(of_scores, q, True, False), scale)
    of_v = _ops.matmul(used, gradient, True, False)
    return [_swapped(each) for each in (of_q, of_k, of_v)]
