"""A likely size for every dimension that is only known at run time.

An input's first dimension is the micro-batch's rows, and its others are `ASSUMED_SIZE`. From there
sizes follow the ops. They feed estimates only: a wrong one costs speed, never correctness.
"""

import math
import operator
from collections.abc import Callable, Sequence
from itertools import chain, repeat

from passes.analysis.batch_axis import RESHAPES, axes_of
from passes.ir import FORWARD, Op, Program

ASSUMED_SIZE = 128

Shape = tuple[int, ...]

_TAKING_A_SHAPE = frozenset(
    "reshape expand full full_with_tensor uniform gaussian randint empty".split()
)
_ARITHMETIC: dict[str, Callable[[int, int], int]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "floor_divide": lambda a, b: a // (b or 1),
}


def likely_shapes(program: Program, rows: int) -> dict[str, Shape]:
    return _Guesser(program, rows).run()


class _Guesser:
    def __init__(self, program: Program, rows: int) -> None:
        self.program, self.rows = program, rows
        self.declared = {name: type.shape for name, type in program.types.items()}
        self.shapes = {
            name: _fill(shape, [rows] if shape[0] == -1 else []) if -1 in shape else shape
            for name, shape in self.declared.items()
        }
        self.numbers: dict[str, Shape] = {}  # the contents of tensors that hold sizes

    def run(self) -> dict[str, Shape]:
        forward = {op.key: op for op in self.program.ops if op.role == FORWARD}
        for op in self.program.ops:
            for index, name in enumerate(op.outputs):
                declared = self.declared.get(name, ())
                if -1 in declared and name not in op.inputs:
                    twin = None if op.forward is None else forward.get(op.forward)
                    guess = self._gradient(op, twin, index) if twin else self._result(op, declared)
                    if len(guess) == len(declared):
                        sizes = (max(g, 1) if d == -1 else d for d, g in zip(declared, guess))
                        self.shapes[name] = tuple(sizes)
            if op.role == FORWARD and op.outputs and (numbers := self._evaluate(op)):
                self.numbers[op.outputs[0]] = numbers
        return self.shapes

    def _gradient(self, op: Op, forward: Op, index: int) -> Shape:
        declared = self.declared[op.outputs[index]]
        for name in (*forward.inputs[index : index + 1], *forward.inputs):
            if self.declared[name] == declared:
                return self.shapes[name]
        return self._result(op, declared)

    def _result(self, op: Op, declared: Shape) -> Shape:
        given = [self.shapes[name] for name in op.inputs]
        if op.type in _TAKING_A_SHAPE:
            asked = tuple(chain.from_iterable(self.numbers.get(name, ()) for name in op.inputs))
            asked = asked or op.attrs.get("shape", ())
            if isinstance(asked, tuple) and len(asked) >= len(declared):
                old = chain(given[0] if given else (), repeat(-1))
                pairs = zip(declared, asked[-len(declared) :], old)
                declared = tuple(d if d != -1 else max(int(a), -1) or o for d, a, o in pairs)
        if not given or -1 not in declared:
            return _fill(declared, [self.rows])
        first = given[0]
        if op.type == "arange" and all(name in self.numbers for name in op.inputs[-1:]):
            return (max(self.numbers.get(name, (1,))[0] for name in op.inputs),)
        if op.type in RESHAPES:
            return self._reshaped(op.inputs[0], declared)
        if op.type == "transpose" and "perm" in op.attrs:
            return tuple(first[int(axis)] for axis in op.attrs["perm"])
        if op.type in ("matmul", "bmm") and min(map(len, given)) > 1:
            outer = first[-1 if op.attrs.get("transpose_x") else -2]
            inner = given[1][-2 if op.attrs.get("transpose_y") else -1]
            return (*max(given, key=len)[:-2], outer, inner)
        return self._along_axes(op, self._inherited(op, declared), given)

    def _inherited(self, op: Op, declared: Shape) -> list[int]:
        """Unknown sizes come from inputs of as many dimensions, or else in the order they had."""
        alike = [self.shapes[name] for name in op.inputs if self._lines_up(name, declared)]
        if alike:
            return [max(sizes) for sizes in zip(*alike)]
        return list(_fill(declared, max(map(self._unknown, op.inputs), key=len) or [self.rows]))

    def _lines_up(self, name: str, declared: Shape) -> bool:
        return len(self.declared[name]) == len(declared) and -1 in self.declared[name]

    @staticmethod
    def _along_axes(op: Op, shape: list[int], given: Sequence[Shape]) -> Shape:
        if len(given[0]) != len(shape):
            return tuple(shape)
        if op.type in ("concat", "split", "split_with_num"):
            for axis in axes_of(op, len(shape)) or ():
                joined = sum(each[axis] for each in given if len(each) == len(shape))
                shape[axis] = joined // len(op.outputs)
        elif "conv" in op.type or "pool" in op.type:
            strides = op.attrs.get("strides", ())
            start = 1 if str(op.attrs.get("data_format")).endswith("C") else 2
            for axis, stride in zip(range(start, len(shape)), strides):
                grows = "transpose" in op.type
                shape[axis] = int(shape[axis] * stride if grows else shape[axis] / max(stride, 1))
        return tuple(shape)

    def _reshaped(self, source: str, declared: Shape) -> Shape:
        """The last unknown size takes the elements that the others leave."""
        left = math.prod(self.shapes[source]) // max(abs(math.prod(declared)), 1)
        count, before = declared.count(-1), self._unknown(source)
        hints = before if len(before) >= count else [self.rows, *[ASSUMED_SIZE] * count]
        sizes = []
        for hint in hints[: count - 1]:
            sizes.append(math.gcd(hint, left))
            left //= sizes[-1]
        return _fill(declared, [*sizes, left])

    def _unknown(self, name: str) -> list[int]:
        return [size for size, known in zip(self.shapes[name], self.declared[name]) if known == -1]

    def _evaluate(self, op: Op) -> Shape | None:
        """Follows the arithmetic that models do on shapes."""
        if op.type in ("shape", "shape64"):
            return self.shapes[op.inputs[0]]
        if op.type == "full":
            value = op.attrs.get("value")
            is_size = isinstance(value, int | float) and abs(value) < 2**40
            is_size = is_size and self.shapes[op.outputs[0]] in ((), (1,))
            return (int(value or 0),) if is_size else ()
        if not op.inputs or any(name not in self.numbers for name in op.inputs):
            return None
        known = [self.numbers[name] for name in op.inputs]
        if op.type in ("stack", "concat"):
            return tuple(chain.from_iterable(known))
        if op.type in ("cast", "assign", "reshape", "squeeze", "unsqueeze"):
            return known[0]
        if op.type == "slice" and op.attrs.get("starts") and op.attrs.get("ends"):
            return known[0][int(op.attrs["starts"][0]) : int(op.attrs["ends"][0])]
        if op.type == "scale":
            scale, bias = op.attrs.get("scale", 1), op.attrs.get("bias", 0)
            results = [size * scale + bias for size in known[0]]
        elif op.type in _ARITHMETIC:
            results = list(map(_ARITHMETIC[op.type], *known))
        else:
            return None
        return tuple(map(int, results)) if all(abs(each) < 2**40 for each in results) else None


def _fill(declared: Shape, sizes: Sequence[int]) -> Shape:
    supply = chain(sizes, repeat(ASSUMED_SIZE))
    return tuple(next(supply) if size == -1 else size for size in declared)
