"""Planned pipelines train as one process does, and a real step can be drawn."""

import json
import tempfile
import time
from pathlib import Path
from unittest import mock
from xml.etree import ElementTree

import numpy as np
import paddle
import pytest

import transpiler
from tests.support import models as m
from tests.support.harness import Case, assert_matches, under

SKEW = 1000.0


def tied():
    return m.language_model(None, layers=2, tied=True, ignore_index=3)


def marked_in_part():
    with m.on(0):
        h = m.dense(m.dense(m.dense(m.features())))
    return m.classify(m.dense(h))


def penalised():
    loss = m.classify(m.dense(m.dense(m.dense(m.features()))))
    weights = paddle.static.default_main_program().global_block().all_parameters()
    return loss + 0.1 * paddle.add_n([weight.square().sum() for weight in weights])


def record(run):
    """Rank 1's clock is far ahead, as that of another host may be."""
    if run.replica is None:
        return {}
    rank, clock = transpiler.world().rank, time.perf_counter
    with tempfile.TemporaryDirectory() as folder:
        with mock.patch.object(time, "perf_counter", lambda: clock() + SKEW * rank):
            run.executor.run(run.main, feed=run.case.feed(0, 0))
            transpiler.save_trace(run.main, f"{folder}/step.json")
        transpiler.save_trace(run.main, Path(folder) / "step.svg")
        for path, words in ((f"{folder}/no/step.svg", "cannot write"), ("a.png", "ends in .json")):
            with pytest.raises(transpiler.TranspileError, match=words):
                transpiler.save_trace(run.main, path)
        return {path.name: np.array(path.read_text()) for path in Path(folder).iterdir()}


TWO = {"pipeline_degree": 2}
PARTLY = Case("marked-in-part", marked_in_part, m.vectors, options=TWO, after=record)
CASES = [
    Case("tied", tied, m.tokens, options=TWO),
    Case("tied-auto", tied, m.tokens, schedule="auto", options=TWO),
    Case("three-chunks", tied, m.tokens, schedule="auto", options={**TWO, "chunks": 3}),
    Case("recomputed", tied, m.tokens, schedule="auto", options=TWO, strategy={"recompute": True}),
    Case("penalised", penalised, m.vectors, schedule="ZBH1", options=TWO),
    PARTLY,
]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_matches_one_process(case, trained):
    results = trained(case)
    reference = assert_matches(case, results)
    assert all(0 < len(under("after", each)) < len(under("after", reference)) for each in results)


def test_the_marked_layers_stay_on_their_rank(trained):
    assert {f"linear_{i}.w_0" for i in range(3)} <= under("after", trained(PARTLY)[0]).keys()


def test_a_trace_has_all_ranks_on_one_clock(trained):
    first, second = trained(PARTLY)
    assert "step.json" not in second
    assert ElementTree.fromstring(first["step.svg"].item()).tag.endswith("svg")
    events = [e for e in json.loads(first["step.json"].item())["traceEvents"] if e["ph"] == "X"]
    starts = {(event["pid"], event["name"]): event["ts"] for event in events}
    assert max(starts.values()) < SKEW * 1e6 / 10
    for batch in range(PARTLY.micro_batches):
        assert starts[0, f"F{batch}"] < starts[0, f"BW{batch}"]
        assert starts[1, f"F{batch}"] < starts[1, f"BW{batch}"] < starts[1, "update"]
