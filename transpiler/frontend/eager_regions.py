"""An eager region in PIR, which has no op for Python: a `pylayer` op with a note on it.

Autodiff takes it for any other. Its blocks are never run.
"""

import json
from dataclasses import asdict, dataclass, replace

from passes.ir import Op, Trait
from passes.ops.eager import REGION, REGION_GRAD
from transpiler.bindings import pir

_NOTE = "eager_region"


@dataclass(frozen=True)
class RegionNote:
    """`passes.ops.eager` describes the first four."""

    number: int
    cause: str
    weights: int
    ties: list[list[list[int]]]
    source: str | None
    has_evidence: bool  # its forward block has the ops that it ran

    def put_on(self, op: pir.Operation) -> None:
        op.set_str_attr(_NOTE, json.dumps(asdict(self)))


def note_on(op: pir.Operation) -> RegionNote | None:
    is_region = op.num_regions() and op.has_attr(_NOTE)
    return RegionNote(**json.loads(op.str_attr(_NOTE))) if is_region else None


def as_region(op: Op, note: RegionNote) -> Op:
    """For the import of a `pylayer` op. Python that nothing is known of may draw numbers."""
    ties = tuple(tuple(map(tuple, each)) for each in note.ties)
    attrs = {"number": note.number, "cause": note.cause, "weights": note.weights, "ties": ties}
    random = op.random or not note.has_evidence
    return replace(op, type=REGION, attrs=attrs, source=note.source, random=random)


def as_region_gradient(op: Op, original: pir.Operation, note: RegionNote) -> Op:
    """Autodiff gives zeros for a result that is not used, where eager code has no gradient."""
    given = [x for x in original.operands_source() if x.initialized()]
    results = tuple(n for n, x in enumerate(given) if not _is_zeros(x))
    operands = tuple(n for n, x in enumerate(original.results()) if x.initialized())
    return replace(
        op,
        type=REGION_GRAD,
        inputs=tuple(op.inputs[n] for n in results),
        attrs={"number": note.number, "results": results, "operands": operands},
        traits=frozenset([] if note.has_evidence else [Trait.OWN_BACKWARD]),
        source=None,
    )


def _is_zeros(value: pir.Value) -> bool:
    maker = value.get_defining_op()
    if maker.name() != "pd_op.full_like":
        return False
    return bool(maker.operand_source(1).get_defining_op().attrs().get("value") == 0)
