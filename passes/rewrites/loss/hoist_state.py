from dataclasses import dataclass, replace

from passes.analysis.batch import BatchAnalysis
from passes.analysis.batch_facts import Kind
from passes.analysis.dataflow import forward_ops, needed_for
from passes.ir import Program, Trait
from passes.sections import Section


@dataclass(frozen=True)
class HoistState:
    """Runs once a step the forward ops that change state without looking at the batch.

    Before: F: counter = increment_(counter)
    After:  begin: counter = increment_(counter)
    """

    analysis: BatchAnalysis

    def __call__(self, program: Program) -> Program:
        forward = [
            op
            for op in forward_ops(program)
            if op.section == Section.F or Trait.SNAPSHOT in op.traits
        ]
        steady: dict[str, bool] = {}
        for op in forward:
            for name in program.state.keys() & op.overwrites:
                facts = (self.analysis.facts[read] for read in op.inputs)
                fixed = all(fact.kind is Kind.INVARIANT for fact in facts)
                steady[name] = fixed and steady.get(name, True)
        names = {name for name, is_steady in steady.items() if is_steady}
        if not names:
            return program
        touching = [out for op in forward if not names.isdisjoint(op.inputs) for out in op.outputs]
        hoisted = {id(op) for op in needed_for(forward, touching, given=steady.keys() - names)}
        return program.with_ops(
            replace(op, section=Section.BEGIN) if id(op) in hoisted else op for op in program.ops
        )
