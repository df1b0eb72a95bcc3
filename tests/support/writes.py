"""Ways to write into a tensor of four columns. Each returns what it wrote into."""

import numpy as np
import paddle


def number(h):
    h[:, 0] = 0.5
    return h


def array(h):
    h[:, 1:3] = np.array([1, 2], "float32")
    return h


def tensor(h):
    h[:, ::2] = h[:, 1::2] * 3
    return h


def broadcast(h):
    h[:, 1:] = h[:, :1] * 2
    return h


def fancy(h):
    h[:, [0, 2]] = h[:, 2:] * 3
    return h


def twice_after_a_read(h):
    before = h * 3
    h[:, 0] = 0.0
    h[:, 1] = before[:, 0]
    h[:, 2] += h[:, 1]
    return h


def into_zeros(h):
    out = paddle.zeros_like(h)
    for column in range(3):
        out[:, column] = h[:, column + 1] * (column + 1)
    return out


def out_of_place(h):
    return paddle.slice_scatter(h, h[:, :2] * 2, [1], [2], [4], [1])


def assigned(h):
    paddle.assign(h * 5, h)
    paddle.assign(h * 2, out := paddle.zeros_like(h))
    return out


def at_a_computed_place(h):
    column = paddle.full([], 1, "int64") + 1
    h[:, column] = 0.0
    h[..., None, :1] = 2.0
    return h


def assigned_then_written(h):
    paddle.assign(h * 5, h)
    h[:, 0] = 0.5
    return h


def written_around_a_copy(h):
    h[:, 0] = 0.5
    paddle.assign(h, out := paddle.zeros_like(h))
    h[:, 1] = 2.0
    return out * out + h


# These can be differentiated again and again.
REPEATABLE = (
    number,
    array,
    tensor,
    broadcast,
    fancy,
    twice_after_a_read,
    into_zeros,
    out_of_place,
    assigned,
    at_a_computed_place,
)
WRITES = (*REPEATABLE, assigned_then_written, written_around_a_copy)
