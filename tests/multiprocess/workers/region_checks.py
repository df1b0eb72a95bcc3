"""Usage: region_checks.py FOLDER LAYOUT CASE... With no case, it runs all, and the optimizers."""

import sys
import warnings
from pathlib import Path

import numpy as np
import pytest

import transpiler
from passes.errors import FeedError, PeerError
from tests.support import layers, own_steps, regions
from tests.support.layers import Net, built, vectors

LAYOUTS = {
    "stages": {},
    "replicas": {"pipeline_degree": 1},
    "sharded": {"pipeline_degree": 1, "sharding": True},
    "tensors": {"pipeline_degree": 1, "tensor_degree": 2},
}
folder, layout, *names = sys.argv[1:]
options = LAYOUTS[layout]


def failure_on_one_rank():
    def code(w, h):
        if len(h.numpy()) == 5:
            raise KeyError("five rows")
        return w.inner(h)

    trainer = transpiler.parallelize(*built(regions.inside(code)), vectors(0), cuts=["b"])
    replica, stages, replicas = transpiler.layout(trainer)
    with pytest.raises(KeyError if stages == [1] else PeerError, match="five rows"):
        trainer.step(layers.share_of(vectors(2), replica, replicas))
    trainer.step(layers.share_of(vectors(0), replica, replicas))


def positions_on_replicas():
    def loss(model, batch):
        return model.a(batch[0]).flatten().gather(batch[1]).square().mean()

    batch = vectors(0)[0], np.array([3, 17, 9]) + transpiler.world().rank
    trainer = transpiler.parallelize(*built(Net), batch, loss=loss)
    with pytest.raises(FeedError, match=r"`input_1` may hold the numbers of rows"):
        trainer.step(batch)


warnings.simplefilter("ignore" if layout == "tensors" else "error", transpiler.TranspileWarning)
for name in names or [*regions.CASES, *own_steps.OPTIMIZERS]:
    print(name, flush=True)
    if name in regions.CASES:
        regions.CASES[name](**options)
    elif name in own_steps.OPTIMIZERS:
        layers.assert_trains_as_eager(Net, optimizer=own_steps.OPTIMIZERS[name], **options)
        own_steps.assert_resumes(name, Path(folder, name), {"pipeline_degree": 2}, options)
    else:
        globals()[name]()
