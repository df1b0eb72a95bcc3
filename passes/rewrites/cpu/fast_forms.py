import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from passes.analysis.dataflow import producers
from passes.analysis.symbols import ASSUMED_SIZE
from passes.ir import Op, Program, Trait
from passes.mesh import FIRST
from passes.ops.dims import Types
from passes.ops.fast_forms import has_fast_form, pieces_of, tiled_axis

_LARGE = 2048  # for fewer elements, one slow op beats several fast ones
_MOST_PIECES = 8
_SHORT_RUN = 128  # `split` makes a call for each run of adjacent elements
_MANY_CLASSES = 32
_PLACES_PER_FILTER = 3


@dataclass(frozen=True)
class FastForms:
    """Marks the ops that lowering is to build from faster kernels, with the same results.

    Before: y = pow(x, y=2)
    After:  y = pow(x, y=2) {fast_form}
    """

    rows: int = 1  # that a micro-batch is likely to have

    def __call__(self, program: Program) -> Program:
        makers, types = producers(program.ops), program.types_on(FIRST)
        return program.with_ops(
            replace(op, traits=op.traits | {Trait.FAST_FORM})
            if has_fast_form(op, program.types, makers) and _pays(op, types, self.rows)
            else op
            for op in program.ops
        )


def _pays(op: Op, types: Types, rows: int) -> bool:
    shapes = [types[name].shape for name in (*op.inputs, *op.outputs) if name]
    if not any(map(_is_large, shapes)):
        return False
    match op.type.removesuffix("_grad"):
        case "add" | "subtract" | "multiply" | "divide":
            return _broadcasts_slowly(*shapes[:2])
        case "triu" | "tril":  # the kernel divides for each element
            return set(shapes[0][:-2]) != {1}
        case "log_softmax":  # the kernel's time grows with the square of the axis
            return not 0 < shapes[0][op.attrs["axis"]] < _MANY_CLASSES
        case "conv2d":  # the kernel folds its patches up slowly, but the form turns the filters
            (_, channels, *image), (filters, *_) = shapes[:2]
            places = rows * math.prod(ASSUMED_SIZE if size < 0 else size for size in image)
            return filters <= 2 * channels and places >= _PLACES_PER_FILTER * filters
        case "tile":
            return bool(op.attrs["repeat_times"][tiled_axis(op)] <= _MOST_PIECES)
        case "split" | "split_with_num" | "concat":
            pieces = pieces_of(op, types)
            return len(pieces) <= _MOST_PIECES and max(map(math.prod, pieces)) <= _SHORT_RUN
    return True


def _is_large(shape: Sequence[int]) -> bool:
    """A second unknown size is a length."""
    return abs(math.prod(shape)) >= _LARGE or shape.count(-1) > 1


def _broadcasts_slowly(x: Sequence[int], y: Sequence[int]) -> bool:
    """The kernels are quick only if, but for its last 1s, one shape is a stretch of the other."""
    longer, shorter = (x, y) if len(x) >= len(y) else (y, x)
    pairs = zip(reversed(longer), reversed(shorter))
    return any((a == 1) != (b == 1) for a, b in itertools.dropwhile(lambda p: p[1] == 1, pairs))
