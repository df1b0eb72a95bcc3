"""Trains in 16 bits on the simulated H100, beside float32 eager training on the CPU."""

from typing import NamedTuple

import numpy as np
import paddle

import transpiler
from tests.support import layers
from tests.support.layers import default_dtype
from tests.support.simulated_device import h100
from transpiler.bindings.arrays import widened


class Run(NamedTuple):
    trainer: object
    traffic: dict  # of the last step
    waits: list  # of each step


def momentum(model):
    clip = paddle.nn.ClipGradByGlobalNorm(1.0)
    return paddle.optimizer.Momentum(0.02, parameters=model.parameters(), grad_clip=clip)


def assert_follows_eager(make, plain, batch, dtype="bfloat16", steps=3, loss=None, **options):
    """`plain` makes the same model as `make` from ops that the CPU has.

    Each weight's whole change is compared, which is less than 16 bits of that weight could show.
    """
    with default_dtype(dtype):
        model, optimizer = layers.built(make, momentum)
    start = {key: widened(array) for key, array in layers.weights_of(model).items()}
    with paddle.device.device_guard("cpu"):
        reference, its_optimizer = layers.built(plain, momentum)
        reference.set_state_dict(start)
        wanted = [layers.eager_step(reference, its_optimizer, batch(n), loss) for n in range(steps)]
    with default_dtype(dtype), h100.counting_waits() as waits:
        options = {"accumulate_steps": 2, "loss": loss, **options}
        trainer = transpiler.parallelize(model, optimizer, batch(0), **options)
        replica, _, replicas = transpiler.layout(trainer)
        for step in range(steps):
            h100.take_traffic()
            trainer.step(layers.share_of(batch(step), replica, replicas))
            traffic = h100.take_traffic()
            np.testing.assert_allclose(transpiler.last_step(trainer).loss, wanted[step], 0.01)
    with trainer.gathered():
        for key, parameter in model.named_parameters():
            master = optimizer._master_weights.get(parameter.name, parameter).numpy()
            moved = reference.state_dict()[key].numpy() - start[key]
            gap = np.linalg.norm(master - start[key] - moved) / np.linalg.norm(moved)
            assert gap < 0.06, (key, gap)
            np.testing.assert_allclose(widened(parameter.numpy()), master, 2**-7, 1e-7)
    return Run(trainer, traffic, waits)
