"""Runs a pass of the user's, on the IR as the public API describes it."""

import contextlib
import inspect
from collections.abc import Iterable, Iterator
from dataclasses import replace

from passes.ir import Op, Pass, Program, Trait
from passes.ops import inserted


def run_users_pass(rewrite: Pass, program: Program) -> Program:
    """The pass finds and sets the compiler's marks in `attrs`, under the names that dumps show."""
    shown = (
        [replace(op, attrs=op.marked_attrs) for op in ops] for ops in (program.ops, program.startup)
    )
    result = rewrite(program.with_ops(next(shown), startup=tuple(next(shown))))
    # The verifier says what is wrong with a malformed result.
    with contextlib.suppress(AttributeError, LookupError, TypeError):
        ops, startup = tuple(_lifted(result.ops)), tuple(_lifted(result.startup))
        types = dict(result.types)
        for op in filter(inserted.is_declared, (*startup, *ops)):
            # The type rule, not the pass, has the last word on the names that it adds.
            with contextlib.suppress(LookupError, TypeError):
                found = zip(op.outputs, inserted.result_types(op, types) or ())
                types.update((name, type) for name, type in found if name not in program.types)
        return replace(result, ops=ops, startup=startup, types=types)
    return result


def _lifted(ops: Iterable[Op]) -> Iterator[Op]:
    for op in ops:
        attrs = dict(op.attrs)
        traits = frozenset(trait for trait in Trait if attrs.pop(trait, False))
        peer_stage, replica = attrs.pop("peer_stage", None), attrs.pop("replica", None)
        if op.type in inserted.ON_HOST:  # Paddle's have attributes that change nothing here
            known = inspect.getfullargspec(inserted.DECLARED[op.type]).kwonlyargs
            attrs = {name: value for name, value in attrs.items() if name in known}
        op = replace(op, attrs=attrs, traits=traits, peer_stage=peer_stage, replica=replica)
        if op.type == "fill_constant" and op.key is None:
            yield from (replace(op, outputs=(name,)) for name in op.outputs)
        else:
            yield op
