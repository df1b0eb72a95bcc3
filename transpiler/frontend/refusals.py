"""Ops of the user's that a pipeline would run wrongly, and that we cannot correct."""

from collections.abc import Iterable
from typing import Any

from passes.errors import TranspileError
from transpiler.bindings import pir
from transpiler.bindings.in_place import differentiable_writes
from transpiler.frontend.attributes import source_line

# They have a ring, but with `nranks` 1 they do not use it.
_ALONE = ("pd_op.margin_cross_entropy", "pd_op.class_center_sample")


def refuse_collectives(ops: Iterable[pir.Operation]) -> None:
    for op in pir.walk(ops):
        if not op.has_attr("ring_id") or op.int_attr("ring_id") < 0:
            continue
        if op.name() not in _ALONE or op.int_attr("nranks") > 1:
            raise TranspileError(
                f"`{op.name().removeprefix('pd_op.')}` communicates between ranks, but only "
                "one stage would run it, once for each micro-batch. Write the model for one "
                "process: gradients are summed for you, and world().reduce_mean averages a "
                "fetched value.",
                _line(op),
            )


def refuse_lost_writes(block: Any) -> None:
    """Call it before `follow_writes`, which corrects all others."""
    for op in block.ops:
        for inner in pir.blocks_of(op):
            refuse_lost_writes(inner)
        for old, new in differentiable_writes(op):
            if not new.use_empty():  # the program names the result, as `static.setitem` gives it
                continue
            if old.block != block:
                problem = "a tensor from outside its branch or loop", "return it from there"
            elif old.stop_gradient and len(old.all_used_ops()) > 1:
                problem = "a tensor that had no gradient", "go on with that"
            else:
                continue
            raise TranspileError(
                "This writes into {}, so Paddle's autodiff would skip the write. Use "
                "h = paddle.static.setitem(h.clone(), index, value), and {}.".format(*problem),
                _line(op),
            )


def _line(op: pir.Operation) -> str | None:
    return source_line(op.attrs().get("op_callstack", ()))
