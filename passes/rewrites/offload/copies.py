"""What the passes that offload have in common: runs of ops, and the copies between them."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace

from passes.ir import OPAQUE, Op, Program


class Copies:
    """Collects the changes to a program's ops, which it knows by their `id`."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.types, self.shardings = dict(program.types), dict(program.shardings)
        self.before: dict[int, list[Op]] = defaultdict(list)
        self.instead: dict[int, Op] = {}
        self.after: dict[int, list[Op]] = defaultdict(list)

    def runs(self, ops: Sequence[Op], starts: Collection[int]) -> Iterator[Sequence[Op]]:
        """No run ends while a stack of control flow is open, which could not outlast that."""
        types = self.types
        last = {n: i for i, op in enumerate(ops) for n in op.inputs if types[n].dtype == OPAQUE}
        start = open_until = 0
        for index, op in enumerate(ops):
            if index in starts and index > open_until:
                yield ops[start:index]
                start = index
            open_until = max([open_until, *(last.get(name, 0) for name in op.outputs)])
        yield ops[start:]

    def fresh(self, names: Iterable[str], suffix: str) -> list[str]:
        """A name for a copy of each value, which is cut as that value is."""
        copies = []
        for name in names:
            new, count = f"{name}@{suffix}", 0
            while new in self.types:
                count += 1
                new = f"{name}@{suffix}.{count}"
            self.types[new] = self.types[name]
            if name in self.shardings:
                self.shardings[new] = replace(self.shardings[name], pipeline=())
            copies.append(new)
        return copies

    def fetch(self, on_host: dict[str, str], early: Op, needed: Op) -> dict[str, str]:
        """Starts to copy values to the device before one op, and has them there before another.

        It takes their names on the host, and returns those on the device.
        """
        if not on_host:
            return {}
        coming, back = self.fresh(on_host, "COMING"), self.fresh(on_host, "BACK")
        self.before[id(early)].append(early.beside("prefetch", on_host.values(), *coming))
        self.before[id(needed)].append(needed.beside("reload", coming, *back))
        return dict(zip(on_host, back))

    def finish(self) -> Program:
        program = self.program
        ops, startup = self._changed(program.ops), tuple(self._changed(program.startup))
        return program.with_ops(ops, self.types, startup=startup, shardings=self.shardings)

    def _changed(self, ops: Iterable[Op]) -> Iterator[Op]:
        for op in ops:
            yield from (*self.before[id(op)], self.instead.get(id(op), op), *self.after[id(op)])
