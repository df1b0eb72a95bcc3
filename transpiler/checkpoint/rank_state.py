"""What a rank keeps outside its scope: the scheduler's state and the random state."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from paddle.optimizer.lr import CosineAnnealingWarmRestarts, LRScheduler

from passes.errors import CheckpointError
from transpiler.bindings import generator_state
from transpiler.devices import accelerator
from transpiler.runtime.evaluation import for_test
from transpiler.runtime.pipeline import Pipeline

_RESTARTS = ("T_cur", "T_i")  # CosineAnnealingWarmRestarts leaves these out of its state_dict


def capture(pipeline: Pipeline) -> dict[str, Any]:
    device = accelerator()
    return {
        "schedulers": [
            {"class": type(each).__name__, "state": _encode(_state_of(each))}
            for each in _nested(pipeline.prepared.scheduler)
        ],
        "seed": device.initial_seed(),
        "device": device.name,
        "generators": [generator_state.to_json(state) for state in device.get_rng_state()],
        "evaluations": for_test(pipeline.main)._runs,
    }


def restorer(pipeline: Pipeline, saved: dict[str, Any]) -> Callable[[], None]:
    """Checks the saved state, and returns what puts it in place."""
    device, schedulers = accelerator(), list(_nested(pipeline.prepared.scheduler))
    theirs = [each["class"] for each in saved["schedulers"]]
    ours = [type(each).__name__ for each in schedulers]
    if theirs != ours:
        raise CheckpointError(
            f"The checkpoint's learning rate is {_described(theirs)}, but this program's is "
            f"{_described(ours)}. Use the same scheduler, or take only the weights, with "
            "`transpiler export` and set_state_dict."
        )
    states = [_decode(each["state"]) for each in saved["schedulers"]]
    for scheduler, state in zip(schedulers, states):
        _set_state(_trial_copy(scheduler), state)
    # The host's generator comes first. That of another kind of device can only be seeded.
    usable = saved["generators"][: None if saved["device"] == device.name else 1]
    generators = list(map(generator_state.from_json, usable, device.get_rng_state()))

    def restore() -> None:
        for scheduler, state in zip(schedulers, states):
            _set_state(scheduler, state)
        device.manual_seed(saved["seed"])
        device.set_rng_state(generators + device.get_rng_state()[len(generators) :])
        for_test(pipeline.main)._runs = saved["evaluations"]

    return restore


def _nested(scheduler: Any) -> Iterator[Any]:
    """A scheduler and those that it wraps, as LinearWarmup does."""
    if isinstance(scheduler, LRScheduler):
        yield scheduler
        for value in vars(scheduler).values():
            for inner in value if isinstance(value, list | tuple) else [value]:
                yield from _nested(inner)


def _trial_copy(scheduler: Any) -> Any:
    """Copies the schedulers, but not the functions and other objects that they refer to."""
    others = (v for each in _nested(scheduler) for v in vars(each).values())
    kept = {id(v): v for v in others if not isinstance(v, LRScheduler | list | tuple)}
    return copy.deepcopy(scheduler, kept)


def _described(classes: list[str]) -> str:
    return f"set by {' around '.join(classes)}" if classes else "constant"


def _hidden(scheduler: Any) -> tuple[str, ...]:
    return _RESTARTS if isinstance(scheduler, CosineAnnealingWarmRestarts) else ()


def _state_of(scheduler: Any) -> dict[str, Any]:
    return {**scheduler.state_dict(), **{n: getattr(scheduler, n) for n in _hidden(scheduler)}}


def _set_state(scheduler: Any, state: dict[str, Any]) -> None:
    hidden = _hidden(scheduler)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "There are some unused")  # LinearWarmup always says so
        scheduler.set_state_dict({key: value for key, value in state.items() if key not in hidden})
    vars(scheduler).update({name: state[name] for name in hidden})


def _encode(value: Any) -> Any:
    """JSON that keeps NumPy's types, since arithmetic on ReduceOnPlateau's best loss uses them."""
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        form = "array" if isinstance(value, np.ndarray) else "scalar"
        return {form: value.tolist(), "dtype": value.dtype.name}
    if isinstance(value, dict) and all(isinstance(key, str) for key in value):
        return {"dict": {key: _encode(item) for key, item in value.items()}}
    if isinstance(value, list | tuple):
        return [_encode(item) for item in value]
    if value is None or isinstance(value, int | float | str):
        return value
    raise CheckpointError(
        f"The scheduler's state_dict holds a {type(value).__name__}, which cannot be saved. "
        "Keep numbers, strings and arrays there, or lists and dicts of them."
    )


def _decode(value: Any) -> Any:
    if isinstance(value, list):
        return [_decode(item) for item in value]
    if not isinstance(value, dict):
        return value
    if "dict" in value:
        return {key: _decode(item) for key, item in value["dict"].items()}
    if "array" in value:
        return np.array(value["array"], value["dtype"])
    return np.dtype(value["dtype"]).type(value["scalar"])
