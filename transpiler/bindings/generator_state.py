"""A random generator's state as JSON. Paddle offers it only through the pickle protocol."""

from typing import Any


def to_json(state: Any) -> dict[str, Any]:
    _, seed, offset, engine = state.__getstate__()
    return {"seed": seed, "offset": offset, "engine": bytes(engine).decode("ascii")}


def from_json(saved: dict[str, Any], current: Any) -> Any:
    """The saved state, for the device of the generator whose state is `current`."""
    device = current.__getstate__()[0]
    state = current.__new__(type(current))
    state.__setstate__((device, saved["seed"], saved["offset"], list(saved["engine"].encode())))
    return state
