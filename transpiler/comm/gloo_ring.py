"""Collectives on Gloo, for every type that Paddle has."""

import contextlib
import functools
import zlib
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from transpiler.bindings import gloo
from transpiler.bindings.arrays import array_dtype, converted, widened
from transpiler.bindings.tensors import to_array
from transpiler.comm import chains
from transpiler.comm.chains import Chain
from transpiler.comm.exchange import exchange
from transpiler.comm.group import Group, Parts, Tensor
from transpiler.comm.meetings import Meetings
from transpiler.comm.peers import Peers
from transpiler.comm.shared_memory import Barrier, SharedSlots
from transpiler.comm.socket_mesh import SocketMesh
from transpiler.comm.stores import End, connect_end

_NATIVE = {np.dtype(name) for name in ("float32", "float64", "int32", "int64")}
_CHUNK_BYTES = 16 << 20  # bounds scratch memory, and keeps each call far from Gloo's deadline
_INLINE_VALUES = 8  # a norm or a flag rides in the meeting itself, which saves a round
_JOIN_BELOW_BYTES = 64 << 10
# Gathering everyone's 16 bits moves fewer bytes than a ring's sum of 32 only up to here.
_GATHER_UP_TO = 3
_SHARED_UP_TO = 8  # ranks, since each reads all the others' values


class GlooRing(Group):
    """The members meet before each call, so Gloo's deadline never runs while one is late."""

    def __init__(self, peers: Peers, ranks: tuple[int, ...]) -> None:
        self._peers, self._ranks, self._own = peers, ranks, ranks.index(peers.rank)
        self._gloo: End | None = None  # connected on first use
        self._mesh: SocketMesh | None = None  # likewise
        self._slots: SharedSlots | None = None
        self._meetings: Meetings | None = None  # for the turns of the slots
        self._may_share = len(ranks) <= _SHARED_UP_TO  # until a first try has failed

    def all_reduce(
        self, tensor: Tensor, task: str, op: str = "sum", wire_dtype: str | None = None
    ) -> None:
        if op not in ("sum", "max") or wire_dtype not in (None, "float16", "bfloat16", "float32"):
            raise ValueError(f"cannot reduce by {op!r} in {wire_dtype!r}")
        with _on_host([tensor]) as (values,), np.errstate(over="ignore", invalid="ignore"):
            if values.dtype.kind == "c":
                if op != "sum":
                    raise ValueError("complex numbers have no maximum")
                values = values.view(values.real.dtype)
            tag = f"{op} of {values.size} {values.dtype.char} as {wire_dtype}"
            is_native = values.dtype in _NATIVE and (wire_dtype is None or values.dtype.kind == "i")
            if is_native and values.size <= _INLINE_VALUES:
                found = exchange(self._peers, self._ranks, tag, values.tolist(), task)
                values[:] = getattr(np.array(found, values.dtype), op)(axis=0)
                return
            if is_native and (slots := self._shared(tag, task)):
                slots.all_reduce(values, op, self._barrier(tag, task))
                return
            with self._meet(tag, task) as end:
                if is_native:
                    end.all_reduce(values, op)
                    return
                for chunk in _chunks(values):
                    chunk[:] = self._reduce_converted(end, chunk, op, wire_dtype)

    def broadcast(self, tensors: Sequence[Tensor], root: int, task: str) -> None:
        with _on_host(tensors) as arrays:
            self.broadcast_arrays(arrays, root, task)

    def broadcast_arrays(self, arrays: Sequence[np.ndarray], root: int, task: str) -> None:
        """Overwrites flat arrays with those of the ring's `root`-th rank."""
        layout = zlib.crc32(repr([(array.dtype.str, array.size) for array in arrays]).encode())
        parts = [array.view(np.uint8) for array in arrays if array.size]
        small = [part for part in parts if part.size < _JOIN_BELOW_BYTES]
        joined = np.concatenate(small) if small else np.empty(0, np.uint8)
        tag = f"broadcast from {root} of {sum(part.size for part in parts)} bytes ({layout:x})"
        sent = [joined, *(part for part in parts if part.size >= _JOIN_BELOW_BYTES)]
        if parts and (slots := self._shared(tag, task)):
            for part in sent:
                slots.broadcast(part, root, self._barrier(tag, task))
        else:
            with self._meet(tag, task) as end:
                for chunk in (chunk for part in sent for chunk in _chunks(part)):
                    end.broadcast(chunk, root)
        if root != self._own:
            for part in small:
                part[:], joined = joined[: part.size], joined[part.size :]

    def all_gather(self, tensors: Sequence[Parts], task: str) -> None:
        with _on_host([each.tensor for each in tensors]) as arrays:
            parts = [
                *map(chains.as_bytes, chains.by_rank(arrays, [each.counts for each in tensors]))
            ]
            sent = [parts[self._own]] * len(parts)
            tag, longest = _tag("all-gather", tensors), max(map(chains.length, parts), default=0)
            self._deal(sent, parts, longest, _copy, np.dtype(np.uint8), tag, task)

    def reduce_scatter(
        self, tensors: Sequence[Parts], task: str, wire_dtype: str | None = None
    ) -> None:
        with (
            _on_host([each.tensor for each in tensors]) as arrays,
            np.errstate(over="ignore", invalid="ignore"),
        ):
            sent = chains.by_rank(arrays, [each.counts for each in tensors])
            own, dtype = sent[self._own], arrays[0].dtype
            if wire_dtype and dtype.kind == "f":
                sent = [[converted(piece, wire_dtype) for piece in chain] for chain in sent]
                dtype = array_dtype(wire_dtype)
            is_narrow = dtype in (np.float16, np.uint16)  # 16 bits are added up in 32
            totals = [*map(_widen, sent[self._own])] if is_narrow else own
            tag, longest = (
                _tag(f"reduce-scatter as {dtype}", tensors),
                max(map(chains.length, sent)),
            )
            self._deal(sent, [totals] * len(sent), longest, _add, dtype, tag, task)
            if is_narrow:
                for piece, total in zip(own, totals):
                    piece[:] = converted(total, piece.dtype)

    def all_to_all(self, sent: Parts, received: Parts, task: str) -> None:
        with _on_host([sent.tensor, received.tensor]) as (source, target):
            tag = f"all-to-all of {source.dtype.str}"
            counts = [[*sent.counts], [*received.counts]]
            longest = _longest_part(exchange(self._peers, self._ranks, tag, counts, task))
            outgoing = chains.by_rank([source], [sent.counts])
            incoming = chains.by_rank([target], [received.counts])
            for piece, own in zip(incoming[self._own], outgoing[self._own]):
                piece[:] = own
            self._deal(outgoing, incoming, longest, _copy, source.dtype, tag, task)

    def _deal(
        self,
        sent: Sequence[Chain],
        received: Sequence[Chain],
        longest: int,
        take: Callable[[np.ndarray, np.ndarray], None],
        dtype: np.dtype,
        tag: str,
        task: str,
    ) -> None:
        """Sends each other rank its chain, and has `take` put what comes from it into another.

        No rank sends another more than `longest` elements, so all take as many turns.
        """
        slots = self._shared(tag, task) if longest else None
        step = (slots.lane_bytes if slots else _CHUNK_BYTES // len(sent)) // dtype.itemsize
        for start in range(0, longest, step):
            outgoing = [chains.as_bytes(chains.window(each, start, start + step)) for each in sent]
            incoming = [chains.window(each, start, start + step) for each in received]
            sizes = [chains.length(each) * dtype.itemsize for each in incoming]
            if slots:
                arrivals = slots.all_to_all(outgoing, sizes, self._barrier(tag, task))
            else:
                arrivals = self._all_to_all(outgoing, sizes, tag, task)
            for rank, data in arrivals:
                values = data.view(dtype)
                for piece in incoming[rank]:
                    take(piece, values[: piece.size])
                    values = values[piece.size :]

    def _all_to_all(
        self, sent: Sequence[Chain], sizes: Sequence[int], tag: str, task: str
    ) -> Iterator[tuple[int, np.ndarray]]:
        exchange(self._peers, self._ranks, tag, None, task)
        try:
            self._mesh = self._mesh or SocketMesh(self._peers, self._ranks, task)
            return self._mesh.all_to_all(sent, sizes, task)
        except OSError as error:
            raise self._peers.explain(error, self._ranks, task) from None

    def wait(self, task: str) -> None:
        """Nothing to wait for: every call has finished when it returns."""

    @contextlib.contextmanager
    def _meet(self, tag: str, task: str) -> Iterator[End]:
        """The tag holds all that must agree: given other sizes, Gloo aborts or corrupts."""
        exchange(self._peers, self._ranks, tag, None, task)
        if self._gloo is None:
            self._gloo = connect_end(gloo.Gloo(), self._peers, self._ranks, task)
        try:
            yield self._gloo
        except gloo.ERRORS as error:
            raise self._peers.explain(error, self._ranks, task) from None

    def _shared(self, tag: str, task: str) -> SharedSlots | None:
        if self._may_share and not self._slots:
            meet = functools.partial(exchange, self._peers, self._ranks, tag, task=task)
            self._meetings = Meetings.among(self._peers, self._ranks, meet)
            self._slots = SharedSlots.among(meet, self._own) if self._meetings else None
            self._may_share = bool(self._slots)
        return self._slots

    def _barrier(self, tag: str, task: str) -> Barrier:
        assert self._meetings
        return functools.partial(self._meetings.meet, tag, task)

    def _reduce_converted(
        self, end: End, values: np.ndarray, op: str, wire_dtype: str | None
    ) -> np.ndarray:
        """Reduces a type that Gloo cannot, in a wider one."""
        if values.dtype.kind != "f" and values.dtype != np.uint16:
            total = values.astype(np.int32)
            end.all_reduce(total, op)
            return total.astype(values.dtype)
        wire = values if wire_dtype is None else converted(_widen(values), wire_dtype)
        if wire.itemsize == 2 and len(self._ranks) <= _GATHER_UP_TO:
            gathered = np.empty((len(self._ranks), wire.size), wire.dtype)
            end.all_gather(gathered.reshape(-1).view(np.uint8), wire.view(np.uint8))
            total = getattr(_widen(gathered), op)(axis=0)
        else:
            total = _widen(wire)
            end.all_reduce(total, op)
        return converted(total, values.dtype)


@contextlib.contextmanager
def _on_host(tensors: Sequence[Tensor]) -> Iterator[list[np.ndarray]]:
    """The tensors as flat arrays, whose changes reach the tensors."""
    views = [gloo.flat_view(tensor) for tensor in tensors]
    copies = {i: to_array(tensors[i]).reshape(-1) for i, view in enumerate(views) if view is None}
    yield [copies[index] if view is None else view for index, view in enumerate(views)]
    for index, copy in copies.items():
        gloo.overwrite(tensors[index], copy)


def _tag(call: str, tensors: Sequence[Parts]) -> str:
    layout = [(int(each.tensor._dtype()), [*each.counts]) for each in tensors]
    count = sum(sum(each.counts) for each in tensors)
    return f"{call} of {count} ({zlib.crc32(repr(layout).encode()):x})"


def _longest_part(counts: Sequence[Sequence[Sequence[int]]]) -> int:
    """`counts` has what each rank sends to every other, and what it expects of every other."""
    sent, expected = np.array(counts).transpose(1, 0, 2)
    if not np.array_equal(sent, expected.T):
        raise ValueError(f"ranks send {sent.tolist()} elements, and expect {expected.T.tolist()}")
    return int(sent.max())


def _copy(target: np.ndarray, values: np.ndarray) -> None:
    target[:] = values


def _add(total: np.ndarray, values: np.ndarray) -> None:
    np.add(total, widened(values), out=total)


def _chunks(values: np.ndarray) -> list[np.ndarray]:
    step = _CHUNK_BYTES // values.itemsize
    return [values[start : start + step] for start in range(0, values.size, step)]


def _widen(values: np.ndarray) -> np.ndarray:
    return widened(values).astype(np.float32)
