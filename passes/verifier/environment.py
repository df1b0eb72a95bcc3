"""The terms that one rank's names stand for."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from passes.ir import Op, Program
from passes.verifier.sections import RankSection
from passes.verifier.terms import Term


@dataclass
class TermEnvironment:
    program: Program
    replicas: int
    values: dict[str, Term] = field(default_factory=dict)  # what all replicas have
    # The rest, by replica, with None for all others.
    apart: dict[str, dict[int | None, Term]] = field(default_factory=dict)
    expired: dict[str, Term] = field(default_factory=dict)  # a micro-batch's, once it is over
    needed: Collection[str] = ()  # the names that some op of the rank reads

    def copy(self) -> TermEnvironment:
        return TermEnvironment(self.program, self.replicas, dict(self.values), dict(self.apart))

    def get(self, name: str, replica: int | None = None) -> Term | None:
        if name in self.apart and replica is not None:
            return self.apart[name].get(replica) or self.apart[name].get(None)
        return self.values.get(name)

    def set(self, name: str, term: Term, replica: int | None = None) -> None:
        copies = self.apart.pop(name, None)
        if replica is not None:
            if copies is None:
                copies = {None: self.values.pop(name)} if name in self.values else {}
            copies = {**copies, replica: term}
            own = [copy for key, copy in copies.items() if key is not None]
            if len(own) < self.replicas or len(set(own)) > 1:
                self.apart[name] = copies
                return
        self.values[name] = term

    def read(self, op: Op, section: RankSection, replica: int | None = None) -> tuple[Term, ...]:
        values = self.values
        try:
            return tuple([values[name] for name in op.inputs])
        except KeyError:
            return tuple(self._find(name, op, section, replica) for name in op.inputs)

    def _find(self, name: str, op: Op, section: RankSection, replica: int | None) -> Term:
        if term := self.get(name, replica):
            return term
        if name in self.apart:
            raise section.refusal(op, f"reads `{name}`, which only some replicas have up to date.")
        if name in self.expired or name in self.program.feeds:
            raise section.refusal(op, f"reads `{name}`, which exists only during a micro-batch.")
        raise section.refusal(op, f"reads `{name}` before it is written.")

    def write(
        self, op: Op, section: RankSection, results: Sequence[Term], replica: int | None = None
    ) -> None:
        values, plain = self.values, replica is None and not self.apart
        for name, result in zip(op.outputs, results, strict=True):
            if not name:
                continue
            old = values.get(name) if plain else self.get(name, replica)
            declared = name in op.inputs or name in self.program.state
            if old and old is not result and name in self.needed and not declared:
                raise section.refusal(op, f"defines `{name}`, which this rank has already.")
            if plain:
                values[name] = result
            else:
                self.set(name, result, replica)
