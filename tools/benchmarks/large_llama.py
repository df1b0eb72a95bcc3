"""A script for `transpiler check`: Llama 2, 7B or 70B, which never gets its weights."""

import argparse
from typing import Any

import numpy as np
import paddle

import transpiler
from examples.llama import MLP, Config, Llama

SIZES = {"7B": (Config(), 1), "70B": (Config(32000, 8192, 28672, 80, 64, 8), 8)}
parser = argparse.ArgumentParser()
parser.add_argument("size", choices=SIZES)
parser.add_argument("--layers", type=int)
parser.add_argument("--regions", action="store_true", help="an eager region in each block")
given = parser.parse_args()
config, tensor_degree = SIZES[given.size]
config.num_hidden_layers = given.layers or config.num_hidden_layers


def checked(layer: Any, x: Any, forward: Any = MLP.forward) -> Any:
    if paddle.isnan(x).any():
        raise ValueError("The block was given NaN.")
    return forward(layer, x)


if given.regions:
    setattr(MLP, "forward", checked)  # noqa: B010
with paddle.LazyGuard():
    model = Llama(config)
clip = paddle.nn.ClipGradByGlobalNorm(1.0)
optimizer = paddle.optimizer.AdamW(1e-4, parameters=model.parameters(), grad_clip=clip)
tokens = np.zeros((32, 2048), "int64")
layout = {"pipeline_degree": 8, "tensor_degree": tensor_degree, "accumulate_steps": 32}
transpiler.parallelize(model, optimizer, (tokens, tokens), **layout)
