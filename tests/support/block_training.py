"""Trains the models of `blocks` on their text, under any layout."""

import transpiler
from tests.support import layers
from tests.support.blocks import text
from tests.support.layers import adam, assert_same_weights, built, weights_of


def stage(number, **configs):
    return {"sharding": True, "sharding_configs": {"stage": number, **configs}}


def start(model, optimizer, **options):
    return transpiler.parallelize(model, optimizer, text(0), accumulate_steps=2, **options)


def step(trainer, number):
    replica, _, replicas = transpiler.layout(trainer)
    return trainer.step(layers.share_of(text(number), replica, replicas))


def assert_merges_gradients(make, **options):
    reference, optimizer = built(make, adam)
    merge = {"gradient_merge": True, "gradient_merge_configs": {"k_steps": 2}}
    trainer = start(*built(make, adam), **merge, **options)
    for number in range(2):
        step(trainer, number)
        (layers.eager_loss(reference, text(number)) / 2).backward()
    optimizer.step()
    assert_same_weights(transpiler.state_dict(trainer), weights_of(reference), 1e-3)


def assert_resumes_under_each(make, layouts, folder):
    """Each layout takes one step, and hands on to the next. Returns the last trainer."""
    reference, optimizer = built(make, adam)
    for number, layout in enumerate(layouts):
        layers.eager_step(reference, optimizer, text(number))
        trainer = start(*built(make, adam), **layout)
        assert transpiler.load_checkpoint(folder, trainer, missing_ok=True).step == number
        step(trainer, number)
        transpiler.save_checkpoint(folder, trainer)
        assert_same_weights(transpiler.state_dict(trainer), weights_of(reference), 1e-3)
    return trainer
