"""Says which ops compute the same value, so that a pass may put one in the place of another.

Without a rule, a result equals only the same result of the same op on equal operands. A rule names
the results of one op type instead, in the original graph and in the emitted program alike. Two
computations are equal if their rules give them the same name. Rules are trusted.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from passes.ir import BACKWARD, OPTIMIZE, Op, Type
from passes.verifier.terms import GRADIENT, Term, Terms

ADD_N = "add_n"


@dataclass(frozen=True, slots=True)
class Site:
    """What a rule knows of the op that it is asked about."""

    op: Op  # the original, if it has one: a result that a copy leaves out still has its type here
    types: Mapping[str, Type]
    terms: Terms
    zeros: set[Term]  # parts of gradients that do not depend on the loss

    def input(self, position: int) -> Type:
        return self.types[self.op.inputs[position]]

    def output(self, position: int = 0) -> Type:
        return self.types[self.op.outputs[position]]

    def value(self, name: Hashable, *operands: Term) -> Term:
        """The function `name` of the operands. Every setting that matters belongs in the name."""
        if self.op.role == BACKWARD:
            return self.terms.apply_linear(name, operands)
        return self.terms.apply(name, operands)

    def accumulated(self, total: Term, term: Term, gate: Term | None = None) -> Term:
        """What the `accumulate` op makes of a total."""
        term = self.terms.plus([part for part in self.addends(term) if part not in self.zeros])
        return self.terms.plus([total, self.terms.unless_zero(term, gate) if gate else term])

    def addends(self, term: Term) -> list[Term]:
        """The parts of a gradient, which may be added up in any order."""
        found, pending = [], [term]
        while pending:
            term = pending.pop()
            factor, gradient = self.terms.unscale(term)
            if gradient is None or gradient.head != ADD_N:
                found.append(term)
                continue
            for part in gradient.operands:
                pending.append(self.terms.times(part, factor) if part.depends & GRADIENT else part)
        return found


# Takes a Site and the operands. Returns a term for each result, with None for one that it says
# nothing of; or None, if it does not apply.
Rule = Callable[..., Sequence[Term | None] | None]
RULES: dict[str, Rule] = {}
_Rule = TypeVar("_Rule", bound=Rule)


def rule(*types: str) -> Callable[[_Rule], _Rule]:
    def register(function: _Rule) -> _Rule:
        RULES.update(dict.fromkeys(types, function))
        return function

    return register


def _joins_scalars(site: Site) -> bool:
    return site.op.role == OPTIMIZE and all(site.types[name].is_scalar for name in site.op.inputs)


@rule("add_n")
def _add_n(site: Site, *parts: Term) -> list[Term]:
    return [site.terms.plus(parts) if _joins_scalars(site) else site.value(ADD_N, *parts)]


@rule("stack", "concat")
def _list_of_scalars(site: Site, *parts: Term) -> list[Term] | None:
    return [site.value(("scalars", site.output()), *parts)] if _joins_scalars(site) else None


@rule("sum")
def _sum_of_scalars(site: Site, x: Term, *axes: Term) -> list[Term] | None:
    """A global norm may be added up rank by rank."""
    if x.head == ("scalars", site.input(0)) and site.output().is_scalar:
        return [site.terms.plus(x.operands)]
    return None


@rule("cross_entropy_with_softmax")
def _cross_entropy(site: Site, logits: Term, labels: Term) -> list[Term] | None:
    attrs, rank = site.op.attrs, len(site.input(0).shape)
    if not attrs["use_softmax"] or attrs["soft_label"] or attrs["axis"] not in (-1, rank - 1):
        return None
    return _split_cross_entropy(site, logits, labels, *_softmax_statistics(site, logits, labels))


@rule("softmax_statistics")
def _softmax_statistics(site: Site, logits: Term, labels: Term) -> list[Term]:
    name = "softmax_statistics", site.op.attrs["ignore_index"]
    return [site.terms.apply(name, (logits, labels))]


@rule("split_cross_entropy")
def _split_cross_entropy(site: Site, *operands: Term) -> list[Term]:
    ignored = site.op.attrs["ignore_index"]
    return [site.terms.apply(("cross_entropy", n, ignored), operands) for n in range(2)]
