"""From the name of a schedule to its tasks."""

from collections.abc import Sequence

from passes.errors import TranspileError
from passes.schedules import fixed
from passes.schedules.auto import search
from passes.schedules.costs import Costs, check_cost, with_tolerance
from passes.schedules.simulator import check_costs_match, peak_memory
from passes.schedules.tasks import Placement, Schedule

MODES = ("1F1B", "F-then-B", "VPP", "ZBH1", "ZBV", "auto")
MAX_STAGES = 4096
MAX_FORWARD_PASSES = 2**19  # stages × micro-batches

_NAMES = {mode.lower(): mode for mode in MODES} | {"fthenb": "F-then-B", "zbvpp": "ZBV"}


def canonical_mode(name: str) -> str:
    """The entry of MODES that `name` means, in any letter case or under Paddle's aliases."""
    mode = _NAMES.get(str(name).lower())
    if mode is None:
        raise TranspileError(f"Unknown schedule {name!r}. Choose one of {', '.join(MODES)}.")
    return mode


def check_size(ranks: int, chunks: int, micro_batches: int = 1) -> None:
    """Refuses counts below one, and schedules too large to build."""
    for name, count in (("ranks", ranks), ("chunks", chunks), ("micro-batches", micro_batches)):
        if count < 1:
            raise TranspileError(f"The number of {name} must be at least 1, not {count}.")
    stages = ranks * chunks
    if stages > MAX_STAGES or stages * micro_batches > MAX_FORWARD_PASSES:
        raise TranspileError(
            f"{stages:,} stages × {micro_batches:,} micro-batches is past the limit of "
            f"{MAX_STAGES:,} stages and {MAX_FORWARD_PASSES:,} stages × micro-batches. "
            "Use fewer ranks, chunks or micro-batches."
        )


def placement(mode: str, ranks: int, chunks: int) -> Placement:
    """The rank of each stage. For `auto`, the placement that usually suits it best."""
    return _own_placement(canonical_mode(mode), ranks, chunks)


def build_schedule(
    mode: str,
    ranks: int,
    micro_batches: int,
    chunks: int = 1,
    costs: Costs | None = None,
    memory_limit: float | None = None,
    placement: Sequence[int] | None = None,
) -> Schedule:
    """Each rank's tasks, for `chunks` stages on each rank or for the given `placement`.

    A fixed schedule that exceeds `memory_limit` is refused. `auto` stays within it, or within
    1F1B's peak if there is none, and chooses the placement unless one is given.
    """
    mode = canonical_mode(mode)
    if placement is not None and ranks > 0:
        chunks = -(-len(placement) // ranks)
    check_size(ranks, chunks, micro_batches)
    where = _own_placement(mode, ranks, chunks) if placement is None else tuple(placement)
    if set(where) != set(range(ranks)):
        raise TranspileError(f"The placement must give each of {ranks} ranks a stage: {where}.")
    costs = costs or Costs.uniform(len(where))
    check_costs_match(costs, where)
    if memory_limit is not None:
        check_cost("The memory limit", memory_limit)
    if mode == "auto":
        others = [fixed.looped(ranks, chunks)] if placement is None else []
        return search(list(dict.fromkeys([where, *others])), micro_batches, costs, memory_limit)
    schedule = _fixed_schedule(mode, where, micro_batches)
    if memory_limit is not None:
        peak = max(peak_memory(schedule, costs))
        if peak > with_tolerance(memory_limit):
            raise TranspileError(
                f"{mode} needs {peak:g} of memory on its fullest rank, but the memory limit is "
                f"{memory_limit:g}. Raise the limit, or use the auto schedule."
            )
    return schedule


def _own_placement(mode: str, ranks: int, chunks: int) -> Placement:
    check_size(ranks, chunks)
    if mode == "ZBV" and ranks > 1 and chunks != 2:
        raise TranspileError(
            f"ZBV puts 2 chunks on each rank, not {chunks}. Use 2, or the auto schedule."
        )
    return (fixed.wave if mode in ("ZBV", "auto") else fixed.looped)(ranks, chunks)


def _fixed_schedule(mode: str, where: Placement, micro_batches: int) -> Schedule:
    ranks = max(where) + 1
    split = mode in ("ZBH1", "ZBV")
    if mode == "F-then-B":
        return fixed.forward_then_backward(where, micro_batches)
    if ranks == 1:
        return fixed.one_at_a_time(where, micro_batches, split)
    own = _own_placement(mode, ranks, len(where) // ranks)
    if where != own:
        raise TranspileError(
            f"{mode} places stages on ranks as {own}, not as {where}. "
            "Use that placement, or the auto schedule."
        )
    if mode == "ZBV":
        return fixed.zero_bubble_v(where, micro_batches)
    return fixed.one_forward_one_backward(where, micro_batches, split)
