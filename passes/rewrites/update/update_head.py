"""A helper for passes that work on the gradients before the optimizer does."""

from collections.abc import Iterable
from dataclasses import replace

from passes.ir import Op, Program, State, Type
from passes.sections import Section
from passes.sharding import Sharding


def at_head_of_update(ops: Iterable[Op], head: Iterable[Op]) -> list[Op]:
    """The ops, with `head` before all others of the update section."""
    listed = list(ops)
    first = next((i for i, op in enumerate(listed) if op.section == Section.UPDATE), len(listed))
    return [*listed[:first], *head, *listed[first:]]


def with_state(program: Program, added: Iterable[tuple[str, Type, float, str | None]]) -> Program:
    """Adds optimizer state: its name, type, initial value, and the parameter that it goes with.

    Every rank holds state that goes with no parameter.
    """
    types, state, shardings = dict(program.types), dict(program.state), dict(program.shardings)
    startup = list(program.startup)
    for name, type, value, parameter in added:
        types[name] = type
        state[name] = State("optimizer")
        shardings[name] = (
            shardings[parameter] if parameter else Sharding(tuple(range(program.ranks)))
        )
        fill = Op("fill_constant", (), (name,), {"value": value})
        startup += [replace(fill, rank=rank) for rank in shardings[name].pipeline]
    return replace(program, types=types, state=state, shardings=shardings, startup=tuple(startup))
