from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import chain

from passes.ir import Op, Program, Trait
from passes.ops.inserted import COLLECTIVES, COMMUNICATION
from passes.rewrites.builder import at
from passes.sections import Section


@dataclass(frozen=True)
class SyncStreams:
    """Orders the compute and communication streams around each transfer.

    What is sent must have been computed, and what arrives must be there before it is read. A run of
    collectives on one ring is waited for once. Sends are waited for after the gradients have
    been reduced, which they would only hold up. An overlapped collective is waited for when its
    values, or its ring, are next needed.

    Before: all_reduce(g)
    After:  c_sync_calc_stream(g)    all_reduce(g)    c_sync_comm_stream(g)
    """

    def __call__(self, program: Program) -> Program:
        sends = [op for op in program.ops if op.section == Section.SEND]
        used = {(program.rank_of(op), op.attrs["ring_id"]) for op in sends}
        drained = [
            at(rank, Section.REDUCE).beside("c_sync_comm_stream", (), ring_id=ring_id)
            for rank, ring_id in sorted(used)
        ]
        ops = [*with_syncs(program.ops, program), *drained]
        return program.with_ops(ops, startup=tuple(with_syncs(program.startup, program)))


def with_syncs(ops: Iterable[Op], program: Program) -> list[Op]:
    synced: list[Op] = []
    in_flight: dict[tuple[int, str | None], list[list[Op]]] = defaultdict(list)
    latest: dict[tuple[int, str | None], Op] = {}

    def wait(run: list[Op]) -> None:
        names = tuple(name for op in run for name in op.outputs)
        synced.append(_sync(run[0], "c_sync_comm_stream", names, ring_id=run[0].attrs["ring_id"]))

    for op in ops:
        place = program.rank_of(op), op.section
        runs = in_flight[place]
        own = next((x for x in runs if x[-1] is latest[place] and _continues(x, op)), None)
        for run in [each for each in runs if each is not own and not _passes(each, op)]:
            wait(run)
            runs.remove(run)
        if op.type in COMMUNICATION and op.inputs:
            sync = _sync(op, "c_sync_calc_stream", op.inputs)
            # State that is only read must not look as if the step changed it.
            listed = (x for x in op.inputs if x not in program.state or x in op.outputs)
            synced.append(replace(sync, outputs=tuple(listed)))
        synced.append(op)
        latest[place] = op
        if op.type == "recv_v2" or (op.type == "send_v2" and op.section != Section.SEND):
            wait([op])
        elif own:
            own.append(op)
        elif op.type in COLLECTIVES:
            runs.append([op])
    for run in chain.from_iterable(in_flight.values()):
        wait(run)
    return synced


def _continues(run: list[Op], op: Op) -> bool:
    if op.type not in COLLECTIVES or op.attrs["ring_id"] != run[0].attrs["ring_id"]:
        return False
    if op.section_key != run[0].section_key or _is_overlapped(op) != _is_overlapped(run[0]):
        return False
    names = set(op.inputs)
    return all(names.isdisjoint(earlier.outputs) for earlier in run)


def _passes(run: list[Op], op: Op) -> bool:
    """Whether the op may go on while the run is in flight."""
    if not _is_overlapped(run[0]) or op.section_key != run[0].section_key:
        return False
    names = {*op.inputs, *op.outputs}
    is_apart = all(names.isdisjoint((*each.inputs, *each.outputs)) for each in run)
    return is_apart and op.attrs.get("ring_id") != run[0].attrs["ring_id"]


def _is_overlapped(op: Op) -> bool:
    return Trait.OVERLAPPED in op.traits


def _sync(call: Op, type: str, names: tuple[str, ...], **attrs: int) -> Op:
    return replace(call.beside(type, names, *names, **attrs), peer_stage=call.peer_stage)
