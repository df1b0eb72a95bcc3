"""The dump as a Graphviz picture of one step, with a box for each rank and section."""

from collections.abc import Iterator

from passes.ir import Op
from passes.ops.inserted import COMMUNICATION, SYNCS
from passes.sections import Section
from passes.words import at_most
from transpiler.cli.dumps.listing import Listing, RankListing

_COLOURS = {"forward": "#dbeafe", "backward": "#fee2e2", "optimize": "#ede9fe"}
_INSERTED = 'shape=box, style="filled,bold", fillcolor="#dcfce7"'
_MOST_NAMES = 3
_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;", "\n": "\\n"})


def render(listing: Listing) -> str:
    lines = [
        "digraph step {",
        'graph [fontname="Helvetica", newrank=true, nodesep=0.2, ranksep=0.25, labeljust=l];',
        'node [fontname="Helvetica", fontsize=11, shape=box, style="filled,rounded", height=0.3];',
        'edge [fontname="Helvetica", fontsize=10, color="#6b7280", arrowsize=0.6];',
    ]
    for rank in listing.distinct_ranks:
        lines += _rank(rank)
    return "\n".join([*lines, *_transfers(listing), "}"])


def _rank(rank: RankListing) -> Iterator[str]:
    yield f"subgraph cluster_{rank.rank} {{ label={_quoted(rank.title)};"
    for index, section in enumerate(rank.sections[1:]):
        yield f"  subgraph cluster_{rank.rank}_{index} {{"
        yield f'    label={_quoted(section.title)}; fontsize=11; color="#9ca3af";'
        for number, op in enumerate(section.ops):
            style = _INSERTED if op.key is None else f'fillcolor="{_COLOURS[op.role]}"'
            yield f"    {_node(rank, index, number)} [label={_quoted(_label(op))}, {style}];"
        yield "  }"
    writers: dict[str, str] = {}
    previous = None
    for node, op in _nodes(rank):
        sources = dict.fromkeys(writers[name] for name in op.inputs if name in writers)
        yield from (f"  {source} -> {node};" for source in sources)
        if previous and previous not in sources:  # so that time runs down the page
            yield f"  {previous} -> {node} [style=invis, weight=4];"
        writers.update((name, node) for name in op.outputs if name)
        previous = node
    yield "}"


def _transfers(listing: Listing) -> Iterator[str]:
    sends, receives = {}, {}
    for rank in listing.distinct_ranks:
        for node, op in _nodes(rank):
            if op.section == Section.SEND and op.type == "send_v2":
                sends[rank.replica, op.stage, op.peer_stage] = node
            elif op.section == Section.RECV and op.type == "recv_v2":
                receives[rank.replica, op.peer_stage, op.stage] = node
    for message, node in sends.items():
        if message in receives:
            yield f'{node} -> {receives[message]} [color="#15803d", penwidth=2.5];'


def _nodes(rank: RankListing) -> Iterator[tuple[str, Op]]:
    for index, section in enumerate(rank.sections[1:]):
        for number, op in enumerate(section.ops):
            yield _node(rank, index, number), op


def _node(rank: RankListing, section: int, number: int) -> str:
    return f"op_{rank.rank}_{section}_{number}"


def _label(op: Op) -> str:
    title = op.type + (f", ring {op.attrs['ring_id']}" if "ring_id" in op.attrs else "")
    if op.section is None and op.stage is not None:
        title += f", stage {op.stage if op.stage >= 0 else 'all'}"
    if op.type in SYNCS:
        return title
    names = [name for name in op.outputs if name]
    if not names and op.type in COMMUNICATION:
        names = list(op.inputs)
    return "\n".join([title, *at_most(_MOST_NAMES, names), *filter(None, [op.sublayer])])


def _quoted(text: str) -> str:
    return f'"{text.translate(_ESCAPES)}"'
