"""Checks that each rank starts with the state of one process, and that copies start equal."""

from collections import defaultdict
from collections.abc import Sequence
from copy import copy

from passes.errors import VerificationError
from passes.ir import Op, Program
from passes.mesh import AXIS_RINGS, WITHIN_REPLICA
from passes.ops.inserted import SYNCS
from passes.planner.plan import Plan
from passes.sections import Section
from passes.sharding import Owned, Shard
from passes.verifier.environment import TermEnvironment
from passes.verifier.execution import Process, execute
from passes.verifier.operators import Operators
from passes.verifier.results import check_state
from passes.verifier.sections import Rank
from passes.verifier.sharding import Completed
from passes.verifier.terms import Term, Terms
from passes.verifier.updates import added_state


class _Initialisers(Operators):
    """They draw from one generator, so a draw depends on all that came before it."""

    generator: tuple[Term, ...] = ()

    def results(self, op: Op, operands: tuple[Term, ...]) -> Sequence[Term]:
        if (op if op.key is None else self.originals[op.key]).random:
            self.generator = (self.terms.apply(("draw", op.key), self.generator),)
            operands += self.generator
        return super().results(op, operands)


def check_startup(
    program: Program, plan: Plan, ranks: list[Rank], held: list[list[str]], completed: Completed
) -> None:
    graph, replicas = plan.placed, plan.layout.mesh.data
    terms = Terms(1, 1)  # replicas that are seeded alike start alike
    operators = _Initialisers(graph, program.types, terms)
    unset = {name: terms.apply(("unset", name)) for name in program.state}
    processes = [Process(r, TermEnvironment(program, terms), copy(operators)) for r in ranks]
    for process, holdings in zip(processes, held):
        process.env.values.update((name, unset[name]) for name in holdings)
    scripts = [process.run(process.rank.once([Section.STARTUP])) for process in processes]
    execute(processes, scripts, completed)

    wanted = {name: unset[name] for name in graph.state}
    for op in graph.startup:
        operands = tuple(wanted[name] for name in op.inputs)
        wanted.update(zip(op.outputs, operators.results(op, operands)))
    for name, value in added_state(graph, plan.settings).items():
        wanted[name] = terms.constant(value)
    for process, holdings in zip(processes, held):
        check_state("first", process, process.env, holdings, wanted)
        for name in holdings:
            if name not in wanted and process.env.values[name] is unset[name]:
                raise VerificationError(f"The startup program does not initialise `{name}`.")
        names = [n for n in holdings if n in graph.given or wanted.get(n) is not unset[n]]
        _check_broadcasts(process.rank, names, program, replicas)


def _check_broadcasts(rank: Rank, names: list[str], program: Program, replicas: int) -> None:
    """Ranks may be seeded differently, or load different values."""
    ops = (op for section in rank.once([Section.STARTUP]) for op in section.ops)
    last: dict[str, Op] = {}
    inner = [axis for axis in WITHIN_REPLICA if AXIS_RINGS[axis] in rank.rings]
    shared: dict[str, set[str]] = defaultdict(set)  # on these axes, since they were last written
    for op in (op for op in ops if op.type not in SYNCS):
        axis = rank.rings[op.attrs["ring_id"]].axis if op.type == "broadcast" else None
        for name in op.outputs:
            if axis in WITHIN_REPLICA:
                shared[name].add(axis)
            else:
                shared[name], last[name] = set(), op
    for name in names:
        state, end, sharding = program.state[name], last.get(name), program.sharding_of(name)
        ring = rank.rings[end.attrs["ring_id"]] if end and end.type == "broadcast" else None
        across = bool(ring and ring.across_replicas and not ring.within) and replicas > 1
        if across and program.is_distributed(name):
            raise VerificationError(f"`{name}` is distributed, but is broadcast over replicas.")
        members = ring.pipeline_ranks if ring else [rank.pipeline_rank]
        reached = set(members) >= set(program.holders[name])
        parts = {axis: shard.parts for axis, shard in sharding.shards()}
        dealt = sharding.expert.parts if isinstance(sharding.expert, Owned | Shard) else 1
        has_copies = replicas > parts.get("data", dealt) and not program.is_distributed(name)
        everywhere = reached and (across or not has_copies)
        everywhere &= all(axis in shared[name] or axis in parts for axis in inner)
        if state.kind != "optimizer" and not everywhere:
            raise VerificationError(
                f"The copies of `{name}` could start unequal: on rank {rank.pipeline_rank}, "
                "the startup program does not end with a broadcast of it "
                "on a ring that holds them all."
            )
