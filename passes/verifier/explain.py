"""Puts into words how two terms differ."""

from passes.errors import VerificationError
from passes.ir import Op
from passes.verifier.operators import Operators, UnknownOp
from passes.verifier.terms import SCALED, SUM, TOTAL, Product, Term

_DEPTH, _WIDTH = 5, 4


def difference(what: str, found: Term, wanted: Term, operators: Operators) -> VerificationError:
    """Follows both computations back to where they part."""
    reader = None
    while found.head == wanted.head and len(found.operands) == len(wanted.operands):
        ours = [term for term in found.operands if term not in wanted.operands]
        theirs = [term for term in wanted.operands if term not in found.operands]
        if not ours or not theirs:
            break
        if _is_arithmetic(found) and not (len(ours) == 1 and ours[0].head == theirs[0].head):
            break
        if found.head is SCALED and found.operands[1] is wanted.operands[1]:
            break
        if origin := _origin(wanted, operators):
            reader = origin[0]
        found, wanted = ours[0], theirs[0]
    where = f"On the way, `{reader.type}` gets" if reader else "It has"
    return VerificationError(
        f"{what} would not be that of the original program. {where}\n"
        f"    {_show(found, operators, _DEPTH)}\n  in place of\n"
        f"    {_show(wanted, operators, _DEPTH)}",
        reader.source if reader else None,
    )


def _is_arithmetic(term: Term) -> bool:
    return term.head is SUM or term.head is SCALED or isinstance(term.head, Product)


def _origin(term: Term, operators: Operators) -> tuple[Op, int] | None:
    """The Paddle op that a term is a result of, and which result."""
    if type(term.head) is tuple and type(term.head[0]) is int:
        return operators.originals[term.head[0]], term.head[1]
    return None if _is_arithmetic(term) else operators.named_by.get(term)


def _show(term: Term, operators: Operators, depth: int) -> str:
    head = term.head
    if origin := _origin(term, operators):
        return f"`{origin[0].outputs[origin[1]]}`"
    if term.operands and not depth:
        return "..."
    shown = [_show(operand, operators, depth - 1) for operand in term.operands[:_WIDTH]]
    if len(term.operands) > _WIDTH:
        shown.append(f"{len(term.operands) - _WIDTH} more")
    if head is SUM:
        return f"({' + '.join(shown)})" if shown else "0"
    if head is SCALED:
        return " * ".join(shown)
    if isinstance(head, Product):
        text = str(head.coefficient)
        for part, power in zip(shown, head.powers):
            text += f" {'*' if power > 0 else '/'} {part}" * abs(power)
        return text.removeprefix("1 * ")
    if isinstance(head, UnknownOp):
        head = head.type
    elif type(head) is tuple:
        head = " ".join(map(str, head))
    if head in TOTAL.values():
        return f"{head} [{shown[0]}]"
    return f"{head}({', '.join(shown)})" if shown else str(head)
