"""Two ranks that read their own copies of a file, and save over a folder. Argument: a folder."""

import os
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

import transpiler
from passes.errors import CheckpointError
from tests.support import layers
from tests.support.layers import Net, built, vectors

FOLDER, WORLD = Path(sys.argv[1]), transpiler.world()
own, shared = FOLDER / f"{WORLD.rank}.safetensors", FOLDER / "weights"

for degree in (1, 2):  # two replicas, and then two stages
    trainer = transpiler.parallelize(*built(Net), vectors(0), pipeline_degree=degree)
    weights = {key: array + 1 for key, array in transpiler.state_dict(trainer).items()}
    save_file(weights, own)
    transpiler.load_weights(trainer, own)
    save_file(weights | {"b.bias": weights["b.bias"] + WORLD.rank}, own)
    with pytest.raises(CheckpointError, match=r"0.safetensors on rank 0 .* differ in `b.bias`"):
        transpiler.load_weights(trainer, own)
    save_file({"b.weight": weights["b.weight"]}, own, {"format": ("np", "pt")[WORLD.rank]})
    with pytest.raises(CheckpointError, match="layout"):
        transpiler.load_weights(trainer, own, strict=False)
    layers.assert_same_weights(transpiler.state_dict(trainer), weights, 0)

    transpiler.save_weights(trainer, shared)
    before = sorted(os.listdir(shared))
    assert len(before) == degree + 1
    transpiler.set_state_dict(trainer, {"c.bias": [np.nan]}, strict=False)
    with pytest.raises(CheckpointError, match=r"`c.bias` would be NaN"):
        transpiler.save_weights(trainer, shared)
    WORLD.barrier()
    assert sorted(os.listdir(shared)) == before
    transpiler.load_weights(trainer, shared)
    layers.assert_same_weights(transpiler.state_dict(trainer), weights, 0)
