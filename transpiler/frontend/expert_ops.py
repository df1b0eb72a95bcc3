"""The ops of `passes.ops.experts` in PIR, which lacks them: each is a `pylayer` op with a note.

Autodiff takes it for any other. Its blocks are never run.
"""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import paddle

from passes.ir import Op, Type
from transpiler.bindings import pir

_NOTE = "by_expert"


def build(type: str, operands: Sequence[pir.Value], result: Type, **attrs: Any) -> pir.Value:
    def backward(*_: Any) -> list[pir.Value | None]:
        return [None if x.stop_gradient else pir.placeholder(pir.type_of(x)) for x in operands]

    found = paddle.static.nn.static_pylayer(
        lambda *_: pir.placeholder(result), [*operands], backward
    )
    found.stop_gradient = all(each.stop_gradient for each in operands)
    found.get_defining_op().set_str_attr(_NOTE, json.dumps([type, attrs]))
    return found


def is_by_expert(op: pir.Operation) -> bool:
    return bool(op.num_regions() and op.has_attr(_NOTE))


def as_forward(op: Op, original: pir.Operation) -> Op:
    """For the import of such a `pylayer` op."""
    type, attrs = json.loads(original.str_attr(_NOTE))
    return replace(op, type=type, attrs=attrs, traits=frozenset())


def as_gradient(op: Op, original: pir.Operation, forward: Op) -> Op:
    operands = tuple(n for n, x in enumerate(original.results()) if x.initialized())
    attrs, inputs = {**forward.attrs, "operands": operands}, (*forward.inputs, *op.inputs)
    return replace(op, type=f"{forward.type}_grad", inputs=inputs, attrs=attrs, traits=frozenset())
