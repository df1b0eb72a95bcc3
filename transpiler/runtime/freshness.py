"""Finds weights in this rank's scope that are not the model's, before a step reads them."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from passes.errors import TranspileError
from passes.ir import Program
from transpiler.bindings import tensors
from transpiler.bindings.executor import Scope

# By the address of a scope, the state that some program has since changed on other ranks only.
_stale: dict[int, set[str]] = defaultdict(set)


def mark_stale(scope: Scope, names: Iterable[str]) -> None:
    _stale[scope.raw_address()].update(names)


def mark_fresh(scope: Scope, names: Iterable[str]) -> None:
    _stale[scope.raw_address()].difference_update(names)


def check_not_stale(scope: Scope, held: frozenset[str], program: Program) -> None:
    stale = held & _stale[scope.raw_address()]
    if stale and (read := stale.intersection(name for op in program.ops for name in op.inputs)):
        raise TranspileError(
            f"Another program has trained `{min(read)}` on other ranks, so the copy that this "
            "one would read is out of date. Put it on the same stage in both programs, or "
            "copy the weights over with state_dict and set_state_dict."
        )


def all_zero(scope: Scope, names: Iterable[str]) -> bool:
    found = (tensors.find(scope, name) for name in names)
    return not any(tensors.to_array(tensor).any() for tensor in found if tensor is not None)


def blank_weights(placeholders: Mapping[str, str | None]) -> TranspileError:
    name, source = next(iter(placeholders.items()))
    return TranspileError(
        f"`{name}` and all other weights of the traced Layer are zero: the startup program that "
        "to_static makes does not hold their values. After running it, load them with "
        "transpiler.set_state_dict(main, {p.name: p.numpy() for p in layer.parameters()}).",
        source,
    )
