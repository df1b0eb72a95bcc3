"""What communication costs between the ranks of a pipeline, and among their replicas."""

from __future__ import annotations

import copy
import math
from collections import Counter
from collections.abc import Sequence

from passes.hardware import Interconnect
from passes.layout import shard_groups
from passes.mesh import Mesh, ShardGroup
from passes.settings import Settings

_EXPOSED = 1 / 8  # of overlapped traffic: a task's first bucket, and what its kernels lose to it
HOST_BYTES_PER_SECOND = 2.5e10  # assumed: each way, for pinned memory on a link that two GPUs share


class Network:
    """Its arguments are pipeline ranks. The slowest replica sets the pace."""

    def __init__(self, settings: Settings, mesh: Mesh) -> None:
        self._rates, self._settings = settings.rates, settings
        firsts = [mesh.ranks(pipeline=[rank])[0] for rank in range(mesh.pipeline)]
        self.replicas = [mesh.along(first, "data") for first in firsts]  # as ranks of the job
        self._context = mesh.along(0, "context")
        self.groups = shard_groups(settings, mesh)
        self.offloads = settings.offloads_optimizer
        self.expert_degree = settings.expert_degree if mesh.data > 1 else 1
        first, *others = self.replicas[0][: self.expert_degree]
        self._to_experts = Counter(self._rates.link((first, other)) for other in others)
        self._links: dict[tuple[int, int], Interconnect] = {}

    def with_lean_context(self) -> Network:
        """Context ranks share out their weights and gradients, whatever stage was asked for."""
        other = copy.copy(self)
        other.groups = [x._replace(stage=3) if x.axis == "context" else x for x in self.groups]
        return other

    def link(self, source: int, target: int) -> Interconnect:
        if (source, target) not in self._links:
            links = map(self._rates.link, zip(self.replicas[source], self.replicas[target]))
            self._links[source, target] = min(links, key=lambda link: link.bytes_per_second)
        return self._links[source, target]

    def parts(self, stage: int) -> int:
        """The number of ranks that share out what sharding splits from this stage on."""
        return math.prod(group.parts for group in self.groups if group.stage >= stage)

    @property
    def weight_parts(self) -> int:
        return math.prod(group.parts for group in self.groups if group.keeps_weights_in_parts)

    def gather_weights(self, size: float) -> float:
        """For weights that are kept in parts. `size` is that of the whole ones."""
        return self._around(size, 3)

    def scatter_gradients(self, size: float) -> float:
        """For each micro-batch."""
        return self._around(self._on_wire(size), 2)

    def exchange_rows(self, size: float) -> float:
        """For an all-to-all among the replicas that deal out experts. Each has `size` bytes."""
        part, links = size / self.expert_degree, self._to_experts.items()
        return max((link.seconds(part * count) for link, count in links), default=0.0)

    def sum_expert_gradients(self, size: float, rank: int) -> float:
        """Once a step, over the ranks that have the same experts."""
        copies = self.replicas[rank][:: self.expert_degree]
        return size and sum(self._rates.all_reduce(size, each) for each in (self._context, copies))

    def exposed(self, traffic: float, work: float) -> float:
        """The share of this traffic that adds to the seconds of the work beside it."""
        return max(1 - work / traffic, _EXPOSED) if traffic and self._settings.overlaps else 1.0

    def sum_gradients(self, size: float, holders: Sequence[int]) -> float:
        """Once a step, over these ranks and their replicas. Under sharding, weights come back."""
        settings, rates = self._settings, self._rates
        if not settings.sharding:
            copies = 1 if settings.localsgd else None
            ranks = [rank for holder in holders for rank in self.replicas[holder][:copies]]
            seconds = rates.all_reduce(size, self._context)
            return seconds + rates.all_reduce(self._on_wire(size), ranks)
        seconds, apart = 0.0, 1
        for group in self.groups:
            members = self._members(group, holders[0])
            if group.stage < 2:
                seconds += rates.collective("reduce_scatter", self._on_wire(size), members)
            if group.stage < 3:
                seconds += rates.all_gather(size, members)
            size, apart = size / group.parts, group.parts if group.axis == "data" else 1
        copies_of_part = [rank for holder in holders for rank in self.replicas[holder][::apart]]
        return seconds + rates.all_reduce(size, copies_of_part)

    def _around(self, size: float, stage: int) -> float:
        seconds = 0.0
        for group in self.groups:
            if group.stage >= stage:
                seconds += self._rates.all_gather(size, self._members(group, 0))
            size /= group.parts
        return seconds

    def _members(self, group: ShardGroup, rank: int) -> Sequence[int]:
        return self.replicas[rank][: group.parts] if group.axis == "data" else self._context

    def _on_wire(self, size: float) -> float:
        return size / 2 if self._settings.fp16_allreduce else size
