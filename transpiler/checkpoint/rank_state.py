"""What a rank keeps outside its scope: the scheduler's state and the random state."""

import copy
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from paddle.optimizer.lr import CosineAnnealingWarmRestarts, LRScheduler

from passes.errors import CheckpointError
from transpiler.bindings import generator_state
from transpiler.cluster.codec import decode, encode
from transpiler.devices import accelerator
from transpiler.runtime.pipeline import Pipeline

_RESTARTS = ("T_cur", "T_i")  # CosineAnnealingWarmRestarts leaves these out of its state_dict


def capture(pipeline: Pipeline) -> dict[str, Any]:
    device = accelerator()
    return {
        "schedulers": [
            {"class": type(each).__name__, "state": _encoded(each)}
            for each in _schedulers(pipeline)
        ],
        "seed": device.initial_seed(),
        "device": device.name,
        "generators": [generator_state.to_json(state) for state in device.get_rng_state()],
        "evaluations": pipeline.here.evaluations,
        "with_gradients": pipeline.with_gradients(),
    }


def restorer(pipeline: Pipeline, saved: dict[str, Any]) -> Callable[[], None]:
    """Checks the saved state, and returns what puts it in place."""
    device, schedulers = accelerator(), _schedulers(pipeline)
    theirs = [each["class"] for each in saved["schedulers"]]
    ours = [type(each).__name__ for each in schedulers]
    if theirs != ours:
        raise CheckpointError(
            f"The checkpoint's learning rate is {_described(theirs)}, but this program's is "
            f"{_described(ours)}. Use the same scheduler, or take only the weights, with "
            "`transpiler export` and set_state_dict."
        )
    states = [decode(each["state"]) for each in saved["schedulers"]]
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
        pipeline.here.evaluations = saved["evaluations"]

    return restore


def _schedulers(pipeline: Pipeline) -> list[Any]:
    return [each for outer in pipeline.imported.schedulers.values() for each in _nested(outer)]


def _nested(scheduler: Any) -> Iterator[Any]:
    """A scheduler and those that it wraps, as LinearWarmup does."""
    if isinstance(scheduler, LRScheduler):
        yield scheduler
        for value in vars(scheduler).values():
            items = value if isinstance(value, list | tuple) else [value]
            for inner in items:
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


def _set_state(scheduler: Any, state: dict[str, Any]) -> None:
    hidden = _hidden(scheduler)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "There are some unused")  # LinearWarmup always says so
        scheduler.set_state_dict({key: value for key, value in state.items() if key not in hidden})
    vars(scheduler).update({name: state[name] for name in hidden})


def _encoded(scheduler: Any) -> Any:
    """It keeps NumPy's types, since arithmetic on ReduceOnPlateau's best loss uses them."""
    hidden = {name: getattr(scheduler, name) for name in _hidden(scheduler)}
    state = {**scheduler.state_dict(), **hidden}
    try:
        return encode(state)
    except TypeError as error:
        raise CheckpointError(
            f"The scheduler's state_dict holds {error}, which cannot be saved. "
            "Keep numbers, strings and arrays there, or lists and dicts of them."
        ) from None
