"""A script for `transpiler plan --search`: Llama 3 8B on long rows, or LoRA on its 70B."""

import sys
from pathlib import Path

import numpy as np
import paddle

import transpiler

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
from examples.llama import Config, Llama
from examples.lora import WithAdapters

JOBS = {
    "long": (Config(128256, 4096, 14336, 32, 32, 8), 131072),
    "lora": (Config(128256, 8192, 28672, 80, 64, 8), 4096),
}
config, length = JOBS[sys.argv[1]]
paddle.set_default_dtype("bfloat16")
with paddle.LazyGuard():
    model = WithAdapters(Llama(config), 16) if sys.argv[1] == "lora" else Llama(config)
optimizer = paddle.optimizer.AdamW(1e-4, parameters=model.parameters())
tokens = np.zeros((8, length), "int64")
transpiler.parallelize(model, optimizer, (tokens, tokens))
