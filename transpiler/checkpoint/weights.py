"""The whole model's weights, although each rank holds only its share."""

import warnings
import zlib
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np

from passes.errors import CheckpointError, TranspileWarning
from passes.ir import Type
from passes.mesh import Mesh
from passes.rewrites.precision.keep_masters import MASTER
from transpiler.bindings import pir
from transpiler.bindings.arrays import converted, widened
from transpiler.checkpoint.borrowing import borrowed
from transpiler.checkpoint.holdings import Holdings, holdings, statistics
from transpiler.checkpoint.keys import names_by_key
from transpiler.checkpoint.refusals import collective, some
from transpiler.cluster import session
from transpiler.comm.channels import Arrays
from transpiler.runtime.pipeline import Pipeline
from transpiler.runtime.regions import joined
from transpiler.runtime.whole_steps import between_steps


@between_steps("state_dict")
def state_dict(main: Any, layer: Any = None) -> Arrays:
    """This replica's weights and buffers, by name or by the keys of `layer`. Every rank calls it.

    As everywhere in Paddle, bfloat16 comes as uint16.
    """
    with borrowed(main, "state_dict", layer, by_replica=True) as target:
        return _state_dict(Pipeline.of(target, "state_dict"), layer)


def _state_dict(pipeline: Pipeline, layer: Any) -> Arrays:
    here = pipeline.here
    program, ranks = pipeline.program, pipeline.with_weights
    with collective("state_dict", ranks) as asked:
        here.started_scope("state_dict")
        names = names_by_key(pipeline, layer)
        asked.own = list(names.values())
    with collective("state_dict", ranks):
        wanted = sorted({name for each in asked.all for name in each})
        first = (name for name in wanted if program.holders[name][0] == here.at.pipeline)
        gives = (n for n in first if not here.holds_whole(n) or here.rank == here.leader)
        own = {name: here.read(name) for name in filter(here.holds, gives)}
    shares = session.current().channels.gather_arrays(ranks, "the weights", own, "state_dict")
    arrays = {}
    for name in set(names.values()):
        parts = {rank: share.pop(name) for rank, share in zip(ranks, shares) if name in share}
        if not program.sharding_of(name).spread_over:  # a buffer may differ between replicas
            parts = {rank: each for rank, each in parts.items() if rank in here.own_replica}
        shape = program.types[name].shape
        arrays[name] = joined(parts, program.sharding_of(name), pipeline.mesh, shape)
    return {key: arrays[name] for key, name in names.items()}


def set_state_dict(
    main: Any, weights: Mapping[str, Any], layer: Any = None, strict: bool = True
) -> list[str]:
    """Gives each rank its share of `weights`, by name or by the keys of `layer`.

    Every rank calls it. Returns the keys that it did not use, and warns of them. Unless
    `strict`, the weights that are not given stay as they are.
    """
    with borrowed(main, "set_state_dict", layer) as target:
        return _set_state_dict(target, weights, layer, strict)


def _set_state_dict(main: Any, weights: Mapping[str, Any], layer: Any, strict: bool) -> list[str]:
    with collective("set_state_dict") as checked:
        pipeline = Pipeline.of(main, "set_state_dict")
        pipeline.here.started_scope("set_state_dict")
        if not isinstance(weights, Mapping):
            raise CheckpointError(
                f"The weights are a {type(weights).__name__}. Give a dict of arrays, as state_dict "
                "and paddle.load return."
            )
        state, names = holdings(pipeline), names_by_key(pipeline, layer)
        own = {key: name for key, name in names.items() if pipeline.here.holds(name)}
        arrays = _take(weights, own, state, strict)
        share = share_of(arrays, state, pipeline.here.rank)
        checked.own = {
            name: zlib.crc32(converted(array, state[name].type.dtype).tobytes())
            for name, array in arrays.items()
            if not state[name].distributed
        }
        if extra := [key for key in weights if key not in names]:
            message = f"The model has no weights named {some(extra)}. They were left out."
            warnings.warn(message, TranspileWarning, stacklevel=3)
    _check_copies_agree(checked.all, state, pipeline.mesh)
    pipeline.here.write(share)
    return extra


def sync_buffers(main: Any, reduce: bool = False) -> None:
    """Gives all replicas the first one's batch-norm statistics, or with `reduce` their mean.

    It covers all state that the forward pass changes. Every rank calls it.
    """
    with borrowed(main, "sync_buffers") as target:
        _sync_buffers(target, reduce)


def _sync_buffers(main: Any, reduce: bool) -> None:
    with collective(f"sync_buffers(reduce={bool(reduce)})"):
        pipeline = Pipeline.of(main, "sync_buffers")
        program, here = pipeline.program, pipeline.here
        here.started_scope("sync_buffers")
        names = sorted(n for n in statistics(pipeline) if not program.is_distributed(n))
        gives = reduce or here.at.data == 0
        own = {name: here.read(name) for name in names if gives and here.holds(name)}
    ranks = pipeline.mesh.along(here.rank, "data")
    shares = session.current().channels.gather_arrays(ranks, "the buffers", own, "sync_buffers")
    result = shares[0]
    for name in result:
        if reduce and (type := program.types[name]).is_float:
            copies = np.stack([widened(share[name]) for share in shares])
            mean = copies.mean(axis=0, dtype=np.result_type(copies, np.float64))
            result[name] = converted(np.asarray(mean), type.dtype)
    here.write(result)


def checked_array(key: str, value: Any, type: Type) -> np.ndarray:
    """A given weight as an array that can be converted to `type`."""
    array = None if pir.is_value(value) else np.asarray(value)
    if array is None or array.dtype.kind not in "biufc":
        raise CheckpointError(
            f"`{key}` is a {value.__class__.__name__}, which holds no numbers. Give an array or "
            "a tensor."
        )
    if array.shape != type.shape:
        raise CheckpointError(
            f"`{key}` has shape {list(array.shape)}, but the model needs {list(type.shape)}. "
            "Give the weights of the same model."
        )
    if not np.can_cast(array.dtype, type.dtype.replace("bfloat", "float"), "same_kind"):
        raise CheckpointError(
            f"`{key}` is {array.dtype}, but the model needs {type.dtype}. Convert it first."
        )
    return array


def share_of(arrays: Arrays, state: Holdings, rank: int) -> Arrays:
    """A rank's tensors, by their names in the scope, for whole arrays by key."""
    # The optimizer would overwrite a new 16-bit weight from its old float32 copy.
    masters = {key + MASTER: array for key, array in arrays.items() if key + MASTER in state}
    return {
        part.name: converted(part.region.of(array), state[key].type.dtype)
        for key, array in {**masters, **arrays}.items()
        for part in state[key].parts_on(rank)
    }


def masters_of(held: Arrays, state: Holdings, rank: int) -> Arrays:
    """The optimizer's float32 copies of 16-bit weights, for this rank's own parts of those."""
    return {
        part.name: converted(
            part.region.inside(state[name].parts_on(rank)[0].region, array, master.type.shape),
            master.type.dtype,
        )
        for name, array in held.items()
        if (master := state.get(name + MASTER))
        for part in master.parts_on(rank)
    }


def _take(
    weights: Mapping[str, Any], names: dict[str, str], state: Holdings, strict: bool
) -> Arrays:
    """The given arrays by name. A tied weight has several keys, of which one is enough."""
    keys: dict[str, list[str]] = defaultdict(list)
    for key, name in names.items():
        if state[name].type.size:
            keys[name].append(key)
    missing = [each[0] for each in keys.values() if not any(key in weights for key in each)]
    if missing and strict:
        raise CheckpointError(
            f"The weights are missing {some(missing)}. Give all of them by parameter name, pass "
            "layer= for weights under a Layer's keys, or pass strict=False to set only some."
        )
    arrays = {}
    for name, each in keys.items():
        if not (given := [key for key in each if key in weights]):
            continue
        first, *others = (checked_array(key, weights[key], state[name].type) for key in given)
        if not all(np.array_equal(first, other, equal_nan=True) for other in others):
            raise CheckpointError(
                f"{some(given)} are one tied weight in the model, but their values differ. "
                "Give only one of them."
            )
        arrays[name] = first
    return arrays


def _check_copies_agree(sums: list[dict[str, int]], state: Holdings, mesh: Mesh) -> None:
    first: dict[tuple[str, int], int] = {}
    for rank, own in enumerate(sums):
        for name, checksum in own.items():
            replica = mesh.coordinates(rank).data if state[name].by_replica else 0
            other = first.setdefault((name, replica), rank)
            if sums[other][name] != checksum:
                raise CheckpointError(
                    f"Ranks {other} and {rank} gave set_state_dict different values for `{name}`, "
                    "so their copies would not agree. Give all ranks the same weights."
                )
