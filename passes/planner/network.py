"""What communication costs between the ranks of a pipeline, and among their replicas."""

from collections.abc import Sequence

from passes.hardware import Interconnect
from passes.mesh import Mesh
from passes.settings import Settings


class Network:
    """Its arguments are pipeline ranks. The slowest replica sets the pace."""

    def __init__(self, settings: Settings, mesh: Mesh) -> None:
        self._rates, self._settings = settings.rates, settings
        firsts = [mesh.ranks(pipeline=[rank])[0] for rank in range(mesh.pipeline)]
        self.replicas = [mesh.along(first, "data") for first in firsts]  # as ranks of the job
        self._links: dict[tuple[int, int], Interconnect] = {}

    def link(self, source: int, target: int) -> Interconnect:
        if (source, target) not in self._links:
            links = map(self._rates.link, zip(self.replicas[source], self.replicas[target]))
            self._links[source, target] = min(links, key=lambda link: link.bytes_per_second)
        return self._links[source, target]

    def sum_gradients(self, size: float, holders: Sequence[int]) -> float:
        """Over these ranks and their replicas. Under sharding, the weights also come back."""
        settings, rates = self._settings, self._rates
        wire = size / 2 if settings.fp16_allreduce else size
        if settings.sharding:
            replicas, tied = self.replicas[holders[0]], [self.replicas[n][0] for n in holders]
            seconds = rates.collective("reduce_scatter", wire, replicas)
            seconds += rates.all_reduce(size / len(replicas), tied)
            return seconds + rates.all_gather(size, replicas)
        copies = 1 if settings.localsgd else None
        ranks = [rank for holder in holders for rank in self.replicas[holder][:copies]]
        return rates.all_reduce(wire, ranks)
