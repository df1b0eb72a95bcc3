from collections import Counter
from dataclasses import dataclass, replace

from passes.analysis.dataflow import producers
from passes.ir import Op, Program
from passes.ops.fast_forms import is_full_precision
from passes.rewrites.cpu.patterns import second_is_vector


@dataclass(frozen=True)
class FuseLinear:
    """Makes one op of a linear layer's product and bias.

    Both must come from one line of the user's, so that the product has no name to be fetched by.

    Before: p = matmul(x, w)    y = add(p, b)
    After:  y = linear(x, w, b)
    """

    def __call__(self, program: Program) -> Program:
        products = producers(op for op in program.ops if _is_plain_product(op, program))
        uses = Counter(name for op in program.ops for name in op.inputs)
        uses.update(name for names in program.aliases.values() for name in names)
        ops: list[Op] = []
        gone: dict[str, tuple[str, ...]] = {}
        for op in program.ops:
            product = products.get(op.inputs[0]) if op.type == "add" else None
            if product and uses[op.inputs[0]] == 1 and _belong_together(product, op, program):
                gone[op.inputs[0]] = ()
                inputs = (*product.inputs, op.inputs[1])
                op = replace(op, type="linear", inputs=inputs, attrs={}, key=None)
            ops.append(op)
        kept = (op for op in ops if gone.keys().isdisjoint(op.outputs))
        return program.with_ops(kept, aliases={**program.aliases, **gone})


def _is_plain_product(op: Op, program: Program) -> bool:
    if op.type != "matmul" or op.attrs.get("transpose_x") or op.attrs.get("transpose_y"):
        return False
    x, weight = (program.types[name] for name in op.inputs)
    fits = len(weight.shape) == 2 and weight.is_static and x.shape[-1] == weight.shape[0]
    return fits and is_full_precision(op, program.types)


def _belong_together(product: Op, add: Op, program: Program) -> bool:
    same_place = (product.section, product.stage) == (add.section, add.stage)
    same_line = add.source is not None and product.source == add.source
    return same_place and same_line and second_is_vector(add, program.types)
