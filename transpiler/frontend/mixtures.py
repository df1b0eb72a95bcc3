"""Rewrites the experts of a mixture as one, which works on the rows of all of them.

The ops of the first expert are built again for all rows, with those of each expert side by side.
Where the experts read weights of their own, an op of `passes.ops.experts` takes the op's place.

Before: for each e: at = nonzero(mask[e])    y = matmul(h[at], w_e)    out = index_add(out, at, y)
After:  experts, at = nonzero(mask)    y = expert_matmul(h[at], experts, w_0, w_1, ...)
        out = index_add(out, at, y)
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import paddle

from passes.analysis.experts import (
    Expert,
    ExpertSearch,
    ValueNumbers,
    sort_behind,
)
from passes.ir import FORWARD, Op, Program, Type, row_types
from passes.ops.dims import Dims
from passes.ops.experts import MATMUL, ONE_IN, VECTORS
from passes.ops.registry import dims_of, rule_of
from transpiler.bindings import pir
from transpiler.frontend import expert_ops
from transpiler.frontend.importer import Importer

_CHOOSING = ("topk", "argmax", "argmin")
_MOST_STEPS = 16  # from a mask back to the choice of experts


class Unlike(Exception):
    """The experts differ in a way that one op cannot stand for."""


class Weights(NamedTuple):
    names: tuple[str, ...]
    stacked: bool
    transposed: bool = False


class ForwardGraph:
    """A forward program as IR, with the experts in it and the ties back to its values."""

    def __init__(self, main: pir.Program, results: Iterable[pir.Value]) -> None:
        importer, self.block = Importer(), main.global_block()
        for op in self.block.ops:
            importer.read(op, FORWARD)
        self.results = [importer.name_of(each) for each in results]
        self.originals, self.types = importer.originals, importer.types | row_types(None)
        self.program = Program(
            tuple(importer.ops),
            self.types,
            tuple(importer.feeds),
            importer.state,
            inner=tuple(importer.inner),
        )
        self.search = ExpertSearch(self.program, self.results)
        self.experts = self.search.experts()
        self.values: dict[str, pir.Value] = {}
        for op in importer.ops:
            if op.key is not None:
                original = self.originals[op.key]
                pairs = zip((*op.inputs, *op.outputs), (*original.inputs, *original.outputs))
                self.values.update((name, value) for name, value in pairs if value is not None)

    def op_of(self, op: Op) -> pir.Operation:
        assert op.key is not None
        return self.originals[op.key].op


def may_have_experts(main: pir.Program) -> bool:
    """A quick look, which spares most models the search."""
    return any(op.name() in ("pd_op.nonzero", "pd_op.argsort") for op in main.global_block().ops)


def fuse_mixtures(
    graph: ForwardGraph, mixtures: Iterable[Sequence[Expert]]
) -> dict[Expert, pir.Value]:
    """Returns, for the experts that it has fused, the vector with each row's expert.

    Experts that take pieces must be known to take the runs of equal keys, in order.
    """
    fused, numbers = {}, ValueNumbers(draws_differ=True).of(graph.search.ops)
    for experts in mixtures:
        last, fusion = graph.op_of(experts[-1].exit), _Fusion(graph, experts, numbers)
        try:
            with pir.inserting_before(last):
                result = fusion.build()
        except Unlike:
            continue
        last.result(0).replace_all_uses_with(result)
        graph.values[experts[-1].exit.outputs[0]] = result
        fused.update(dict.fromkeys(experts, fusion.of_rows))
    return fused


def erase_unused(ops: Iterable[pir.Operation], kept: Iterable[pir.Value]) -> set[int]:
    """What has been fused, or has failed to be. Returns the identities of the values that go."""
    lasting, erased = set(map(pir.identity, kept)), set[int]()
    for op in reversed([*ops]):
        name, results = op.name(), [x for x in op.results() if x.initialized()]
        is_state = name in ("builtin.parameter", "pd_op.data") or pir.overwritten_operands(op)
        has_effect = op.num_regions() or rule_of(name.removeprefix("pd_op.")).effect
        is_unused = all(x.use_empty() and pir.identity(x) not in lasting for x in results)
        if results and is_unused and not (is_state or has_effect):
            erased.update(map(pir.identity, results))
            op.erase()
    return erased


class _Fusion:
    def __init__(self, graph: ForwardGraph, experts: Sequence[Expert], numbers: dict[str, int]):
        self.graph, self.experts, self.first, self.numbers = graph, experts, experts[0], numbers
        self.makers, self.types = graph.search.makers, graph.types
        self.row_axes = dict(zip(self.first.values, self.first.row_axes))
        self.joined: dict[str, pir.Value] = {}  # by the name of the first expert's value

    def build(self) -> pir.Value:
        self.of_rows = self._pieces() if self.first.is_piece else self._selection()
        self.of_rows.stop_gradient = True
        for ops in zip(*(expert.ops for expert in self.experts)):
            results = self._results(ops)
            for name, result in zip(ops[0].outputs, results):
                pir.set_shape(result, self.types[name].shape)
                self.joined[name] = result
        exit = self.first.exit
        if exit.type == "concat":
            result = self.joined[exit.inputs[0]]
        else:
            exits = [expert.exit for expert in self.experts]
            rest = [self._operand(exits, place) for place in range(1, len(exit.inputs))]
            result = self._copy(exit, [self.graph.values[exit.inputs[0]], *rest])[0]
        result.stop_gradient = self.graph.op_of(self.experts[-1].exit).result(0).stop_gradient
        return result

    def _selection(self) -> pir.Value:
        masks = [op.inputs[0] for expert in self.experts for op in expert.sources.values()]
        stacked = self._stacked(masks)
        places = paddle.nonzero(stacked)
        places.get_defining_op().set_int_attr(ONE_IN, self._one_in(masks[0], stacked))
        self.joined[next(iter(self.first.sources))] = places[:, 1:]
        return places[:, 0]

    def _one_in(self, mask: str, stacked: pir.Value) -> int:
        """For estimates. Each token has as many experts as an op before the mask has chosen."""
        name, elements = mask, pir.type_of(stacked).size
        for _ in range(_MOST_STEPS):
            if (op := self.makers.get(name)) is None or not op.inputs:
                break
            if op.type in _CHOOSING:
                return max(elements // self.types[op.outputs[-1]].size, 1)
            name = op.inputs[0]
        return len(self.experts)

    def _pieces(self) -> pir.Value:
        for names in zip(*(expert.sources for expert in self.experts)):
            whole = self._shared([self.makers[name].inputs[0] for name in names])
            if whole is None:
                raise Unlike
            self.joined[names[0]] = whole
        cut = next(iter(self.first.sources.values())).inputs[0]
        if (sort := sort_behind(cut, self.makers, self.graph.program)) is None:
            raise Unlike
        return pir.ops.cast(self.graph.values[sort.outputs[0]], pir.data_type("int64"))

    def _results(self, ops: Sequence[Op]) -> Sequence[pir.Value]:
        op = ops[0]
        if self.graph.op_of(op).num_regions():
            raise Unlike
        own = [n for n in range(len(op.inputs)) if self._differs(ops, n)]
        if own and op.type in ("matmul", "linear_v2"):
            return [self._product(ops)]
        if own == [0] and op.type in ("gather_nd", "gather", "index_select"):
            return [self._picked(ops)]
        if own and dims_of(op, self.types) != Dims.elementwise(op, self.types):
            raise Unlike
        return self._copy(op, [self._operand(ops, place) for place in range(len(op.inputs))])

    def _copy(self, op: Op, operands: Sequence[pir.Value]) -> list[pir.Value]:
        assert op.key is not None
        return self.graph.originals[op.key].rebuilt_on(operands)

    def _differs(self, ops: Sequence[Op], place: int) -> bool:
        names = [op.inputs[place] for op in ops]
        return names[0] not in self.joined and self._shared(names) is None

    def _operand(self, ops: Sequence[Op], place: int) -> pir.Value:
        """One that differs between the experts must be a vector that goes with each row."""
        names = [op.inputs[place] for op in ops]
        if names[0] in self.joined:
            return self.joined[names[0]]
        if (shared := self._shared(names)) is not None:
            return shared
        type, result = self.types[names[0]], ops[0].outputs[0]
        rank = len(self.types[result].shape)
        if self.row_axes.get(result) != rank - 2 or type.shape[-1:] != (type.size,):
            raise Unlike
        weights = self._weights(names)
        given = [self.of_rows, *map(self.graph.values.__getitem__, weights.names)]
        if weights.transposed or given[1].ndim != 1 + weights.stacked:
            raise Unlike
        rows = Type(pir.type_of(given[1]).dtype, (-1, type.size))
        return expert_ops.build(VECTORS, given, rows, stacked=weights.stacked).astype(type.dtype)

    def _product(self, ops: Sequence[Op]) -> pir.Value:
        op, x = ops[0], self.joined.get(ops[0].inputs[0])
        if x is None or op.attrs.get("transpose_x") or op.inputs[1] in self.joined:
            raise Unlike
        weights, result = self._weights([each.inputs[1] for each in ops]), self.types[op.outputs[0]]
        given = [
            self.graph.values[name].astype(result.dtype)
            if self.types[name].dtype != result.dtype
            else self.graph.values[name]
            for name in weights.names
        ]
        has_plain_rows = self.row_axes[op.inputs[0]] is not None and x.shape[-1] > 0
        if (
            not has_plain_rows
            or math.prod(x.shape[:-1]) != -1
            or given[0].ndim != 2 + weights.stacked
        ):
            raise Unlike
        is_turned = bool(op.attrs.get("transpose_y") or op.attrs.get("transpose_weight"))
        attrs = {"stacked": weights.stacked, "transposed": weights.transposed != is_turned}
        operands = [_reshaped(x, (-1, x.shape[-1])), self.of_rows, *given]
        rows = Type(result.dtype, (-1, result.shape[-1]))
        product = _reshaped(expert_ops.build(MATMUL, operands, rows, **attrs), result.shape)
        return product + self._operand(ops, 2) if len(op.inputs) > 2 else product

    def _picked(self, ops: Sequence[Op]) -> pir.Value:
        """Each expert picks from a tensor of its own, such as its column of the gates."""
        op, index = ops[0], self.joined[ops[0].inputs[1]]
        if any(self.graph.search.weights.get(each.inputs[0]) for each in ops):
            raise Unlike
        if op.attrs.get("axis", 0) or index.ndim != 1 + (op.type == "gather_nd"):
            raise Unlike
        columns = self.of_rows.unsqueeze(1), index if index.ndim == 2 else index.unsqueeze(1)
        places = paddle.concat([each.astype("int64") for each in columns], 1)
        return paddle.gather_nd(self._stacked([each.inputs[0] for each in ops]), places)

    def _shared(self, names: Sequence[str]) -> pir.Value | None:
        """The value, if all experts have the same, though each may have computed it."""
        is_shared = len({self.numbers.get(name, name) for name in names}) == 1
        return self.graph.values[names[0]] if is_shared else None

    def _stacked(self, names: Sequence[str]) -> pir.Value:
        """With a new first dim for the experts."""
        if found := self._slices(names):
            whole, axis = self.graph.values[found[0]], found[1]
            moved = (
                whole
                if not axis
                else paddle.transpose(whole, [axis, *(n for n in range(whole.ndim) if n != axis)])
            )
            if len(self.types[names[0]].shape) < whole.ndim:
                return moved
            return moved.unsqueeze(axis + 1)
        return paddle.stack([self.graph.values[name] for name in names])

    def _slices(self, names: Sequence[str]) -> tuple[str, int] | None:
        """The tensor and its axis, if these are all of its entries along that, in order."""
        ops = [self.makers.get(name) or Op("") for name in names]
        if any(op.type != "slice" or len(op.inputs) > 1 for op in ops):
            return None
        whole, axes = ops[0].inputs[0], ops[0].attrs["axes"]
        size = self.types[whole].shape[axes[0]]
        bounds = [(x.attrs["axes"], x.attrs["starts"], min(*x.attrs["ends"], size)) for x in ops]
        if bounds != [(axes[:1], (n,), n + 1) for n in range(size)]:
            return None
        return None if self._shared([op.inputs[0] for op in ops]) is None else (whole, axes[0])

    def _weights(self, names: Sequence[str]) -> Weights:
        """It looks through casts, and through a swap of the last two dims."""
        state = self.graph.program.state
        if all(name in state for name in names) and len(set(names)) == len(names):
            return Weights(tuple(names), False)
        if (found := self._slices(names)) and found[0] in state and not found[1]:
            return Weights(found[:1], True)
        ops = [self.makers.get(name) or Op("") for name in names]
        op, rank = ops[0], len(self.types[names[0]].shape)
        is_swap = op.attrs.get("perm") == (*range(rank - 2), rank - 1, rank - 2)
        is_wider = (
            op.type == "cast"
            and self.types[op.inputs[0]].item_bytes <= self.types[names[0]].item_bytes
        )
        if not (is_swap or is_wider) or any((x.type, x.attrs) != (op.type, op.attrs) for x in ops):
            raise Unlike
        inner = self._weights([each.inputs[0] for each in ops])
        return inner._replace(transposed=inner.transposed != is_swap)


def _reshaped(x: pir.Value, shape: Sequence[int]) -> pir.Value:
    return x if tuple(x.shape) == tuple(shape) else x.reshape(list(shape))
