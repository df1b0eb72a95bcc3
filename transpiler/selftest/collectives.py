"""Each kind of transfer, on numbers whose result every rank can work out alone."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from transpiler.bindings import tensors
from transpiler.cluster import session
from transpiler.comm.group import Group, Parts
from transpiler.devices import accelerator

_TASK = "the self-test"
_PART = 100_000  # elements: too many to travel in a pack
Check = Callable[[], float]  # gives the largest difference


class _Ring:
    """The ranks' parts are uneven."""

    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.ranks = rank, range(size)
        pairs = [(1 + each, (each, (each + 1) % size), True) for each in self.ranks]
        self.groups = session.current().channels.open([(0, tuple(self.ranks), False), *pairs])
        self.counts = [_PART + each for each in self.ranks]
        bounds = itertools.pairwise(itertools.accumulate(self.counts, initial=0))
        self.parts = [slice(*each) for each in bounds]
        self.all = np.stack([self.numbers(each) for each in self.ranks])

    def numbers(self, rank: int) -> np.ndarray:
        """Whole numbers, whose sums are exact in 16 bits too."""
        return np.random.default_rng(rank).integers(-2, 3, sum(self.counts)).astype("float32")

    def own(self) -> tensors.Tensor:
        return tensors.from_array(self.numbers(self.rank), accelerator().place)

    def result(self, tensor: tensors.Tensor, group: Group | None = None) -> np.ndarray:
        group = group or self.groups[0]
        group.wait(_TASK)
        group.before_host_copy(_TASK)
        return tensors.to_array(tensor)

    def send_and_receive(self) -> float:
        """In turns, since a library may not come back from a send before its receive."""
        before, gap = (self.rank - 1) % len(self.ranks), 0.0
        for sender in self.ranks:
            if sender == self.rank:
                self.groups[1 + sender].send([self.own()], _TASK)
            elif sender == before:
                (tensor,) = (group := self.groups[1 + sender]).recv(_TASK)
                gap = _gap(self.result(tensor, group), self.all[before])
        return gap

    def all_reduce(self, op: str, wire_dtype: str | None = None) -> float:
        self.groups[0].all_reduce(tensor := self.own(), _TASK, op, wire_dtype)
        return _gap(self.result(tensor), getattr(self.all, op)(axis=0))

    def broadcast(self) -> float:
        self.groups[0].broadcast([tensor := self.own()], self.ranks[-1], _TASK)
        return _gap(self.result(tensor), self.all[-1])

    def all_gather(self) -> float:
        self.groups[0].all_gather([Parts(tensor := self.own(), self.counts)], _TASK)
        wanted = np.concatenate([self.all[each, self.parts[each]] for each in self.ranks])
        return _gap(self.result(tensor), wanted)

    def reduce_scatter(self) -> float:
        self.groups[0].reduce_scatter([Parts(tensor := self.own(), self.counts)], _TASK)
        part = self.parts[self.rank]
        return _gap(self.result(tensor)[part], self.all[:, part].sum(axis=0))

    def all_to_all(self) -> float:
        wanted = self.all[:, self.parts[self.rank]]
        room = tensors.from_array(np.zeros(wanted.size, "float32"), accelerator().place)
        counts = [self.counts[self.rank]] * len(self.ranks)
        self.groups[0].all_to_all(Parts(self.own(), self.counts), Parts(room, counts), _TASK)
        return _gap(self.result(room), wanted.ravel())


def _gap(found: np.ndarray, wanted: np.ndarray) -> float:
    return float(np.abs(found - wanted).max())


def checks(rank: int, size: int) -> Iterator[tuple[str, Check, float]]:
    """With the difference that each may have."""
    if size == 1:
        return
    ring = _Ring(rank, size)
    yield "send and receive", ring.send_and_receive, 0
    yield "all-reduce, sum", partial(ring.all_reduce, "sum"), 0
    yield "all-reduce, maximum", partial(ring.all_reduce, "max"), 0
    yield "all-reduce in float16", partial(ring.all_reduce, "sum", "float16"), 0
    yield "broadcast", ring.broadcast, 0
    yield "all-gather", ring.all_gather, 0
    yield "reduce-scatter", ring.reduce_scatter, 0
    yield "all-to-all", ring.all_to_all, 0
