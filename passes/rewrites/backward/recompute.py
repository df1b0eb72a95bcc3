from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from itertools import takewhile

from passes.ir import BACKWARD, FORWARD, OPAQUE, Op, Program, Trait
from passes.ops.eager import EAGER
from passes.ops.experts import ONE_IN
from passes.ops.inserted import ON_HOST
from passes.ops.registry import dims_of, rule_of
from passes.ops.structures import Sort
from passes.rewrites.builder import Builder
from passes.sections import Section

SUFFIX = "@AGAIN"


@dataclass(frozen=True)
class Recompute:
    """Runs forward ops again in the backward section, just before their results are needed.

    With `everything`, a stage keeps only its inputs and the checkpoints. Otherwise it keeps all but
    the `dropped`. Control flow is always run again, because the stack that it leaves for its
    gradient cannot be kept.

    Before: F: a = f(x)    b = g(a)    BW: a@GRAD = g_grad(a, b@GRAD)
    After:  F: a = f(x)    b = g(a)    BW: a@AGAIN = f(x)    a@GRAD = g_grad(a@AGAIN, b@GRAD)
    """

    everything: bool
    checkpoints: Collection[str] = ()
    is_split: bool = False  # over tensor ranks or replicas, which may meet after any op
    dropped: Collection[str] = ()

    def __call__(self, program: Program) -> Program:
        repeatable: dict[str, int] = {}
        for index, op in enumerate(program.ops):
            if op.role == FORWARD and op.section in (Section.F, Section.WHOLE):
                for name in op.outputs:
                    if name not in op.inputs and self._is_dropped(name, op, program):
                        repeatable[name] = index
        if not repeatable:
            return program

        out = Builder(program)
        fresh: dict[int | None, dict[str, str]] = defaultdict(dict)
        for op in program.ops:
            if op.role == BACKWARD:
                names = fresh[op.stage]
                for index in _missing(op, program, repeatable, names):
                    self._repeat(program.ops[index], op, names, out, repeatable)
                op = self._beside_its_stack(op.reading(names), out)
            out.ops.append(op)
        return out.finish()

    def _beside_its_stack(self, user: Op, out: Builder) -> Op:
        """A stack does not outlast an op of the host, so its op may have to run once more."""
        stacks = {name for name in user.inputs if out.types[name].dtype == OPAQUE}
        if not any(name.endswith(SUFFIX) for name in stacks):
            return user
        between = list(takewhile(lambda op: stacks.isdisjoint(op.outputs), reversed(out.ops)))
        if not any(self.is_split or op.random or op.type in (*ON_HOST, *EAGER) for op in between):
            return user
        maker, names = out.ops[-1 - len(between)], dict[str, str]()
        if maker.key == user.forward:
            out.copy(maker, names, SUFFIX)
        return user.reading({name: names[name] for name in stacks & names.keys()})

    def _is_dropped(self, name: str, op: Op, program: Program) -> bool:
        if program.types[name].dtype == OPAQUE:
            return True
        dims = None if program.types[name].is_float else dims_of(op, program.types)
        if ONE_IN in op.attrs or (dims and dims.structure == Sort()):
            return False  # rounding must not send a token to another expert the second time
        stateful = (
            op.overwrites and not rule_of(op.type).repeatable
        ) or Trait.SNAPSHOT in op.traits
        is_cast = Trait.CAST in op.traits and op.key is None
        is_the_models = op.key is not None or is_cast
        kept = name in self.checkpoints or not is_the_models or op.section == Section.WHOLE
        is_chosen = self.everything or (op.inputs[0] if is_cast else name) in self.dropped
        return is_chosen and not stateful and not kept and op.type not in EAGER

    @staticmethod
    def _repeat(
        op: Op, user: Op, names: dict[str, str], out: Builder, repeatable: dict[str, int]
    ) -> None:
        out.copy(op, names, SUFFIX, user)
        for name in op.outputs:
            if name not in repeatable:  # state and checkpoints stay what the forward pass made
                names.pop(name, None)


def _missing(
    user: Op, program: Program, repeatable: dict[str, int], done: Collection[str]
) -> list[int]:
    """The forward ops of `user`'s stage that must run again before it, in the order to run them."""
    found: set[int] = set()
    pending = list(user.inputs)
    while pending:
        name = pending.pop()
        index = repeatable.get(name)
        if index is None or index in found or name in done:
            continue
        if program.ops[index].stage == user.stage:
            found.add(index)
            pending += program.ops[index].inputs
    return sorted(found)
