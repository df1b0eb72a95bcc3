"""No graph of the registry's ops differs from one process in silence."""

from collections import Counter

import numpy as np
import paddle
import pytest

from passes.ops import Dims
from passes.ops.registry import RULES, OpRule
from tests.support import models as m
from tests.support.api_calls import call
from tests.support.harness import Case
from tests.support.registry_graphs import PLAIN, Step, case_from, case_of, tried
from tests.support.verdicts import assert_exact, verdict


@pytest.mark.parametrize(
    ("count", "documented"), [(10, False), pytest.param(300, True, marks=pytest.mark.slow)]
)
def test_each_graph_is_exact(count, documented):
    verdicts = Counter()
    for seed in range(count):
        print(case := case_of(seed, documented))
        verdicts[verdict(case)] += 1
    assert verdicts.keys() == {"exact", "whole batch"}
    assert verdicts["exact"] > count / 3


@pytest.mark.parametrize("use", ["rows", "fetch"])
def test_a_wrong_rule_is_found(use, monkeypatch):
    monkeypatch.setitem(RULES, "flip", OpRule(Dims.elementwise))
    step = tried(Step(PLAIN, (0,), True, 0, (("flip", 0, 0),), "rows", use))
    with pytest.raises(AssertionError, match=r"is off by|step 0"):
        verdict(case_from([step]))


def test_a_step_whose_operands_do_not_fit_is_not_drawn():
    def take(x, index):
        return paddle.take_along_axis(x, index, 0, broadcast=False)

    each = call("take", take, np.ones((12, 4), "float32"), np.zeros((2, 4), "int64"))
    assert tried(Step(each, (None, 0), False, 0, (), "rows", "fetch"))
    assert not tried(Step(each, (None, 1), False, 0, (), "rows", "fetch"))


def test_an_op_on_the_sizes_of_the_whole_batchs_rows_runs_once():
    mixes = Step(PLAIN, (0,), True, 0, (("centred", 0, 0),), "rows", "rows")
    counts = Step(PLAIN, (0,), True, 0, (("ones like", 0, 0),), "rows", "mean")
    assert_exact(case_from([tried(mixes), tried(counts)]))


def test_columns_are_gathered_from_a_selection_of_no_rows():
    def build():
        x = m.features()
        chosen = m.dense(x)[x[:, 0] > 1]
        columns = paddle.gather(chosen, paddle.arange(3), 1) + chosen[:, 1:4]
        return m.classify(x) + columns.square().sum()

    assert verdict(Case("empty", build, m.vectors, 1, micro_batches=8, rows=(16, 16))) == "exact"


@pytest.mark.parametrize(("shape", "axis"), [([-1, 8], -1), ([-1, 4, 2], 1)])
def test_the_largest_are_taken_from_a_selection_of_no_rows(shape, axis):
    def build():
        x = m.features()
        values, places = m.dense(x)[x[:, 0] > 1].reshape(shape).topk(2, axis)
        weighted = values * places.astype("float32")
        return m.classify(x) + m.dense(weighted.flatten(1)).square().sum()

    assert verdict(Case("empty", build, m.vectors, 1, micro_batches=8, rows=(16, 16))) == "exact"


def _spelling(h):
    counts = paddle.ones_like(h[:, 0]).astype("int64")
    labels = counts.astype("int32").unsqueeze(1)
    steps = h.reshape([-1, 2, 4]).transpose([1, 0, 2])
    return paddle.nn.functional.ctc_loss(steps, labels, 2 * counts, counts, reduction="none")


def _matrices(h):
    return 0.2 * h.reshape([-1, 2, 2, 2]).sum(1) + paddle.diag(paddle.to_tensor([1.0, 3.0]))


def _solved(h):
    matrices = _matrices(h)
    return paddle.linalg.lu_solve(matrices.sin(), *paddle.linalg.lu(matrices.detach()))


def _filled(h):
    like = paddle._C_ops.full_batch_size_like
    return h * like(h.detach(), [8, 1], paddle.float32, 2.0, 0, 1, paddle.CPUPlace()).T


NEED_ROWS = {
    "ctc_loss": _spelling,
    "qr": lambda h: paddle.linalg.qr(_matrices(h))[1],
    "svdvals": lambda h: paddle.linalg.svdvals(_matrices(h)),
    "baddbmm": lambda h: paddle.baddbmm(*[_matrices(h)] * 3),
    "multiplex": lambda h: paddle.multiplex([h, h.sin()], (h[:, :1] > 0).astype("int32")),
    "lu_solve": _solved,
    "full_batch_size_like": _filled,
}


@pytest.mark.parametrize("name", NEED_ROWS)
@pytest.mark.parametrize(("selects", "wanted"), [(True, "whole batch"), (False, "exact")])
def test_a_kernel_that_needs_rows_gets_a_selection_whole(name, selects, wanted):
    def build():
        x = m.features()
        h = m.dense(x)[x[:, 0] > 0.5] if selects else m.dense(x)
        return m.classify(x) + 0.01 * m.dense(NEED_ROWS[name](h).reshape([-1, 1])).square().sum()

    assert verdict(Case(name, build, m.vectors, 1, micro_batches=8, rows=(16, 16))) == wanted


def test_eigenvalues_have_the_gradient_that_paddle_gives_the_whole_stack():
    def build():
        x = m.features()
        return m.classify(x) + m.dense(paddle.linalg.eigvalsh(_matrices(m.dense(x)))).mean()

    assert_exact(Case("eigvalsh", build, m.vectors, 1, micro_batches=8, rows=(8, 8)))
