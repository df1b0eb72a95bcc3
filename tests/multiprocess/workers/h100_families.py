"""PaddleFormers' models on the simulated H100. Arguments: FAMILY:ROUTE..., for 2 × 2 ranks."""

import math
import sys
from functools import partial

import transpiler
from tests.support import families
from tests.support.simulated_device import h100
from tests.support.simulated_device.following import assert_follows_eager

O2 = {"amp": True, "amp_configs": {"use_pure_fp16": True, "use_pure_bf16": True}}
FASTEST = {"_attn_implementation": "flashmask", "fuse_swiglu": True}
# The config, the dtype that the model is built in, the options, and the kernel for attention.
ROUTES = {
    "fastest": (FASTEST, "bfloat16", {}, "flashmask_attention_v2"),
    "fastest_from_float32": (FASTEST, "float32", O2, "flashmask_attention_v2"),
    "sdpa": ({"_attn_implementation": "sdpa"}, "bfloat16", {}, "flash_attn"),
    "sdpa_from_float32": ({"_attn_implementation": "sdpa"}, "float32", O2, "flash_attn"),
    "default": ({}, "bfloat16", {}, "softmax"),
}


def check(family, route):
    settings, dtype, options, kernel = ROUTES[route]
    if settings is FASTEST and family == "ernie4_5":
        settings = {**settings, "apply_rope_fusion": True}
    if family == "gemma3_text":  # which has another activation, and only `eager` heeds its scale
        settings = {**settings, "fuse_swiglu": False}
    scale = {"query_pre_attn_scalar": 8} if family == "gemma3_text" else {}
    run = assert_follows_eager(
        partial(families.build, family, **settings, **scale),
        partial(families.build, family, **families.ON_CPU, **scale),
        partial(families.padded, sparse=route.startswith("fastest")),
        dtype,
        loss=families.first,
        pipeline_degree=2,
        tensor_degree=2,
        **options,
    )
    layout = transpiler.layout(run.trainer)
    assert not layout.eager and not layout.whole_batch, layout
    assert transpiler.world().reduce_mean(float(any(name == kernel for name, _ in run.traffic)))
    whole = families.build(family, **families.ON_CPU).state_dict()
    matrices = {key: shape for key, shape in layout.parameters.items() if len(shape) == 2}
    assert [k for k, shape in matrices.items() if 2 * math.prod(shape) != whole[k].size] == []
    print("passed", family, route, run.waits[-1])


h100.answer_as_cuda()
for case in sys.argv[1:]:
    check(*case.split(":"))
