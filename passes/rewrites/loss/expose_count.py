from dataclasses import dataclass, replace

from passes.analysis.batch import BatchAnalysis
from passes.ir import Program
from passes.ops.registry import rule_of
from passes.rewrites.builder import Builder


@dataclass(frozen=True)
class ExposeCount:
    """Makes a count that the model decides into a value that can be the micro-batch's factor.

    A denominator of zero becomes one, since the factor cancels it anyway.

    Before: loss = divide(s, n)
    After:  n@NONZERO = nonzero_or_one(n)    loss = divide(s, n@NONZERO)
    """

    analysis: BatchAnalysis

    def __call__(self, program: Program) -> Program:
        assert program.loss is not None
        quotient, out = self.analysis.facts[program.loss].cause, Builder(program)
        assert quotient is not None
        count = self.analysis.denominator(quotient)
        for op in program.ops:
            ours = op.key == quotient.key or op.forward == quotient.key
            if ours and rule_of(quotient.type).divides:
                if op.forward is None:
                    out.add(op, "nonzero_or_one", [count], f"{count}@NONZERO", out.types[count])
                op = op.reading({count: f"{count}@NONZERO"})
            elif ours and op.forward is None:
                counter = self.analysis.statistics[quotient.outputs[0]].counter
                assert counter is not None
                out.ops.append(replace(counter, section=op.section))
                out.types[count] = out.real
            out.ops.append(op)
        return out.finish()
