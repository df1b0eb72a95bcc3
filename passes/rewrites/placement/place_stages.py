from dataclasses import dataclass, replace

from passes.errors import TranspileError
from passes.ir import BACKWARD, EVERYWHERE, FORWARD, OPAQUE, Op, Program, Trait


@dataclass(frozen=True)
class PlaceStages:
    """Gives every forward and backward op a stage.

    An unmarked op follows its inputs or, if they have no stage, its first user. An op under
    "gpu:all" gets its first user's stage and the trait EVERYWHERE, as do constants. A
    backward op goes where its forward op is.

    Before: a = f(x)    b = g(a) on 1    c = h(b)
    After:  a = f(x) on 1    b = g(a) on 1    c = h(b) on 1
    """

    stages: int

    def __call__(self, program: Program) -> Program:
        ops = list(program.ops)
        forward = [i for i, op in enumerate(ops) if op.role == FORWARD]
        backward = [i for i, op in enumerate(ops) if op.role == BACKWARD]
        for index, op in zip(forward, self._place_forward([ops[i] for i in forward], program)):
            ops[index] = op
        _check_flow([ops[i] for i in forward], program)
        self._place_backward(ops, backward)
        return program.with_ops(ops)

    def _place_forward(self, ops: list[Op], program: Program) -> list[Op]:
        if self.stages == 1:
            return [replace(op, stage=0) for op in ops]
        guarded = {name for op in ops if op.stage not in (None, EVERYWHERE) for name in op.inputs}
        earliest: dict[str, int | None] = {
            name: state.stage
            for name, state in program.state.items()
            if state.stage in program.marks and name not in guarded
        }
        bounds: list[int | None] = []
        for op in ops:
            known = [stage for name in op.inputs if (stage := earliest.get(name)) is not None]
            free = op.stage in (None, EVERYWHERE) or _is_constant(op)
            bounds.append(max(known, default=None) if free else op.stage)
            earliest.update(dict.fromkeys(op.outputs, bounds[-1]))

        first_use: dict[str, int] = {}
        placed = []
        for op, bound in zip(reversed(ops), reversed(bounds)):
            copied = (op.stage == EVERYWHERE or _is_constant(op)) and _can_copy(op, program)
            uses = [first_use[name] for name in op.outputs if name in first_use]
            if bound is None or (op.stage == EVERYWHERE and uses):
                stage = max(min(uses, default=self.stages - 1), bound or 0)
            else:
                stage = bound
            for name in op.inputs:
                first_use[name] = min(stage, first_use.get(name, stage))
            traits = op.traits | {Trait.EVERYWHERE} if copied else op.traits
            placed.append(replace(op, stage=stage, traits=traits))
        return placed[::-1]

    def _place_backward(self, ops: list[Op], backward: list[int]) -> None:
        """The sums and zeros between gradient ops have no forward op: they join their user."""
        stage_of_key = {op.key: op.stage for op in ops if op.role == FORWARD}
        made_on = {name: op.stage for op in ops if op.role == FORWARD for name in op.outputs}
        used_on: dict[str, int] = {}
        stages: dict[int, int | None] = {}
        for index in reversed(backward):
            op = ops[index]
            uses = [used_on[name] for name in op.outputs if name in used_on]
            stage = max(uses, default=None) if op.forward is None else stage_of_key[op.forward]
            stages[index] = stage
            if stage is not None:
                used_on.update({name: max(stage, used_on.get(name, 0)) for name in op.inputs})
        for index in backward:
            op, stage = ops[index], stages[index]
            if stage is None:
                known = [s for name in op.inputs if (s := made_on.get(name)) is not None]
                stage = min(known, default=self.stages - 1)
            made_on.update(dict.fromkeys(op.outputs, stage))
            ops[index] = replace(op, stage=stage)


def _is_constant(op: Op) -> bool:
    return not op.inputs and not op.random


def _can_copy(op: Op, program: Program) -> bool:
    opaque = any(program.types[name].dtype == OPAQUE for name in op.outputs)
    return not (op.random or op.overwrites or opaque or Trait.SNAPSHOT in op.traits)


def _check_flow(ops: list[Op], program: Program) -> None:
    made_by: dict[str, Op] = {}
    for op in ops:
        for name in op.inputs:
            maker = made_by.get(name)
            if maker is None or maker.stage == op.stage or name in program.state:
                continue
            assert maker.stage is not None and op.stage is not None
            uses = f"stage {op.stage} uses `{name}`, which stage {maker.stage} computes"
            uses += f" ({maker.source})." if maker.source else "."
            move = f'Move this op under device_guard("gpu:{maker.stage}").'
            if maker.stage > op.stage:
                raise TranspileError(
                    f"{uses}\nValues can only flow to later stages. {move}", op.source
                )
            if program.types[name].dtype == OPAQUE:
                raise TranspileError(
                    f"{uses}\nOnly dense tensors can cross between stages. {move}", op.source
                )
        made_by.update(dict.fromkeys(op.outputs, op))
