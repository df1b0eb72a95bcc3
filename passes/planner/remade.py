"""What recompute keeps of a forward pass, what it runs again, and the room that this takes."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from itertools import accumulate

from passes.ir import FORWARD
from passes.planner.kernels import Kernels


class Remade:
    def __init__(
        self,
        kernels: Kernels,
        located: Mapping[int, int],
        needed: Collection[str],
        dropped: Collection[str],
    ) -> None:
        """The backward pass reads the `needed`. `located` has each op's segment, by its index."""
        graph, storage = kernels.graph, kernels.storage
        forward = [index for index in located if graph.ops[index].role == FORWARD]
        makers = {name: index for index in forward for name in graph.ops[index].outputs}
        lasting = {storage.get(name, name) for name in makers if name not in dropped}
        self.ops: set[int] = set()
        self.saved: defaultdict[str, set[int]] = defaultdict(set)  # with the segments that use them
        self._segments = [at for index, at in located.items() if graph.ops[index].role != FORWARD]
        self._made: dict[str, int] = {}  # these two by the place in the backward pass
        self._last_read: dict[str, int] = {}
        for place, user in enumerate(i for i in located if graph.ops[i].role != FORWARD):
            reads = [name for n in kernels.read[user] if (name := storage.get(n, n)) in needed]
            self._last_read |= dict.fromkeys(reads, place)
            pending = [(name, user) for name in reads]
            while pending:
                name, reader = pending.pop()
                if name in lasting or name not in makers:
                    self.saved[name].add(located[reader])
                elif (index := makers[name]) not in self.ops:
                    op = graph.ops[index]
                    self.ops.add(index)
                    self._made |= dict.fromkeys(set(op.outputs) - lasting, place)
                    pending += [
                        (storage.get(n, n), index) for n in op.inputs if n not in graph.state
                    ]

    def live(self, sizes: Mapping[str, float], segments: int) -> list[float]:
        """The most bytes that exist again at once, during each segment's backward pass."""
        changes = [0.0] * (len(self._segments) + 1)
        for name in self._made.keys() & self._last_read:
            changes[self._made[name]] += sizes[name]
            changes[self._last_read[name] + 1] -= sizes[name]
        most = [0.0] * segments
        for segment, size in zip(self._segments, accumulate(changes)):
            most[segment] = max(most[segment], size)
        return most
