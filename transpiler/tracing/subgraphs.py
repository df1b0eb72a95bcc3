"""Runs a part of a trace by itself, on the host."""

from collections.abc import Mapping, Sequence

import numpy as np
import paddle

from transpiler.bindings import eager, guards, lifetimes, pir


class Subgraph:
    """A copy of some ops, which read the values that are `given`, by name."""

    def __init__(
        self,
        ops: Sequence[pir.Operation],
        given: Mapping[str, pir.Value],
        results: Sequence[pir.Value],
    ) -> None:
        self._program, mapping = paddle.static.Program(), pir.new_mapping()
        with (
            eager.static_mode(),
            guards.unmarked(),
            paddle.static.program_guard(self._program, paddle.static.Program()),
        ):
            for name, value in given.items():
                mapping.add(value, pir.declare(name, pir.type_of(value)))
            for op in ops:
                pir.clone_op(op, mapping)
            self._results = [pir.ops.assign(mapping.look_up(each)) for each in results]
        self._executor = paddle.static.Executor()
        self._scope = lifetimes.scope_for(self._executor)

    def __call__(self, arrays: Mapping[str, np.ndarray]) -> list[np.ndarray]:
        with eager.static_mode():
            return list(self._executor.run(self._program, arrays, self._results, scope=self._scope))
