"""Layouts and schedules learn what one process learns."""

from functools import partial

import numpy as np
import pytest

from tests.support import models as m
from tests.support.harness import Case, assert_copies_agree, assert_matches, under


def chain(stages):
    return partial(m.chain, stages)


def language_model(stages, **settings):
    return partial(m.language_model, stages, **settings)


def skip():
    with m.on(0):
        first = m.dense(m.features())
    with m.on(1):
        second = m.dense(first)
    with m.on(2):
        third = m.dense(second + first)
    with m.on(3):
        return m.classify(m.dense(third) + first * second)


MATCHING = [
    Case("two-stages", chain(2), m.vectors),
    Case("two-by-two", chain(2), m.vectors, replicas=2, optimizer=m.clipped_sgd),
    Case("three-by-two", chain(3), m.vectors, ranks=3, replicas=2),
    Case("data-parallel", chain(1), m.vectors, ranks=1, replicas=2),
    Case("pipeline-off", chain(2), m.vectors, ranks=1, replicas=2, strategy={"pipeline": False}),
    Case("one-process", chain(3), m.vectors, ranks=1),
    Case("one-micro-batch", chain(2), m.vectors, micro_batches=1),
    Case("few-micro-batches", chain(4), m.vectors, ranks=4, micro_batches=2),
    Case("f-then-b", chain(4), m.vectors, ranks=4, schedule="f-then-b"),
    Case("skips", skip, m.vectors, ranks=4),
    Case("skips-in-chunks", skip, m.vectors, schedule="VPP", options={"chunks": 2}),
    Case("skips-in-a-v", skip, m.vectors, schedule="ZBV"),
    Case("searched", skip, m.vectors, ranks=4, schedule="auto"),
    Case("uneven-replicas", chain(2), m.vectors, replicas=2, rows=((2, 9), (8, 1), (0, 5))),
    Case("unfused", chain(2), m.vectors, replicas=2, strategy={"fuse_all_reduce_ops": False}),
    Case("recipe", language_model(2), m.tokens, replicas=2, optimizer=m.adamw_recipe),
    Case("interleaved", language_model(4), m.tokens, 2, 1, 3, "VPP", options={"chunks": 2}),
    Case("zero-bubble", language_model(2), m.tokens, replicas=2, schedule="ZBH1"),
    Case("zero-bubble-v", language_model(4, tied=True), m.tokens, schedule="ZBV"),
    Case("zero-bubble-alone", language_model(4), m.tokens, ranks=1, schedule="ZBV"),
    Case("tied", language_model(3, tied=True), m.tokens, 3, 2, optimizer=m.clipped_sgd),
]
SEEDED_APART = Case("seeded-apart", language_model(2, tied=True), m.tokens, 2, 2, seed_by_rank=True)
CASES = [*MATCHING, SEEDED_APART]


@pytest.mark.parametrize("case", MATCHING, ids=str)
def test_matches_one_process(case, trained):
    assert_matches(case, trained(case))


def test_copies_agree_whatever_each_ranks_seed(trained):
    assert len(assert_copies_agree(SEEDED_APART, trained(SEEDED_APART))) == 25


def test_a_rank_holds_only_its_own_parameters(trained):
    first, second = (set(under("after", result)) for result in trained(CASES[0]))
    assert first == {"linear_0.w_0", "linear_0.b_0"}
    assert second == {f"linear_{n}.{kind}_0" for n in (1, 2) for kind in "wb"}


def test_each_replica_reports_its_own_loss_on_all_its_ranks(trained):
    case = next(case for case in CASES if case.name == "uneven-replicas")
    results = trained(case)
    losses = [result["0/loss"] for result in results]
    assert losses[0] == losses[1] != losses[2] == losses[3]
    whole = assert_matches(case, results)["0/loss"]
    np.testing.assert_allclose((2 * losses[0] + 9 * losses[2]) / 11, whole, rtol=1e-5)
