"""A script for `transpiler check`: Llama 2 7B, which never gets its weights."""

import numpy as np
import paddle

import transpiler
from examples.llama import Config, Llama

with paddle.LazyGuard():
    model = Llama(Config())
clip = paddle.nn.ClipGradByGlobalNorm(1.0)
optimizer = paddle.optimizer.AdamW(1e-4, parameters=model.parameters(), grad_clip=clip)
tokens = np.zeros((32, 2048), "int64")
transpiler.parallelize(model, optimizer, (tokens, tokens), pipeline_degree=8, accumulate_steps=32)
