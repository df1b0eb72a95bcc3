"""The points through which Paddle's static-graph calls write and read a scope's weights."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import paddle
from paddle.static import io, pir_io

from passes.ir import Type
from transpiler.bindings import pir

# The public calls look the inner functions up in these modules each time, so a script that imported
# them earlier is covered too.
_POINTS = {
    "save": ("save_pir", [io]),
    "save_vars": ("save_vars_pir", [io]),
    "prune_for_inference": ("normalize_pir_program", [pir_io]),
    "normalize": ("normalize_pir_program", [io]),
    "state_dict": ("state_dict", [paddle.pir.Program]),
    "load": ("load_pir", [io]),
    "set_program_state": ("set_program_state", [io, paddle.static]),
    "set_state_dict": ("set_state_dict", [paddle.pir.Program]),
}


def intercept(point: str, handler: Callable[..., Any]) -> None:
    """Sends calls to `handler`, which gets Paddle's own function and then the arguments."""
    name, owners = _POINTS[point]
    plain = getattr(owners[0], name)

    @functools.wraps(plain)
    def intercepted(*args: Any, **kwargs: Any) -> Any:
        return handler(plain, *args, **kwargs)

    for owner in owners:
        setattr(owner, name, intercepted)


def persistent_types(program: pir.Program) -> dict[str, Type]:
    """What Paddle would save of a program."""
    if not pir.is_program(program):
        return {}
    parameters, others = pir_io.get_pir_parameters(program)
    return {v.name: pir.type_of(v) for v in (*parameters, *others) if v.persistable}
