"""Random graphs of any ops in the registry. `case_of(seed)` gives the same one in any process.

A graph is a few steps on a hidden value of [rows, WIDTH]. A step takes one of the catalogue's real
calls, puts the rows on some axis of its operands, moves the result about, and uses it: in the rows,
in the loss, or only as a fetch. Nothing here knows which steps mix rows.
"""

import contextlib
import functools
import gc
import multiprocessing
import random
import warnings
from dataclasses import dataclass, replace
from math import prod

import numpy as np
import paddle
import paddle.nn.functional as F

from tests.support import models as m
from tests.support.api_calls import Call, call, documented_calls
from tests.support.harness import Case, train
from tests.support.kernels import imported
from tests.support.more_calls import more_calls
from tests.support.scripting import fresh_programs, run, sgd, start

NEW = "new"  # an axis for the rows, ahead of an operand's own
PROBES = (7, 11)  # the rows at which a step is tried
_CRASHING = ("nll", "reindex_")  # plain Paddle may die of these
# Plain Paddle leaves a result of the first unset, and the second in place spoils its own gradient.
_WRONG = ("weighted_sample_neighbors", "silu#1")
PLAIN = call("assign", paddle.assign, np.linspace(0.1, 0.9, 24, dtype="float32").reshape(3, 4, 2))


def size(y, axis):
    return y.shape[axis] if y.shape[axis] >= 0 else paddle.shape(y)[axis]


def places(y, axis):
    return paddle.arange(size(y, axis)).reshape([-1, *[1] * (y.ndim - axis - 1)])


def upper(y):
    return y.astype("float32").scale(40.0).sin() > 0


# Each takes a value and two of its axes.
MOVES = {
    "swap": lambda y, a, b: y.moveaxis(a, b),
    "flatten": lambda y, a, b: y.flatten(min(a, b), max(a, b)),
    "halves first": lambda y, a, b: y.reshape([2, -1]),
    "pairs last": lambda y, a, b: y.reshape([-1, 2]),
    "sizes swapped": lambda y, a, b: y.reshape([size(y, a), -1]),
    "sizes last": lambda y, a, b: y.reshape([-1, size(y, a)]),
    "unsqueeze": lambda y, a, b: y.unsqueeze(a),
    "sum": lambda y, a, b: y.sum(a),
    "mean": lambda y, a, b: y.mean([*{a, b}], keepdim=True),
    "max": lambda y, a, b: y.max(a),
    "softmax": lambda y, a, b: F.softmax(y, a),
    "cumsum": lambda y, a, b: y.cumsum(a),
    "flip": lambda y, a, b: y.flip(a),
    "concat": lambda y, a, b: paddle.concat([y, y * 2], a),
    "stack": lambda y, a, b: paddle.stack([y, y * 2], a),
    "tile": lambda y, a, b: y.tile([1 + (n == a) for n in range(y.ndim)]),
    "interleave": lambda y, a, b: y.repeat_interleave(2, a),
    "second half": lambda y, a, b: y.chunk(2, a)[1],
    "after the first": lambda y, a, b: paddle.slice(y, [a], [1], [2**31 - 1]),
    "up to a size": lambda y, a, b: paddle.slice(y, [a], [0], [size(y, b)]),
    "every other": lambda y, a, b: paddle.strided_slice(y, [a], [0], [2**31 - 1], [2]),
    "masked_select": lambda y, a, b: paddle.masked_select(y, upper(y)),
    "masked": lambda y, a, b: y[upper(y.sum(-1))],
    "nonzero": lambda y, a, b: paddle.nonzero(upper(y))[:, a],
    "found": lambda y, a, b: paddle.gather_nd(y, paddle.nonzero(upper(y))),
    "found along": lambda y, a, b: paddle.gather(y, paddle.nonzero(upper(y))[:, b], a),
    "in place": lambda y, a, b: paddle.index_select(y, paddle.arange(size(y, b)), a),
    "fancy": lambda y, a, b: y[
        paddle.arange(size(y, 0)), upper(y).flatten(1)[:, 0].astype("int64")
    ],
    "eye": lambda y, a, b: paddle.matmul(y, paddle.eye(size(y, -1))),
    "times a size": lambda y, a, b: y * paddle.shape(y)[a].astype(y.dtype),
    "over all sizes": lambda y, a, b: y / paddle.numel(y).astype(y.dtype),
    "times places": lambda y, a, b: y * (places(y, a) + 1).astype(y.dtype),
    "centred": lambda y, a, b: y - 0.5 * y.mean(a, keepdim=True),
    "ones like": lambda y, a, b: y + paddle.ones(paddle.shape(y), y.dtype).cumsum(a),
    "expand": lambda y, a, b: y.unsqueeze(0).expand([size(y, a), *[-1] * y.ndim]),
    "outer": lambda y, a, b: y.unsqueeze(a) * y.unsqueeze(b),
}


def _selected(inner, h, x, by):
    rows = paddle.nonzero(by[:, 0] > 0).flatten()
    found = inner(paddle.gather(h, rows), paddle.gather(x, rows))
    return paddle.index_add(paddle.zeros_like(h), rows, 0, found)


def _masked(inner, h, x):
    mask = x[:, 1] > 0
    return paddle.index_put(h, [mask], inner(h[mask], x[mask]))


def _stacked(inner, h, x):
    first, second = inner(paddle.concat([h, h.sin()]), paddle.concat([x, -x])).chunk(2)
    return first - 0.5 * second


def _tokens(inner, h, x, axis):
    h, x = (paddle.stack([v, v.cos()], axis).flatten(0, 1) for v in (h, x))
    shape = [-1, m.WIDTH]
    return inner(h, x).reshape([*shape[:axis], 2, *shape[axis:]]).cumsum(axis).mean(axis)


# What a step takes for its rows. Each runs `inner` on them, and gives [rows, WIDTH].
FRAMES = {
    "rows": lambda inner, h, x: inner(h, x),
    "selected by the feed": lambda inner, h, x: _selected(inner, h, x, x),
    "selected by the model": lambda inner, h, x: _selected(inner, h, x, h),
    "masked": _masked,
    "stacked": _stacked,
    "tokens": functools.partial(_tokens, axis=1),
    "time-major tokens": functools.partial(_tokens, axis=0),
}
USES = ("rows", "sum", "mean", "statistic", "fetch")


@dataclass(frozen=True)
class Step:
    call: Call
    axes: tuple  # of each operand's rows: a number, NEW, or None if it has none
    learns: bool  # its operands come from the model, and not from the feed alone
    result: int
    moves: tuple  # of (name, axis, axis)
    frame: str
    use: str
    # What trying it has shown of its result: for each axis, its size or a multiple of the rows.
    sizes: tuple = ()
    multiples: tuple = ()
    magnitude: float = 1.0

    def __str__(self):
        source = "model" if self.learns else "feed"
        what = f"{self.call.name}[{self.result}] {self.axes} {self.moves}"
        return f"{what} of the {source}, on {self.frame}, for {self.use}"

    def compute(self, h, x):
        operands = map(functools.partial(self._operand, h, x), self.call.arrays, self.axes)
        results = self.call(list(operands))
        y = results[self.result % len(results)]
        y = paddle.as_real(y) if y.is_complex() else y
        for name, a, b in self.moves:
            y = MOVES[name](y.astype("float32"), a % y.ndim, b % y.ndim)
        return y

    def _operand(self, h, x, example, axis):
        """Near the example, so that the call takes it. Each row is one of the example's slices."""
        is_real = example.dtype.kind == "f"
        if axis is None:
            return paddle.assign(example)
        slices = example[None] if axis == NEW else np.moveaxis(example, axis, 0)
        chosen = (x[:, 2].abs() * 100).astype("int64") % len(slices)
        operand = paddle.gather(paddle.assign(np.ascontiguousarray(slices)), chosen)
        if is_real:
            count = slices[0].size
            noise = m.dense(h, count) if self.learns else x[:, 3:4].tanh().tile([1, count])
            noise = noise.reshape([-1, *slices.shape[1:]]).astype(operand.dtype)
            operand = operand * (1 + 0.1 * noise)
        return operand.moveaxis(0, axis) if axis not in (NEW, 0) else operand

    def apply(self, h, x, values, terms):
        """Returns the next hidden value. It adds a fetch to `values`, and perhaps a loss term."""

        def inner(h, x):
            values[f"step {len(values)}"] = y = self.compute(h, x)
            y = y.astype("float32") / self.magnitude
            if self.use == "rows":
                return h + m.dense(self._by_row(y))
            if self.use == "statistic":
                return h * (1 + y.mean())
            if self.use != "fetch":
                terms.append(
                    getattr(y, self.use)() / (prod(self.sizes) if self.use == "sum" else 1)
                )
            return h

        return FRAMES[self.frame](inner, h, x)

    def _by_row(self, y):
        axis = next(n for n, multiple in enumerate(self.multiples) if multiple)
        y = y.moveaxis(axis, 0) if axis else y
        return y.reshape([-1, prod(self.sizes) // PROBES[0]])


def tried(step):
    """The step with the shape of its result, or None if plain Paddle cannot train with it.

    Some kernels corrupt the heap when their operands do not fit, so a child process tries.
    """
    if step.call.name.startswith(_WRONG):
        return None
    for _ in range(2):  # the child may hang on a lock that one of our threads held at the fork
        with contextlib.suppress(TimeoutError):
            found = _found_by_a_child(step)
            return found and replace(step, **found)
    return None


def _found_by_a_child(step):
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe(duplex=False)
    child = context.Process(target=lambda: theirs.send(_found_by_trying(step)))
    child.start()
    theirs.close()
    try:
        if not ours.poll(30):
            raise TimeoutError
        return ours.recv()
    except EOFError:
        return None
    finally:
        child.kill()
        child.join()


def _found_by_trying(step):
    gc.disable()  # the parent's executors cannot be freed without their threads
    with fresh_programs() as (main, _), warnings.catch_warnings(), contextlib.suppress(Exception):
        warnings.simplefilter("ignore")
        for rows in PROBES:  # Paddle checks only the sizes that it knows, and kernels trust it
            with fresh_programs():
                x = paddle.static.data("x", [rows, m.WIDTH])
                step.compute(m.dense(x), x)
        x = m.features()
        h = m.dense(x)
        y = step.compute(h, x)
        if any(op.random or op.type.startswith("empty") for op in imported(main).ops):
            return None
        _, gradients = sgd().minimize(h.mean() + y.astype("float32").mean() * 1e-9)
        start()
        feeds = ({"x": m.vectors(np.random.default_rng(n), n, 0)["x"]} for n in PROBES)
        runs = [run(main, feed, [y, *(each for _, each in gradients)]) for feed in feeds]
        few, many = (each[0] for each in runs)
        if not all(each.size and np.isfinite(each).all() for found in runs for each in found):
            return None
        if np.abs(few.astype("float64")).max() > 1e12:  # it has read beyond an operand
            return None
        pairs = list(zip(few.shape, many.shape, strict=True))
        multiples = [a * PROBES[1] == b * PROBES[0] for a, b in pairs]
        changing = [a != b for a, b in pairs]
        has_rows = changing == multiples and sum(multiples) == 1
        return {
            "use": "mean" if step.use == "rows" and not has_rows else step.use,
            "sizes": few.shape,
            "multiples": tuple(multiples),
            "magnitude": float(np.abs(few.astype("float32")).max()) or 1.0,
        }
    return None


def _axes(draw, arrays):
    """The rows go on one axis of some operand, and on those of the others that are like it."""
    lead = draw.choice(arrays[:2])
    if not lead.ndim or draw.random() < 0.25:
        return tuple(NEW if each is lead or draw.random() < 0.8 else None for each in arrays)
    axis = draw.choice([0, draw.randrange(lead.ndim)])

    def like(array):
        fitting = (axis, axis - lead.ndim + array.ndim, *range(array.ndim))
        found = (n for n in fitting if 0 <= n < array.ndim and array.shape[n] == lead.shape[axis])
        return next(found, None) if array is lead or draw.random() < 0.85 else None

    return tuple(map(like, arrays))


def _step(draw, calls):
    while True:
        is_plain = draw.random() < 0.25
        each = PLAIN if is_plain else draw.choice(calls)
        count = draw.choice([2, 3, 4] if is_plain else [0, 0, 1, 2])
        moves = [
            (draw.choice([*MOVES]), draw.randrange(12), draw.randrange(12)) for _ in range(count)
        ]
        frame = draw.choice([*FRAMES, *["rows"] * 4])
        use = draw.choices(USES, (8, 2, 2, 0.5, 3))[0]
        axes, learns = _axes(draw, each.arrays), draw.random() < 0.8
        if step := tried(
            Step(each, axes, learns, draw.choice([0, 0, 1, 2]), tuple(moves), frame, use)
        ):
            return step


@functools.cache
def catalogue(documented):
    calls = more_calls() + (documented_calls() if documented else [])
    calls = [each for each in calls if not each.name.startswith(_CRASHING)]
    return [each for each in calls if 0 < sum(array.size for array in each.arrays) < 2000]


def graph(steps):
    values, terms = {}, []
    with m.on(0):
        x = m.features()
        h = m.dense(x)
    for index, step in enumerate(steps):
        with m.on(2 * (index + 1) // (len(steps) + 1)):
            h = step.apply(h, x, values, terms)
    with m.on(1):
        return {"loss": sum(terms, m.classify(h)), **values}


def case_from(steps, **fields):
    fields = {"ranks": 1, "micro_batches": 3, "rows": (8, 4), **fields}
    return Case("; ".join(map(str, steps)), lambda: graph(steps), m.vectors, **fields)


def case_of(seed, documented=False, **fields):
    """A `Case` that plain Paddle can train. `fields` are the case's, such as its ranks.

    With `documented`, the calls include the examples in Paddle's manual, which are slow to read.
    """
    draw, calls = random.Random(seed), catalogue(documented)
    while True:
        case = case_from([_step(draw, calls) for _ in range(draw.choice([1, 1, 2, 3]))], **fields)
        with warnings.catch_warnings(), contextlib.suppress(Exception):
            warnings.simplefilter("ignore")
            if all(np.isfinite(array).all() for array in train(case).values()):
                return case
