"""A long run of ops becomes several programs, and equal ones share an executor."""

from dataclasses import replace

import paddle
import pytest

from passes.ir import OPAQUE, Type
from tests.support import models as m
from tests.support.harness import Case, assert_matches, train
from tests.support.text_ir import parse_ops
from transpiler.runtime import pieces
from transpiler.runtime.pipeline import Pipeline
from transpiler.runtime.units import units_of

LAYER = "a{0} = relu(h{0})\nb{0} = tanh(a{0})\nc{0} = add(a{0}, b{0})\nh{1} = add(h{0}, c{0})\n"
LAYERS = [LAYER.format(n, n + 1) for n in range(100)]


def cut(text, **types):
    ops = parse_ops("\n".join(f"update {line}" for line in "".join(text).splitlines()))
    names = {name for op in ops for name in (*op.inputs, *op.outputs)}
    found = [*pieces.in_pieces(units_of(ops), dict.fromkeys(names, Type("float32")) | types, ())]
    assert tuple(op for unit in found for op in unit.ops) == ops
    return found


def test_a_short_run_stays_whole():
    assert len(cut(LAYERS[:20])) == 1


def test_cuts_fall_between_layers():
    _, *rest = cut(LAYERS)
    assert len(rest) > 3
    assert {(len(unit.reads), unit.reads[0][0]) for unit in rest} == {(1, "h")}


@pytest.mark.parametrize(
    "first, types",
    [("s = while(h0)\n", {"s": Type(OPAQUE)}), ("s = relu(h0)\ns = reshape_(s)\n", {})],
)
def test_some_values_never_cross(first, types):
    whole, *rest = cut([first, *LAYERS[:60], "t = relu(s)\n", *LAYERS[60:]], **types)
    assert rest and {"s", "t"} <= set(whole.defines)


def test_equal_layers_train_their_own_weights_on_one_executor(monkeypatch):
    for name, value in {"_LONG": 0, "_SHORTEST": 30, "_LONGEST": 120, "_MOST_STRETCH": 1}.items():
        monkeypatch.setattr(pieces, name, value)

    def counts(run):
        built = Pipeline.find(run.main).here.last_runner.interpreter._executables.values()
        return {
            "programs": len(built),
            "executors": len({id(getattr(x, "form", x)) for x in built}),
        }

    def adam():
        return paddle.optimizer.AdamW(0.01, epsilon=1e-3)

    case = Case("deep", lambda: m.language_model(1, 6), m.tokens, 1, optimizer=adam)
    result = train(replace(case, after=counts), 0)
    assert result["executors"] < result["programs"] * 2 / 3
    assert_matches(case, [result])
