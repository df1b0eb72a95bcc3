from dataclasses import dataclass

from passes.ir import Program
from passes.rewrites.builder import Builder


@dataclass(frozen=True)
class ScaleLoss:
    """Makes the summed gradients a weighted mean, by scaling their seed.

    Before: loss@GRAD = full_like(loss, 1)
    After:  loss@GRAD = scale(@loss_weight, 1 / (micro_batches * replicas))
    """

    micro_batches: int
    replicas: int

    def __call__(self, program: Program) -> Program:
        out, seed = Builder(program), program.loss_gradient
        factor = program.scaling.factor
        assert factor is not None
        for op in program.ops:
            if seed is None or seed not in op.outputs:
                out.ops.append(op)
                continue
            share, result = 1 / (self.micro_batches * self.replicas), program.types[seed]
            if result == out.real:
                out.add(op, "scale", [factor], seed, result, scale=share)
            else:
                scaled = out.add(op, "scale", [factor], f"{seed}.real", out.real, scale=share)
                out.add(op, "convert", [scaled], seed, result)
        return out.finish()
