"""The dump for people to read."""

import textwrap
from collections import defaultdict
from collections.abc import Iterator, Sequence

import click

from passes.analysis.sharding.summary import summary_lines
from passes.ir import Op, Program
from passes.mesh import (
    ACROSS_EXPERTS_RING,
    ACROSS_GROUPS_RING,
    CONTEXT_RING,
    EXPERT_RING,
    GROUP_RING,
    PIPELINE_RING,
    REPLICAS_RING,
    TENSOR_RING,
    WORLD_RING,
    Ring,
)
from passes.ops.inserted import COMMUNICATION, TRANSFERS
from passes.sections import Section
from passes.text import format_call
from passes.words import plural
from transpiler.cli.dumps.folding import block_of, folded
from transpiler.cli.dumps.listing import Issued, Listing, RankListing, shown_attrs

_WIDTH, _NOTE_COLUMN, _MOST_SHOWN = 100, 72, 8
_SECTIONS: dict[str, str] = {
    Section.STARTUP: "once",
    Section.BEGIN: "once a step",
    Section.COUNT: "for each micro-batch, before the pipeline starts",
    Section.TOTAL: "once a step",
    Section.F: "forward",
    Section.WHOLE: "once a step, on all rows, when the forward tasks are done",
    Section.METRICS: "once a step, for fetches",
    Section.B: "input gradients",
    Section.W: "weight gradients",
    Section.BW: "backward",
    Section.REDUCE: "once a step, when this rank's tasks are done",
    Section.UPDATE: "once a step",
    Section.REPORT: "once a step, for the fetched loss",
}
_RINGS = {
    TENSOR_RING: "the tensor ranks of one pipeline rank",
    WORLD_RING: "all ranks",
    REPLICAS_RING: "the replicas of one pipeline rank",
    PIPELINE_RING: "the ranks of one replica",
    CONTEXT_RING: "the context ranks of one pipeline rank",
    GROUP_RING: "replicas that share one copy of the state",
    ACROSS_GROUPS_RING: "replicas that have the same part of the state",
    EXPERT_RING: "replicas that have all experts between them",
    ACROSS_EXPERTS_RING: "replicas that have the same experts",
}


def render(listing: Listing, fold: bool = False) -> str:
    lines = ["Ops marked + were inserted by a pass. A stage's sections run for each micro-batch."]
    lines += _rings(listing)
    if listing.tensors.parts > 1:
        lines += ["", *summary_lines(listing.program, listing.tensors)]
    if any(each.is_sharded for each in listing.program.shardings.values()):
        lines.append("  Sizes are those of the whole. [8/2] is a size of 8 that 2 ranks share out.")
    for rank in listing.distinct_ranks:
        lines += ["", click.style(rank.title, bold=True)]
        if twins := [each.rank for each in listing.ranks if each.same_as == rank.rank]:
            lines.append(f"  The same ops run on {plural('rank', len(twins))} {_some(twins)}.")
        for section in rank.shown_sections:
            meaning = _SECTIONS.get(section.key.section or "")
            lines += ["", _heading(section.title, meaning)]
            runs = folded(section.ops, listing.program) if fold else [(section.ops, ())]
            for ops, repeats in runs:
                lines += [op_line(op, listing.program, fold=fold) for op in ops]
                lines += [_repeated(len(ops), repeats)] if repeats else []
        lines += _order(rank)
    return "\n".join(lines)


def op_line(op: Op, program: Program, wrap: bool = True, fold: bool = False) -> str:
    inserted = op.key is None
    attrs = {
        name: float(f"{value:.7g}") if isinstance(value, float) else value
        for name, value in shown_attrs(op).items()
        if inserted or not (value is False or value in ("", ()))
    }
    outputs = () if op.outputs == op.inputs else op.outputs
    inputs, outputs = (_few(names) if fold else names for names in (op.inputs, outputs))
    text = format_call(Op(op.type, inputs, outputs, attrs))
    new = [name for name in op.outputs if name in program.types and name not in op.inputs]
    notes = [_type_of(new[0], program) if len(new) == 1 else None, op.origin]
    if op.section is None and op.stage is not None:
        notes.insert(0, f"stage {op.stage if op.stage >= 0 else 'all'}")
    note = "  ".join(filter(None, notes))
    if wrap and len(text) > 1.5 * _WIDTH:  # a bucket of many tensors
        text = "\n        ".join(textwrap.wrap(text, _WIDTH - 8, break_long_words=False))
    shown = click.style(f"  + {text}", fg="green") if inserted else f"    {text}"
    if not note:
        return shown
    return shown + " " * max(2, _NOTE_COLUMN - len(text)) + click.style(f"# {note}", dim=True)


def _type_of(name: str, program: Program) -> str:
    type = program.types[name]
    sizes = list(map(str, type.shape))
    for _, shard in program.sharding_of(name).shards():
        sizes[shard.dim] += f"/{shard.parts}"
    return f"{type.dtype}[{','.join(sizes)}]"


def _few(names: tuple[str, ...]) -> tuple[str, ...]:
    return names if len(names) <= _MOST_SHOWN else (*names[:3], f"{len(names) - 3} more")


def _repeated(length: int, repeats: Sequence[Sequence[Op]]) -> str:
    blocks = [block for ops in repeats if (block := block_of(ops))]
    where = f", in {_some(list(dict.fromkeys(blocks)))}" if blocks else ""
    ops = f"the {length} ops above run" if length > 1 else "the op above runs"
    times = f"{len(repeats)} more times" if len(repeats) > 1 else "once more"
    return click.style(f"    ... {ops} {times}{where}", fg="yellow")


def _heading(title: str, meaning: str | None) -> str:
    return click.style(f"  {title}", fg="cyan") + (f" ({meaning})" if meaning else "")


def _rings(listing: Listing) -> Iterator[str]:
    program, shown = listing.program, {rank.rank for rank in listing.ranks}
    carried: dict[int, set[str]] = defaultdict(set)
    for op in (*program.startup, *program.ops):
        if op.type in COMMUNICATION:
            carried[op.attrs["ring_id"]].add(op.role if op.type in TRANSFERS else op.type)
    groups: dict[int, list[str]] = defaultdict(list)
    meanings = {}
    for ring, group in listing.rings:
        if not shown.isdisjoint(group):
            groups[ring.id].append(f"[{_some(group, ' -> ' if ring.pair else ', ')}]")
            meanings[ring.id] = _meaning(ring, carried[ring.id])
    if groups:
        yield from ("", click.style("rings", bold=True))
    for ring_id, members in groups.items():
        yield f"  {ring_id:>3}  {_some(members, ' '):<22}  {meanings[ring_id]}"


def _meaning(ring: Ring, carried: set[str]) -> str:
    if ring.pair:
        what = {"forward": "activations", "backward": "gradients"}
        return "one-way pair: " + " and ".join(v for role, v in what.items() if role in carried)
    members = _RINGS.get(ring.id, "ranks that hold copies of the same tensors")
    return f"{members}: {', '.join(sorted(carried)) or 'no op uses it'}"


def _some(items: Sequence[object], separator: str = ", ") -> str:
    if len(items) > _MOST_SHOWN:
        return f"{separator.join(map(str, [*items[:3], '...', items[-1]]))} ({len(items)} in all)"
    return separator.join(map(str, items))


def _order(rank: RankListing) -> Iterator[str]:
    def token(task: Issued) -> str:
        if task.kind == Section.WHOLE:
            return task.kind
        stage = f"@{task.stage}" if len(rank.stages) > 1 else ""
        peer = {Section.SEND: f">{task.peer}", Section.RECV: f"<{task.peer}"}.get(task.kind, "")
        return f"{task.kind.lower() if peer else task.kind}{task.micro_batch}{stage}{peer}"

    if rank.order:
        key = "F2 is F of micro-batch 2"
        if len(rank.stages) > 1:
            key += "; @1 is stage 1"
        if any(each.peer is not None for each in rank.order):
            key += "; >3 is to rank 3, and <3 from it"
        yield from ("", _heading("order of issue", key))
        text, indent = "  ".join(map(token, rank.order)), " " * 4
        yield from textwrap.wrap(text, _WIDTH, initial_indent=indent, subsequent_indent=indent)
