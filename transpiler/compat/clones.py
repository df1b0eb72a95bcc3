"""Decides what a clone of a transpiled program is.

Paddle copies a program's Python attributes, so a clone made after `minimize` runs the same
pipeline, as a clone of a plain program trains the same weights. One that is made for inference
must not.
"""

import weakref
from typing import Any

import paddle

from passes.errors import TranspileError
from transpiler.bindings import pir, tensors
from transpiler.bindings.executor import Scope
from transpiler.bindings.paddle_io import persistent_types
from transpiler.bindings.patching import Plain
from transpiler.compat.idioms import RefusedArgument
from transpiler.runtime.pipeline import Pipeline

_FOR_TEST = "To evaluate, call transpiler.for_test(main) after minimize, and run its result."
_originals: weakref.WeakKeyDictionary[pir.Program, weakref.ref[pir.Program]]
_originals = weakref.WeakKeyDictionary()


def clone(plain: Plain, program: pir.Program, *args: Any, **kwargs: Any) -> pir.Program:
    if kwargs.get("for_test") or (args and args[0] is True):
        raise RefusedArgument(f"PIR has no clone(for_test=True). {_FOR_TEST}")
    copy = plain(program, *args, **kwargs)
    _originals[copy] = _originals.get(program) or weakref.ref(program)
    return copy


def set_is_test_attr(plain: Plain, program: pir.Program) -> None:
    if (pipeline := Pipeline.find(program)) and pipeline.main is program:
        raise TranspileError(f"A transpiled main program always trains. {_FOR_TEST}")
    Pipeline.detach(program)
    plain(program)


def check_has_weights(program: Any, scope: Scope | None) -> None:
    """Refuses a clone that Paddle would run itself, if other ranks hold some of its weights."""
    original = _originals.get(program) if pir.is_program(program) else None
    pipeline = Pipeline.find(original()) if original else None
    if pipeline is None or pipeline.mesh.size == pipeline.mesh.data:
        return
    scope = scope or paddle.static.global_scope()
    placed = (name for name in persistent_types(program) if name in pipeline.program.holders)
    for name in placed:
        is_missing = not pipeline.here.holds(name) and tensors.find(scope, name) is None
        if is_missing or pipeline.program.sharding_of(name).is_sharded:
            raise TranspileError(
                f"This clone of the main program needs `{name}`, which another rank holds"
                f"{'' if is_missing else ' a part of'}. {_FOR_TEST}"
            )


def normalize(plain: Plain, *args: Any, **kwargs: Any) -> pir.Program:
    pruned = plain(*args, **kwargs)
    Pipeline.detach(pruned)
    return pruned
