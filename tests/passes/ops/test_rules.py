"""Holds the registry against Paddle: its source for which ops there are, and its kernels."""

import contextlib
import re
from collections import defaultdict
from pathlib import Path

import numpy as np
import paddle
import pytest

from passes.ir import Op, Type
from passes.ops import Dims
from passes.ops.registry import ALL, RULES, OpRule, dims_of, has_rule, rule_of
from tests.support.api_calls import built, call, documented_calls
from tests.support.kernels import imported, new_uses, values_for
from tests.support.more_calls import more_calls
from tests.support.scripting import fresh_programs

MATRIX = np.random.default_rng(0).uniform(0.1, 0.9, (3, 4)).astype("float32")
PADDLE = Path(paddle.__file__).parent
SOURCES = (
    "nn/**/*.py vision/models/*.py vision/ops.py geometric/**/*.py optimizer/*.py tensor/*.py "
    "fft.py signal.py distribution/*.py metric/*.py pir/math_op_patch.py base/variable_index.py"
).split()
# They exchange tokens between ranks, or take sparse tensors, which the IR does not hold.
LEFT_OUT = set(
    "all_reduce moe_permute moe_unpermute sparse_indices sparse_to_dense sparse_values".split()
)
CONTROL_FLOW = ("if", "while")  # the analysis reads their blocks


def test_every_op_that_the_api_can_emit_has_a_rule():
    """The source also shows the branches that only a CUDA build takes."""
    named = {*paddle.tensor.tensor_method_func, *paddle.nn.functional.__all__}
    emitted = {name for name in named if not name.endswith("_")}  # some are bound in C++
    for file in (file for pattern in SOURCES for file in PADDLE.glob(pattern)):
        text = file.read_text()
        emitted.update(re.findall(r"(?<!legacy)_C_ops\.(\w+)", text))
        for names in re.findall(r"from paddle._C_ops import (\([^)]*\)|.*)", text):
            emitted.update(re.findall(r"\w+", names))
    emitted &= set(dir(paddle.base.core.pir.ops))
    assert len(emitted) > 400
    assert {
        type for type in emitted if not has_rule(type) and type.rstrip("_") not in LEFT_OUT
    } == set()


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    "LeNet alexnet vgg11 resnet18 resnext50_32x4d mobilenet_v1 mobilenet_v2 mobilenet_v3_small "
    "densenet121 googlenet inception_v3 shufflenet_v2_swish squeezenet1_0".split(),
)
def test_rules_fit_the_ops_of_a_vision_model(name):
    with fresh_programs() as (main, _):
        shape = [1, 28, 28] if name == "LeNet" else [3, 224, 224]
        getattr(paddle.vision.models, name)()(paddle.static.data("x", [-1, *shape]))
        importer = imported(main)
    assert {op.type for op in importer.ops if not dims_of(op, importer.types)} == set()


def faults_of(calls):
    """What the kernels contradict, and the op types that they were cut or run for."""
    faults, seen, was_cut, splits = [], set(), set(), defaultdict(set)
    with fresh_programs():
        for each in calls:
            if (program := built(each)) is None:
                continue
            importer = imported(program)
            for op in importer.ops:
                # With its axis in a tensor, nothing can be said of an op.
                if not (
                    dims_of(op, importer.types) or op.type in CONTROL_FLOW or "axis" in op.slots
                ):
                    faults.append(f"{each.name}: no rule fits `{op.type}`")
            for kernel, arrays, results in new_uses(importer, values_for(each, importer), seen):
                type, where = kernel.op.type, f"{each.name}: `{kernel.op.type}`"
                for label, holds in kernel.cuts(arrays, results):
                    was_cut.add(type)
                    faults += [f"{where} cannot be cut along {label}"] * (not holds)
                if results and results[0] is not None:
                    faults += [f"{where} is not linear"] * (not kernel.is_linear(arrays, results))
                    if rule_of(type).moves and not kernel.only_moves(arrays, results):
                        faults.append(f"{where} does more than move elements")
                    if (found := keeps_rows_after_all(kernel, arrays, results)) is not None:
                        splits[type].add(found)
    return faults, was_cut, {type for type, found in splits.items() if found == {True}}


def keeps_rows_after_all(kernel, arrays, results):
    """If the rule needs the first axis whole: whether the kernel can do without."""
    dims, rows = kernel.dims, arrays[0].shape[:1]
    if dims.structure or dims.indexes or dims.unread or kernel.op.random or rows <= (1,):
        return None
    label = dims.inputs[0][0]
    is_whole = label is None or label in dims.needed
    if not is_whole or results[0].shape[:1] != rows or any(a.dtype.kind == "i" for a in arrays):
        return None
    axes = [0 if array.shape[:1] == rows else None for array in arrays]
    with contextlib.suppress(ValueError, RuntimeError, IndexError):
        return kernel.splits(arrays, axes, [0])
    return False


def test_rules_hold_on_the_kernels():
    calls = more_calls()
    with fresh_programs():
        assert [each.name for each in calls if built(each) is None] == []
    faults, was_cut, too_careful = faults_of(calls)
    assert faults == []
    assert len(was_cut) > 80
    # The first works on memory, and the second guesses from the sizes whether it has vectors.
    # The others mix the matrices of a stack only in their gradients.
    assert too_careful == {"coalesce_tensor", "solve", "eigh", "eigvalsh"}


@pytest.mark.slow
def test_rules_hold_for_the_examples_in_paddles_manual():
    # The example of `istft` fails in static mode, and that of `unfold` is large.
    calls = [each for each in documented_calls() if not each.name.startswith(("istft", "unfold#0"))]
    faults, was_cut, too_careful = faults_of(calls)
    assert faults == []
    assert len(was_cut) > 200
    assert too_careful == set()


@pytest.mark.parametrize(
    ("function", "wrong", "fault"),
    [
        (paddle.nn.functional.softmax, OpRule(Dims.elementwise), "cannot be cut along .0"),
        (paddle.max, OpRule(lambda op, types: Dims.parse("...+ -> *")), "cannot be cut along"),
        (paddle.tanh, OpRule(Dims.elementwise, linear=ALL), "is not linear"),
        (paddle.tanh, OpRule(Dims.elementwise, moves=True), "does more than move"),
        (paddle.tanh, OpRule(lambda op, types: Dims.parse("a -> a")), "no rule fits"),
    ],
)
def test_a_wrong_rule_is_found(function, wrong, fault, monkeypatch):
    monkeypatch.setitem(RULES, function.__name__.lstrip("_"), wrong)
    assert fault in faults_of([call("wrong", function, MATRIX)])[0][0]


def test_a_rule_that_is_too_careful_is_found(monkeypatch):
    monkeypatch.setitem(RULES, "tanh", OpRule(lambda op, types: Dims.parse("* -> *")))
    assert faults_of([call("careful", paddle.tanh, MATRIX)])[2] == {"tanh"}


# With no CPU kernel, Paddle does not even build these. Each has its operands and first result.
ON_ACCELERATORS = {
    "flash_attn": "q=b,5,2,8 k=b,5,2,8 v=b,5,2,8 attn_mask=b,1,5,5 out=b,5,2,8",
    "flash_attn_qkvpacked": "qkv=b,5,3,2,8 attn_mask=b,1,5,5 out=b,5,2,8",
    "flash_attn_v3": "q=b,5,2,8 k=b,5,2,8 v=b,5,2,8 q_descale_=b,2 out=b,5,2,8",
    "flashmask_attention": "q=b,5,2,8 k=b,5,2,8 v=b,5,2,8 startend_row_indices=b,1,5,1 out=b,5,2,8",
    "memory_efficient_attention": "query=b,5,2,8 key=b,5,2,8 value=b,5,2,8 bias=b,2,5,5 "
    "output=b,5,2,8",
    "fused_rotary_position_embedding": "q=b,5,2,8 k=b,5,2,8 sin=1,5,1,8 cos=1,5,1,8 "
    "position_ids=b,5 out_q=b,5,2,8",
    "rms_norm": "x=b,5,8 scale=8 y=b,5,8",
    "fused_rms_norm_ext": "x=b,5,8 scale=8 y=b,5,8",
    "fused_dropout_add": "x=b,5,8 y=b,5,8 out=b,5,8",
    "margin_cross_entropy": "logits=b,4 label=b softmax=b,4",
    "depthwise_conv2d_bias": "input=b,4,6,6 filter=4,1,3,3 bias=4 out=b,4,4,4",
    "weight_only_linear": "x=b,5,8 weight=4,8 weight_scale=4 out=b,5,4",
}


@pytest.mark.parametrize("type", ON_ACCELERATORS)
def test_the_rule_of_an_accelerators_op_fits_its_signature(type):
    shapes = dict(each.split("=") for each in ON_ACCELERATORS[type].split())
    *operands, result = shapes
    headers = "".join(
        file.read_text() for file in PADDLE.glob("include/paddle/phi/api/include/*api.h")
    )
    declared = re.findall(r"& (\w+)", re.search(rf" {type}\((.*)", headers)[1])
    assert [name for name in declared if name in operands] == operands
    types = {
        n: Type("float16", tuple(map(int, shape.replace("b", "-1").split(","))))
        for n, shape in shapes.items()
    }
    attrs = {"time_major": False, "normalized_shape": (8,)}
    dims = dims_of(Op(type, tuple(operands), (result,), attrs, slots=tuple(shapes)), types)
    rows = dims.outputs[0][0]
    assert rows not in (None, *dims.needed)
    assert [labels[0] == rows for labels in dims.inputs] == [shapes[n][0] == "b" for n in operands]


@pytest.mark.slow
def test_no_op_loses_a_gradient_that_it_has_in_eager_mode():
    lost, compared = [], 0
    for each in documented_calls():
        paddle.disable_static()
        tensors = [paddle.to_tensor(a, stop_gradient=a.dtype.kind != "f") for a in each.arrays]
        with contextlib.suppress(ValueError, RuntimeError):  # it works in place on its operand
            if not (results := each(tensors)) or any(r.stop_gradient for r in results[:1]):
                continue
            with fresh_programs():
                program = built(each)
            ops = program.global_block().ops if program else ()
            # Autodiff raises at any other op that has no gradient.
            silent = [op for op in ops if paddle.core.is_forward_only(op) and op.num_operands()]
            if silent:
                compared += 1
                lost += [each.name] * (not _has_static_gradient(each))
    assert compared > 20
    assert lost == []


def _has_static_gradient(each):
    with fresh_programs():
        inputs = [paddle.static.data(f"x{n}", a.shape, a.dtype) for n, a in enumerate(each.arrays)]
        floats = [value for value, a in zip(inputs, each.arrays) if a.dtype.kind == "f"]
        for value in floats:
            value.stop_gradient = False
        gradients = paddle.autograd.ir_backward.grad(each(inputs)[0], floats, allow_unused=True)
    return any(gradient is not None for gradient in gradients)
