"""Refuses natively 16-bit parameters where Paddle's kernels would fail on them, or crash."""

from collections.abc import Iterable

from passes.errors import TranspileError
from passes.ir import Program, Trait, Type
from transpiler.bindings import precision

WAY_OUT = (
    "Build the model in float32: load_weights and save_weights convert, and amp computes in 16 "
    "bits."
)


def first_narrow(types: Iterable[tuple[str, Type]]) -> str | None:
    """As "`w` is bfloat16"."""
    narrow = (f"`{n}` is {type.dtype}" for n, type in types if type.dtype.endswith("float16"))
    return next(narrow, None)


def check_cpu_kernels(graph: Program) -> None:
    """A bfloat16 product needs AVX-512, and its gradient crashes unless both halves are wanted."""
    if narrow := first_narrow((name, graph.types[name]) for name in graph.gradients):
        for op in graph.ops:
            if op.type != "matmul_grad" or Trait.AMP in op.traits:
                continue
            runs = len(op.outputs) == 2 and precision.cpu_has_bfloat16()
            if graph.types[op.inputs[0]].dtype == "bfloat16" and not runs:
                raise TranspileError(
                    f"{narrow}, and Paddle cannot differentiate this product in bfloat16 on this "
                    f"CPU. {WAY_OUT}",
                    next((each.source for each in graph.ops if each.key == op.forward), None),
                )
