"""A call of the user's that runs eagerly, on tensors in the place of the trace's values.

A region that is the rest of a function runs that function from its start. The calls in it that were
traced are *handed over*: they are skipped, and give the results that the graph has computed.
"""

import contextlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import paddle

from transpiler.bindings import pir
from transpiler.bindings.patching import Plain
from transpiler.tracing import nests
from transpiler.tracing.nests import Trail
from transpiler.tracing.regions import calls
from transpiler.tracing.sizes import Number
from transpiler.tracing.slots import Variable


class OffThePath(Exception):
    """The function has not made the calls that it made when it was traced."""


@dataclass(eq=False)
class EagerRegion:
    site: str
    function: Plain
    is_layer: bool
    # With the trace's values: "args" and "kwargs"; the "state" that the trace has changed in Python
    # by then, by label; and by site, the result and the changes of each call "handed" over.
    given: dict[str, Any]
    variables: Mapping[str, Variable]
    functions: Collection[Any]  # those whose calls have sites
    paths: Mapping[int, str]
    has_grad: bool  # it is not under `no_grad`

    @cached_property
    def leaves(self) -> dict[Trail, Any]:
        return nests.leaves(self.given)

    @cached_property
    def values(self) -> list[pir.Value]:
        """Its operands, other than weights."""
        distinct = {_key(each): each for each in self.leaves.values() if pir.is_value(each)}
        return list(distinct.values())

    @cached_property
    def positions(self) -> dict[Trail, int]:
        """Where each of those goes."""
        numbers = {_key(each): number for number, each in enumerate(self.values)}
        return {trail: numbers[_key(x)] for trail, x in self.leaves.items() if pir.is_value(x)}

    @property
    def labels(self) -> set[str]:
        """Of the variables that it is given."""
        changes = (label for _, own in self.given["handed"].values() for label in own)
        return {*self.given["state"], *changes}

    def leaves_for(self, operands: Sequence[Any]) -> dict[Trail, Any]:
        return self.leaves | {trail: operands[n] for trail, n in self.positions.items()}

    def arguments(self, operands: Sequence[Any]) -> list[Any]:
        """Those of the operands that its caller could use afterwards."""
        own = {n for trail, n in self.positions.items() if trail[0] != "handed"}
        return [operands[n] for n in sorted(own) if not isinstance(self.values[n], Number)]

    def given_with(self, operands: Sequence[Any]) -> dict[str, Any]:
        leaves = self.leaves_for(operands)
        return dict(nests.map_leaves(lambda trail, _: leaves[trail], self.given))

    @contextlib.contextmanager
    def as_it_was(self, given: Mapping[str, Any]) -> Iterator[None]:
        """With the Python state that it starts from, such as the modes of an evaluation."""
        before = {label: self.variables[label].get() for label in given["state"]}
        try:
            self._set(given["state"])
            yield
        finally:
            self._set(before)

    def call(self, given: Mapping[str, Any], at_the_break: Plain = lambda: None) -> Any:
        """`at_the_break` is called once the part that was traced has passed."""
        sites, waiting = calls.Sites(self.paths), dict(given["handed"])

        def handle(callee: Any, plain: Plain, args: Any, kwargs: Any) -> Any:
            if not waiting:
                return plain(*args, **kwargs)
            with sites.entered(callee) as site:
                if site not in waiting:
                    return plain(*args, **kwargs)
                result, changes = waiting.pop(site)
                self._set(changes)
                if not waiting:
                    at_the_break()
                return result

        with contextlib.ExitStack() as stack:
            stack.enter_context(paddle.set_grad_enabled(self.has_grad))
            if waiting or calls.is_intercepting():
                stack.enter_context(calls.intercepted(self.functions, handle))
            if not waiting:
                at_the_break()
            result = self.function(*given["args"], **given["kwargs"])
        if waiting:
            raise OffThePath(f"It has not called {next(iter(waiting))} again.")
        return result

    def _set(self, values: Mapping[str, Any]) -> None:
        for label, value in values.items():
            self.variables[label].set(value)


def _key(value: pir.Value) -> tuple[int, bool]:
    return pir.identity(value), isinstance(value, Number)
