"""Builds single ops whose CPU kernels are slow from faster ones, for the same results.

The op stays in the IR as it is, with its operands and results, so only lowering knows of this.
"""

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import paddle

from passes.ir import Op, Trait, Type
from passes.rewrites.cpu.patterns import is_full_precision
from passes.sections import TASKS
from transpiler.bindings import pir
from transpiler.frontend.originals import Clone

_ops = pir.ops

_LARGE = 2048  # for fewer elements, one slow op beats several fast ones
_MOST_AXES, _MOST_PIECES = 6, 8
_SHORT_RUN = 128  # `split` makes a call for each run of adjacent elements


class _Site(NamedTuple):
    op: Op
    original: pir.Operation
    results: Sequence[Sequence[int] | None]  # their shapes, if they are computed
    clone: Clone


_Substitute = Callable[..., list[pir.Value] | None]
_SUBSTITUTES: dict[str, _Substitute] = {}


def _substitutes(*types: str) -> Callable[[_Substitute], _Substitute]:
    def register(function: _Substitute) -> _Substitute:
        _SUBSTITUTES.update(dict.fromkeys(types, function))
        return function

    return register


def lower(
    op: Op,
    original: pir.Operation,
    types: Mapping[str, Type],
    clone: Clone,
    operands: list[pir.Value],
) -> list[pir.Value]:
    # Outside the tasks, a value may have more rows than it declares.
    is_usual = op.section in TASKS and Trait.MAY_BE_EMPTY not in op.traits
    if op.type not in _SUBSTITUTES or not is_usual or not is_full_precision(op, types):
        return clone(operands)
    shapes = [types[name].shape for name in (*op.inputs, *op.outputs) if name]
    if not any(map(_is_large, shapes)) or any(0 in s or len(s) > _MOST_AXES for s in shapes):
        return clone(operands)
    results = [types[name].shape if name else None for name in op.outputs]
    site = _Site(op, original, results, clone)
    return _SUBSTITUTES[op.type](site, *operands) or clone(operands)


def _is_large(shape: Sequence[int]) -> bool:
    """A second unknown size is a length."""
    return abs(math.prod(shape)) >= _LARGE or shape.count(-1) > 1


@_substitutes("pow", "pow_grad")
def _power(site: _Site, x: pir.Value, *gradient: pir.Value) -> list[pir.Value] | None:
    return _by_products(site.op.attrs.get("y"), x, *gradient)


@_substitutes("elementwise_pow", "elementwise_pow_grad")
def _power_operator(
    site: _Site, x: pir.Value, power: pir.Value, *gradient: pir.Value
) -> list[pir.Value] | None:
    """`x ** 2` makes a tensor of its exponent. With no other users, nothing overwrites that."""
    given = site.original.operand_source(1)
    maker, users = given.get_defining_op(), {op.name() for op in given.all_used_ops()}
    is_number = maker is not None and maker.name() == "pd_op.full" and not given.shape
    is_constant = given.stop_gradient and all(n.startswith("pd_op.elementwise_pow") for n in users)
    return _by_products(maker.attrs()["value"], x, *gradient) if is_number and is_constant else None


def _by_products(power: float | None, x: pir.Value, *gradient: pir.Value) -> list[pir.Value] | None:
    if power is None or power not in (2, 3):
        return None
    product = functools.reduce(_ops.multiply, [x] * (int(power) - len(gradient)) + [*gradient])
    return [_ops.scale(product, power, 0.0, True) if gradient else product]


@_substitutes("add", "subtract", "multiply", "divide")
def _broadcast(site: _Site, x: pir.Value, y: pir.Value) -> list[pir.Value] | None:
    (shape,) = site.results
    if shape is None or not _broadcasts_slowly(x.shape, y.shape):
        return None
    first, second = (_sizes(each, len(shape)) for each in (x, y))
    sizes = _ops.where(_ops.equal(first, paddle.full([len(shape)], 1, "int64")), second, first)
    return site.clone([_expanded(each, sizes, shape) for each in (x, y)])


@_substitutes("multiply_grad")
def _broadcast_grad(
    site: _Site, x: pir.Value, y: pir.Value, gradient: pir.Value
) -> list[pir.Value] | None:
    """Only a factor that gets no gradient may change its shape."""
    is_plain = site.op.attrs.get("axis") == -1 and _broadcasts_slowly(x.shape, y.shape)
    constant = [not result.initialized() for result in site.original.results()]
    if not is_plain or not any(constant):
        return None
    sizes = _ops.shape64(gradient)
    factors = (_expanded(v, sizes, gradient.shape) if c else v for v, c in zip((x, y), constant))
    return site.clone([*factors, gradient])


def _broadcasts_slowly(x: Sequence[int], y: Sequence[int]) -> bool:
    """The kernels are quick only if, but for its last 1s, one shape is a stretch of the other."""
    longer, shorter = (x, y) if len(x) >= len(y) else (y, x)
    pairs = zip(reversed(longer), reversed(shorter))
    return any((a == 1) != (b == 1) for a, b in itertools.dropwhile(lambda p: p[1] == 1, pairs))


def _sizes(x: pir.Value, axes: int) -> pir.Value:
    missing = axes - len(x.shape)
    sizes = _ops.shape64(x)
    return paddle.concat([paddle.full([missing], 1, "int64"), sizes]) if missing else sizes


def _expanded(x: pir.Value, sizes: pir.Value, shape: Sequence[int]) -> pir.Value:
    if list(x.shape) == list(shape):
        return x
    result = _ops.expand(x, sizes)
    pir.set_shape(result, shape)
    return result


@_substitutes("triu", "tril", "triu_grad", "tril_grad")
def _triangles(site: _Site, x: pir.Value) -> list[pir.Value] | None:
    """The kernel divides for each element, so it gets only one matrix."""
    if len(x.shape) < 3 or set(x.shape[:-2]) == {1}:
        return None
    sizes, triangle = _ops.shape64(x), getattr(_ops, site.op.type.removesuffix("_grad"))
    kept = triangle(paddle.full(sizes[-2:], True, "bool"), site.op.attrs["diagonal"])
    result = _ops.where(_expanded(kept, sizes, x.shape), x, pir.full_like(x, 0.0))
    pir.set_shape(result, x.shape)
    return [result]


@_substitutes("tile_grad")
def _tile_grad(site: _Site, x: pir.Value, gradient: pir.Value) -> list[pir.Value] | None:
    repeats = site.op.attrs.get("repeat_times", ())
    axes = [axis - len(repeats) for axis, count in enumerate(repeats) if count != 1]
    if len(axes) != 1 or len(x.shape) != len(gradient.shape):
        return None
    size, total = x.shape[axes[0]], gradient.shape[axes[0]]
    if size < 0 or not 1 < total // size <= _MOST_PIECES:
        return None
    return [paddle.add_n(_pieces(gradient, axes[0], [size] * (total // size)))]


@_substitutes("split", "split_with_num", "concat_grad")
def _split(site: _Site, *operands: pir.Value) -> list[pir.Value] | None:
    *joined, whole = operands
    shapes = [each.shape for each in joined] or site.results
    if "axis" not in site.op.attrs or not all(shapes) or len(shapes) != len(site.results):
        return None
    axis = int(site.op.attrs["axis"]) % len(whole.shape)
    runs = [shape[axis:] for shape in shapes if shape]
    is_short = all(-1 not in run and math.prod(run) <= _SHORT_RUN for run in runs)
    if not is_short or len(runs) > _MOST_PIECES:
        return None
    return _pieces(whole, axis, [run[0] for run in runs])


def _pieces(x: pir.Value, axis: int, sizes: Sequence[int]) -> list[pir.Value]:
    bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [_ops.slice(x, [axis % len(x.shape)], [a], [b], [1], []) for a, b in bounds]
