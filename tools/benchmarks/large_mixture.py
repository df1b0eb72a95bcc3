"""A script for `transpiler plan`: the sizes of Qwen3-30B-A3B, with so many layers and experts.

A third argument stacks the experts' weights.
"""

import sys

import numpy as np
import paddle

import transpiler
from examples.llama import Config
from tools.benchmarks.mixture import with_experts

layers, experts = map(int, sys.argv[1:3])
with paddle.LazyGuard():
    model = with_experts(
        Config(151936, 2048, 768, layers, 32, 4, 128), experts, 8, bool(sys.argv[3:])
    )
clip = paddle.nn.ClipGradByGlobalNorm(1.0)
optimizer = paddle.optimizer.AdamW(1e-4, parameters=model.parameters(), grad_clip=clip)
tokens = np.zeros((2, 4096), "int64")
bfloat16 = {"amp": True, "amp_configs": {"use_pure_bf16": True}}
transpiler.parallelize(model, optimizer, (tokens, tokens), **bfloat16)
