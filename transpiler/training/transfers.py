"""Sends eager tensors between ranks: to where a program needs them, or after a script's write."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from passes.errors import TranspileError
from transpiler.bindings.arrays import array_dtype
from transpiler.checkpoint.holdings import StatePlacement
from transpiler.checkpoint.refusals import some
from transpiler.cluster import session
from transpiler.runtime.regions import Region
from transpiler.runtime.state import RankState
from transpiler.training.shares import WHOLE, Change, Share

Regions = dict[int, Region]  # by the ranks that hold something


def regions_of(placement: StatePlacement | None, here: RankState) -> Regions:
    if placement is None:
        return dict.fromkeys(here.world, WHOLE)
    return {rank: part.region for part in placement.parts for rank in part.ranks}


def move(
    key: str, share: Share, target: StatePlacement | None, here: RankState, place: Any = None
) -> None:
    """Gives the tensor that placement, or with None makes it whole. All ranks of a replica call it.

    Other replicas must call it too if this one does not have all of the tensor.
    """
    if share.placement == target:
        return
    old, new = regions_of(share.placement, here), regions_of(target, here)
    pieces = set(old.values())
    is_in_each = all(pieces <= {old.get(rank) for rank in each} for each in here.replicas)
    ranks = here.own_replica if is_in_each else here.world
    lacking = [rank for rank in ranks if rank in new and old.get(rank) not in (WHOLE, new[rank])]
    if lacking:
        givers = {old[rank]: rank for rank in reversed(ranks) if rank in old}
        given = _gathered(key, share, here.rank in givers.values(), ranks)
    if here.rank in lacking:
        type, region = share.type, new[here.rank]
        arrays = ((theirs, given[rank]) for theirs, rank in givers.items())
        share.hold_array(
            region, region.assembled(arrays, type.shape, array_dtype(type.dtype)), place
        )
    else:
        share.narrow(new.get(here.rank))
    share.place(target)


class _Copy(NamedTuple):
    """What one rank has of a tensor that some rank has written."""

    rank: int
    region: str | None
    checksum: int | None
    change: int
    stays_apart: bool  # replicas may have different values


def settle(
    call: str,
    keys: Sequence[str],
    shares: Mapping[str, Share],
    ranks: Sequence[int],
    here: RankState,
) -> None:
    """Gives all copies of these tensors the value of the first rank that wrote one.

    It then raises an error on all ranks if that overrode a write that had to agree.
    """
    own = [_describe(shares[key]) for key in keys]
    told = session.current().channels.exchange(ranks, f"the writes before {call}", own, call)
    overridden, lost = [], []
    for index, key in enumerate(keys):
        share, copies = shares[key], [_Copy(rank, *each[index]) for rank, each in zip(ranks, told)]
        sources: dict[int, int] = {}  # by the rank that gets that one's copy
        for group in _equal_copies(copies, here):
            if not (writers := [each for each in group if each.change]):
                lost.append(key)
                continue
            others = [each for each in group if each.checksum != writers[0].checksum]
            sources.update({each.rank: writers[0].rank for each in others})
            if any(each.change == Change.MUST_AGREE for each in others):
                overridden.append(key)
        if sources:
            given = _gathered(key, share, here.rank in sources.values(), ranks)
            if here.rank in sources:
                assert share.region is not None
                share.hold_array(share.region, given[sources[here.rank]])
                share.version, share.is_drawn = share.version + 1, False
        if len(ranks) == len(here.world) or overridden or lost:
            share.change = Change.NONE
    if lost:
        raise TranspileError(
            f"Some ranks set {some(dict.fromkeys(lost))}, but not the ranks that hold it, so the "
            "new value is not in the model. Set it on every rank, or inside "
            "`with trainer.gathered():`."
        )
    if overridden:
        raise TranspileError(
            f"The ranks set {some(dict.fromkeys(overridden))} to different values, and now all "
            "have the first rank's. Give every rank the same value, or set it inside "
            "`with trainer.gathered():`, where the first rank's change counts."
        )


def _describe(share: Share) -> tuple[Any, ...]:
    stays_apart = getattr(share.tensor, "is_distributed", False) or (
        share.placement is not None and share.placement.by_replica
    )
    region = share.region and repr(share.region)
    return region, share.checksum(), int(share.change), stays_apart


def _equal_copies(copies: Sequence[_Copy], here: RankState) -> list[list[_Copy]]:
    """The groups of ranks that must have the same contents."""
    replica_of = {rank: number for number, ranks in enumerate(here.replicas) for rank in ranks}
    writing = {replica_of[each.rank] for each in copies if each.change}
    are_apart = copies[0].stays_apart and writing == {replica_of[each.rank] for each in copies}
    groups = defaultdict(list)
    for each in copies:
        if each.region:
            groups[each.region, replica_of[each.rank] if are_apart else None].append(each)
    return list(groups.values())


def _gathered(key: str, share: Share, gives: bool, ranks: Sequence[int]) -> dict[int, np.ndarray]:
    own = {key: share.read()} if gives else {}
    found = session.current().channels.gather_arrays(ranks, f"`{key}`", own, "moving weights")
    return {rank: arrays[key] for rank, arrays in zip(ranks, found) if arrays}
