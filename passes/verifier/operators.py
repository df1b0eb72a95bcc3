"""What one op computes, as terms."""

import functools
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from passes.ir import BACKWARD, OPTIMIZE, Op, Program, Trait, Type
from passes.ops.inserted import HEADS, Implementations, sums_of
from passes.ops.nn import batch_sum_attrs
from passes.ops.registry import rule_of
from passes.rewrites.graph.heads import Head, heads_in
from passes.sections import Section
from passes.verifier import speedups  # noqa: F401  (it adds rules)
from passes.verifier.equivalences import RULES, Site
from passes.verifier.heads import head_results
from passes.verifier.terms import GRADIENT, MICRO_BATCH, REPLICA, VARYING, Term, Terms


class UnknownOp(NamedTuple):
    """The head of a result of an op that a pass made, and that has no rule."""

    type: str
    attrs: str
    position: int


class Operators:
    def __init__(
        self,
        graph: Program,
        types: Mapping[str, Type],
        terms: Terms,
        nonlinear: Collection[int | None] = (),
    ) -> None:
        """`nonlinear` has the keys of the backward ops that no factor passes through."""
        self.nonlinear = nonlinear
        self.graph, self.types, self.terms = graph, {**graph.types, **types}, terms
        self.originals = {
            op.key: op for op in (*graph.startup, *graph.ops[::-1]) if op.key is not None
        }
        self.zeros: set[Term] = set()
        self.state = graph.state
        self.named_by: dict[Term, tuple[Op, int]] = {}  # what rules made of results, for messages
        # While training, what these ops return does not depend on the running statistics.
        norms = [op for op in graph.ops if _is_batch_norm(op)]
        self.statistics = {name for op in norms for name in op.overwrites}
        keys = {op.key for op in norms}
        self.batch_norms = keys | {op.key for op in graph.ops if op.forward in keys}

    @functools.cached_property
    def heads(self) -> dict[int | None, Head]:
        return {head.attrs["product"]: head for head in heads_in(self.graph)}

    def site(self, op: Op) -> Site:
        return Site(op, self.types, self.terms, self.zeros)

    def results(self, op: Op, operands: tuple[Term, ...]) -> Sequence[Term]:
        """An op with a key is lowered from its original, so that is what counts."""
        if op.key is not None:
            original = self.originals[op.key]
            if count := sums_of(op):
                operands, sums = operands[:-count], operands[-count:]
                if sums != self._sums_for(original, operands):
                    return self._unnamed(replace(op, key=None), (*operands, *sums))
            if op.key in self.batch_norms:
                return self._batch_norm(original, operands)
            op = original
        elif op.type in HEADS:
            head = self.heads.get(op.attrs.get("product"))
            found = head and head_results(op, operands, head, self.terms, self.results)
            return found or self._unnamed(op, operands)
        elif op.type in _INSERTED:
            result = _INSERTED.apply(op, self.site(op), operands)
            return result if isinstance(result, list) else [result] * len(op.outputs)
        named = RULES[op.type](self.site(op), *operands) if op.type in RULES else None
        if named is None:
            return self._unnamed(op, operands)
        for position, term in enumerate(named):
            if term and op.key is not None:
                self.named_by.setdefault(self.terms.unscale(term)[1] or term, (op, position))
        if None in named:
            return [a or b for a, b in zip(named, self._unnamed(op, operands))]
        return named  # type: ignore[return-value]

    def _unnamed(self, op: Op, operands: tuple[Term, ...]) -> list[Term]:
        terms, key, positions = self.terms, op.key, range(len(op.outputs))
        draws_once = op.role == OPTIMIZE or op.section == Section.WHOLE
        depends = VARYING if op.random and not draws_once else 0
        if key is None:
            attrs = repr(list(op.attrs.items()))  # Paddle's op takes them in this order
            return [terms.apply(UnknownOp(op.type, attrs, n), operands, depends) for n in positions]
        if key in self.nonlinear:
            return [terms.apply((key, n), operands, depends | GRADIENT) for n in positions]
        if op.role == BACKWARD and rule_of(op.type).fills and self.state.keys() >= {*op.inputs}:
            operands = ()  # of a weight that the forward pass overwrites, it takes only the shape
        if op.role == BACKWARD:
            return [terms.apply_linear((key, n), operands) for n in positions]
        return [terms.apply((key, n), operands, depends) for n in positions]

    def _sums_for(self, op: Op, operands: tuple[Term, ...]) -> tuple[Term, ...]:
        """Those that a synchronised batch norm, or its gradient op, must be given."""
        attrs, x = batch_sum_attrs(op, self.types), operands[0]
        (moments,) = self.results(Op("batch_moments", outputs=("",), attrs=attrs), (x,))
        if op.role != BACKWARD:
            return (moments,)
        summing = Op("batch_gradient_sums", outputs=("",), attrs=attrs, role=BACKWARD)
        return moments, *self.results(summing, (x, operands[-1], moments))

    def _batch_norm(self, op: Op, operands: tuple[Term, ...]) -> list[Term]:
        """The statistics collect one term for each time that they are changed."""
        state = self.statistics
        changing = {name: term for name, term in zip(op.inputs, operands) if name in state}
        masked = tuple(
            _without_changes(term, self.terms) if name in state else term
            for name, term in zip(op.inputs, operands)
        )
        return [
            self.terms.plus([changing[name], result]) if name in changing else result
            for name, result in zip(op.outputs, self._unnamed(op, masked))
        ]


def _is_batch_norm(op: Op) -> bool:
    return bool(op.overwrites and rule_of(op.type).repeatable) or Trait.ONLY_STATISTICS in op.traits


def _without_changes(statistic: Term, terms: Terms) -> Term:
    return next(iter(terms.parts(statistic)), statistic)  # the oldest part comes first


def not_due(terms: Terms, period: int, begin: int = 0) -> Term:
    return terms.apply(f"not one of the first {begin} steps, or of every {period} after them")


def overflows(terms: Terms, gradient: Term) -> Term:
    """Each rank has to look for itself."""
    return terms.apply("overflows", (gradient,), REPLICA)


def any_of(terms: Terms, flags: Iterable[Term], across_replicas: bool = False) -> Term:
    """The greatest of some flags, each 0 or 1."""
    parts: set[Term] = set()
    for flag in flags:
        parts.update(flag.operands if flag.head == "any" else [flag])
    parts.discard(terms.zero)
    if across_replicas:
        parts = {terms.gathered("on any replica", part) for part in parts}
    return terms.apply("any", tuple(sorted(parts, key=lambda part: part.number)))


def _check_finite_and_unscale(site: Site, *operands: Term) -> list[Term]:
    terms, (*gradients, _, scale) = site.terms, operands
    flag = any_of(terms, [overflows(terms, gradient) for gradient in gradients])
    return [*(terms.ratio(gradient, scale) for gradient in gradients), flag]


def resharded(terms: Terms, x: Term, op: Op, axis: str | None) -> Term:
    """The value stays what it is, unless replicas take their parts from different values.

    What the ops on the whole batch read is the same on all replicas, or else is refused.
    """
    may_differ = axis == "data" and op.section != Section.WHOLE
    return terms.gathered("parts from each replica of", x) if may_differ else x


def rows_of(terms: Terms, x: Term) -> Term:
    """A micro-batch in its place among all. The list of them is the sum of these."""
    return terms.apply("rows of", (x, terms.rows))


def _own_rows(site: Site, x: Term, *parts: Term, axis: int, blocks: int) -> Term:
    return site.value(("own rows", axis, blocks), x, *parts, site.terms.rows)


def _own_share(site: Site, x: Term) -> Term:
    """Only the sum over replicas matters, and so any shares will do that add up to 1."""
    terms = site.terms
    own = terms.total(terms.rows, MICRO_BATCH)
    return terms.times(x, terms.ratio(own, terms.total(own, REPLICA)))


def _convert(site: Site, x: Term) -> Term:
    """Rounding is ignored, but not the loss of a fraction."""
    if site.input(0).is_float and not site.output().is_float:
        return site.terms.apply(("convert", site.output().dtype), (x,))
    return x


def _scale(site: Site, x: Term, scale: float, bias: float) -> Term:
    terms = site.terms
    return terms.plus([terms.times(x, terms.constant(scale)), terms.constant(bias)])


# Other inserted ops have a rule, or are unknown functions. Guards against zero are not followed.
_INSERTED = Implementations(
    fill_constant=lambda site, value: site.terms.constant(value),
    zero_bucket=lambda site: site.terms.zero,
    fill_=lambda site, x, value: site.terms.constant(value),
    assign=lambda site, x: x,
    overwrite=lambda site, target, x: x,
    convert=_convert,
    scale=_scale,
    weigh=lambda site, x, factor: site.terms.times(x, factor),
    ratio=lambda site, x, divisor: site.terms.ratio(x, divisor),
    reciprocal=lambda site, x: site.terms.ratio(site.terms.one, x),
    accumulate=Site.accumulated,
    addend=lambda site, x, gate=None: site.accumulated(site.terms.zero, x, gate),
    add_scalars=lambda site, *scalars: site.terms.plus(scalars),
    nonzero_or_one=lambda site, x: x,
    check_finite_and_unscale=_check_finite_and_unscale,
    no_rows=lambda site, axis, blocks: site.terms.apply(("no rows", axis, blocks)),
    collect_rows=lambda site, parts, x: site.terms.plus([parts, rows_of(site.terms, x)]),
    keep_own_rows=lambda site, parts: site.terms.total(parts, REPLICA),
    own_rows=_own_rows,
    gated=lambda site, x, gate: x,
    offload=lambda site, *values: list(values),
    offload_into=lambda site, *operands: list(operands[len(operands) // 2 :]),
    prefetch=lambda site, *values: list(values),
    reload=lambda site, *values: list(values),
    cut_rows=lambda site, x: x,
    rescale=lambda site, rows, of, x, powers: x,
    own_share=_own_share,
    reshard=lambda site, x, axis, partial, tokens: resharded(site.terms, x, site.op, axis),
    view_shards=lambda site, *wholes, axis: [
        resharded(site.terms, x, site.op, axis) for x in wholes
    ],
)
