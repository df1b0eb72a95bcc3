"""FAMILY FOLDER: takes FOLDER/before through a step on FOLDER/tokens.npy, on 2 × 2 ranks."""

import sys
from pathlib import Path

import numpy as np
import paddle

import transpiler
from tests.support import families, layers

family, folder = sys.argv[1], Path(sys.argv[2])
config_class, model_class = families.classes_of(family)
config = config_class.from_pretrained(str(folder / "before"))
for name, value in families.ON_CPU.items():
    setattr(config, name, value)
tokens = np.load(folder / "tokens.npy")
axis = "expert_degree" if family in families.MIXTURES else "tensor_degree"
batch = {"input_ids": tokens[:, :-1], "labels": tokens[:, 1:]}


def trainer_for(model):
    optimizer = paddle.optimizer.SGD(0.5, parameters=model.parameters())
    options = {"pipeline_degree": 2, axis: 2, "accumulate_steps": 2}
    return transpiler.parallelize(model, optimizer, batch, loss=families.first, **options)


with paddle.LazyGuard():
    model = model_class(config)
trainer = trainer_for(model)
assert transpiler.load_weights(trainer, folder / "before").unexpected == []
replica, _, replicas = transpiler.layout(trainer)
trainer.step(layers.share_of(batch, replica, replicas))
for _ in range(2):  # the second save replaces the first
    transpiler.save_weights(trainer, folder / "after", format="torch")

# A model that has loaded no folder brings its own config.
other = trainer_for(model_class(config))
transpiler.set_state_dict(other, transpiler.state_dict(trainer))
transpiler.save_weights(other, folder / "own_config", format="torch")
