"""Checks that the compute and communication streams wait for each other."""

from collections.abc import Iterable

from passes.errors import VerificationError
from passes.ir import Op
from passes.ops.inserted import COMMUNICATION, GATES
from passes.verifier.sections import RankSection


def check_streams(sections: Iterable[RankSection]) -> None:
    streams = _Streams()
    for section in sections:
        streams.run(section)
    for ring_id, (op, section) in streams.busy.items():
        raise section.refusal(op, f"is never waited for: no c_sync_comm_stream on ring {ring_id}.")


class _Streams:
    def __init__(self) -> None:
        self.busy: dict[int, tuple[Op, RankSection]] = {}  # a call in flight on each ring
        self.arriving: dict[int, set[str]] = {}
        self.leaving: dict[int, set[str]] = {}

    def run(self, section: RankSection) -> None:
        untouched = all(names.isdisjoint(section.overwrites) for names in self.leaving.values())
        if untouched and not (section.calls or section.has_syncs or self.arriving):
            return
        # The names that computations in flight use. Before a section's first sync, it may be any.
        computing: set[str] | None = None
        for op in section.ops:
            if op.type == "c_sync_calc_stream":
                computing = set()
            elif op.type == "c_sync_comm_stream":
                for table in (self.busy, self.arriving, self.leaving):
                    table.pop(op.attrs["ring_id"], None)
            else:
                if op.type in GATES and self.arriving:
                    raise section.refusal(op, "could skip the c_sync_comm_stream of a collective.")
                self._check_settled(op, section)
                for names in self.leaving.values():  # the next micro-batch's is another tensor
                    names.difference_update(set(op.outputs) - set(op.inputs))
                if op.type in COMMUNICATION:
                    self._start(op, section, computing)
                elif computing is not None:
                    computing.update(op.inputs, op.outputs)

    def _check_settled(self, op: Op, section: RankSection) -> None:
        for ring_id, names in self.arriving.items():
            if not names.isdisjoint(op.inputs):
                raise _unsynced(op, section, "reads", names, ring_id)
        for ring_id, names in self.leaving.items():
            if not names.isdisjoint(op.inputs) and not names.isdisjoint(op.overwrites):
                raise _unsynced(op, section, "overwrites", names, ring_id)

    def _start(self, op: Op, section: RankSection, computing: set[str] | None) -> None:
        for name in op.inputs:
            if computing is None or name in computing:
                raise section.refusal(
                    op, f"takes `{name}`, which may not be ready. Put c_sync_calc_stream before it."
                )
        ring_id = op.attrs["ring_id"]
        self.busy[ring_id] = op, section
        if op.outputs:
            self.arriving.setdefault(ring_id, set()).update(op.outputs)
        self.leaving.setdefault(ring_id, set()).update(set(op.inputs) - set(op.outputs))


def _unsynced(
    op: Op, section: RankSection, verb: str, names: set[str], ring: int
) -> VerificationError:
    name = next(name for name in op.inputs if name in names)
    return section.refusal(
        op, f"{verb} `{name}` while ring {ring} may still carry it. Put c_sync_comm_stream between."
    )
