"""Gives a step's metrics on the rows of all replicas, from what each replica has fetched.

Most metrics are some function of sums and means over rows. A step fetches only those, which needs
no joining of rows, and the function is computed when the script asks.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from passes.analysis.batch import analyse_batch
from passes.analysis.batch_facts import STATISTICS, Kind
from passes.analysis.dataflow import forward_ops, needed_for
from passes.analysis.means import means_in
from passes.compile import Compiled
from passes.ir import Op
from passes.ops.eager import REGION
from transpiler.bindings import eager, lifetimes, tensors
from transpiler.bindings.arrays import converted, widened
from transpiler.bindings.executor import ops_in_order
from transpiler.devices import accelerator
from transpiler.frontend.program import ImportedProgram
from transpiler.lowering.executables import Runnable, build_executable
from transpiler.lowering.lowering import Block, Lowering

Fetched = Mapping[str, np.ndarray]


class Metrics:
    def __init__(
        self, named: Mapping[str, str | float], imported: ImportedProgram, compiled: Compiled
    ) -> None:
        """`named` has the name of each metric's value, or a number that Python has given."""
        graph = compiled.plan.placed
        self._named, self._loss = named, graph.loss
        self._values = sorted({each for each in named.values() if isinstance(each, str)})
        self._ops = self._function_of_sums(compiled) if self._values else []
        made = {name for op in self._ops for name in op.outputs}
        self._inputs = sorted({name for op in self._ops for name in op.inputs} - made)
        self._outputs = [name for name in self._values if name in made]
        self.fetches = sorted({*self._values, *self._inputs} - made - {graph.loss})
        self._lowering = Lowering(imported.originals, graph.types)
        self._executable: Runnable | None = None

    def of_step(
        self, loss: float, replicas: Sequence[Fetched], rows: Sequence[int], compiled: Compiled
    ) -> dict[str, float]:
        """`compiled` is what the step has run."""
        values = {self._loss or "": np.array(loss)}
        for name in self.fetches:
            values[name] = _combined(name, [each.get(name) for each in replicas], rows, compiled)
        if self._ops:
            values.update(zip(self._outputs, self._compute([values[n] for n in self._inputs])))
        return {
            label: float(widened(values[each]).item()) if isinstance(each, str) else each
            for label, each in self._named.items()
        }

    def _function_of_sums(self, compiled: Compiled) -> list[Op]:
        graph = compiled.plan.placed
        analysis = analyse_batch(graph, compiled.batch_inputs, True)
        ops = forward_ops(graph)

        def combines(op: Op) -> bool:
            kinds = {analysis.facts[name].kind for name in op.inputs}
            is_plain = not (op.random or op.overwrites or op.type == REGION)
            is_of_numbers = all(graph.types[name].is_scalar for name in op.inputs)
            return is_plain and is_of_numbers and kinds <= {*STATISTICS, Kind.INVARIANT}

        computed = {name for op in filter(combines, ops) for name in op.outputs} - {graph.loss}
        return needed_for(ops, self._values, given=graph.types.keys() - computed)

    def _compute(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        types, device = self._lowering.types, accelerator()
        given = [
            converted(array, types[name].dtype).reshape(types[name].shape)
            for name, array in zip(self._inputs, arrays)
        ]
        with eager.static_mode(), ops_in_order():
            if self._executable is None:
                block, scope = (
                    Block(self._ops, self._inputs, self._outputs),
                    lifetimes.scope_for(self),
                )
                self._executable = build_executable(self._lowering, block, scope, device)
            results = self._executable.run([tensors.from_array(x, device.place) for x in given])
            return [*map(tensors.to_array, results)]


def _combined(
    name: str, parts: Sequence[np.ndarray | None], rows: Sequence[int], compiled: Compiled
) -> np.ndarray:
    phases = compiled.phases
    copy = next(iter(phases.program.aliases.get(name, ())), name)
    found = [
        (widened(part), count) for part, count in zip(parts, rows) if part is not None and count
    ]
    arrays, weights = zip(*found)
    fact = phases.analysis.facts.get(copy)
    if phases.is_of_all_replicas(copy) or fact is None or fact.kind is Kind.INVARIANT:
        return np.asarray(arrays[0])
    if copy in means_in(phases):
        return np.asarray(np.average(arrays, axis=0, weights=weights))
    return np.asarray(np.sum(arrays, axis=0))
