from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

from passes.ir import Op, Program
from passes.ops.inserted import GATES
from passes.rewrites.offload.copies import Copies
from passes.sections import Section


@dataclass(frozen=True)
class OffloadOptimizer:
    """Keeps the optimizer's state on the host, and lends the device a bucket of it at a time.

    While one bucket is updated, the next one arrives and the one before it leaves. Scalars stay on
    the device, and so does what any task reads.

    Before: update: w, m = momentum_(w, g, m)
    After:  update: m@COMING = prefetch(m)    m@BACK = reload(m@COMING)
                    w, m@BACK = momentum_(w, g, m@BACK)    m = offload_into(m, m@BACK)
    """

    bucket_bytes: int

    def __call__(self, program: Program) -> Program:
        names, copies = _offloaded(program), Copies(program)
        updates, startups = defaultdict[int, list[Op]](list), defaultdict[int, list[Op]](list)
        for op in program.ops:
            if op.section == Section.UPDATE:
                updates[program.rank_of(op)].append(op)
        for op in program.startup:
            startups[program.rank_of(op)].append(op)
        for ops in updates.values():
            _lend(list(self._buckets(ops, names, copies)), names, copies)
        for ops in startups.values():
            runs = self._buckets(ops, names, copies)
            last = {name: run[-1] for run in runs for name in _touched(run, names)}
            for name, op in last.items():  # each by itself, since some may be made again alone
                copies.after[id(op)].append(op.beside("offload_into", (name, name), name))
        state = {n: replace(each, on_host=n in names) for n, each in program.state.items()}
        return replace(copies.finish(), state=state)

    def _buckets(
        self, ops: Sequence[Op], names: Collection[str], copies: Copies
    ) -> Iterator[Sequence[Op]]:
        """A gate is a run by itself."""
        starts, held, size = set[int](), set[str](), 0
        for index, op in enumerate(ops):
            new = [name for name in _touched([op], names) if name not in held]
            if op.type in GATES or (new and size and size >= self.bucket_bytes):
                starts.update((index, index + 1) if op.type in GATES else [index])
                held, size = set(), 0
            held.update(new)
            size += sum(copies.types[name].size * copies.types[name].item_bytes for name in new)
        return copies.runs(ops, starts)


def _offloaded(program: Program) -> set[str]:
    own = (name for name, state in program.state.items() if state.kind == "optimizer")
    names = {name for name in own if program.types[name].size > 1}
    for op in program.ops:
        names -= {*op.outputs} - {*op.inputs} if op.section == Section.UPDATE else {*op.inputs}
    return names


def _touched(ops: Sequence[Op], names: Collection[str]) -> list[str]:
    return list({n: None for op in ops for n in (*op.inputs, *op.outputs) if n in names})


def _lend(runs: Sequence[Sequence[Op]], names: Collection[str], copies: Copies) -> None:
    """What two runs in a row use stays on the device between them. Nothing passes a gate."""
    touched, back, changed = [_touched(run, names) for run in runs], dict[str, str](), set[str]()
    for number, (run, own, following) in enumerate(zip(runs, touched, [*touched[1:], []])):
        may_be_early = number and runs[number - 1][0].type not in GATES
        early = runs[number - 1] if may_be_early else run
        back |= copies.fetch({n: n for n in own if n not in back}, early[0], run[0])
        for op in run:
            changed.update(op.outputs)
            outputs = tuple(back.get(name, name) for name in op.outputs)
            copies.instead[id(op)] = replace(op.reading(back), outputs=outputs)
        done = {name: back.pop(name) for name in own if name not in following}
        if written := [name for name in done if name in changed]:
            operands = (*written, *map(done.__getitem__, written))
            copies.after[id(run[-1])].append(run[-1].beside("offload_into", operands, *written))
        changed -= done.keys()
