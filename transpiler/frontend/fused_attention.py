"""Puts the device's 16-bit flash attention in the place of `scaled_dot_product_attention`.

Paddle chooses that function's ops by its operands' type, so a model that is built in float32 never
gets the kernel. It gets a slower fused one on CUDA, and single ops elsewhere.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import paddle
from paddle.nn.functional.sdpa import check_flash_attention_hardware_support

from passes.analysis.batch import analyse_batch, likely_batch_inputs
from passes.ir import FORWARD, Program, row_types
from transpiler.bindings import pir, precision
from transpiler.bindings.device_executor import has_kernel
from transpiler.devices import accelerator
from transpiler.frontend.amp_lists import AmpLists, has_kernels
from transpiler.frontend.attributes import spells_out_attention
from transpiler.frontend.importer import Importer

_WIDEST_HEAD, _HEAD_MULTIPLE = 256, 8


class _Call(NamedTuple):
    """Its operands are [rows, tokens, heads, size]."""

    q: pir.Value
    k: pir.Value
    v: pir.Value
    mask: pir.Value | None
    causal: bool
    scale: float | None  # None for the usual one
    dropout: float
    is_test: bool
    result: pir.Value


def fuse_attention(main: pir.Program, lists: AmpLists) -> dict[int, pir.Value]:
    """Returns the new results, by the identities of those that they replace."""
    if not _has_flash(lists.dtype) or lists.forbids("flash_attn"):
        return {}
    found = (_fused(op) or _spelt_out(op) for op in main.global_block().ops)
    calls, same_length = [call for call in found if call], _comparing_lengths(main)
    # The kernel aligns a causal mask with the last key, and Paddle's other forms with the first.
    calls = [c for c in calls if _fits(c) and (not c.causal or same_length(c.q, c.k))]
    replaced = {}
    for call in reversed(calls):  # a result may be the next call's operand
        with pir.inserting_before(call.result.get_defining_op()):
            replaced[pir.identity(call.result)] = result = _flash(call, lists.dtype)
        call.result.replace_all_uses_with(result)
    _erase_unused(main, {call.result.get_defining_op().id() for call in calls})
    return replaced


def _has_flash(dtype: str) -> bool:
    device = accelerator()
    kernels = (has_kernel(each, device.name, dtype) for each in ("flash_attn", "flash_attn_grad"))
    if not has_kernels(dtype) or not all(kernels):
        return False
    return device.name != "gpu" or bool(check_flash_attention_hardware_support(device.index))


def _fused(op: pir.Operation) -> _Call | None:
    if op.name() != "pd_op.memory_efficient_attention":
        return None
    q, k, v, mask, *packing = op.operands_source()
    if any(each.initialized() for each in packing):
        return None
    attrs, mask = op.attrs(), mask if mask.initialized() else None
    scale = attrs["scale"] if attrs["scale"] >= 0 else None
    settings = attrs["causal"], scale, attrs["dropout_p"], attrs["is_test"]
    return _Call(q, k, v, mask, *settings, op.result(0))


def _spelt_out(op: pir.Operation) -> _Call | None:
    """Reads `_math_attention` backwards, from its last transpose."""
    if op.name() != "pd_op.transpose" or not _is_inside(op):
        return None
    if not any(line.endswith("in scaled_dot_product_attention") for line in op.callstack):
        return None  # other callers may return the weights
    weighted = _maker(op.operand_source(0), "matmul")
    if weighted is None:
        return None
    weights, v = weighted.operands_source()
    rate, is_test = 0.0, False
    if dropout := _maker(weights, "dropout"):
        weights, rate, is_test = (
            dropout.operand_source(0),
            _number(dropout, 2),
            dropout.attrs()["is_test"],
        )
    softmax = _maker(weights, "softmax", "fused_softmax_mask_upper_triangle")
    if softmax is None:
        return None
    scores, mask, causal = softmax.operand_source(0), None, softmax.name() != "pd_op.softmax"
    if masking := _maker(scores, "add"):
        scores, mask = masking.operands_source()
        mask, causal = (None, True) if _maker(mask, "triu") else (mask, False)
    product = _maker(scores, "matmul")
    scaling = product and _maker(product.operand_source(0), "scale")
    if product is None or scaling is None:
        return None
    turned = scaling.operand_source(0), product.operand_source(1), v
    q, k, v = (each.get_defining_op().operand_source(0) for each in turned)
    return _Call(q, k, v, mask, causal, _number(scaling, 1), rate, is_test, op.result(0))


def _is_inside(op: pir.Operation) -> bool:
    return op.has_attr("op_callstack") and spells_out_attention(op.callstack)


def _maker(value: pir.Value, *types: str) -> pir.Operation | None:
    op = value.get_defining_op()
    return op if op.name().removeprefix("pd_op.") in types and _is_inside(op) else None


def _number(op: pir.Operation, operand: int) -> float:
    return float(op.operand_source(operand).get_defining_op().attrs()["value"])


def _fits(call: _Call) -> bool:
    size, mask = call.q.shape[-1], call.mask
    has_heads = 0 < size <= _WIDEST_HEAD and not size % _HEAD_MULTIPLE
    is_alike = call.q.shape[2:] == call.k.shape[2:] == call.v.shape[2:]
    takes_mask = mask is None or (mask.stop_gradient and not call.causal and mask.shape[-1:] != [1])
    return has_heads and is_alike and takes_mask and pir.type_of(call.q).dtype == "float32"


def _comparing_lengths(main: pir.Program) -> Callable[[pir.Value, pir.Value], bool]:
    @functools.cache
    def lengths() -> Callable[[pir.Value], object]:
        reader = Importer()
        for op in main.global_block().ops:
            reader.read(op, FORWARD)
        ops, types, feeds = tuple(reader.ops), reader.types | row_types(None), tuple(reader.feeds)
        graph = Program(ops, types, feeds, reader.state, inner=tuple(reader.inner))
        shapes = analyse_batch(graph, likely_batch_inputs(graph)).shapes.of
        return lambda value: shapes[reader.name_of(value)][1]

    def are_equal(q: pir.Value, k: pir.Value) -> bool:
        is_known = min(q.shape[1], k.shape[1]) >= 0
        return bool(q.shape[1] == k.shape[1] if is_known else lengths()(q) == lengths()(k))

    return are_equal


def _flash(call: _Call, dtype: str) -> pir.Value:
    q, mask, usual = call.q, call.mask, call.q.shape[-1] ** -0.5
    if call.scale is not None and abs(call.scale / usual - 1) > 1e-6:
        q = q * (call.scale / usual)
    if mask is not None:
        mask = mask.unsqueeze(list(range(4 - mask.ndim))) if mask.ndim < 4 else mask
        mask = mask.expand([paddle.shape(q)[0], -1, -1, -1]) if mask.shape[0] == 1 else mask
        # A row that is masked throughout must not turn to -inf, and so to NaN.
        mask = precision.cast(mask.clip(min=paddle.finfo(dtype).min), dtype)
    operands = (precision.cast(each, dtype) for each in (q, call.k, call.v))
    settings = call.dropout, call.causal, False, call.is_test, ""
    result = pir.ops.flash_attn(*operands, None, mask, *settings)[0]
    return precision.cast(result, "float32")


def _erase_unused(main: pir.Program, doomed: set[int]) -> None:
    """Erases the calls' last ops, by their ids, and those of their others that only led there."""
    for op in reversed(main.global_block().ops):
        if op.id() in doomed and all(result.use_empty() for result in op.results()):
            makers = (v.get_defining_op() for v in op.operands_source() if v.initialized())
            doomed.update(maker.id() for maker in makers if _is_inside(maker))
            op.erase()
