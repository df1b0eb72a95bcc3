from collections import defaultdict
from dataclasses import dataclass, replace

from passes.analysis.dataflow import producers
from passes.errors import TranspileError
from passes.ir import BACKWARD, FORWARD, Op, Program
from passes.mesh import FIRST_PAIR_RING, Ring
from passes.sections import ONCE, TASKS, Section

Messages = dict[tuple[int, int], list[str]]  # the names that go from one end to the other


@dataclass(frozen=True)
class SendRecv:
    """Sends each value straight to the ranks that use it, one message for each pair of stages.

    What is computed once a step is sent once, within its section.

    Before: a = f(x) on 0    b = g(a) on 2
    After:  a = f(x) on 0    send_v2(a) on 0    a = recv_v2() on 2    b = g(a) on 2
    """

    def __call__(self, program: Program) -> Program:
        messages, once = _messages(program)
        placement = program.placement
        pairs = {(placement[source], placement[target]) for source, target in messages}
        pairs.update(pair for each in once.values() for pair in each)
        ordered = sorted(pairs, key=lambda pair: (sorted(pair), pair))
        ring_ids = {pair: FIRST_PAIR_RING + index for index, pair in enumerate(ordered)}
        ops = _with_single_transfers(program, once, ring_ids) if once else list(program.ops)
        for (source, target), names in sorted(messages.items()):
            role = FORWARD if source < target else BACKWARD
            ring_id = ring_ids[placement[source], placement[target]]
            sent, received = ({"ring_id": ring_id, "peer": peer} for peer in (1, 0))
            send = Op("send_v2", tuple(names), (), sent, role, Section.SEND, source)
            recv = Op("recv_v2", (), tuple(names), received, role, Section.RECV, target)
            ops += [replace(send, peer_stage=target), replace(recv, peer_stage=source)]
        rings = [Ring(ring_id, pair, pair=True) for pair, ring_id in ring_ids.items()]
        return program.with_ops(ops, rings=(*program.rings, *rings))


def _with_single_transfers(
    program: Program, once: dict[int, Messages], ring_ids: dict[tuple[int, int], int]
) -> list[Op]:
    """A rank sends when a section goes on elsewhere. So all ranks keep to one order."""
    ops: list[Op] = []
    last: dict[Section | None, Op] = {}
    pending: dict[Section | None, Messages] = defaultdict(lambda: defaultdict(list))

    def flush(section: Section | None) -> None:
        for pair, names in pending.pop(section, {}).items():
            send, recv = (replace(last[section], stage=None, rank=rank) for rank in pair)
            ops.append(send.beside("send_v2", names, ring_id=ring_ids[pair], peer=1))
            ops.append(recv.beside("recv_v2", (), *names, ring_id=ring_ids[pair], peer=0))

    for op in program.ops:
        if op.section in pending and program.rank_of(op) != program.rank_of(last[op.section]):
            flush(op.section)
        ops.append(op)
        last[op.section] = op
        for pair, names in once.get(id(op), {}).items():
            pending[op.section][pair] += names
    for section in list(pending):
        flush(section)
    return ops


def _messages(program: Program) -> tuple[Messages, dict[int, Messages]]:
    """Those between stages, and by the id of an op that runs once, those between ranks."""
    once: dict[int, Messages] = defaultdict(lambda: defaultdict(list))
    placement = program.placement
    local = {(program.rank_of(op), name) for op in program.ops for name in op.outputs}
    made_by = producers(op for op in program.ops if op.stage is not None)
    # A rank gets a value once, for the first of its stages to run with it.
    targets: dict[tuple[str, int], int] = {}
    for op in program.ops:
        rank = program.rank_of(op)
        for name in op.inputs:
            maker = made_by.get(name)
            if maker is None or (rank, name) in local:
                continue
            if maker.section in ONCE:
                once[id(maker)][program.rank_of(maker), rank].append(name)
                local.add((rank, name))
                continue
            if op.section not in TASKS or op.stage is None or maker.stage is None:
                raise TranspileError(
                    f"`{op.type}` runs once a step, but reads `{name}` from another rank. "
                    "Compute both on one stage.",
                    op.source,
                )
            if op.role == FORWARD and op.stage < maker.stage:
                raise TranspileError(
                    f"stage {op.stage} needs `{name}` to weight its loss, but stage {maker.stage} "
                    "computes it. Compute it on the loss's stage or an earlier one.",
                    maker.source,
                )
            known = targets.get((name, rank), op.stage)
            later = [stage for stage in (known, op.stage) if stage > maker.stage]
            targets[name, rank] = min(later) if later else max(known, op.stage)
    messages: Messages = defaultdict(list)
    for (name, _), target in targets.items():
        source = made_by[name].stage
        assert source is not None and placement[source] != placement[target]
        messages[source, target].append(name)
    return messages, once
