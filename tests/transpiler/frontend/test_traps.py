"""Where static Paddle goes wrong, a pipeline learns what eager Paddle does, or refuses."""

import numpy as np
import paddle
import paddle.distributed as dist
import paddle.nn.functional as F
import pytest
from paddle import nn, static

import transpiler
from tests.support import models
from tests.support.scripting import batch, fresh_programs, pipelined, run, sgd, start
from tests.support.writes import REPEATABLE, WRITES, number, tensor
from transpiler import TranspileError

X = np.random.default_rng(0).normal(size=(4, 3)).astype("float32")
W = np.random.default_rng(1).normal(size=(3, 4)).astype("float32")


def weight():
    initializer = nn.initializer.Assign(W)
    return paddle.create_parameter([3, 4], "float32", default_initializer=initializer)


def assert_as_eager(forward, rows=-1, micro_batches=2, eager=None, x=X):
    """`forward(h)` returns the loss, and perhaps values to fetch."""
    paddle.disable_static()
    w = weight()
    wanted = paddle.utils.flatten((eager or forward)(paddle.to_tensor(x) @ w))
    wanted[0].backward()
    step, wanted = W - 0.1 * w.grad.numpy(), [each.numpy() for each in wanted]
    with fresh_programs() as (main, _):
        w = weight()
        values = paddle.utils.flatten(forward(static.data("x", [rows, 3]) @ w))
        transpiler.PipelineOptimizer(sgd(), accumulate_steps=micro_batches).minimize(values[0])
        start()
        for got, expected in zip(run(main, {"x": x}, values), wanted, strict=True):
            np.testing.assert_allclose(got, expected, 1e-4, 1e-6)
        np.testing.assert_allclose(transpiler.state_dict(main)[w.name], step, 1e-4, 1e-6)


@pytest.mark.parametrize("write", WRITES)
def test_a_write_has_its_eager_gradient(write):
    assert_as_eager(lambda h: (paddle.sin(written := write(h)).sum(), written))


def test_a_write_through_a_mask_has_its_eager_gradient():
    def forward(h):
        h[h[:, 0] > 0] = h[h[:, 0] > 0] * 2
        return paddle.sin(h).sum()

    assert_as_eager(forward, micro_batches=1)


def test_a_gradient_reads_a_result_as_it_was_before_the_write():
    def forward(h, copy=lambda p: p):
        return paddle.sin(number(copy(F.softmax(h)))).sum()

    assert_as_eager(forward, eager=lambda h: forward(h, paddle.clone))


def test_a_write_inside_a_branch():
    def loss(h):
        return paddle.sin(tensor(h * 2)).sum()

    def forward(h):
        return static.nn.cond(paddle.full([], True), lambda: loss(h), lambda: h.sum())

    assert_as_eager(forward, micro_batches=1, eager=loss)


def test_a_gradient_that_the_user_asks_for_sees_the_write():
    with fresh_programs() as (main, _):
        x = static.data("x", [-1, 3])
        x.stop_gradient = False
        gradient = static.gradients([number(x * 2).sum()], [x])
        np.testing.assert_array_equal(run(main, {"x": X}, gradient)[0], [[0, 2, 2]] * 4)


@pytest.mark.parametrize("write", REPEATABLE)
def test_a_pipeline_fetches_the_users_gradient_of_a_write(write):
    def forward(h):
        loss = paddle.sin(written := write(h * 2)).sum()
        if paddle.in_dynamic_mode():
            return loss, written, *paddle.grad(loss, h, retain_graph=True)
        return loss, written, *static.gradients(loss, h)

    assert_as_eager(forward)


def test_a_write_out_of_a_branch_is_refused():
    with fresh_programs():
        h = models.trunk(1)
        static.nn.cond(h.sum() > 0, lambda: number(h) * 1, lambda: h * 1)
        with pytest.raises(TranspileError, match=r"writes.py:\d+: .* outside its branch"):
            pipelined().minimize(h.mean())


def test_kl_div_divides_by_the_rows_of_the_whole_batch():
    def forward(h):
        return F.kl_div(F.log_softmax(h), F.softmax(h.detach().flip(1)), "batchmean")

    assert_as_eager(forward, rows=2)


def test_rnnt_loss_divides_by_the_rows_of_the_whole_batch():
    def forward(h):
        ones = paddle.ones_like(h[:, 0]).astype("int32")
        return F.rnnt_loss(F.log_softmax(h.reshape([-1, 1, 2, 2])), ones[:, None], ones, ones)

    assert_as_eager(forward, rows=2)


@pytest.mark.parametrize("shape", [[-1], [-1, 1], [-1, 1, 4, 1]], ids=str)
def test_squeeze_keeps_the_axis_of_a_single_row(shape):
    def forward(h):
        squeezed = (h if 4 in shape else h.sum(1)).reshape(shape).squeeze()
        return squeezed.unsqueeze(1).square().sum(), squeezed

    assert_as_eager(forward, micro_batches=4)


def test_cross_does_not_take_three_rows_for_its_axis():
    def forward(h):
        return paddle.cross(h[:, :3], h[:, 1:]).sin().sum()

    assert_as_eager(forward, x=np.concatenate([X, X[:2] * 2]))


@pytest.mark.parametrize("op", ["all_reduce", "broadcast", "c_identity"])
def test_a_collective_is_refused(op):
    with fresh_programs():
        h = models.trunk(1)
        settings = {"all_reduce": [dist.ReduceOp.SUM], "broadcast": [0], "c_identity": [True] * 2}
        loss = getattr(paddle._C_ops, op)(h, 0, *settings[op]).mean() + h.mean()
        with pytest.raises(TranspileError, match=rf"test_traps.py:\d+: `{op}` communicates"):
            pipelined().minimize(loss)


def test_the_zeros_of_to_static_must_be_replaced():
    class Model(nn.Linear):
        def forward(self, x):
            return F.linear(x, self.weight, self.bias).square().mean()

    paddle.disable_static()
    layer, x = Model(models.WIDTH, 2), batch()["x"]
    wanted, weights = layer(paddle.to_tensor(x)).item(), [*layer.parameters()]
    weights = {each.name: each.numpy() for each in weights}
    spec = [static.InputSpec([-1, models.WIDTH], name="x")]
    traced = paddle.jit.to_static(layer, spec, full_graph=True).forward.concrete_program
    main, loss = traced.main_program, traced.outputs[0]

    def by_hand():
        for name, value in weights.items():
            static.global_scope().find_var(name).get_tensor().set(value, paddle.CPUPlace())

    with fresh_programs():
        pipelined().minimize(loss, traced.startup_program)
        for load in (lambda: transpiler.set_state_dict(main, weights), by_hand):
            run(traced.startup_program)
            with pytest.raises(TranspileError, match=r"test_traps.py:\d+: .* are zero"):
                run(main, {"x": x})
            load()
            assert run(main, {"x": x}, [loss])[0] == pytest.approx(wanted, 1e-5)
