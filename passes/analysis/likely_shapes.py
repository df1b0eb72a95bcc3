"""A likely size for every dimension that is only known at run time.

These feed estimates only: a wrong one costs speed, never correctness.
"""

from passes.analysis.shapes import infer_shapes
from passes.analysis.sizes import likely
from passes.analysis.symbols import ASSUMED_SIZE
from passes.ir import Program

Shape = tuple[int, ...]


def likely_shapes(program: Program, rows: int) -> dict[str, Shape]:
    """For a micro-batch of `rows` rows. The inputs' other unknown sizes are `ASSUMED_SIZE`."""
    declared = {name: type.shape for name, type in program.types.items()}
    shapes = {name: shape for name, shape in declared.items() if min(shape, default=0) >= 0}
    if len(shapes) == len(declared):
        return shapes
    for name, shape in infer_shapes(program, rows).of.items():
        if name not in shapes and len(shape) == len(declared[name]):
            shapes[name] = tuple(max(round(likely(size)), 1) for size in shape)
    forward = {op.key: op.inputs for op in program.ops if op.key is not None}
    for op in program.ops:
        for name in (each for each in op.outputs if each and each not in shapes):
            # A gradient has the shape of its value, and what leads to one that of some operand.
            others = (program.primals.get(name, ""), *forward.get(op.forward or -1, ()), *op.inputs)
            twin = next((n for n in others if n in shapes and declared[n] == declared[name]), None)
            if twin:
                shapes[name] = shapes[twin]
    for name in declared.keys() - shapes.keys():
        pairs = enumerate(declared[name])
        shapes[name] = tuple(n if n >= 0 else ASSUMED_SIZE if axis else rows for axis, n in pairs)
    return shapes
