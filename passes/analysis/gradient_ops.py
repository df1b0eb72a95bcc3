"""Follows the batch through gradient ops that the user's own graph has, as for a penalty."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

from passes.analysis.batch_facts import BatchFact, Kind, MixesRows, Why
from passes.analysis.shapes import Shapes
from passes.ir import Op, Program


class GradientOps:
    """If an op keeps rows apart, or sums them, each gradient has the rows of what it is of."""

    def __init__(self, program: Program, facts: Mapping[str, BatchFact], shapes: Shapes) -> None:
        self.facts, self.shapes = facts, shapes
        # A gradient op may read another stage's copy of what its forward op read.
        self.first_copy = {copy: own[0] for own in program.aliases.values() for copy in own}
        self.row_wise: dict[str, list[Op]] = defaultdict(list)  # by type

    def results(self, op: Op) -> list[BatchFact | None]:
        """None stands for a sum over rows, which is the gradient of a value that has none."""
        forward = self._forward_of(op := op.reading(self.first_copy))
        values = {
            _plain(slot): name
            for slot, name in zip(forward.slots, forward.inputs + forward.outputs)
        }
        for name, slot in zip(op.inputs, op.slots):
            if name not in values.values():
                given, primal = self.facts[name], self.facts.get(values.get(_primal(slot), ""))
                has_rows = primal is not None and primal.kind is Kind.ROWS
                if (given.kind is Kind.ROWS) != has_rows or given.pointer:
                    raise MixesRows(Why.GRADIENT)
                if has_rows and primal and given.axis != primal.axis:
                    raise MixesRows(Why.GRADIENT)
        results: list[BatchFact | None] = []
        slots = op.slots[len(op.inputs) :]
        for number, (name, slot) in enumerate(zip(op.outputs, slots)):
            alike = [
                n
                for n, own in zip(forward.inputs + forward.outputs, forward.slots)
                if _plain(own) == _primal(slot)
            ]
            if len(alike) != slots.count(slot):
                raise MixesRows(Why.GRADIENT)
            source = alike[slots[:number].count(slot)]
            fact, self.shapes.of[name] = self.facts[source], self.shapes.of[source]
            results.append(
                BatchFact(Kind.ROWS, fact.axis, fact.outer) if fact.kind is Kind.ROWS else None
            )
        return results

    def _forward_of(self, op: Op) -> Op:
        wanted = op.type.removesuffix("_grad")
        if wanted.endswith("_double"):  # the gradient of a gradient op
            wanted = wanted.removesuffix("_double") + "_grad"
        for each in reversed(self.row_wise[wanted] + self.row_wise[wanted + "_"]):
            outputs = tuple(self.first_copy.get(name, name) for name in each.outputs)
            forward = replace(each.reading(self.first_copy), outputs=outputs)
            slots = set(map(_plain, forward.slots))
            shared = {name for name, slot in zip(op.inputs, op.slots) if _plain(slot) in slots}
            same = all(forward.attrs.get(name, value) == value for name, value in op.attrs.items())
            if shared and shared <= {*forward.inputs, *forward.outputs} and same:
                return forward
        raise MixesRows(Why.GRADIENT)


def _plain(slot: str) -> str:
    """Gradients of gradients say "grad_x" for what a gradient op calls "x_grad"."""
    return _plain(slot[5:]) + "_grad" if slot.startswith("grad_") else slot


def _primal(slot: str) -> str:
    return _plain(slot).removesuffix("_grad")
