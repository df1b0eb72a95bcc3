from dataclasses import dataclass, replace

from passes.ir import BACKWARD, Op, Program
from passes.rewrites.cpu.patterns import second_is_vector


@dataclass(frozen=True)
class BiasGradients:
    """Passes the gradient through a bias untouched, and sums it for the bias by a matrix product.

    The sum's operand need then not be kept for the backward pass either.

    Before: x@GRAD, b@GRAD = add_grad(x, b, y@GRAD)    f_grad(x@GRAD)
    After:  b@GRAD = bias_gradient(y@GRAD)    f_grad(y@GRAD)
    """

    def __call__(self, program: Program) -> Program:
        same: dict[str, str] = {}
        ops: list[Op] = []
        for op in program.ops:
            op = op.reading(same)
            if (op.type, op.role) != ("add_grad", BACKWARD) or not second_is_vector(
                op, program.types
            ):
                ops.append(op)
                continue
            gradient = op.inputs[2]
            for name in op.outputs:
                if len(program.types[name].shape) > 1:
                    same[name] = gradient
                else:
                    fast = replace(op, inputs=(gradient,), outputs=(name,), attrs={}, key=None)
                    ops.append(replace(fast, type="bias_gradient"))
        return program.with_ops(ops)
