"""Checks that no op uses a value while it is on the host, or on its way."""

from collections import Counter
from collections.abc import Iterable

from passes.errors import VerificationError
from passes.ir import Op, Program
from passes.ops.inserted import SYNCS
from passes.sections import Section
from passes.verifier.sections import Rank, RankSection

_DEVICE, _HOST, _COMING = "on the device", "on the host", "on its way to the device"
_PLACES = {  # of the values that an op copies, and of the copies
    "offload": (_DEVICE, _HOST),
    "offload_into": (_DEVICE, _HOST),
    "prefetch": (_HOST, _COMING),
    "reload": (_COMING, _DEVICE),
}


def check_offload(sections: Iterable[RankSection], program: Program) -> None:
    """`sections` are a rank's, in the order in which a micro-batch meets them."""
    places = {name: _HOST for name, state in program.state.items() if state.on_host}
    leaving: set[str] = set()  # a copy may still read these
    for section in sections:
        for op in (op for op in section.ops if op.type not in SYNCS):
            for name, wanted in zip(op.inputs, _wanted_by(op)):
                if (found := places.get(name, _DEVICE)) != wanted:
                    raise section.refusal(op, f"needs `{name}` {wanted}, but it is {found}.")
            if leaving and (name := min(leaving.intersection(op.overwrites), default="")):
                raise section.refusal(op, f"overwrites `{name}`, which is being offloaded.")
            source, result = _PLACES.get(op.type, ("", _DEVICE))
            if source == _DEVICE:
                leaving.update(op.inputs[-len(op.outputs) :])
            for name in op.outputs:
                if name in program.state and places.get(name, _DEVICE) != result:
                    raise section.refusal(op, f"writes `{name}`, which is not kept {result}.")
                if source:
                    places[name] = result


def check_offloaded_at_start(rank: Rank, held: Iterable[str], program: Program) -> None:
    """The last that the startup program does with such state is to move it, once."""
    ops = [op for section in rank.once([Section.STARTUP]) for op in section.ops]
    last = {name: op.type for op in ops for name in op.outputs}
    moves = Counter(name for op in ops if op.type == "offload_into" for name in op.outputs)
    for name in held:
        is_moved = last.get(name) == "offload_into" and moves[name] == 1
        if name in last and is_moved != program.state[name].on_host:
            raise VerificationError(
                f"The startup program does not leave `{name}` where it is kept."
            )


def _wanted_by(op: Op) -> list[str]:
    source, result = _PLACES.get(op.type, (_DEVICE, _DEVICE))
    targets = len(op.outputs) if op.type == "offload_into" else 0
    return [result] * targets + [source] * (len(op.inputs) - targets)
