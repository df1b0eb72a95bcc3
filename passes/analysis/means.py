"""Tells the values that grow with the batch, as sums do, from those that do not."""

from passes.analysis.batch_facts import STATISTICS, Kind
from passes.analysis.phases import Phases
from passes.ir import FORWARD
from passes.ops.registry import rule_of


def means_in(phases: Phases) -> set[str]:
    """The statistics of the batch that stay as they are if each row is there twice."""
    analysis, degrees = phases.analysis, dict[str, int]()
    for op in phases.ops:
        if op.role != FORWARD or not op.outputs:
            continue
        name, given = op.outputs[0], [degrees.get(each, 0) for each in op.inputs]
        kind, statistic = analysis.facts[name].kind, analysis.statistics.get(name)
        if kind in (Kind.SIZE, Kind.PARTIAL_COUNT) or statistic:
            degrees[name] = int(not (statistic and statistic.mean))
        elif kind in STATISTICS and rule_of(op.type).divides:
            degrees[name] = given[0] - given[1]
        elif kind in STATISTICS and rule_of(op.type).arithmetic == "*":
            degrees[name] = given[0] + given[1]
        elif kind in STATISTICS:
            degrees[name] = max(given, default=0)
    return {name for name, degree in degrees.items() if not degree}
