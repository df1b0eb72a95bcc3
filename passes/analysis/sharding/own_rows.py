"""Which of the ops that run on the whole batch each replica can run on its own rows."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from passes.analysis import sizes
from passes.analysis.phases import Form, Phases
from passes.analysis.sharding.gradients import Gradients
from passes.analysis.sharding.propagation import Strategy, changes
from passes.analysis.sizes import Extent, has_rows, over, product
from passes.ir import FORWARD, OPAQUE, Op, Trait
from passes.mesh import WITHIN_REPLICA
from passes.ops import structures as s
from passes.ops.dims import Dims, Types
from passes.ops.inserted import axis_of
from passes.ops.nn import needs_moments
from passes.ops.registry import dims_of, rule_of
from passes.sharding import AVERAGE, PARTIAL, REPLICATED, Placement, Rows, Scaled

_BY_LABEL = (type(None), s.Sized, s.Tile, s.Interleave, s.Concat, s.Divide, s.Slice)


@dataclass(frozen=True)
class RowPlan:
    # The values of which a replica joins only its own micro-batches, with the dim of their rows.
    joined: Mapping[str, Rows] = field(default_factory=dict)
    strategies: Mapping[int | None, Strategy] = field(default_factory=dict)  # by key


def plan_rows(phases: Phases) -> RowPlan:
    """An op keeps the split of an operand if its rule allows. Heavy ones split whole operands."""
    if not (phases.tail.moved and phases.tail.across_replicas):
        return RowPlan()
    rules = RowRules(phases)
    if any(map(rules.reads_array, rules.ops)):  # an array could not last across a collective
        return RowPlan()
    wanted = (name for name, form in phases.tail.wanted.items() if form is Form.JOINED)
    joined = {name: rows for name in wanted if (rows := rules.rows_of(name))}
    split, strategies = dict(joined), dict[int | None, Strategy]()
    for op in rules.ops:
        rule = rule_of(op.type)
        candidates = [(n, split[name]) for n, name in enumerate(op.inputs) if name in split]
        if rule.flops or rule.normalises:
            candidates += [(n, rows) for n, x in enumerate(op.inputs) if (rows := rules.rows_of(x))]
        found = (rules.around(op, position, rows) for position, rows in candidates)
        if strategy := next(filter(None, found), None):
            strategies |= rules.with_gradients(op, strategy)
            results = zip(op.outputs, strategy.outputs)
            split.update((name, each) for name, each in results if isinstance(each, Rows))
    return RowPlan(joined, strategies) if strategies else RowPlan()


class RowRules:
    """A position counts an op's inputs, and then its outputs."""

    def __init__(self, phases: Phases) -> None:
        self.analysis, self.types = phases.analysis, phases.program.types
        moved = (phases.ops[index] for index in sorted(phases.tail.moved))
        self.ops = [op for op in moved if op.role == FORWARD]
        self.gradients = Gradients(phases.program)
        self._read = {name for op in phases.ops if op.role == FORWARD for name in op.inputs}
        # After an op that mixes rows, the batch analysis has guessed at a micro-batch's shapes.
        self.shapes = phases.analysis.shapes.copy()
        for op in self.ops:
            self.shapes.infer(op, dims_of(op, self.types))

    def reads_array(self, op: Op) -> bool:
        return any(self.types[name].dtype == OPAQUE for name in op.inputs)

    def rows_of(self, name: str) -> Rows | None:
        """How replicas could share out a value, if it has equal parts for all rows, in order."""
        analysis = self.analysis
        if name in analysis.facts and analysis.has_batch_rows(name) and analysis.blocks(name) == 1:
            dim = analysis.facts[name].axis or 0
            if self._is_by_rows(self.shapes.of[name][dim]):
                return Rows(dim)
        return None

    def with_gradients(self, op: Op, strategy: Strategy) -> dict[int | None, Strategy]:
        """By key. It is empty if a gradient op cannot go along."""
        found = {key: self.gradients.strategy(key, strategy) for key in self.gradients.of(op.key)}
        known = {key: each for key, each in found.items() if each}
        return {op.key: strategy, **known} if len(known) == len(found) else {}

    def around(self, op: Op, position: int, rows: Rows) -> Strategy | None:
        """For a forward op. None if it cannot work on some rows of that operand."""
        dims, rule = dims_of(op, self.types), rule_of(op.type)
        if dims is None or rule.effect or Trait.MAY_BE_EMPTY in op.traits:
            return None
        if not self._is_by_rows(self.shapes.of[op.inputs[position]][rows.dim]):
            return None
        if isinstance(dims.structure, s.SizeOf):
            rank = len(self.types[op.inputs[0]].shape)
            powers = (1,) if dims.structure.total else _one_at(rows.dim, rank)
            return Strategy((rows,), (Scaled(powers),))
        if needs_moments(op, self.types):
            found = _first_only(op, rows) if (position, rows.dim) == (0, 0) else None
        elif op.overwrites and not dims.unchanged:
            return None
        elif isinstance(dims.structure, s.Reshape):
            found = None if position else self._reshaped(op, dims.structure, rows)
        else:
            found = self._by_label(op, dims, position, rows)
        if not found or not self.with_gradients(op, found):
            return None
        # A fetch gives a replica its own rows by the batch analysis, so that must agree.
        results = zip(op.outputs, found.outputs)
        agrees = all(self.rows_of(name) == own for name, own in results if isinstance(own, Rows))
        return found if agrees else None

    def _is_by_rows(self, size: Extent) -> bool:
        return has_rows(size) and sizes.may_be_whole(over(size, self.shapes.batch))

    def _by_label(self, op: Op, dims: Dims, position: int, rows: Rows) -> Strategy | None:
        found = by_label(op, dims, position, rows, self.types)
        if not found or not isinstance(dims.structure, _BY_LABEL):
            return None
        size = self.shapes.of[op.inputs[position]][rows.dim]
        for name, placement in zip(op.inputs + op.outputs, found.placements):
            if isinstance(placement, Rows) and not sizes.alike(
                self.shapes.of[name][placement.dim], size
            ):
                return None  # it may turn out to be broadcast
        # Any other result differs between the replicas, and only the op's own gradient can use it.
        others = (name for name, each in zip(op.outputs, found.outputs) if each is REPLICATED)
        if any(name in self._read and name not in op.inputs for name in others):
            return None
        if isinstance(dims.structure, s.Sized):
            return self._with_sizes(op, dims.structure.slot, found)
        return found

    def _reshaped(self, op: Op, kind: s.Reshape, rows: Rows) -> Strategy | None:
        """Elements keep their order, so as many must come before the rows on both sides."""
        ahead = product(self.shapes.of[op.inputs[0]][: rows.dim])
        after, result = self.shapes.of[op.outputs[0]], self.rows_of(op.outputs[0])
        if result is None or product(after[: result.dim]) != ahead:
            return None
        found = Strategy(
            (rows, *[REPLICATED] * (len(op.inputs) - 1)), _first_only(op, result).outputs
        )
        if kind.slot is None:
            return found
        asked = self.shapes.asked(op, kind.slot) or ()
        copied = {dim for dim, size in enumerate(asked) if size == 0}  # a 0 copies the operand's
        if rows.dim != result.dim and copied & {rows.dim, result.dim}:
            return None
        return self._with_sizes(op, kind.slot, found)

    def _with_sizes(self, op: Op, slot: str, found: Strategy) -> Strategy | None:
        """The op takes the size of its result's rows from that slot, unless it infers it."""
        result, asked = found.outputs[0], self.shapes.asked(op, slot)
        if not isinstance(result, Rows) or len(asked or ()) != len(self.types[op.outputs[0]].shape):
            return None
        assert asked is not None
        if asked[result.dim] in (-1, 0):
            return found
        if not has_rows(asked[result.dim]):
            return None
        inputs, powers = list(found.inputs), _one_at(result.dim, len(asked))
        for position, name in enumerate(op.inputs):
            if op.slots[position] == slot:
                count = self.types[name].size
                own, powers = powers[:count], powers[count:]
                inputs[position] = Scaled(own) if any(own) else REPLICATED
        return Strategy(tuple(inputs), found.outputs)


def by_label(op: Op, dims: Dims, position: int, rows: Rows, types: Types) -> Strategy | None:
    """All that has the label of the rows is split, and a result without it is a sum or a mean."""
    label = (dims.inputs + dims.outputs)[position][rows.dim]
    if label is None or label in dims.needed or changes(dims, label):
        return None
    if any(index.label == label for index in dims.indexes):
        return None
    found: list[Placement] = []
    for number, (name, labels) in enumerate(
        zip(op.inputs + op.outputs, dims.inputs + dims.outputs)
    ):
        if labels.count(label) > 1:
            return None
        dim = labels.index(label) if name and label in labels else None
        is_broadcast = dim is not None and number < len(op.inputs) and types[name].shape[dim] == 1
        found.append(
            REPLICATED if dim is None or (is_broadcast and number != position) else Rows(dim)
        )
    inputs, outputs = found[: len(op.inputs)], found[len(op.inputs) :]
    if (
        op.outputs
        and label not in dims.outputs[0]
        and not any(label in own for own in dims.outputs)
    ):
        result = types[op.outputs[0]]
        if label not in dims.summed or dims.counter or len(op.outputs) > 1:
            return None
        if result.dtype == "bool" or (dims.mean and not result.is_float):
            return None
        outputs[0] = AVERAGE if dims.mean else PARTIAL
    return Strategy(tuple(inputs), tuple(outputs))


def following(op: Op, position: int, rows: Rows, types: Types) -> Strategy | None:
    """For an op that a pass or autodiff has put between the others. It broadcasts nothing."""
    if op.type == "own_rows":
        is_joined = len(op.inputs) == 2 and op.attrs == {"axis": rows.dim, "blocks": 1}
        return Strategy((rows, rows), (REPLICATED,)) if is_joined else None
    if op.type in ("keep_own_rows", "join_batch") or axis_of(op) in WITHIN_REPLICA:
        return Strategy.all(op, rows)
    dims = dims_of(op, types)
    is_plain = (
        dims and not dims.structure and not op.random and (op.key is None or op.forward is None)
    )
    found = by_label(op, dims, position, rows, types) if dims and is_plain else None
    return found if found and AVERAGE not in found.outputs else None


def _first_only(op: Op, rows: Rows) -> Strategy:
    inputs, outputs = Strategy.all(op)
    return Strategy((rows, *inputs[1:]), (rows, *outputs[1:]))


def _one_at(index: int, count: int) -> tuple[int, ...]:
    return tuple(int(each == index) for each in range(count))
