from dataclasses import dataclass, replace

from passes.ir import BACKWARD, OPTIMIZE, Op, Program, Trait, Type
from passes.rewrites.builder import Builder, at
from passes.sections import TASKS, Section


@dataclass(frozen=True)
class InsertCasts:
    """Gives each op its operands in the types that `choose-precision` chose for its kernel.

    A weight is rounded once a step, and its master stays the state. A backward op reads the
    16-bit copy that the forward pass made, so that no wider one is kept for it. A weight's gradient
    is added to its float32 sum as it is.

    Before: F: y = matmul(x, w) {casts=('bfloat16', 'bfloat16', 'bfloat16')}
    After:  begin: w@CAST = convert(w)
            F: x@CAST = convert(x)    y@CAST = matmul(x@CAST, w@CAST)    y = convert(y@CAST)
    """

    def __call__(self, program: Program) -> Program:
        caster = _Caster(program)
        for op in program.ops:
            caster.visit(op)
        return caster.finish()


class _Caster(Builder):
    def __init__(self, program: Program) -> None:
        super().__init__(program)
        changing = {name for op in program.ops if op.role != OPTIMIZE for name in op.overwrites}
        self.masters = program.state.keys() - changing
        self.copies: dict[str, list[tuple[Op, str]]] = {}  # of each value, with where each is made
        read = {name for op in program.ops if op.type != "accumulate" for name in op.inputs}
        self.only_summed = {op.inputs[1] for op in program.ops if op.type == "accumulate"} - read
        self.unconverted: dict[str, str] = {}

    def visit(self, op: Op) -> None:
        if op.key is None or not op.casts:
            self._add(op.reading(self.unconverted))
            return
        count = len(op.inputs)
        inputs = [self._read(op, *each) for each in zip(op.inputs, op.casts[:count])]
        outputs = [
            self._fresh(name, dtype) if name and dtype else name
            for name, dtype in zip(op.outputs, op.casts[count:])
        ]
        self._add(replace(op, inputs=tuple(inputs), outputs=tuple(outputs)))
        for name, computed in zip(op.outputs, outputs):
            if (
                name in self.only_summed
                and op.role == BACKWARD
                and self._is_narrower(computed, name)
            ):
                self.unconverted[name] = computed
            elif computed != name:
                self._convert(op, computed, name)
                if self._is_narrower(computed, name):  # rounding it again would give the same
                    self.copies[name] = [(op, computed)]

    def _add(self, op: Op) -> None:
        self.ops.append(op)
        for name in op.outputs:
            self.copies.pop(name, None)

    def _read(self, op: Op, name: str, dtype: str) -> str:
        if not dtype:
            return name
        where = op
        if name in self.masters and op.section in TASKS:
            where = at(self.program.rank_of(op), Section.BEGIN)
        for maker, copy in self.copies.get(name, ()):
            if self._lasts(maker, where, self._is_narrower(copy, name)):
                return copy
        copy = self._fresh(name, dtype)
        self._convert(where, name, copy)
        self.copies.setdefault(name, []).append((where, copy))
        return copy

    def _is_narrower(self, name: str, other: str) -> bool:
        return self.types[name].item_bytes < self.types[other].item_bytes

    @staticmethod
    def _lasts(maker: Op, user: Op, is_narrow: bool) -> bool:
        if (maker.stage, maker.rank) != (user.stage, user.rank):
            return False
        if not is_narrow:
            return (maker.section, maker.role) == (user.section, user.role)
        return user.section == maker.section or (
            maker.section == Section.F and user.section in TASKS
        )

    def _fresh(self, name: str, dtype: str) -> str:
        new, count = f"{name}@CAST", 0
        while new in self.types:
            count += 1
            new = f"{name}@CAST.{count}"
        self.types[new] = Type(dtype, self.types[name].shape)
        return new

    def _convert(self, where: Op, name: str, result: str) -> None:
        cast = where.beside("convert", [name], result)
        self._add(replace(cast, sublayer=where.sublayer, traits=frozenset([Trait.CAST])))
