from dataclasses import dataclass, replace

from passes.analysis.batch_facts import Kind
from passes.analysis.phases import Form, OncePhase, Phases
from passes.errors import TranspileError
from passes.ir import (
    BACKWARD,
    FORWARD,
    GLOBAL_ROWS,
    GLOBAL_SHARE,
    REPLICA_ROWS,
    Op,
    Program,
    Trait,
    Type,
)
from passes.mesh import REPLICAS_RING
from passes.ops.inserted import ON_HOST
from passes.rewrites.builder import Builder
from passes.sections import Section

_TURNS = (Section.TOTAL, Section.F, Section.WHOLE, Section.REDUCE, Section.METRICS)


@dataclass(frozen=True)
class GatherRows:
    """Runs the ops that need all rows once, on the joined rows of all micro-batches.

    Each replica runs them on all replicas' rows, and goes on with the gradients of its own.
    `SplitRows` then takes away from a replica what it need not do.

    Before: F: s = matmul(a, a)    BW: a@GRAD = matmul_grad(a, a, s@GRAD)
    After:  F: collect_rows(a@WHOLE.parts, a)
            whole: a@WHOLE = join_batch(a@WHOLE.parts)    s = matmul(a@WHOLE, a@WHOLE)
                   a@GRAD@WHOLE = matmul_grad(a@WHOLE, a@WHOLE, s@GRAD@WHOLE)
            BW: a@GRAD = own_rows(a@GRAD@WHOLE, a@WHOLE.parts)
    """

    phases: Phases

    def __call__(self, program: Program) -> Program:
        return _Gatherer(program, self.phases).run()


class _Gatherer:
    def __init__(self, program: Program, phases: Phases) -> None:
        self.program, self.phases, self.analysis = program, phases, phases.analysis
        self.out = Builder(program)
        self.active = [phase for phase in phases if phase.wanted or phase.moved]
        self.names: dict[OncePhase, dict[str, str]] = {phase: {} for phase in phases}
        self.parts: dict[str, tuple[str, int | None]] = {}  # of the tail: each list, and its stage

    def run(self) -> Program:
        phases, program = self.phases, self.program
        moved = {index: phase for phase in self.active for index in phase.moved}
        local = (op for index, op in enumerate(program.ops) if index not in moved)
        self.read_locally = {n for op in local for n in op.inputs} if phases.tail.moved else set()
        for phase in self.active:
            for name in program.feeds:
                if phase.wanted.get(name) is Form.JOINED:
                    self._join(name, phase, self._reader_of(name))
        for index, op in enumerate(program.ops):
            if index in phases.snapshots:
                self.out.ops.append(replace(op, section=Section.BEGIN))
            elif index not in moved and index not in phases.dropped:
                self.out.ops.append(self._local(op))
            for phase in self.active:
                if index in phase.moved or index in phase.copied:
                    self._run_once(op, phase, keeps_names=index in phase.moved)
                for name in op.outputs:
                    self._provide(name, op, phase)
        if self.active:
            self.out.ops.sort(key=_turn)
        fetched = {
            n: (new,) for n, new in self.names[phases.metrics].items() if n in phases.fetched
        }
        seed = self.names[phases.tail].get(program.loss_gradient or "", program.loss_gradient)
        return self.out.finish(aliases={**program.aliases, **fetched}, loss_gradient=seed)

    def _local(self, op: Op) -> Op:
        """One process would draw once what has no rows, such as noise on a weight."""
        if not (op.random and op.role == FORWARD and op.outputs and self.phases.is_split):
            return op
        name, declared = op.outputs[0], self.analysis.shapes.symbols.batch.declared
        shape = self.analysis.shapes.of.get(name, ())
        may_have_rows = declared and any(isinstance(n, int) and not n % declared for n in shape)
        if self.analysis.facts[name].kind is Kind.INVARIANT and not may_have_rows:
            return replace(op, traits=op.traits | {Trait.ONE_DRAW})
        return op

    def _reader_of(self, feed: str) -> Op:
        """A rank may be given only the inputs of its own stages."""
        readers = [op for op in self.program.ops if op.role == FORWARD and feed in op.inputs]
        return Op("", section=Section.F, stage=readers[-1].stage if readers else 0)

    def _provide(self, name: str, maker: Op, phase: OncePhase) -> None:
        form = phase.wanted.get(name)
        if form is Form.JOINED:
            self._join(name, phase, Op("", section=Section.F, stage=maker.stage))
        elif form is Form.SIZE:
            rows = GLOBAL_ROWS if phase.across_replicas else REPLICA_ROWS
            factors, powers = self.analysis.coefficients(name), self.analysis.powers(name)
            where, type = _in(phase.section, maker), self.out.types[name]
            size = f"{_name_in(name, phase)}.size"
            self.out.add(where, "batch_size", [rows], size, type, factors=factors, powers=powers)
            self.names[phase][name] = size

    def _join(self, name: str, phase: OncePhase, local: Op) -> None:
        out, once, axis = self.out, _in(phase.section, local), self.analysis.facts[name].axis or 0
        own, layout = out.types[name], {"axis": axis, "blocks": self.analysis.blocks(name)}
        type = Type(own.dtype, (*own.shape[:axis], -1, *own.shape[axis + 1 :]))
        whole = f"{_name_in(name, phase)}.joined"
        parts = out.add(
            _in(Section.BEGIN, local), "no_rows", (), list_of(name, phase.section), type, **layout
        )
        each = _in(Section.COUNT, local) if phase is self.phases.early else local
        out.update(each, "collect_rows", parts, name)
        if phase.across_replicas:
            out.update(once, "all_gather_rows", parts, ring_id=REPLICAS_RING)
        self.names[phase][name] = out.add(once, "join_batch", [parts], whole, type)
        if phase is self.phases.tail:
            self.parts[name] = parts, local.stage

    def _run_once(self, op: Op, phase: OncePhase, keeps_names: bool) -> None:
        """Gradients, and the rows of early ops, go back to micro-batches under their own names."""
        out, names, facts = self.out, self.names[phase], self.analysis.facts
        once = replace(
            op.reading(names), section=phase.section, traits=op.traits - {Trait.EVERYWHERE}
        )
        returning = []
        for name in op.outputs:
            if not name or name in op.inputs:
                continue
            returns = op.role == BACKWARD or (
                phase is self.phases.early and facts[name].kind is Kind.ROWS
            )
            if returns or not keeps_names:
                names[name] = _name_in(name, phase)
                out.types[names[name]] = out.types[name]
                if keeps_names:
                    returning.append(name)
        out.ops.append(replace(once, outputs=tuple(names.get(name, name) for name in op.outputs)))
        for name in returning:
            if op.role == FORWARD:
                self._own_rows(Op("", section=Section.F, stage=op.stage), name, names[name], name)
            elif name in self.read_locally:
                self._return_gradient(name, names[name], op)

    def _return_gradient(self, name: str, whole: str, maker: Op) -> None:
        primal = self.program.primals.get(name, "")
        while self.phases.made_at.get(primal) in self.phases.tail.moved:  # which worked in place
            primal = self.program.ops[self.phases.made_at[primal]].inputs[0]
        copies = self.program.aliases.get(primal, (primal,))
        local = Op("", role=BACKWARD, section=Section.BW, stage=maker.stage)
        if joined := next((each for each in copies if each in self.parts), None):
            parts, stage = self.parts[joined]
            self._own_rows(replace(local, stage=stage), name, whole, joined, parts)
            return
        fact, type = self.analysis.facts.get(primal), self.out.types[name]
        if not fact or fact.kind is Kind.ROWS or self.out.types[primal].shape != type.shape:
            raise TranspileError(
                f"whole_batch cannot tell which rows the gradient of `{maker.type}` is for. Move "
                "that op before the first one that mixes rows.",
                next((op.source for op in self.program.ops if op.key == maker.forward), None),
            )
        # The micro-batches share out the gradient of what has no rows.
        self.out.add(local, "weigh", (whole, GLOBAL_SHARE), name, type)

    def _own_rows(self, where: Op, name: str, whole: str, like: str, *parts: str) -> None:
        layout = {"axis": self.analysis.facts[like].axis, "blocks": self.analysis.blocks(like)}
        self.out.add(where, "own_rows", (whole, *parts), name, self.out.types[name], **layout)


def list_of(name: str, section: Section) -> str:
    """The list of a value's micro-batches, for a section that runs once."""
    return f"{name}@{section.upper()}.joined.parts"


def _turn(op: Op) -> tuple[int, bool]:
    """Puts the host's ops before the others, since a tensor array cannot last across one."""
    if op.role != FORWARD:
        return len(_TURNS), True
    if op.type == "no_rows" or op.section == Section.COUNT:
        return -1, False
    if op.type == "collect_rows":
        return _TURNS.index(Section.WHOLE), False
    return _TURNS.index(op.section if op.section in _TURNS else Section.F), op.type not in ON_HOST


def _in(section: Section, op: Op) -> Op:
    return Op("", section=section, stage=op.stage)


def _name_in(name: str, phase: OncePhase) -> str:
    return f"{name}@{phase.section.upper()}"
