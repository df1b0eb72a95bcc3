"""What a call of the model changes in Python once and for all, such as a table that it grows.

Tracing leaves the model as it was. So a step that uses the trace makes these changes itself, and
the next one sees them, as in eager mode.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import paddle

from transpiler.bindings import pir
from transpiler.tracing import nests
from transpiler.tracing.python_state import PythonState
from transpiler.tracing.recording import Recording
from transpiler.tracing.sizes import Number
from transpiler.tracing.slots import ABSENT, Slots, Variable
from transpiler.tracing.subgraphs import Subgraph
from transpiler.tracing.untraceable import Untraceable

Change = tuple[Slots, Any, Any]  # and the key, and its new value


@dataclass
class Effects:
    changes: list[Change] = field(default_factory=list)
    arrays: dict[int, np.ndarray] = field(default_factory=dict)  # for the values, by identity
    follow_sizes: bool = False  # what the model keeps depends on sizes that are free

    def apply(self) -> None:
        for slots, key, new in self.changes:
            if values := nests.values_in(new):
                arrays = (self.arrays[pir.identity(each)] for each in values)
                new = nests.with_values(new, map(paddle.to_tensor, arrays))
            assert slots.write
            items = {**slots.read(), key: new}
            slots.write({name: item for name, item in items.items() if item is not ABSENT})


def changes_of(python: PythonState) -> list[Change]:
    found = (each for each in python.changes() if Variable.of(*each).label not in python.ignored)
    return [(slots, key, slots.read().get(key, ABSENT)) for slots, key in found if slots.write]


def lasting(
    first: Sequence[Change],
    python: PythonState,
    run: Recording,
    last_op: int,
    varies: Callable[[pir.Value], bool],
) -> Effects:
    """Those changes of the first call, which ended with `last_op`, that the second left alone."""
    changes, values = [], list[pir.Value]()
    for slots, key, new in first:
        own = values_within(new)
        if own and (slots.read().get(key) is not new or any(map(varies, own))):
            continue  # each call computes it anew, or it is an activation that none reads
        if len(own) != len(nests.values_in(new)):
            return Effects()
        for number in (each for each in own if isinstance(each, Number)):
            if any(op.id() > last_op for op in number.all_used_ops()):
                error = Untraceable(
                    f"`{slots.name(key)}` keeps one batch's size, which later calls compute with",
                    None,
                    "Take the size from each batch, or keep it in a buffer.",
                )
                error.variable = Variable.of(slots, key)
                raise error
        changes.append((slots, key, new))
        values += own
    declared = run.inputs.keys() | run.state_names.keys()
    computing = (op for op in run.block.ops if declared.isdisjoint(map(pir.identity, op.results())))
    ops, read = pir.needed_for(list(computing), values) if values else ([], {})
    if run.reads_earlier_number or read.keys() & run.inputs.keys():
        return Effects(follow_sizes=True)
    is_read = (not slots.are_attributes or key in python.names.loaded for slots, key, _ in changes)
    # Only the ranks that hold a weight could compute with it.
    if not any(is_read) or any(run.state_names[each] in run.weights.keyed for each in read):
        return Effects()
    return Effects(changes, _computed(ops, read, values, run) if values else {})


def values_within(thing: Any) -> list[pir.Value]:
    if pir.is_value(thing):
        return [thing]
    if isinstance(thing, paddle.nn.Layer | paddle.Tensor | str | int | float | None):
        return []
    items = (item for slots in PythonState({"": [thing]}).slots for item in slots.then.values())
    found = {id(each): each for each in (*items, *nests.values_in(thing)) if pir.is_value(each)}
    return list(found.values())


def _computed(
    ops: Sequence[pir.Operation],
    read: dict[int, pir.Value],
    values: Sequence[pir.Value],
    run: Recording,
) -> dict[int, np.ndarray]:
    given = {run.state_names[known]: value for known, value in read.items()}
    feed = {name: run.weights.tensors[name].numpy() for name in given}
    return dict(zip(map(pir.identity, values), Subgraph(ops, given, values)(feed)))
