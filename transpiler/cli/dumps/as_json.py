"""The dump for programs to read."""

import json
import math
from collections.abc import Mapping
from typing import Any

from passes.analysis.sharding.summary import as_json
from passes.ir import Op
from passes.sections import TASKS
from transpiler.cli.dumps.listing import Listing, shown_attrs


def render(listing: Listing) -> str:
    programs = {
        rank.rank: {
            "startup": [_op(op) for op in rank.sections[0].ops],
            "main": [_op(op) for section in rank.sections[1:] for op in section.ops],
        }
        for rank in listing.distinct_ranks
    }
    ranks = [
        {
            "rank": rank.rank,
            "replica": rank.replica,
            "stages": rank.stages,
            **({} if rank.tensor_rank is None else {"tensor_rank": rank.tensor_rank}),
            **({} if rank.context_rank is None else {"context_rank": rank.context_rank}),
            **programs[rank.rank if rank.same_as is None else rank.same_as],
            "order": [
                {name: value for name, value in task._asdict().items() if value is not None}
                for task in rank.order
            ],
        }
        for rank in listing.ranks
    ]
    rings = [{"id": ring.id, "ranks": group} for ring, group in listing.rings]
    content: dict[str, object] = {"rings": rings, "ranks": ranks}
    if listing.tensors.parts > 1:
        content["tensor"] = as_json(listing.program, listing.tensors)
    return json.dumps(content, allow_nan=False, default=str)


def _op(op: Op) -> dict[str, Any]:
    return {
        "type": op.type,
        "role": op.role,
        "stage": op.stage,
        "task": op.section if op.section in TASKS else None,
        "inputs": op.inputs,
        "outputs": [name for name in op.outputs if name],
        "attrs": _strict(shown_attrs(op)),
        "section": op.section,
        "inserted": op.key is None,
        "source": op.source,
        "sublayer": op.sublayer,
    }


def _strict(value: Any) -> Any:
    """JSON has no infinity, which masks are made of. It becomes a string that `float` reads."""
    if isinstance(value, Mapping):
        return {str(name): _strict(each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(each) for each in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
