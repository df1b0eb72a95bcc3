"""The search for the fastest schedule within a memory limit."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from passes.errors import TranspileError
from passes.schedules import fixed
from passes.schedules.costs import Costs, fits
from passes.schedules.simulator import peak_memory, simulate
from passes.schedules.tasks import Schedule


def search(
    placements: Sequence[fixed.Placement], micro_batches: int, costs: Costs, limit: float | None
) -> Schedule:
    """The fastest schedule found on any of `placements`."""
    known = [each for where in placements for each in _published(where, micro_batches)]
    peaks = [max(peak_memory(each, costs)) for each in known]
    if limit is None:
        ranks = max(placements[0]) + 1
        loop = fixed.looped(ranks, costs.stages // ranks)
        reference = fixed.one_forward_one_backward(loop, micro_batches, False)
        limit = max(*peak_memory(reference, costs), min(peaks))
    fitting = [each for each, peak in zip(known, peaks) if fits(peak, limit)]
    if not fitting:
        raise TranspileError(f"No schedule fits a memory limit of {limit:g}. Use {min(peaks):g}.")
    return min(fitting, key=lambda each: simulate(each, costs).makespan)


def _published(where: fixed.Placement, micro_batches: int) -> Iterator[Schedule]:
    ranks = max(where) + 1
    yield fixed.one_at_a_time(where, micro_batches, split=False)
    yield fixed.forward_then_backward(where, micro_batches)
    if where == fixed.looped(ranks, len(where) // ranks):
        yield fixed.one_forward_one_backward(where, micro_batches, split=False)
        yield fixed.one_forward_one_backward(where, micro_batches, split=True)
    if where == fixed.wave(ranks, 2):
        yield fixed.zero_bubble_v(where, micro_batches)
