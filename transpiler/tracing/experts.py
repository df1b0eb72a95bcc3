"""Checks what a trace has taken for granted of routing, and fuses the experts that it has found.

`routing.py` has told Python that every expert has tokens. That is right for any batch if each
question was about the number of an expert's rows, and the other answer only skips that expert.
Samples show the first. Two more calls of the model, with some experts idle, show the second.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import paddle

from passes.analysis.experts import Expert, ValueNumbers, mixtures_among, sort_behind
from transpiler.bindings import eager, guards, pir
from transpiler.frontend.mixtures import ForwardGraph, erase_unused, fuse_mixtures, may_have_experts
from transpiler.tracing import nests
from transpiler.tracing.recording import Recording
from transpiler.tracing.regions.plan import RegionPlan
from transpiler.tracing.regions.samples import samples
from transpiler.tracing.routing import Question

# Calls the model with these as `Routing.idle`. It gives the result too, or None after a failure.
Rerun = Callable[[Collection[tuple[str | None, int]]], tuple[Recording, Any] | None]


class NotRouting(Exception):
    """These lines ask something else than whether an expert has tokens."""

    def __init__(self, lines: Iterable[str | None]) -> None:
        self.lines = set(lines)


class Sign(NamedTuple):
    """An expert has tokens if the value has its number or, without one, any element."""

    value: pir.Value
    number: int | None


@dataclass
class Evidence:
    has_experts: bool = False
    sorted_at: set[str | None] = field(default_factory=set)  # the lines that cut by sorted keys
    skipped: set[str] = field(default_factory=set)  # the weights that an idle expert does not use


def evidence_in(run: Recording, result: Any, rerun: Rerun) -> Evidence:
    """Of a call with fixed sizes. Raises NotRouting."""
    questions, counted_at = run.routing.questions, run.routing.counted_at
    graph = _graph_of(run.main, result) if questions or may_have_experts(run.main) else None
    if graph is None or not graph.experts:
        if questions or counted_at:
            raise NotRouting([*(each.source for each in questions), *counted_at])
        return Evidence()
    asked = _experts_asked_for(questions, graph)
    _check_counts(run, graph, questions, asked)
    evidence = Evidence(True, _sorted_lines(run, graph))
    if counted_at and not evidence.sorted_at:
        raise NotRouting(counted_at)
    numbers, first = ValueNumbers(), dict(zip(asked[::-1], questions[::-1]))
    for busy in _busy_in_turn(first, graph):
        idle = {expert: each for expert, each in first.items() if expert not in busy}
        other = rerun({(each.source, each.turn) for each in idle.values()})
        skipping = other and _graph_of(other[0].main, other[1])
        # Any further question about an idle expert must have been skipped too.
        left = len(idle) + sum(expert not in idle for expert in asked)
        is_alike = skipping and _outcome(skipping, numbers) == _outcome(graph, numbers, [*idle])
        if not (other and skipping and is_alike) or len(other[0].routing.questions) != left:
            raise NotRouting(each.source for each in questions)
        learning = _learning(skipping)
        evidence.skipped.update(name for each in idle for name in each.weights - learning)
    return evidence


def fused(
    main: pir.Program, result: Any, evidence: Evidence, plan: RegionPlan
) -> tuple[Any, dict[str, list[Sign]], set[int]]:
    """Changes the program. Returns its result, the signs for skipped weights, and what is gone."""
    graph, signs = _graph_of(main, result), defaultdict(list)
    last_op = max(op.id() for op in graph.block.ops)
    with eager.building(), guards.unmarked(), paddle.static.program_guard(main):
        vectors = fuse_mixtures(graph, _to_fuse(graph, evidence, plan))
    counts: dict[int, int] = defaultdict(int)
    for expert in graph.experts:
        sign = Sign(graph.values[next(iter(expert.sources))], None)
        if (vector := vectors.get(expert)) is not None:
            sign = Sign(vector, counts[pir.identity(vector)])
            counts[pir.identity(vector)] += 1
        for name in expert.weights & evidence.skipped:
            signs[name].append(sign)
    results = [
        graph.values.get(name, x) for name, x in zip(graph.results, nests.values_in([result]))
    ]
    kept = [*results, *(sign.value for each in signs.values() for sign in each)]
    erased = erase_unused((op for op in graph.block.ops if vectors or op.id() > last_op), kept)
    return nests.with_values([result], results)[0], signs, erased


def _to_fuse(graph: ForwardGraph, evidence: Evidence, plan: RegionPlan) -> Iterator[list[Expert]]:
    """A mixture stays as it is if the script names a sublayer of one of its experts."""
    for experts in mixtures_among(graph.experts, graph.search) if plan.fuses_experts else ():
        line = next(iter(experts[0].sources.values())).source
        if experts[0].is_piece and line not in evidence.sorted_at:
            continue
        paths = [{graph.op_of(op).str_attr(pir.SUBLAYER) for op in x.ops} for x in experts]
        within = (
            {any(f"{x}.".startswith(f"{name}.") for x in own) for own in paths}
            for name in plan.named
        )
        if all(len(each) == 1 for each in within):
            yield experts


def _graph_of(main: pir.Program, result: Any) -> ForwardGraph:
    with eager.building(), paddle.static.program_guard(main):
        return ForwardGraph(main, nests.values_in([result]))


def _busy_in_turn(asked: Mapping[Expert, Question], graph: ForwardGraph) -> list[set[Expert]]:
    """For two calls, in one of which each is idle. In a line's first mixture they alternate.

    Later mixtures keep one expert busy, which makes the calls cheap.
    """
    busy = [{x for x, each in asked.items() if each.turn % 2 != parity} for parity in range(2)]
    lines: set[str | None] = set()
    for experts in mixtures_among(graph.experts, graph.search):
        if all(each in asked for each in experts) and asked[experts[0]].source in lines:
            for own, kept in zip(busy, (experts[0], experts[-1])):
                own.difference_update(experts)
                own.add(kept)
        lines.update(asked[each].source for each in experts if each in asked)
    return [each for each in busy if len(each) < len(asked)]


def _samples(run: Recording, values: Sequence[pir.Value]) -> list[np.ndarray]:
    """All follow from the same scores of the router, however many ops lie between."""
    return samples(run, values, {}, math.inf)


def _experts_asked_for(questions: Sequence[Question], graph: ForwardGraph) -> list[Expert]:
    """Each question is about the first expert after it that its line has not yet asked about."""
    left, asked = defaultdict[str | None, Iterator[Expert]](lambda: iter(graph.experts)), []
    for question in questions:
        experts = left[question.source]
        later = (x for x in experts if graph.op_of(x.first_use).id() > question.last_op)
        if (expert := next(later, None)) is None:
            raise NotRouting([question.source])
        asked.append(expert)
    return asked


def _check_counts(
    run: Recording, graph: ForwardGraph, questions: Sequence[Question], asked: Sequence[Expert]
) -> None:
    """The experts of one mixture stand for all that a line asks about."""
    mixtures = {x: each[0] for each in mixtures_among(graph.experts, graph.search) for x in each}
    by_line: dict[str | None, list[tuple[Question, Expert]]] = defaultdict(list)
    for question, expert in zip(questions, asked):
        own = by_line[question.source]
        is_of_first = not own or mixtures.get(expert) in (None, mixtures.get(own[0][1]))
        if is_of_first and not _is_size_of(question.count, graph, expert):
            own.append((question, expert))
    for line, pairs in by_line.items():
        if not pairs:
            continue
        counts = _samples(run, [question.count for question, _ in pairs])
        found = [
            np.count_nonzero(x) if x.dtype == bool else x.flat[question.place or 0]
            for x, (question, _) in zip(counts, pairs)
        ]
        rows = _rows_of(run, graph, [expert for _, expert in pairs])
        if rows is None or found != rows or not any(rows):
            raise NotRouting([line])


def _is_size_of(count: pir.Value, graph: ForwardGraph, expert: Expert) -> bool:
    """Whether it is the number of the expert's rows, or of the elements of a tensor of them."""
    op, dim = count.get_defining_op(), None
    while op.name() in ("pd_op.cast", "pd_op.reshape", "pd_op.slice") and dim is None:
        if op.name() == "pd_op.slice":
            dim = op.operand_source(1).get_defining_op().attrs().get("value", [-1])[0]
        op = op.operand_source(0).get_defining_op()
    if op.name() not in (pir.SHAPES if dim is not None else ["pd_op.numel"]):
        return False
    own = zip(expert.values, expert.row_axes)
    axes = (axis for name, axis in own if graph.values[name].is_same(op.operand_source(0)))
    return (axis := next(axes, None)) is not None and dim in (None, axis)


def _rows_of(run: Recording, graph: ForwardGraph, experts: Sequence[Expert]) -> list[int] | None:
    """How many each has of the samples. None if those are pieces that do not follow each other."""
    sources = [next(iter(expert.sources.items())) for expert in experts]
    if not experts[0].is_piece:
        return [len(each) for each in _samples(run, [graph.values[name] for name, _ in sources])]
    names = list(dict.fromkeys(name for _, op in sources for name in op.inputs[1:]))
    arrays = dict(zip(names, _samples(run, [graph.values[name] for name in names])))
    rows: list[int] = []
    for name, op in sources:
        given = [int(n) for each in op.inputs[1:] for n in arrays[each].flat]
        if op.type == "split":
            place = op.outputs.index(name)
            start, stop = sum(given[:place]), sum(given[: place + 1])
        else:
            start, stop = itertools.chain(
                op.attrs.get("starts", ()), given, op.attrs.get("ends", ())
            )
        if start != sum(rows):
            return None
        rows.append(stop - start)
    return rows


def _sorted_lines(run: Recording, graph: ForwardGraph) -> set[str | None]:
    """Those that cut sorted rows into the runs with the keys 0, 1, 2 and so on."""
    verdicts: dict[str | None, bool] = {}
    for experts in mixtures_among(graph.experts, graph.search):
        cut = next(iter(experts[0].sources.values()))
        if experts[0].is_piece and cut.source not in verdicts:
            verdicts[cut.source] = False
            if sort := sort_behind(cut.inputs[0], graph.search.makers, graph.program):
                (keys,) = _samples(run, [graph.values[sort.outputs[0]]])
                runs = np.bincount(keys.clip(0), minlength=len(experts)).tolist()
                verdicts[cut.source] = keys.min() >= 0 and _rows_of(run, graph, experts) == runs
    return {line for line, holds in verdicts.items() if holds}


def _outcome(graph: ForwardGraph, numbers: ValueNumbers, idle: Sequence[Expert] = ()) -> Any:
    found = numbers.of(graph.search.ops, idle)
    effects = [name for name in sorted(graph.program.state) if name in found]
    return [found.get(name, name) for name in (*graph.results, *effects)]


def _learning(graph: ForwardGraph) -> set[str]:
    """The weights that get a gradient, if only one of zeros."""
    wanted = set(graph.results)
    for op in reversed(graph.search.ops):
        if any(n in wanted and not graph.values[n].stop_gradient for n in op.outputs):
            wanted.update(op.inputs)
    return wanted & graph.program.state.keys()
