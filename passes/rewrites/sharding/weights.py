import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from passes.analysis.sharding.weights import WeightPlan
from passes.ir import OPAQUE, Op, Program, Trait
from passes.ops.inserted import is_sum
from passes.rewrites.builder import at
from passes.rewrites.comm.all_reduce import buckets
from passes.rewrites.sharding.propagate import Propagator
from passes.rewrites.sharding.redistribute import Redistributor
from passes.sections import Section, SectionKey
from passes.sharding import PARTIAL, REPLICATED, Placement

_LEAST_BUCKETS = 16  # in a rank's weights, so that one of them is a small share


@dataclass(frozen=True)
class ShardWeights:
    """Keeps only a part of each weight and gradient, and gathers a few weights at a time.

    Each task is divided into runs of ops, whose weights fill a bucket. With `overlaps`, a run's
    weights are fetched during the run before it, and its gradients leave during the next one.
    Under mixed precision it is the 16-bit copies that travel.

    Before: F: y = matmul(x, w)    BW: _, w@GRAD = matmul_grad(x, w, y@GRAD)    total += w@GRAD
    After:  F: w@WHOLE = all_gather(w)    y = matmul(x, w@WHOLE)
            BW: w@WHOLE.1 = all_gather(w)    _, w@GRAD = matmul_grad(x, w@WHOLE.1, y@GRAD)
                part = reduce_scatter(addend(w@GRAD))    total += part
    """

    plan: WeightPlan
    bucket_bytes: int
    overlaps: bool = False
    wire_dtype: str | None = None

    def __call__(self, program: Program) -> Program:
        is_idle = not (self.plan.weights or self.plan.gradients)
        return program if is_idle else _WeightSharder(program, self).run()


@dataclass
class _Run:
    ops: list[Op] = field(default_factory=list)
    weights: dict[str, None] = field(default_factory=dict)
    size: int = 0


class _WeightSharder:
    def __init__(self, program: Program, settings: ShardWeights) -> None:
        self.program, self.settings, plan = program, settings, settings.plan
        self.out = out = Redistributor(program, plan.group.axis, plan.group.ring_id)
        self.parts, self.lasting = set(plan.weights), set(plan.gathered)
        self.totals = {program.gradients[n] for n in plan.gradients if n in program.gradients}
        for name, shard in plan.weights.items():
            out.declare(name, shard)
        for name in program.gradients.keys() & plan.gradients:
            out.declare(program.gradients[name], plan.gradients[name])
        for op in filter(self._rounds_a_part, program.ops):
            (weight,), (copy,) = op.inputs, op.outputs
            out.declare(copy, out.declared[weight])
            self.parts.add(copy)
            self.lasting.update([copy] if weight in self.lasting else [])
        # Ranks with the same rows have the same gradient, unless they have shared out the tokens.
        self.summed = {name for op in filter(self._adds_up, program.ops) for name in op.inputs}
        self.before: dict[int, list[Op]] = defaultdict(list)  # these three by the id of an op
        self.instead: dict[int, list[Op]] = {}
        self.after: dict[int, list[Op]] = defaultdict(list)
        self.once: dict[tuple[int, Section], dict[str, str]] = defaultdict(dict)

    def run(self) -> Program:
        program, out = self.program, self.out
        sections: dict[tuple[int, SectionKey], list[Op]] = defaultdict(list)
        for op in program.ops:
            if self._adds_up(op):
                rest = tuple(name for name in op.inputs if name not in self.totals)
                self.instead[id(op)] = [replace(op, inputs=rest, outputs=rest)] if rest else []
            elif op.section != Section.UPDATE and not self._rounds_a_part(op):
                sections[program.rank_of(op), op.section_key].append(op)
        total = sum(map(self._bytes, self.settings.plan.weights or self.totals))
        self.limit = min(self.settings.bucket_bytes, total // (_LEAST_BUCKETS * program.ranks))
        for (rank, key), ops in sections.items():
            self._rewrite(list(self._runs(self._with_lasting(rank, key, ops))))
        # A part is rounded before any op at the start of the step has it gathered.
        ops = [
            each
            for op in sorted(program.ops, key=lambda op: not self._rounds_a_part(op))
            for part in (self.before[id(op)], self.instead.get(id(op), [op]), self.after[id(op)])
            for each in part
        ]
        for (rank, section), names in self.once.items():
            for bucket in buckets(list(names), out.types, self.settings.bucket_bytes):
                ops += self._gather(at(rank, section), {name: names[name] for name in bucket})
        startup = tuple(_WholeInitialisers(out, ()).rewritten(program.startup))
        out.ops, rings = ops, self.settings.plan.group.with_rings(program.rings, program.ranks)
        return out.finish(startup=startup, rings=rings)

    def _rounds_a_part(self, op: Op) -> bool:
        is_cast = op.section == Section.BEGIN and Trait.CAST in op.traits
        return is_cast and op.inputs[0] in self.settings.plan.weights

    def _adds_up(self, op: Op) -> bool:
        is_own = op.section == Section.REDUCE and op.attrs.get("ring_id") == self.out.ring_id
        return is_own and is_sum(op) and not self.totals.isdisjoint(op.inputs)

    def _bytes(self, name: str) -> int:
        type, shards = self.out.types[name], self.program.sharding_of(name).shards()
        return type.size * type.item_bytes // math.prod(shard.parts for _, shard in shards)

    def _with_lasting(
        self, rank: int, key: SectionKey, ops: Sequence[Op]
    ) -> Iterator[tuple[Op, Op]]:
        """Each op, and the same reading the weights that are gathered once for the step."""
        # A replica without rows may leave the metrics out, but not the section before them.
        is_late = key.section == Section.METRICS
        names = self.once[rank, Section.REDUCE if is_late else Section.BEGIN]
        lasting = self.parts if is_late else () if key.section == Section.BEGIN else self.lasting
        for op in ops:
            own = [name for name in op.inputs if name in lasting]
            names.update({n: self.out.fresh(n, "WHOLE") for n in own if n not in names})
            yield op, op.reading({name: names[name] for name in own})

    def _runs(self, ops: Iterator[tuple[Op, Op]]) -> Iterator[_Run]:
        """No run ends while a stack of control flow is open, which could not outlast that."""
        listed, types = list(ops), self.out.types
        last = {
            n: i for i, (op, _) in enumerate(listed) for n in op.inputs if types[n].dtype == OPAQUE
        }
        run, open_until = _Run(), -1
        for index, (op, reading) in enumerate(listed):
            new = {n: None for n in reading.inputs if n in self.parts and n not in run.weights}
            size = sum(map(self._bytes, new))
            if not self.parts and op.type == "accumulate" and op.inputs[0] in self.totals:
                size = self._bytes(op.inputs[0])
            if size and run.size and run.size + size > self.limit and index > open_until:
                yield run
                run = _Run()
                new = {name: None for name in reading.inputs if name in self.parts}
            run.ops.append(op)
            run.weights |= new
            run.size += size
            self.instead[id(op)] = [reading]
            open_until = max([open_until, *(last.get(name, -1) for name in op.outputs)])
        yield run

    def _rewrite(self, runs: Sequence[_Run]) -> None:
        out, whole, pending = self.out, dict[str, str](), list[Op]()
        for number, run in enumerate(runs):
            first, last = run.ops[0], run.ops[-1]
            new = {name: out.fresh(name, "WHOLE") for name in run.weights if name not in whole}
            whole = {name: new.get(name) or whole[name] for name in run.weights}
            if new:
                early = runs[number - 1].ops[0] if number and self.settings.overlaps else first
                self.before[id(early)] += self._gather(first, new, early is not first)
            sums = []
            for op in run.ops:
                (reading,) = self.instead[id(op)]
                self.instead[id(op)] = [reading.reading(whole)]
                if op.type == "accumulate" and op.inputs[0] in self.totals:
                    sums.append((op, out.fresh(op.inputs[0], "ADDEND")))
                    self.instead[id(op)] = [op.beside("addend", op.inputs[1:], sums[-1][1])]
            leaving, adding = self._scatter(last, sums)
            self.after[id(last)] += [*pending, *leaving]
            pending = adding
            if not self.settings.overlaps or run is runs[-1]:
                self.after[id(last)] += pending
                pending = []

    def _gather(self, where: Op, wholes: dict[str, str], is_early: bool = False) -> list[Op]:
        self.out.ops = []
        self.out.redistribute(where, list(wholes), dict.fromkeys(wholes.values(), REPLICATED))
        return self._overlapped() if is_early else self.out.ops

    def _scatter(self, where: Op, sums: list[tuple[Op, str]]) -> tuple[list[Op], list[Op]]:
        """The ops that give each rank its part of these addends, and those that add the parts."""
        out, wire_dtype = self.out, self.settings.wire_dtype
        out.ops, adding = [], []
        by_dtype: dict[str, dict[str, str]] = defaultdict(dict)
        for op, addend in sums:
            total, part = op.inputs[0], out.fresh(op.inputs[0], "PART")
            out.declare(part, out.declared[total])
            adding.append(where.beside("accumulate", (total, part), total))
            if out.axis == "data" or total in self.summed:
                out.note(where, addend, PARTIAL)
                by_dtype[out.types[total].dtype][addend] = part
            else:
                out.redistribute(where, [addend], {part: out.declared[part]})
        for dtype, parts in by_dtype.items():
            attrs = {"wire_dtype": wire_dtype} if wire_dtype and dtype == "float32" else {}
            results = {part: out.declared[part] for part in parts.values()}
            out.redistribute(where, list(parts), results, **attrs)
        return self._overlapped() if self.settings.overlaps else out.ops, adding

    def _overlapped(self) -> list[Op]:
        marked = frozenset([Trait.OVERLAPPED])
        return [replace(op, traits=marked) if "ring_id" in op.attrs else op for op in self.out.ops]


class _WholeInitialisers(Propagator):
    """They make whole weights, of which each rank then takes its part."""

    def around(self, op: Op, position: int, placement: Placement) -> None:
        return None
