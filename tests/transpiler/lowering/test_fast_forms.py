"""What is built in the place of a slow kernel gives that kernel's results and gradients."""

from dataclasses import replace

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest

from passes.analysis.dataflow import needed_for
from passes.ir import Program
from passes.rewrites.cpu.fast_forms import FastForms
from passes.sections import Section
from tests.support.kernels import imported
from transpiler.bindings import tensors
from transpiler.bindings.executor import Executable, ops_in_order
from transpiler.lowering.lowering import Block, Lowering, published

pytestmark = pytest.mark.filterwarnings("ignore:Tensor do not have 'place'")

HEADS, SCORES = (-1, -1, 4, 8), (-1, 4, -1, -1)
# A function, and for each operand its declared shape and its shape when it runs. Only the first
# operand gets a gradient.
X = HEADS, (3, 5, 4, 8)
IMAGE, FILTERS = ((-1, 2, -1, -1), (3, 2, 5, 4)), ((3, 2, 3, 3),) * 2
CASES = {
    "square": (lambda x: x.pow(2), X),
    "cube": (lambda x: x.pow(3), X),
    "square, by the operator": (lambda x: x**2, X),
    "cube, by the operator": (lambda x: x**3.0, X),
    "rotary": (lambda x, c: x * c, X, ((1, -1, 1, 8), (1, 5, 1, 8))),
    "rotary, factor first": (lambda x, c: c * x, X, ((-1, 1, 8), (5, 1, 8))),
    "rotary by row": (lambda x, c: x * c, X, ((-1, -1, 1, 8), (3, 5, 1, 8))),
    "the factor has one row": (lambda x, c: x * c, X, ((-1, -1, 1, 8), (1, 5, 1, 8))),
    "x has one row": (lambda x, c: x * c, (HEADS, (1, 5, 4, 8)), ((-1, -1, 1, 8), (3, 5, 1, 8))),
    "outer": (lambda x, c: x * c, ((-1, 1, 64), (3, 1, 64)), ((1, 40, 64), (1, 40, 64))),
    "mean": (lambda x: x.mean(-1, keepdim=True), X),
    "mean that drops its axis": (lambda x: x.mean(3), X),
    "mean of no tokens": (lambda x: x.mean(-1, keepdim=True), (HEADS, (3, 0, 4, 8))),
    "mask": (lambda x, m: x + m, (SCORES, (2, 4, 5, 5)), ((-1, 1, 1, -1), (2, 1, 1, 5))),
    "subtract": (lambda x, m: m - x, (SCORES, (2, 4, 5, 5)), ((-1, 1, -1, -1), (2, 1, 5, 5))),
    "divide": (lambda x, c: x / c, X, ((-1, 1, 4, 8), (3, 1, 4, 8))),
    "no tokens": (lambda x, c: x * c, (HEADS, (3, 0, 4, 8)), ((1, -1, 1, 8), (1, 0, 1, 8))),
    "triu": (lambda x: paddle.triu(x, 1), (SCORES, (2, 4, 5, 7))),
    "tril": (lambda x: paddle.tril(x, -2), (SCORES, (2, 4, 7, 5))),
    "tril of infinities": (lambda x: paddle.tril(x * float("inf")), (SCORES, (2, 4, 5, 5))),
    "causal mask": (lambda x: x + constant(x).triu(1), (SCORES, (2, 4, 5, 7))),
    "causal mask of no rows": (lambda x: x + constant(x).triu(1), (SCORES, (0, 4, 5, 7))),
    "triu of a constant that changes": (
        lambda x, c: x + overwritten(constant(x), c).triu(1),
        *[(SCORES, (2, 4, 5, 7))] * 2,
    ),
    "key heads": (lambda x: x.unsqueeze(3).tile([1, 1, 1, 3, 1]), X),
    "tile, few repeats given": (lambda x: x.tile([2, 1]), X),
    "halves": (lambda x: paddle.concat(x.split(2, -1)[::-1], -1), X),
    "sections": (lambda x: paddle.concat(x.split([1, -1, 2], 2)[::-1], 2), X),
    "log softmax": (lambda x: F.log_softmax(x), (SCORES, (2, 4, 5, 40))),
    "log softmax of channels": (lambda x: F.log_softmax(x, 1), X),
    "log softmax, masked": (lambda x: F.log_softmax(x + masked(x)), (SCORES, (2, 4, 5, 7))),
    "convolution": (lambda x, w: F.conv2d(x, w, padding=1), IMAGE, FILTERS),
    "convolution of the same size": (lambda x, w: F.conv2d(x, w, padding="SAME"), IMAGE, FILTERS),
    "filters that learn": (lambda x, w: F.conv2d(x, w * x[0, 0, 0, 0], padding=1), IMAGE, FILTERS),
    "one part is unused": (lambda x: x.split(4, -1)[2] * 2, X),
}
LEFT_ALONE = {
    "another power": (lambda x: x.abs().pow(2.5), X),
    "an exponent that changes": (lambda x: x ** overwritten(number(2.0), number(4.0)), X),
    "a gain": (lambda x, c: x * c, X, ((8,), (8,))),
    "a factor for each token": (lambda x, c: x * c, X, ((-1, -1, 1, 1), (3, 5, 1, 1))),
    "another mean": (lambda x: x.mean(2), X),
    "a mean over a length": (lambda x: x.mean(-1), (SCORES, (2, 4, 5, 7))),
    "small": (lambda x: x.pow(2), ((-1, 8), (3, 8))),
    "two tiled axes": (lambda x: x.tile([2, 2]), X),
    "a tiled length": (lambda x: x.tile([1, 2, 1, 1]), X),
    "a split length": (lambda x: x.split(5, 1)[1] * 2, X),
    "few classes": (lambda x: F.log_softmax(x), X),
    "a strided convolution": (lambda x, w: F.conv2d(x, w, stride=2, padding=1), IMAGE, FILTERS),
    "an unpadded convolution": (lambda x, w: F.conv2d(x, w), IMAGE, FILTERS),
    "a dilated convolution": (lambda x, w: F.conv2d(x, w, padding=1, dilation=2), IMAGE, FILTERS),
    "a constant is joined": (lambda x, c: paddle.concat([c, x], -1), X, X),
}


def number(value):
    return paddle.full([], value)


def constant(x):
    return paddle.full_like(x, -3.0)


def masked(x):
    return paddle.full(paddle.shape(x), -float("inf"), x.dtype).triu(1)


def overwritten(value, then):
    paddle.assign(then, value)
    return value


def lowered(function, *operands, dtype="float32", section=Section.F):
    """Without and with the speed-ups: the types of the ops, and the result and its gradient."""
    main = paddle.static.Program()
    with paddle.pir_utils.IrGuard(), paddle.static.program_guard(main, paddle.static.Program()):
        given = [paddle.static.data(f"x{n}", each[0], dtype) for n, each in enumerate(operands)]
        given[0].stop_gradient = False
        y = function(*given)
        (gradient,) = paddle.static.gradients(y.sin().sum(), given[0])
        importer = imported(main)
        inputs, outputs = [each.name for each in given], [*map(importer.name_of, (y, gradient))]
        ops = [replace(op, section=section) for op in needed_for(importer.ops, outputs)]
        for speedups in (False, True):
            ops = FastForms()(Program(tuple(ops), importer.types)).ops if speedups else ops
            lowering = Lowering(importer.originals, importer.types)
            program = lowering.lower(Block(ops, inputs, outputs))
            types = [op.name() for op in program.global_block().ops]
            rng, place, scope = np.random.default_rng(0), paddle.CPUPlace(), paddle.static.Scope()
            arrays = [rng.normal(size=each[1]).astype(dtype) for each in operands]
            with ops_in_order():
                run = Executable(program, inputs, [*map(published, outputs)], (), scope, place).run
                results = run([tensors.from_array(each, place) for each in arrays])
            yield types, [np.array(each) for each in results]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", CASES)
def test_it_gives_what_paddles_kernel_gives(name, dtype):
    (plain, wanted), (faster, found) = lowered(*CASES[name], dtype=dtype)
    assert faster != plain
    tolerance = 200 * np.finfo(dtype).eps
    for ours, paddles in zip(found, wanted, strict=True):
        assert (ours.shape, ours.dtype) == (paddles.shape, paddles.dtype)
        np.testing.assert_allclose(ours, paddles, tolerance, tolerance)


@pytest.mark.parametrize("name", LEFT_ALONE)
def test_other_uses_keep_paddles_kernel(name):
    (plain, _), (faster, _) = lowered(*LEFT_ALONE[name])
    assert faster == plain


def test_the_declared_sizes_of_the_whole_batch_are_not_trusted():
    x = (512, 4), (512, 8)
    _, (_, (half, _)) = lowered(lambda x: x.split(2, -1)[1] * 2, x, section=Section.WHOLE)
    assert half.shape == (512, 4)
