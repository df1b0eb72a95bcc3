"""Checks one rank's feed, and describes it for the step's handshake."""

import warnings
import zlib
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import paddle

from passes.errors import FeedError, TranspileWarning
from passes.ir import Program, Type
from passes.settings import Settings
from passes.words import plural
from transpiler.bindings import tensors
from transpiler.bindings.arrays import array_dtype

_FINGERPRINT_BYTES = 1 << 20


def read_feed(
    feed: Any, program: Program, needed: Collection[str], micro_batches: int
) -> dict[str, np.ndarray]:
    """The program's inputs among `feed`, as arrays of the declared types."""
    given = _by_name(feed, program, micro_batches)
    for name in program.feeds:
        if name in needed and name not in given:
            raise FeedError(
                f"The feed has no `{name}` ({program.types[name]}), which this rank's stages use. "
                f"It has {sorted(map(str, given)) or 'nothing'}."
            )
    if unknown := sorted(map(str, given.keys() - set(program.feeds))):
        warnings.warn(f"The program has no inputs named {unknown}.", TranspileWarning, stacklevel=2)
    fed = (name for name in program.feeds if name in given)
    return {name: _checked(name, given[name], program, micro_batches) for name in fed}


def warn_if_one_micro_batch(rows: int, inputs: Collection[Type], settings: Settings) -> None:
    """For a first feed. Loaders written for Paddle's own pipeline yield one micro-batch a time."""
    size, count = settings.micro_batch_size or 1, settings.accumulate_steps  # 1 is its default
    # With fixed rows throughout, the handshake has said so.
    if count > 1 and rows == size and any(type.shape[0] == -1 for type in inputs):
        warnings.warn(
            f"The first feed has {rows} {plural('row', rows)}, which is exactly one micro-batch, "
            f"so this step trains on 1/{count} of the batch. Each executor.run takes a replica's "
            f"whole batch: micro_batch_size × accumulate_steps = {size * count} rows.",
            TranspileWarning,
            stacklevel=2,
        )


def fingerprint(array: np.ndarray) -> int:
    """A checksum of all of a small array, and of evenly spread elements of a large one."""
    flat = array.reshape(-1)
    # An odd stride does not keep landing on one column of a power-of-two width.
    sample = flat[:: (array.nbytes // _FINGERPRINT_BYTES) | 1]
    return zlib.crc32(sample.tobytes())


def _by_name(feed: Any, program: Program, micro_batches: int) -> Mapping[Any, Any]:
    if isinstance(feed, list | tuple) and len(feed) == 1 and isinstance(feed[0], Mapping | list):
        feed = feed[0]  # a DataLoader's batch for one place
    if isinstance(feed, list | tuple) and all(map(_is_array, feed)):
        return _name_by_type(feed, program, micro_batches)
    if feed is None or isinstance(feed, Mapping):
        return feed or {}
    raise FeedError(
        f"The feed is a {type(feed).__name__}. Give a dict from input names to arrays; a "
        "DataLoader makes one with feed_list=[...] and return_list=False."
    )


def _is_array(value: Any) -> bool:
    return tensors.is_tensor(value) or isinstance(value, np.ndarray | paddle.Tensor)


def _name_by_type(batch: Sequence[Any], program: Program, micro_batches: int) -> dict[str, Any]:
    """Names the arrays of a list only if dtypes and shapes leave no choice: order could mislead."""

    def fits(array: np.ndarray, name: str) -> bool:
        try:
            _checked(name, array, program, micro_batches)
        except FeedError:
            return False
        return True

    arrays = [np.asarray(value) for value in batch]
    choices = {i: {n for n in program.feeds if fits(array, n)} for i, array in enumerate(arrays)}
    named: dict[str, Any] = {}
    while choices:
        index = min(choices, key=lambda index: len(choices[index]))
        names = choices.pop(index)
        if len(names) != 1:
            array = arrays[index]
            raise FeedError(
                f"The feed is a list, and its item {index} ({array.dtype} {list(array.shape)}) "
                f"fits {sorted(names) or 'no input that is left'}. Give dict(zip(names, batch)), "
                "or make the DataLoader with feed_list=[...] and return_list=False."
            )
        named[min(names)] = arrays[index]
        choices = {other: left - names for other, left in choices.items()}
    return named


def _as_array(name: str, value: Any, declared: Type) -> np.ndarray:
    dtype = array_dtype(declared.dtype)
    if tensors.is_tensor(value):
        array = tensors.to_array(value)
    elif isinstance(value, paddle.Tensor):
        array = value.numpy()
    elif isinstance(value, np.ndarray):
        array = value
    else:
        try:
            array = np.asarray(value)
        except ValueError as error:
            raise FeedError(f"`{name}` is not an array of one shape: {error}") from None
        # Python's numbers have no width of their own.
        if declared.dtype != "bfloat16" and np.can_cast(array.dtype, dtype, "same_kind"):
            array = array.astype(dtype)
    if array.dtype != dtype:
        raise FeedError(
            f"`{name}` is declared as {declared.dtype}, but was fed {array.dtype}. "
            "Convert it with astype."
        )
    return array


def _checked(name: str, value: Any, program: Program, micro_batches: int) -> np.ndarray:
    array, axis = _as_array(name, value, program.types[name]), program.batch_axis(name)
    shape, declared = array.shape, program.types[name].shape
    sizes = (pair for n, pair in enumerate(zip(declared, shape)) if n != axis)
    if len(shape) != len(declared) or not all(want in (-1, got) for want, got in sizes):
        raise FeedError(
            f"`{name}` is declared with shape {list(declared)}, but was fed {list(shape)}."
        )
    rows, fed = (declared[axis], shape[axis]) if shape and axis is not None else (-1, 0)
    if rows not in (-1, fed) and fed != rows * micro_batches:
        raise FeedError(
            f"`{name}` is declared with {rows} rows, so with {micro_batches} micro-batches it "
            f"takes {rows * micro_batches} (or {rows}, to go whole to each), but was fed {fed}. "
            f"Declare its {'first dimension' if not axis else 'rows'} as -1 to allow any number."
        )
    return array
