"""Holds a graph to the promise. As a script, it does so for the first N, on tensor ranks."""

import sys
import warnings
from dataclasses import replace

import numpy as np

from tests.support.harness import assert_matches, train
from tests.support.registry_graphs import case_of
from transpiler import TranspileError, TranspileWarning, world


def assert_exact(case):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        warnings.simplefilter("error", TranspileWarning)
        warnings.filterwarnings("ignore", "tensor_degree=")  # little can be split
        found = train(case, rank=world().rank)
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
        assert_exact(replace(case, options={**case.options, "whole_batch": True}))
        return type(doubt).__name__
    return "exact"


if __name__ == "__main__":
    for seed in range(int(sys.argv[1])):
        print(seed, case := case_of(seed, tensor=world().size, options={"pipeline": False}))
        print(verdict(case))
