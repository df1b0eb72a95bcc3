"""A head that works in chunks, against eager training. Arguments: JSON of each layout."""

import json
import sys
from functools import partial

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn

from tests.support import layers
from transpiler.runtime.pipeline import Pipeline

WORDS = 4 * 4096 + 5


class Words(nn.Layer):
    def __init__(self, is_tied):
        super().__init__()
        self.table, self.body = nn.Embedding(WORDS, 4), nn.Linear(4, 4)
        self.head = None if is_tied else nn.Linear(4, WORDS)

    def forward(self, tokens, labels):
        x = self.body(self.table(tokens) * 100).tanh()
        if self.head:
            return F.cross_entropy(self.head(x), labels)
        logits = paddle.matmul(x, self.table.weight, transpose_y=True).reshape([-1, WORDS])
        return F.cross_entropy(logits, labels.flatten(), ignore_index=0)


def batch(step):
    text = np.random.default_rng(step).integers(WORDS, size=(4, 6 + step))
    text[0, 1:5] = 0, 4095, 4096, WORDS - 1
    return text[:, :-1].copy(), text[:, 1:].copy()


for options in map(json.loads, sys.argv[1:]):
    for is_tied in (False, True):
        options = {"pipeline_degree": 1, "steps": 2, "tolerance": 5e-4, **options}
        trainer, _ = layers.assert_trains_as_eager(partial(Words, is_tied), batch, **options)
        program = Pipeline.find(trainer).program
        made = (program.types[name].shape for op in program.ops for name in op.outputs if name)
        assert not [shape for shape in made if shape[-1:] == (WORDS,) and -1 in shape], options
