from collections import defaultdict
from dataclasses import dataclass, replace

from passes.errors import TranspileError
from passes.ir import OPTIMIZE, Op, Program
from passes.sharding import placed


@dataclass(frozen=True)
class HoldState:
    """Decides which ranks hold each parameter and buffer: those whose stages use it.

    One that no op uses goes to the stage that it was created under, or else to the first.
    """

    def __call__(self, program: Program) -> Program:
        users: dict[str, dict[int, Op]] = defaultdict(dict)
        writers: dict[str, Op] = {}
        for op in program.ops:
            if op.role != OPTIMIZE or op.rank is not None:
                for name in op.inputs:
                    if name in program.state:
                        users[name].setdefault(program.rank_of(op), op)
                        if name in op.outputs:
                            writers[name] = op
        for name, writer in writers.items():
            _refuse_divided(name, writer, users[name], program)
        holders = {}
        for name, state in program.state.items():
            if name in users:
                holders[name] = tuple(sorted(users[name]))
            elif state.kind != "optimizer":
                marked = state.stage is not None and 0 <= state.stage < len(program.placement)
                holders[name] = (program.placement[state.stage or 0] if marked else 0,)
        return replace(program, shardings=placed(program.shardings, "pipeline", holders))


def _refuse_divided(name: str, writer: Op, users: dict[int, Op], program: Program) -> None:
    other = next((op for rank, op in users.items() if rank != program.rank_of(writer)), None)
    if other is not None:
        raise TranspileError(
            f"stage {writer.stage} changes `{name}` in the forward pass, and stage {other.stage} "
            f"uses it on another rank ({other.source}), so their copies would drift apart.\n"
            "Put both uses on one stage, or give each its own layer.",
            writer.source,
        )
