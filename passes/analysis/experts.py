"""Finds the experts of mixtures in a forward graph, by what their ops do.

An expert's work begins where the data select some rows: with `nonzero`, or with a piece of a tensor
whose bounds the data decide. It treats each of those rows by itself, uses weights, and ends in one
op that puts the rows back among the others.
"""

import heapq
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from passes.analysis.batch import analyse_batch
from passes.analysis.batch_facts import Kind
from passes.analysis.dataflow import needed_for
from passes.ir import OPAQUE, Op, Program
from passes.ops import structures as s
from passes.ops.eager import REGION
from passes.ops.registry import dims_of, rule_of

_MOST_OPS = 400  # of one expert
_CUTS = s.Divide(0, "sections"), s.Slice((0,))


@dataclass(eq=False)
class Expert:
    sources: dict[str, Op]  # the values that bring its rows, with the ops that make them
    ops: list[Op]
    exit: Op
    weights: frozenset[str]
    first_use: Op  # of a weight
    form: Hashable = None  # equal for experts that differ only in what they read from outside
    row_axes: Sequence[int | None] = ()  # of its `values`

    @property
    def values(self) -> list[str]:
        return [*self.sources, *(name for op in self.ops for name in op.outputs)]

    @property
    def is_piece(self) -> bool:
        """Whether its rows are cut from a tensor that has those of all experts."""
        return len(next(iter(self.sources.values())).inputs) > 1


@dataclass
class ValueNumbers:
    """Equal for values that the same ops compute from the same values, also in other graphs."""

    draws_differ: bool = False  # of two random ops, which only one graph can tell apart
    known: dict[Hashable, int] = field(default_factory=dict)

    def of(self, ops: Iterable[Op], idle: Collection[Expert] = ()) -> dict[str, int]:
        """As if the `idle` experts had no rows. To put back zeros by adding changes nothing."""
        numbers, zeros = dict[str, int](), set[str]()
        absent = {name for expert in idle for name in expert.values}
        for op in ops:
            inputs = [name for name in op.inputs if name not in absent]
            operands = [numbers.get(name) or self._number(name) for name in inputs]
            adds_nothing = len(inputs) < len(op.inputs) or (adds_rows(op) and inputs[-1] in zeros)
            if rule_of(op.type).puts_back and adds_nothing and inputs[:1] == [*op.inputs[:1]]:
                numbers[op.outputs[0]] = operands[0]
                continue
            if _gives_zeros(op, [name in zeros for name in op.inputs]):
                zeros.update(op.outputs)
            head = op.type, repr(op.attrs), op.random and self.draws_differ and op.key, *operands
            numbers.update((name, self._number((head, n))) for n, name in enumerate(op.outputs))
        return numbers

    def _number(self, key: Hashable) -> int:
        return self.known.setdefault(key, len(self.known) + 1)


def adds_rows(op: Op) -> bool:
    """Whether it adds its last operand into its first, however often an index occurs."""
    is_asked = op.attrs.get("reduce") == "add" and op.attrs.get("include_self")
    return rule_of(op.type).adds_back or bool(is_asked or op.attrs.get("accumulate"))


def _gives_zeros(op: Op, are_zeros: Sequence[bool]) -> bool:
    rule = rule_of(op.type)
    if rule.arithmetic == "scale":
        return not op.attrs["bias"] and (are_zeros[0] or op.attrs.get("scale") == 0)
    if rule.fills:
        return op.attrs.get("value") == 0
    if rule.sums_operands or rule.joins or rule.arithmetic in ("+", "-"):
        return all(are_zeros)
    if rule.addend is not None:
        return all(are_zeros[rule.addend :]) and any(are_zeros[: rule.addend])
    if rule.product or rule.arithmetic == "*":
        return any(are_zeros)
    has_one_source = len(op.inputs) == 1 or len(op.outputs) == 1
    return (rule.keeps_zeros or (rule.moves and has_one_source)) and are_zeros[0]


class ExpertSearch:
    def __init__(self, graph: Program, results: Collection[str]) -> None:
        """Only the ops count that lead to the results, or have an effect."""
        roots = {*results, *(name for op in graph.ops if _has_effect(op) for name in op.outputs)}
        self.graph, self.roots = graph, roots
        needed = set(map(id, needed_for(graph.ops, roots)))
        self.ops = [op for op in graph.ops if id(op) in needed or _has_effect(op)]
        self.makers = {name: op for op in self.ops for name in op.outputs}
        self.readers: dict[str, list[int]] = defaultdict(list)
        # Those behind each value that follows from them alone.
        self.weights = {name: frozenset([name]) for name in graph.state}
        for index, op in enumerate(self.ops):
            for name in op.inputs:
                self.readers[name].append(index)
            if self.weights.keys() >= {*op.inputs} and not op.overwrites:
                behind = frozenset().union(*map(self.weights.__getitem__, op.inputs))
                self.weights.update(dict.fromkeys(op.outputs, behind))
        self._row_axes: dict[Hashable, Sequence[int | None] | None] = {}  # by form

    def experts(self) -> list[Expert]:
        """In the order of their work."""
        found = filter(None, map(self._expert_from, self._sources()))
        return sorted(found, key=lambda expert: expert.first_use.key or 0)

    def _sources(self) -> Iterable[dict[str, Op]]:
        """Pieces with the same bounds go together, as those of the tokens and of their gates do."""
        numbers, found = ValueNumbers().of(self.ops), defaultdict[Hashable, dict[str, Op]](dict)
        for op in self.ops:
            structure = None if rule_of(op.type).sized_by is None else _structure(op, self.graph)
            if structure == s.Select(0, coordinates=True):
                found[op.key][op.outputs[0]] = op
            elif structure in _CUTS and _has_free_bounds(op, self.graph):
                bounds = tuple(numbers.get(name) for name in op.inputs[1:])
                for place, name in enumerate(op.outputs):
                    found[op.attrs.get("starts"), bounds, place][name] = op
        return found.values()

    def _expert_from(self, sources: dict[str, Op]) -> Expert | None:
        own, ops, exits = set(sources), list[Op](), list[Op]()
        waiting = sorted({index for name in own for index in self.readers[name]})
        seen = set(waiting)
        while waiting and len(ops) < _MOST_OPS:
            op = self.ops[heapq.heappop(waiting)]
            if self._is_exit(op, own):
                exits.append(op)
                continue
            ops.append(op)
            own.update(op.outputs)
            for index in {n for name in op.outputs for n in self.readers[name]} - seen:
                seen.add(index)
                heapq.heappush(waiting, index)
        uses = [op for op in ops if any(self.weights.get(name) for name in op.inputs)]
        if waiting or len(exits) != 1 or not uses or not own.isdisjoint(self.roots):
            return None
        if any(op.type == REGION or _has_effect(op) for op in ops):
            return None
        weights = frozenset(w for op in uses for n in op.inputs for w in self.weights.get(n, ()))
        expert = Expert(sources, ops, exits[0], weights, uses[0])
        expert.form = self._form_of(expert)
        if expert.form not in self._row_axes:
            self._row_axes[expert.form] = self._follow_rows(expert)
        axes = self._row_axes[expert.form]
        return None if axes is None else replace(expert, row_axes=axes)

    def _is_exit(self, op: Op, own: Collection[str]) -> bool:
        if rule_of(op.type).puts_back:
            return op.inputs[0] not in own
        others = [self.graph.types[name].shape for name in op.inputs if name not in own]
        return (
            _joins_rows(op, self.graph)
            and bool(others)
            and all(shape[:1] == (-1,) for shape in others)
        )

    def _form_of(self, expert: Expert) -> Hashable:
        types, places = self.graph.types, {name: n for n, name in enumerate(expert.values)}

        def described(op: Op) -> Hashable:
            operands = tuple(places.get(name, types[name]) for name in op.inputs)
            return op.type, repr(op.attrs), operands

        exit = expert.exit
        if not rule_of(exit.type).puts_back:
            exit = replace(exit, inputs=tuple(name for name in exit.inputs if name in places))
        return *(types[name] for name in expert.sources), *map(described, (*expert.ops, exit))

    def _follow_rows(self, expert: Expert) -> Sequence[int | None] | None:
        """Takes its rows for a batch. None unless all its ops keep them apart."""
        graph, values = self.graph, expert.values
        read = dict.fromkeys(name for op in expert.ops for name in op.inputs)
        feeds = (*expert.sources, *(name for name in read if name not in values))
        alone = Program(tuple(expert.ops), graph.types, feeds, inner=graph.inner)
        analysis = analyse_batch(alone, expert.sources)
        facts = [analysis.facts[name] for name in values]
        if analysis.reasons or analysis.statistics or analysis.whole_sizes:
            return None
        if any(fact.kind not in (Kind.ROWS, Kind.SIZE, Kind.INVARIANT) for fact in facts):
            return None
        leaving = [analysis.facts[name] for name in expert.exit.inputs if name in values]
        if any(fact.kind is not Kind.ROWS or fact.pointer for fact in leaving):
            return None
        return [fact.axis if fact.kind is Kind.ROWS else None for fact in facts]


def mixtures_among(experts: Sequence[Expert], search: ExpertSearch) -> Iterator[list[Expert]]:
    """The experts that are alike, and whose rows are all joined, or added to one tensor in turn."""
    runs: list[list[Expert]] = []
    by_exit: dict[str, list[Expert]] = {}
    for expert in experts:
        exit = expert.exit
        follows = exit.inputs[0] if rule_of(exit.type).puts_back else exit.outputs[0]
        is_private = len(search.readers[follows]) == 1 and follows not in search.roots
        run = by_exit.get(follows, []) if is_private or follows in exit.outputs else []
        if not run or run[0].form != expert.form:
            runs.append(run := [])
        run.append(expert)
        by_exit[exit.outputs[0]] = run
    for run in runs:
        exit, types = run[0].exit, search.graph.types
        in_order = len(run) == len(exit.inputs) and all(
            name in expert.values for name, expert in zip(exit.inputs, run)
        )
        has_stacks = any(types[name].dtype == OPAQUE for name in run[0].values)
        if (
            len(run) > 1
            and not has_stacks
            and (adds_rows(exit) or (_joins_rows(exit, search.graph) and in_order))
        ):
            yield run


def sort_behind(name: str, makers: Mapping[str, Op], graph: Program) -> Op | None:
    """The nearest op that leads to a value and sorts a vector of whole numbers."""
    waiting = [name]
    for each in waiting:
        if (op := makers.get(each)) is None or len(waiting) > _MOST_OPS:
            continue
        if _structure(op, graph) == s.Sort():
            return op
        waiting += [read for read in op.inputs if read not in waiting]
    return None


def _has_effect(op: Op) -> bool:
    return bool(op.overwrites) or rule_of(op.type).effect or op.type == REGION


def _structure(op: Op, graph: Program) -> s.Structure | None:
    dims = dims_of(op, graph.types)
    return dims.structure if dims else None


def _has_free_bounds(op: Op, graph: Program) -> bool:
    return len(op.inputs) > 1 and graph.types[op.outputs[0]].shape[:1] == (-1,)


def _joins_rows(op: Op, graph: Program) -> bool:
    return rule_of(op.type).joins and _structure(op, graph) == s.Concat(0)
