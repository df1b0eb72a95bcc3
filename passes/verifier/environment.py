"""The terms that one rank's names stand for."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from passes.ir import Op, Program
from passes.ops.inserted import CONSUMING
from passes.verifier.sections import RankSection
from passes.verifier.terms import Term, Terms


@dataclass
class TermEnvironment:
    program: Program
    terms: Terms
    values: dict[str, Term] = field(default_factory=dict)
    expired: dict[str, Term] = field(default_factory=dict)  # a micro-batch's, once it is over
    needed: Collection[str] = ()  # the names that some op of the rank reads

    def copy(self) -> TermEnvironment:
        return TermEnvironment(self.program, self.terms, dict(self.values))

    def read(self, op: Op, section: RankSection) -> tuple[Term, ...]:
        values = self.values
        try:
            return tuple([values[name] for name in op.inputs])
        except KeyError as error:
            (name,) = error.args
        if name in self.expired or name in self.program.feeds:
            raise section.refusal(op, f"reads `{name}`, which exists only during a micro-batch.")
        raise section.refusal(op, f"reads `{name}` before it is written.")

    def write(self, op: Op, section: RankSection, results: Sequence[Term]) -> None:
        values = self.values
        if op.type in CONSUMING:
            values.update((name, self.terms.apply(("given up", name))) for name in op.inputs)
        for name, result in zip(op.outputs, results, strict=True):
            if not name:
                continue
            old = values.get(name)
            declared = name in op.inputs or name in self.program.state
            if old and old is not result and name in self.needed and not declared:
                raise section.refusal(op, f"defines `{name}`, which this rank has already.")
            values[name] = result
