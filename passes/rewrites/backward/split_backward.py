from __future__ import annotations

from dataclasses import dataclass, replace

from passes.ir import OPAQUE, Op, Program

# Gradient ops whose results can be computed apart. That of layer norm cannot: its input gradient
# changes when the others are left out.
DIVISIBLE = frozenset(
    "matmul_grad conv2d_grad depthwise_conv2d_grad conv3d_grad conv2d_transpose_grad add_grad "
    "linear_v2_grad".split()
)
_DIVISIBLE_DTYPES = ("float32", "float64")  # a bfloat16 matmul_grad crashes without both results


@dataclass(frozen=True)
class SplitBackward:
    """Divides each backward section into input gradients (B) and weight gradients (W).

    An op can wait for W if it gets no further than the accumulators of its own stage, and adds to
    them without passing through another layer.

    Before: BW: x@GRAD, w@GRAD = matmul_grad(x, w, y@GRAD)
    After:  B: x@GRAD, _ = matmul_grad(x, w, y@GRAD)    W: _, w@GRAD = matmul_grad(x, w, y@GRAD)
    """

    def __call__(self, program: Program) -> Program:
        on_rows = _made_from_feeds(program)
        urgent: set[str] = set()
        readers: dict[str, set[int | None]] = {}  # the stages whose W ops read a value
        ops: list[Op] = []
        for op in reversed(program.ops):
            if op.section != "BW":
                ops.append(op)
                continue
            late = [n not in urgent and readers.get(n) == {op.stage} for n in op.outputs]
            early = [n in urgent or (n in readers and not x) for n, x in zip(op.outputs, late)]
            for part in _parts(op, late, early, program):
                # What the weight gradient of a layer reads is an activation or its gradient.
                if part.section == "B" or (part.forward in on_rows and part.type != "accumulate"):
                    urgent.update(part.inputs)
                else:
                    for name in part.inputs:
                        readers.setdefault(name, set()).add(op.stage)
                ops.append(part)
        return program.with_ops(reversed(ops))


def _parts(op: Op, late: list[bool], early: list[bool], program: Program) -> list[Op]:
    """The op's W and B parts, last first."""
    if op.type == "accumulate":
        return [replace(op, section="W")]
    dtypes = {program.types[name].dtype for name in (*op.inputs, *op.outputs) if name}
    if OPAQUE in dtypes or not any(late):
        return [replace(op, section="B")]
    if not any(early):
        return [replace(op, section="W")]
    if op.type not in DIVISIBLE or not ("amp" in op.attrs or dtypes.issubset(_DIVISIBLE_DTYPES)):
        return [replace(op, section="B")]
    return [_keeping(op, late, "W"), _keeping(op, early, "B")]


def _keeping(op: Op, kept: list[bool], section: str) -> Op:
    outputs = tuple(name if keep else "" for name, keep in zip(op.outputs, kept))
    return replace(op, outputs=outputs, section=section)


def _made_from_feeds(program: Program) -> set[int]:
    """The keys of the forward ops that depend on an input."""
    names, keys = set(program.feeds), set()
    for op in program.ops:
        if op.section == "F" and not names.isdisjoint(op.inputs):
            names.update(op.outputs)
            if op.key is not None:
                keys.add(op.key)
    return keys
