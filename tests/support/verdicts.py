"""Holds a graph to the promise. As a script, it does so for the first N, on tensor ranks."""

import sys
import warnings
from dataclasses import replace

import numpy as np

from tests.support.harness import assert_matches, train
from tests.support.registry_graphs import case_of
from transpiler import TranspileWarning, layout, world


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
    return found


def verdict(case):
    """It must be exact. Says whether that took weights out of the pipeline."""
    noted = replace(case, after=lambda run: {} if run.replica is None else unpipelined(run))
    return "whole batch" if assert_exact(noted)["unpipelined"] else "exact"


def unpipelined(run):
    return {"unpipelined": len(layout(run.main).whole_batch)}


if __name__ == "__main__":
    for seed in range(int(sys.argv[1])):
        print(seed, case := case_of(seed, tensor=world().size, options={"pipeline": False}))
        print(verdict(case))
