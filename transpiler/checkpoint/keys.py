"""A Layer's keys, which unlike Paddle's names do not depend on the order of making layers."""

import re
from typing import Any

import paddle

from passes.errors import CheckpointError
from transpiler.checkpoint.holdings import Holdings, holdings, statistics
from transpiler.checkpoint.refusals import some
from transpiler.runtime.pipeline import Pipeline


def names_by_key(pipeline: Pipeline, layer: Any) -> dict[str, str]:
    graph = pipeline.imported.graph
    names = {name: name for name, state in graph.state.items() if state.kind != "optimizer"}
    if pipeline.layer is not None and layer in (None, pipeline.layer):
        return pipeline.keys
    if layer is None:
        return names
    if not isinstance(layer, paddle.nn.Layer):
        raise CheckpointError(f"`layer` is a {type(layer).__name__}. Give a paddle.nn.Layer.")
    by_key = {key: pipeline.name_of(value) for key, value in layer.state_dict().items()}
    if foreign := [key for key, name in by_key.items() if name not in names]:
        raise CheckpointError(
            f"The program does not have the layer's {some(foreign)}. Give a layer that was built "
            "in this program before minimize, or one that the trainer's model or loss uses."
        )
    return by_key


def checkpoint_state(pipeline: Pipeline, layer: Any) -> Holdings:
    """What a checkpoint holds. A weight, and the state named after it, go by its first key."""
    state = holdings(pipeline)
    if layer is None and pipeline.layer is None:
        return state
    keys = {name: key for key, name in reversed(names_by_key(pipeline, layer).items())}
    constants = pipeline.program.given - keys.keys() - statistics(pipeline)  # the script has them

    def key_of(name: str) -> str:
        ends = [len(name), *reversed([match.start() for match in re.finditer("[_@]", name)])]
        if state[name].kind != "optimizer":
            return keys.get(name, name)
        return next((keys[name[:end]] + name[end:] for end in ends if name[:end] in keys), name)

    return {key_of(name): state[name] for name in sorted(state.keys() - constants, key=key_of)}
