"""No graph of the registry's ops differs from one process in silence."""

from collections import Counter

import paddle
import pytest

from passes.ops import Dims
from passes.ops.registry import RULES, OpRule
from tests.support import models as m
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
