"""What the ops of a chunked head compute: the values of the graph's own ops, on their operands."""

from collections.abc import Callable, Sequence

from passes.ir import Op
from passes.rewrites.graph.heads import Head
from passes.verifier.terms import Term, Terms

Evaluate = Callable[[Op, tuple[Term, ...]], Sequence[Term]]


def head_results(
    op: Op, operands: tuple[Term, ...], head: Head, terms: Terms, evaluate: Evaluate
) -> list[Term] | None:
    """None if the op is not one of this head's, or the statistics are of other operands."""
    name = "statistics of", head.attrs["product"]
    if dict(op.attrs) != head.attrs:
        return None
    if op.type == "head_statistics":
        return [terms.apply(name, operands)] if len(operands) == len(head.operands) else None
    wanted: tuple[str, ...]
    if op.type == "head_loss":
        (labels, statistics), seed, ops, wanted = operands, {}, head.forward, (head.loss,)
        given = statistics.operands
        is_own = statistics.head == name and given[2] is labels
    else:
        statistics, gradient, given = *operands[3:5], operands[:3] + operands[5:]
        seed, ops = {head.backward[0].inputs[-1]: gradient}, head.forward + head.backward
        is_own, wanted = statistics is terms.apply(name, given), head.gradients
    if not is_own or [*map(bool, op.outputs)] != [*map(bool, wanted)]:
        return None
    values = dict(zip(head.operands, given, strict=True)) | seed
    for each in ops:
        values.update(zip(each.outputs, evaluate(each, tuple(values[x] for x in each.inputs))))
    return [values[each] if each else terms.zero for each in wanted]
