"""Value numbers, with enough algebra to follow weights and sums.

Equal terms are one object, so `is` compares two computations. A term stands for its value in any
one micro-batch of any one replica: `total` sums over either without writing them out.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from operator import attrgetter
from typing import Any

# What a term depends on. GRADIENT marks those that are linear in the backward pass's seed.
MICRO_BATCH, REPLICA, GRADIENT = 1, 2, 4
VARYING = MICRO_BATCH | REPLICA

SUM = "+"  # of its operands
SCALED = "scaled"  # a factor, and a gradient without one
TOTAL = {MICRO_BATCH: "sum over micro-batches", REPLICA: "sum over replicas"}


class Term:
    __slots__ = ("depends", "head", "number", "operands")

    def __init__(self, head: Any, operands: tuple[Term, ...], depends: int, number: int) -> None:
        self.head, self.operands, self.depends, self.number = head, operands, depends, number


@dataclass(frozen=True)
class Product:
    """The head of a product."""

    coefficient: Fraction
    powers: tuple[int, ...]  # of each operand


class Terms:
    """Makes terms, each in its one normal form."""

    def __init__(self, micro_batches: int, replicas: int) -> None:
        self.replicas = replicas
        self._possible = GRADIENT
        if micro_batches > 1:
            self._possible |= MICRO_BATCH
        if replicas > 1:
            self._possible |= REPLICA
        self._known: dict[tuple[Hashable, tuple[Term, ...]], Term] = {}
        self._products: dict[tuple[Term, Term, int], Term] = {}
        self._splits: dict[tuple[Term, int], tuple[Term, Term]] = {}
        self.zero, self.one = self.apply(SUM), self._product(Fraction(1), {})
        self.seed = self.apply("seed", (), GRADIENT)  # the number 1, marked as a gradient
        self.rows = self.apply("rows", (), VARYING)

    def apply(self, head: Hashable, operands: tuple[Term, ...] = (), depends: int = 0) -> Term:
        """The result of a function of which nothing is known."""
        term = self._known.get((head, operands))
        if term is None:
            for operand in operands:
                depends |= operand.depends & VARYING
            term = Term(head, operands, depends & self._possible, len(self._known))
            self._known[head, operands] = term
        return term

    def apply_linear(self, head: Hashable, operands: tuple[Term, ...]) -> Term:
        """The same for a function that is linear in its gradients, so their factor moves out."""
        for operand in operands:
            if operand.depends & GRADIENT:
                factor = self.unscale(operand)[0]
                bare = [self.ratio(x, factor) if x.depends & GRADIENT else x for x in operands]
                return self._scaled(factor, self.apply(head, tuple(bare), GRADIENT))
        return self.apply(head, operands)

    def constant(self, value: float) -> Term:
        if not math.isfinite(value):
            return self.apply(repr(value))
        simple = Fraction(value).limit_denominator(2**32)  # so that 1 / 3 times 3 is 1
        return self._product(simple if float(simple) == value else Fraction(value), {})

    def plus(self, terms: Iterable[Term]) -> Term:
        parts = [part for term in terms for part in self.parts(term)]
        if len(parts) == 1:
            return parts[0]
        alike: dict[tuple[Any, ...], list[Term]] = {}
        for part in parts:
            factor, gradient = self.unscale(part)
            alike.setdefault((gradient, *_powers(factor).items()), []).append(part)
        merged = [same[0] if len(same) == 1 else self._merge(same) for same in alike.values()]
        merged = sorted((part for part in merged if part is not self.zero), key=_number)
        if len(merged) == 1:
            return merged[0]
        has_gradient = any(part.depends & GRADIENT for part in merged)
        return self.apply(SUM, tuple(merged), GRADIENT if has_gradient else 0)

    def times(self, term: Term, factor: Term) -> Term:
        if factor is self.one:
            return term
        if term.head is SUM or factor.head is SUM:
            pairs = ((a, b) for a in self.parts(term) for b in self.parts(factor))
            return self.plus([self.times(a, b) for a, b in pairs])
        if factor.depends & GRADIENT:
            if term.depends & GRADIENT:
                return self.apply("*", (term, factor))
            term, factor = factor, term
        own, gradient = self.unscale(term)
        return self._scaled(self._multiply(own, factor, 1), gradient)

    def ratio(self, term: Term, divisor: Term) -> Term:
        if term.head is SCALED and term.operands[0] is divisor:
            return term.operands[1]
        if divisor is self.zero or divisor.depends & GRADIENT:
            return self.apply("/", (term, divisor))
        return self.times(term, self._multiply(self.one, divisor, -1))

    def total(self, term: Term, over: int) -> Term:
        """The sum over MICRO_BATCH or REPLICA. What is the same in all of them moves out."""
        if not over & self._possible:
            return term
        if term.head is SUM:
            return self.plus([self.total(part, over) for part in term.operands])
        factor, gradient = self.unscale(term)
        if gradient and not gradient.depends & over:
            return self.times(gradient, self.total(factor, over))
        steady, varying = self._split(factor, over)
        inner = self._scaled(varying, gradient)
        if over == MICRO_BATCH and inner.head == TOTAL[REPLICA]:  # one order, for either
            return self.times(self.total(self.total(inner.operands[0], over), REPLICA), steady)
        if over == REPLICA and not inner.depends & over:
            return self.times(term, self.constant(self.replicas))
        # Empty micro-batches drop out, so even their number differs between replicas.
        summed = self.apply(TOTAL[over], (inner,), inner.depends & GRADIENT | REPLICA)
        summed.depends &= ~over
        return self.times(summed, steady)

    def gathered(self, head: Hashable, term: Term) -> Term:
        """One value for all replicas out of each one's own. Of equal values, it is that value."""
        if not term.depends & REPLICA:
            return term
        result = self.apply(head, (term,))
        result.depends &= ~REPLICA
        return result

    def unless_zero(self, term: Term, gate: Term) -> Term:
        """`term`, left out where `gate` is zero. A micro-batch that runs has rows."""
        counts = self.rows, self.total(self.rows, MICRO_BATCH)
        never_zero = (*counts, self.total(counts[1], REPLICA))
        for part in _powers(gate):
            if part not in never_zero:
                term = self.times(term, self.apply("is not zero", (part,)))
        return term

    def parts(self, term: Term) -> Sequence[Term]:
        return term.operands if term.head is SUM else (term,)

    def unscale(self, term: Term) -> tuple[Term, Term | None]:
        """A term's factor, and the gradient that this scales."""
        if term.head is SCALED:
            return term.operands[0], term.operands[1]
        return (self.one, term) if term.depends & GRADIENT else (term, None)

    def _scaled(self, factor: Term, gradient: Term | None) -> Term:
        if gradient is None:
            return factor
        return gradient if factor is self.one else self.apply(SCALED, (factor, gradient), GRADIENT)

    def _merge(self, alike: list[Term]) -> Term:
        coefficient = sum((_coefficient(self.unscale(part)[0]) for part in alike), Fraction(0))
        factor, gradient = self.unscale(alike[0])
        merged = self._product(coefficient, _powers(factor))
        return self._scaled(merged, gradient) if coefficient else self.zero

    def _multiply(self, a: Term, b: Term, power: int) -> Term:
        if (a, b, power) not in self._products:
            powers = _powers(a)
            for part, own in _powers(b).items():
                powers[part] = powers.get(part, 0) + own * power
            coefficient = _coefficient(a) * _coefficient(b) ** power
            self._products[a, b, power] = self._product(coefficient, powers)
        return self._products[a, b, power]

    def _split(self, factor: Term, over: int) -> tuple[Term, Term]:
        if (factor, over) not in self._splits:
            powers = {part: n for part, n in _powers(factor).items() if part.depends & over}
            varying = self._product(Fraction(1), powers)
            self._splits[factor, over] = self._multiply(factor, varying, -1), varying
        return self._splits[factor, over]

    def _product(self, coefficient: Fraction, powers: dict[Term, int]) -> Term:
        if not coefficient:
            return self.zero
        parts = tuple(sorted((part for part in powers if powers[part]), key=_number))
        head = Product(coefficient, tuple(powers[part] for part in parts))
        return parts[0] if coefficient == 1 and head.powers == (1,) else self.apply(head, parts)


def _is_product(term: Term) -> bool:
    return type(term.head) is Product


def _coefficient(term: Term) -> Fraction:
    return term.head.coefficient if _is_product(term) else Fraction(1)


def _powers(term: Term) -> dict[Term, int]:
    return dict(zip(term.operands, term.head.powers)) if _is_product(term) else {term: 1}


_number = attrgetter("number")
