"""No graph of the registry's ops differs from one process in silence."""

import warnings
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from passes.ops import Dims
from passes.ops.registry import RULES, OpRule
from tests.support.harness import assert_matches, train
from tests.support.registry_graphs import PLAIN, Step, case_from, case_of, tried
from transpiler import TranspileError, TranspileWarning


def assert_exact(case):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        warnings.simplefilter("error", TranspileWarning)
        found = train(case, rank=0)
        expected = assert_matches(case, [found])
    for key in (key for key in expected if "/step" in key):
        assert found[key].dtype == expected[key].dtype, key
        near = 1e-5 + 1e-3 * np.abs(expected[key].astype("float64")).max(initial=0)
        assert found[key].shape == expected[key].shape, key
        np.testing.assert_allclose(found[key] * 1.0, expected[key] * 1.0, 0, near, err_msg=key)


def verdict(case):
    """It is exact, or it names a line and `whole_batch`, with which it is."""
    try:
        assert_exact(case)
    except (TranspileWarning, TranspileError) as doubt:
        assert "whole_batch=True" in str(doubt)
        assert ".py:" in str(doubt)
        assert_exact(replace(case, options={"whole_batch": True}))
        return type(doubt).__name__
    return "exact"


@pytest.mark.parametrize(
    ("count", "documented"), [(10, False), pytest.param(300, True, marks=pytest.mark.slow)]
)
def test_each_graph_is_exact_or_says_why_not(count, documented):
    verdicts = Counter()
    for seed in range(count):
        print(case := case_of(seed, documented))
        verdicts[verdict(case)] += 1
    assert verdicts.keys() == {"exact", "TranspileWarning", "TranspileError"}
    assert verdicts["exact"] > count / 3


@pytest.mark.parametrize("use", ["rows", "fetch"])
def test_a_wrong_rule_is_found(use, monkeypatch):
    monkeypatch.setitem(RULES, "flip", OpRule(Dims.elementwise))
    step = tried(Step(PLAIN, (0,), True, 0, (("flip", 0, 0),), "rows", use))
    with pytest.raises(AssertionError, match=r"is off by|step 0"):
        verdict(case_from([step]))
