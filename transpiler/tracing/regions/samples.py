"""Plausible contents for a trace's values, with no need of the weights.

What the batch alone decides is computed. Noise stands in for what a weight leads to, and the ops
after that are run on it, so that indices are in range and probabilities add up.
"""

import functools
import math
from collections import deque
from collections.abc import Mapping, Sequence

import numpy as np

from passes.ir import Type
from transpiler.bindings import eager_memory, pir
from transpiler.bindings.arrays import converted
from transpiler.frontend.eager_regions import note_on
from transpiler.tracing.recording import Recording
from transpiler.tracing.regions.weights_in_use import SMALL
from transpiler.tracing.subgraphs import Subgraph

_MOST_OPS = 64  # that are run on noise
_UNKNOWN_SIZE = 2


def samples(
    run: Recording,
    values: Sequence[pir.Value],
    known: Mapping[int, np.ndarray],
    budget: float = _MOST_OPS,
) -> list[np.ndarray]:
    """`known` has the contents of some values, by identity."""
    ops, weighted = [*run.block.ops], set[int]()
    for op in ops:
        read = [*map(pir.identity, pir.read_by(op))]
        if note_on(op) or any(each in weighted or _is_weight(run, each) for each in read):
            weighted.update(map(pir.identity, op.results()))
    chosen: set[int] = set()
    given: dict[int, tuple[pir.Value, np.ndarray]] = {}
    waiting, places = deque(values), {op.id(): n for n, op in enumerate(ops)}
    while waiting:
        value = waiting.popleft()
        identity, op = pir.identity(value), value.get_defining_op()
        if identity in given or op.id() in chosen:
            continue
        is_noisy = identity in weighted and pir.type_of(value).is_float
        reads_weight = any(_is_weight(run, pir.identity(each)) for each in pir.read_by(op))
        if identity in known:
            given[identity] = value, known[identity]
        elif identity in run.inputs:
            given[identity] = value, run.sizes.sample(run.inputs[identity])
        elif identity in run.state_names:
            given[identity] = value, _of_state(run, run.state_names[identity])
        elif note_on(op) or (
            is_noisy and pir.type_of(value).is_static and (reads_weight or budget <= 0)
        ):
            seed = places[op.id()] + value.index()  # the same, whatever else is asked for
            given[identity] = value, noise(pir.type_of(value), seed)
        else:
            chosen.add(op.id())
            budget -= is_noisy
            waiting += pir.read_by(op)
    arrays = {identity: array for identity, (_, array) in given.items()}
    if wanted := [each for each in values if pir.identity(each) not in given]:
        inputs = {f"given_{n}": value for n, (value, _) in enumerate(given.values())}
        subgraph = Subgraph([op for op in ops if op.id() in chosen], inputs, wanted)
        arrays.update(zip(map(pir.identity, wanted), subgraph(dict(zip(inputs, arrays.values())))))
    return [arrays[pir.identity(each)] for each in values]


def noise(type: Type, seed: int = 0, scale: float = 0.5, is_positive: bool = False) -> np.ndarray:
    """Zeros, for integers."""
    shape = [_UNKNOWN_SIZE if size < 0 else size for size in type.shape]
    draws = np.roll(_draws(), 97 * seed) * np.float32(scale if type.is_float else 0)
    flat = np.resize(np.abs(draws) if is_positive else draws, math.prod(shape))
    return converted(flat.reshape(shape), type.dtype)


@functools.cache
def _draws() -> np.ndarray:
    return np.random.default_rng(0).normal(size=100_003).astype("float32")


def _is_weight(run: Recording, identity: int) -> bool:
    name = run.state_names.get(identity)
    return name is not None and (
        run.weights.type_of(name).size > SMALL or name in run.weights.keyed
    )


def _of_state(run: Recording, name: str) -> np.ndarray:
    tensor = run.weights.tensors[name]
    if eager_memory.has_data(tensor):
        return np.asarray(tensor.numpy())
    return noise(run.weights.type_of(name), is_positive=True)
