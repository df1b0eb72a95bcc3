"""Builds the forms of `passes.ops.fast_forms`, for the ops that have that mark."""

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import paddle

from passes.ir import Op, Type
from passes.ops.fast_forms import pieces_of, tiled_axis
from transpiler.bindings import pir
from transpiler.frontend.originals import Clone

_ops = pir.ops
_LEAST_LOGIT = -64.0  # below the largest, as in the CPU's kernel


class _Site(NamedTuple):
    op: Op
    original: pir.Operation
    types: Mapping[str, Type]
    clone: Clone


_Form = Callable[..., list[pir.Value]]
_FORMS: dict[str, _Form] = {}


def _form_of(*types: str) -> Callable[[_Form], _Form]:
    def register(function: _Form) -> _Form:
        _FORMS.update(dict.fromkeys(types, function))
        return function

    return register


def lower(
    op: Op,
    original: pir.Operation,
    types: Mapping[str, Type],
    clone: Clone,
    operands: list[pir.Value],
) -> list[pir.Value]:
    return _FORMS[op.type](_Site(op, original, types, clone), *operands)


@_form_of("pow", "pow_grad")
def _power(site: _Site, x: pir.Value, *gradient: pir.Value) -> list[pir.Value]:
    return _by_products(site.op.attrs["y"], x, *gradient)


@_form_of("elementwise_pow", "elementwise_pow_grad")
def _power_operator(
    site: _Site, x: pir.Value, power: pir.Value, *gradient: pir.Value
) -> list[pir.Value]:
    number = site.original.operand_source(1).get_defining_op().attrs()["value"]
    return _by_products(number, x, *gradient)


def _by_products(power: float, x: pir.Value, *gradient: pir.Value) -> list[pir.Value]:
    product = functools.reduce(_ops.multiply, [x] * (int(power) - len(gradient)) + [*gradient])
    return [_ops.scale(product, power, 0.0, True) if gradient else product]


@_form_of("add", "subtract", "multiply", "divide")
def _broadcast(site: _Site, x: pir.Value, y: pir.Value) -> list[pir.Value]:
    shape = site.types[site.op.outputs[0]].shape
    if whole := [a for a, b in ((x, y), (y, x)) if _covers(a, b)]:
        sizes = _ops.shape64(whole[0])
    else:
        first, second = (_sizes(each, len(shape)) for each in (x, y))
        sizes = _ops.where(_ops.equal(first, paddle.full([len(shape)], 1, "int64")), second, first)
    return site.clone([_expanded(each, sizes, shape) for each in (x, y)])


@_form_of("multiply_grad")
def _broadcast_grad(
    site: _Site, x: pir.Value, y: pir.Value, gradient: pir.Value
) -> list[pir.Value]:
    constant = [not result.initialized() for result in site.original.results()]
    sizes = _ops.shape64(gradient)
    factors = [_expanded(v, sizes, gradient.shape) if c else v for v, c in zip((x, y), constant)]
    if sum(constant) == 1 and _covers(*((y, x) if constant[0] else (x, y))):
        return [_ops.multiply(gradient, factors[constant.index(True)])]
    return site.clone([*factors, gradient])


def _covers(x: pir.Value, y: pir.Value) -> bool:
    """Whether broadcasting leaves x as it is, whatever the unknown sizes are."""
    pairs = zip(reversed(x.shape), reversed(y.shape))
    return len(x.shape) >= len(y.shape) and all(own > 1 or other == 1 for own, other in pairs)


@_form_of("mean")
def _mean(site: _Site, x: pir.Value) -> list[pir.Value]:
    width = x.shape[-1]
    ones = paddle.full([width, 1] if site.op.attrs["keepdim"] else [width], 1, x.dtype)
    return [_ops.divide(_ops.matmul(x, ones, False, False), paddle.full([], width, x.dtype))]


@_form_of("log_softmax")
def _log_softmax(site: _Site, x: pir.Value) -> list[pir.Value]:
    axis = site.op.attrs["axis"]
    shifted = (x - x.max(axis, keepdim=True)).clip(min=_LEAST_LOGIT, max=math.inf)
    result = shifted - shifted.exp().sum(axis, keepdim=True).log()
    pir.set_shape(result, x.shape)
    return [result]


@_form_of("log_softmax_grad")
def _log_softmax_grad(site: _Site, y: pir.Value, gradient: pir.Value) -> list[pir.Value]:
    result = gradient - y.exp() * gradient.sum(site.op.attrs["axis"], keepdim=True)
    pir.set_shape(result, y.shape)
    return [result]


@_form_of("conv2d_grad")
def _convolution_grad(
    site: _Site, x: pir.Value, filters: pir.Value, gradient: pir.Value
) -> list[pir.Value]:
    """Paddle's own op still makes the filters' gradient."""
    results = site.clone([x, filters, gradient])
    if not (site.original.result(0).initialized() and site.op.outputs[0]):
        return results
    if any(site.op.outputs[1:]):
        pir.drop_result(results[0])
    else:
        results[0].get_defining_op().erase()
    reverse = paddle.eye(9, dtype=filters.dtype).flip([0])  # `flip` itself is far slower
    flipped = _ops.matmul(filters.reshape([0, 0, 9]), reverse, False, False)
    turned = flipped.transpose([1, 0, 2]).reshape([0, 0, 3, 3])
    of_x = _ops.conv2d(gradient, turned, [1, 1], [1, 1], "EXPLICIT", [1, 1], 1, "NCHW")
    pir.set_shape(of_x, x.shape)
    return [of_x, *results[1:]]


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


@_form_of("triu", "tril", "triu_grad", "tril_grad")
def _triangles(site: _Site, x: pir.Value) -> list[pir.Value]:
    triangle = getattr(_ops, site.op.type.removesuffix("_grad"))
    diagonal, is_unused = site.op.attrs["diagonal"], x.use_empty()
    sizes = _ops.shape64(x)
    # A causal mask is cut from a constant. Nothing has used it, so nothing has overwritten it.
    if x.get_defining_op().name() == "pd_op.full_like" and is_unused:
        axes = len(x.shape) - 2
        first = _ops.slice(x, [*range(axes)], [0] * axes, [1] * axes, [1] * axes, [])
        result = _ops.expand(triangle(first, diagonal), sizes)
    else:
        kept = triangle(paddle.full(sizes[-2:], True, "bool"), diagonal)
        result = _ops.where(_expanded(kept, sizes, x.shape), x, pir.full_like(x, 0.0))
    pir.set_shape(result, x.shape)
    return [result]


@_form_of("tile_grad")
def _tile_grad(site: _Site, x: pir.Value, gradient: pir.Value) -> list[pir.Value]:
    axis = tiled_axis(site.op) or 0
    size, total = x.shape[axis], gradient.shape[axis]
    if size == total:  # tensor ranks have shared the tiles out
        return site.clone([x, gradient])
    return [paddle.add_n(_pieces(gradient, axis, [size] * (total // size)))]


@_form_of("split", "split_with_num", "concat_grad")
def _split(site: _Site, *operands: pir.Value) -> list[pir.Value]:
    sizes = [shape[0] for shape in pieces_of(site.op, site.types)]
    return _pieces(operands[-1], int(site.op.attrs["axis"]), sizes)


def _pieces(x: pir.Value, axis: int, sizes: Sequence[int]) -> list[pir.Value]:
    bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [_ops.slice(x, [axis % len(x.shape)], [a], [b], [1], []) for a, b in bounds]
