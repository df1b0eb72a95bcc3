"""Lets Python that asks which experts have tokens go on as if all had some.

A graph can do an expert's work on no rows, so one trace serves any routing. `experts.py` checks
afterwards that each such question was about an expert, and that its answer only skips work.
"""

import operator
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import paddle

from transpiler.bindings import pir
from transpiler.bindings.arrays import array_dtype
from transpiler.tracing import folding
from transpiler.tracing.callers import users_line
from transpiler.tracing.recording import CONVERSIONS, Recording
from transpiler.tracing.sizes import Number

_ORDERS = {"less_than": "lt", "less_equal": "le", "greater_than": "gt", "greater_equal": "ge"}
_COMPARISONS = _ORDERS | {"equal": "eq", "not_equal": "ne"}
_COPIES = "cast reshape squeeze unsqueeze flatten assign share_data_ memcpy".split()
_ON_COUNTS = (*_COPIES, *"slice sum transpose scale multiply gather".split())
_COUNTING = ("shape", "shape64", "numel", "one_hot", "bincount")
_MOST_STEPS = 16  # from a question back to what it counts
_HUGE = 2**40


class Question(NamedTuple):
    """Python has been told whether an expert has tokens, or has been given their number."""

    count: pir.Value  # a number, or a mask whose true elements count
    place: int | None  # in a vector that has one for each expert
    last_op: int
    source: str | None
    turn: int  # among the questions of its line


@dataclass
class Routing:
    """The questions of one call of the model."""

    doubted: Collection[str | None] = ()  # the lines that get no answer
    # The questions, by line and turn, that are told no, in order to see the other branch.
    idle: Collection[tuple[str | None, int]] = ()
    questions: list[Question] = field(default_factory=list)
    counted_at: set[str | None] = field(default_factory=set)  # the lines that were given counts
    _turns: Counter[str | None] = field(default_factory=Counter)
    _lists: dict[int, list[int] | None] = field(default_factory=dict)  # of experts, by identity

    def answer(self, run: Recording, value: pir.Value, how: str) -> Any:
        """What one of the `CONVERSIONS` gives, or None if it asks something else."""
        if self.questions and not np.isnan(known := folding.folded(value)).any():
            type = pir.type_of(value)  # such as the number of an expert
            return CONVERSIONS[how](known.astype(array_dtype(type.dtype)).reshape(type.shape))
        if not self._may_ask(run, value):
            return None
        if how == "__bool__" and pir.type_of(value).is_scalar and (found := _test_of_count(value)):
            count, with_tokens = found
            return with_tokens != self._ask(run, count, None)
        if how not in ("tolist", "numpy", "__array__"):
            return None
        if (hit := self.experts_in(run, value)) is not None:
            array = np.reshape(hit, (-1, *pir.type_of(value).shape[1:]))
        elif _is_count(value) and value.ndim == 1 and not pir.type_of(value).is_float:
            array = np.empty(max(pir.type_of(value).shape[0], 0), object)
            for place in range(len(array)):
                array[place] = Number(value[place], run)
            self.counted_at.add(users_line())
        else:
            return None
        return (array.tolist() if how == "tolist" else array) if len(array) else None

    def experts_in(self, run: Recording, value: pir.Value) -> list[int] | None:
        """If the value lists the experts that have tokens: those that are said to."""
        known = pir.identity(value)
        if known not in self._lists:
            counts = _counts_behind(value) if self._may_ask(run, value) else None
            places = range(pir.type_of(counts).shape[0]) if counts is not None else ()
            hit = [place for place in places if not self._ask(run, counts, place)]
            self._lists[known] = hit if places else None
        return self._lists[known]

    def _ask(self, run: Recording, count: pir.Value, place: int | None) -> bool:
        """Returns whether the expert is idle."""
        turn = self._turns[line := users_line()]
        self._turns[line] += 1
        self.questions.append(Question(count, place, run.last_op, line, turn))
        return (line, turn) in self.idle

    def _may_ask(self, run: Recording, value: pir.Value) -> bool:
        """What the batch alone decides is known, and a Layer without weights has no experts."""
        if run.answer or pir.current_block() != run.block or users_line() in self.doubted:
            return False
        prefix = f"{run.path}." if run.path else ""
        return _follows_weights(run, value) and any(k.startswith(prefix) for k in run.weights.keyed)


def plain_index(run: Recording, index: Any) -> Any:
    """With Python's numbers for the tensors that hold the number of an expert."""
    if not (run.routing and run.routing.questions):
        return index
    parts = list(index) if isinstance(index, tuple) else [index]
    places = [n for n, x in enumerate(parts) if pir.is_value(x) and "int" in pir.type_of(x).dtype]
    folded = {place: folding.folded(parts[place]) for place in places}
    known = {place: int(x[0]) for place, x in folded.items() if x.size == 1 and x[0] >= 0}
    for place, number in known.items():
        # One of the shape [1] is broadcast against those beside it, and alone it keeps its dim.
        is_beside_others = len(known) < len(places) > places[-1] - places[0]
        if parts[place].ndim == 0 or is_beside_others:
            parts[place] = number
        elif len(places) == 1:
            parts[place] = slice(number, number + 1)
    return tuple(parts) if isinstance(index, tuple) else parts[0]


def _name(value: pir.Value) -> str:
    op = value.get_defining_op()
    return op.name().removeprefix("pd_op.") if op else ""


def _first(value: pir.Value) -> pir.Value:
    return value.get_defining_op().operand_source(0)


def _test_of_count(value: pir.Value) -> tuple[pir.Value, bool] | None:
    """The count, and the value's truth for any count but 0, if that is the same for all."""
    name = _name(value)
    if name in _COPIES and pir.type_of(_first(value)).dtype == "bool":
        return _test_of_count(_first(value))
    if name == "logical_not":
        found = _test_of_count(_first(value))
        return found and (found[0], not found[1])
    if name == "any":
        return _first(value), True
    if name not in _COMPARISONS:
        return (value, True) if _is_count(value) and pir.type_of(value).dtype != "bool" else None
    operands = value.get_defining_op().operands_source()
    for count, other, step in ((*operands, 1), (*operands[::-1], -1)):
        if _is_count(count) and (limit := _constant(other)) < 1 + (name in _ORDERS):
            test = getattr(operator, _COMPARISONS[name])
            none, one, many = (bool(test(*(n, limit)[::step])) for n in (0, 1, _HUGE))
            return (count, one) if none != one == many else None
    return None


def _constant(value: pir.Value) -> float:
    """NaN unless all its elements are one known number."""
    op, name = value.get_defining_op(), _name(value)
    if name == "full":
        return float(op.attrs()["value"])
    if name in ("full_like", "full_with_tensor"):
        return _constant(op.operand_source(int(name == "full_like")))
    if name == "assign_value_" and len(values := op.attrs()["values"]) == 1:
        return float(values[0])
    found = _constant(_first(value)) if name in _COPIES else np.nan
    return found if pir.type_of(value).is_float or not found % 1 else np.nan


def _is_count(value: pir.Value) -> bool:
    """A first look. Its numbers are compared with those of the expert's rows later."""
    for _ in range(_MOST_STEPS):
        if _name(value) in _COUNTING or pir.type_of(value).dtype == "bool":
            return True
        if _name(value) not in _ON_COUNTS:
            return False
        value = _first(value)
    return False


def _counts_behind(value: pir.Value) -> pir.Value | None:
    """For the places at which a vector of counts is not zero: that vector."""
    if any(size != 1 for size in pir.type_of(value).shape[1:]):
        return None
    while _name(value) != "nonzero":
        op, name = value.get_defining_op(), _name(value)
        takes_columns = name == "slice" and 0 not in op.attrs()["axes"]
        if not (takes_columns or name in (*_COPIES, "builtin.split", "split_with_num", "unbind")):
            return None
        value = _first(value)
    vector = _first(value)
    if vector.ndim != 1 or not pir.type_of(vector).is_static:
        return None
    count, with_tokens = _test_of_count(vector) or (None, False)
    return count if with_tokens and pir.type_of(count).shape == pir.type_of(vector).shape else None


def _follows_weights(run: Recording, value: pir.Value) -> bool:
    seen, waiting = set(), [value]
    while waiting:
        name = run.state_names.get(pir.identity(value := waiting.pop()))
        if name in run.weights.keyed:
            return True
        if (op := value.get_defining_op()) and op.id() not in seen:
            seen.add(op.id())
            waiting += pir.read_by(op)
    return False


def item_of(run: Recording, value: pir.Value, index: int) -> pir.Value | None:
    """For a loop over the experts that have tokens. None for a loop over anything else."""
    if (hit := run.routing.experts_in(run, value)) is None:
        return None
    return paddle.full(pir.type_of(value).shape[1:], hit[index], value.dtype)
