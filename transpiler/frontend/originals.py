"""What lowering needs in order to rebuild an imported op."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from transpiler.bindings import pir

Clone = Callable[[list[pir.Value]], list[pir.Value]]  # builds an original on some operands


@dataclass
class Original:
    """A PIR op, with the plumbing that the IR leaves out."""

    op: pir.Operation
    # In the order of the IR op's inputs and outputs. An output is None if it is a value that a
    # block of the op overwrites, and so no result of the op.
    inputs: list[pir.Value] = field(default_factory=list)
    outputs: list[pir.Value | None] = field(default_factory=list)
    overwrites: dict[int, int] = field(default_factory=dict)  # output -> input, by position
    lists: list[tuple[pir.Value, range]] = field(default_factory=list)  # operands made of inputs
    before: list[pir.Operation] = field(default_factory=list)  # constant operands, stacks
    after: list[pir.Operation] = field(default_factory=list)  # these split its list results

    def mapping_to(self, operands: Sequence[pir.Value]) -> pir.Mapping:
        """For a copy of the op that has these operands."""
        mapping = pir.new_mapping()
        for old, new in zip(self.inputs, operands):
            mapping.add(old, new)
        for old, positions in self.lists:
            mapping.add(old, pir.combine([operands[index] for index in positions]))
        return mapping

    def rebuilt_on(self, operands: Sequence[pir.Value]) -> list[pir.Value]:
        mapping = self.mapping_to(operands)
        for part in (*self.before, self.op, *self.after):
            pir.clone_op(part, mapping)
        return [mapping.look_up(each) for each in self.outputs]
