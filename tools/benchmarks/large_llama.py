"""A script for `transpiler check`: Llama 2, 7B or 70B, which never gets its weights."""

import sys

import numpy as np
import paddle

import transpiler
from examples.llama import Config, Llama

SIZES = {"7B": (Config(), 1), "70B": (Config(32000, 8192, 28672, 80, 64, 8), 8)}
config, tensor_degree = SIZES[sys.argv[1]]
with paddle.LazyGuard():
    model = Llama(config)
clip = paddle.nn.ClipGradByGlobalNorm(1.0)
optimizer = paddle.optimizer.AdamW(1e-4, parameters=model.parameters(), grad_clip=clip)
tokens = np.zeros((32, 2048), "int64")
layout = {"pipeline_degree": 8, "tensor_degree": tensor_degree, "accumulate_steps": 32}
transpiler.parallelize(model, optimizer, (tokens, tokens), **layout)
