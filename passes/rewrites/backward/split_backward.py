from dataclasses import dataclass, replace

from passes.analysis.dataflow import fed_ops
from passes.ir import NARROW, OPAQUE, Op, Program
from passes.ops.registry import forward_rule_of
from passes.sections import Section

_DIVISIBLE_DTYPES = ("float32", "float64", *NARROW)


@dataclass(frozen=True)
class SplitBackward:
    """Divides each backward section into input gradients (B) and weight gradients (W).

    An op can wait for W if it gets no further than the accumulators of its own stage, and adds to
    them without passing through another layer.

    Before: BW: x@GRAD, w@GRAD = matmul_grad(x, w, y@GRAD)
    After:  B: x@GRAD, _ = matmul_grad(x, w, y@GRAD)    W: _, w@GRAD = matmul_grad(x, w, y@GRAD)
    """

    def __call__(self, program: Program) -> Program:
        """Walks the ops from last to first, so that all readers of a value are placed before it."""
        layers = {op.key for op in fed_ops(program) if op.section == Section.F} - {None}
        urgent: set[str] = set()  # the values that B must compute
        readers: dict[str, set[int | None]] = {}  # of the others, the stages whose W ops read them
        ops: list[Op] = []
        for op in reversed(program.ops):
            if op.section != Section.BW:
                ops.append(op)
                continue
            # A result can wait if only its own stage's W reads it. One that nothing reads is
            # neither late nor early, and goes with the op's other results.
            late = [n not in urgent and readers.get(n) == {op.stage} for n in op.outputs]
            early = [n in urgent or (n in readers and not x) for n, x in zip(op.outputs, late)]
            for part in _parts(op, late, early, program):
                # W stops at a layer's weight gradient: it reads the gradient of an activation,
                # and deferring that would defer the whole backward pass of the first stage.
                ends_w = part.forward in layers and part.type != "accumulate"
                if part.section == Section.B or ends_w:
                    urgent.update(part.inputs)
                else:
                    for name in part.inputs:
                        readers.setdefault(name, set()).add(op.stage)
                ops.append(part)
        return program.with_ops(reversed(ops))


def _parts(op: Op, late: list[bool], early: list[bool], program: Program) -> list[Op]:
    """The op's W and B parts, last first."""
    if op.type == "accumulate":
        return [replace(op, section=Section.W)]
    dtypes = {program.types[name].dtype for name in (*op.inputs, *op.outputs) if name}
    if OPAQUE in dtypes or not any(late):
        return [replace(op, section=Section.B)]
    if not any(early):
        return [replace(op, section=Section.W)]
    has_kernels = dtypes.issubset(_DIVISIBLE_DTYPES)
    if not forward_rule_of(op.type).divisible_gradient or not has_kernels:
        return [replace(op, section=Section.B)]
    return [_keeping(op, late, Section.W), _keeping(op, early, Section.B)]


def _keeping(op: Op, kept: list[bool], section: Section) -> Op:
    outputs = tuple(name if keep else "" for name, keep in zip(op.outputs, kept))
    return replace(op, outputs=outputs, section=section)
