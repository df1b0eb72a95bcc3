"""Divides one rank's sections into what the executor runs and what the host does between."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import groupby

from passes.ir import Op
from passes.ops.eager import EAGER
from passes.ops.inserted import SYNCS, is_on_host
from passes.sections import SectionKey


@dataclass(frozen=True, eq=False)
class Unit:
    """One host op, or a run of other ops."""

    ops: tuple[Op, ...]
    on_host: bool
    reads: tuple[str, ...]  # names that it does not define first
    defines: tuple[str, ...]


def units_of(ops: Iterable[Op]) -> list[Unit]:
    units = []
    for host, run in groupby(ops, lambda op: is_on_host(op) or op.type in EAGER):
        together = tuple(run)
        parts = [(op,) for op in together] if host else [together]
        units += [_unit(part, host) for part in parts]
    return units


def sections_of(ops: Iterable[Op]) -> dict[SectionKey, list[Unit]]:
    grouped: dict[SectionKey, list[Op]] = defaultdict(list)
    for op in ops:
        grouped[op.section_key].append(op)
    return {key: units_of(section) for key, section in grouped.items()}


def _unit(ops: tuple[Op, ...], host: bool) -> Unit:
    reads: dict[str, None] = {}
    defines: dict[str, None] = {}
    for op in ops:
        if op.type not in SYNCS:  # they wait for a stream, and touch no tensor
            reads.update((name, None) for name in op.inputs if name not in defines)
            defines.update((name, None) for name in op.outputs if name and name not in reads)
    return Unit(ops, host, tuple(reads), tuple(defines))
