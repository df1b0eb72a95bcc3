"""Quick, hopeful prices for a layout: as if the program could be cut into equal stages."""

from collections.abc import Callable
from dataclasses import replace

from passes.analysis.recomputed import RUNGS
from passes.ir import Program
from passes.mesh import Mesh
from passes.planner.choose import Findings, Planner
from passes.planner.network import Network
from passes.planner.search import splits_backward
from passes.planner.workload import Workload
from passes.schedules.costs import Costs
from passes.schedules.modes import build_schedule
from passes.schedules.simulator import simulate
from passes.settings import Settings

Price = tuple[float, float]  # the seconds of a step, and the bytes of the average rank


class EvenStages:
    def __init__(self, graph: Program, found: Findings) -> None:
        self._graph, self._found = graph, found
        self._uncut: dict[object, Planner] = {}
        self._on_rung: dict[object, Workload] = {}

    def hoped(self, settings: Settings, mesh: Mesh) -> Price:
        """No rank waits once it has its first input, or keeps more than one micro-batch."""
        return self._within_budget(_hoped, settings, mesh)

    def simulated(self, settings: Settings, mesh: Mesh) -> Price:
        return self._within_budget(_simulated, settings, mesh)

    def _within_budget(
        self, price: Callable[[Workload, Settings, Mesh], Price], settings: Settings, mesh: Mesh
    ) -> Price:
        """Automatic recompute stops between two rungs, where the memory is just enough.

        One more rung stands for offload.
        """
        seconds, size = price(self._work(settings, 0), settings, mesh)
        highest = RUNGS + settings.can_offload if settings.recompute == "auto" else 0
        for rung in range(1, highest + 1):
            if (limit := settings.budget) is None or size <= limit:
                break
            slower, smaller = price(self._work(settings, rung), settings, mesh)
            if smaller <= limit:
                return seconds + (slower - seconds) * (size - limit) / (size - smaller), limit
            seconds, size = slower, smaller
        return seconds, size

    def _work(self, settings: Settings, rung: int) -> Workload:
        mesh = Mesh(context=settings.context_degree, tensor=settings.tensor_degree)
        key = settings.rows, settings.recompute is True, mesh
        if key not in self._uncut:
            whole = replace(settings.without_sharding(), pipeline=False, whole_batch=False)
            self._uncut[key] = Planner(self._graph, whole, mesh, found=self._found)
        planner = self._uncut[key]
        if rung and (key, rung) not in self._on_rung:
            chosen = planner.ladder.at(min(rung, RUNGS), 0.0 if rung > RUNGS else None)
            self._on_rung[key, rung] = planner.work.dropping(chosen)
        return self._on_rung[key, rung] if rung else planner.work


def _hoped(work: Workload, settings: Settings, mesh: Mesh) -> Price:
    filling = work.forward[-1] / (mesh.pipeline * (settings.chunks or 1)) * (mesh.pipeline - 1)
    passes = settings.accumulate_steps * work.passes[-1] / mesh.pipeline
    ending, resident = _apart_from_kernels(work, settings, mesh)
    return filling + passes + ending, resident + work.activations(0, work.count) / mesh.pipeline


def _simulated(work: Workload, settings: Settings, mesh: Mesh) -> Price:
    chunks = settings.chunks or 1
    stages, overhead = mesh.pipeline * chunks, settings.rates.task_seconds
    # Micro-batches past those that fill the pipeline add only their own work.
    batches = min(settings.accumulate_steps, 2 * mesh.pipeline)
    schedule = build_schedule(settings.schedule_mode, mesh.pipeline, batches, chunks)
    split, kept = splits_backward(schedule), work.activations(0, work.count)
    forward, backward = (each[-1] / stages + overhead for each in (work.forward, work.backward))
    weight = work.weight[-1] / stages + (overhead if split else 0.0)
    for_weights = min(kept, work.for_weights.within(0, work.count))
    costs = Costs.uniform(stages, forward, backward, weight, kept / stages, for_weights / stages)
    timeline = simulate(schedule, costs)
    seconds = max(ends[-1] for ends in timeline.ends)
    seconds += (settings.accumulate_steps - batches) * chunks * (forward + backward + weight)
    ending, resident = _apart_from_kernels(work, settings, mesh)
    return seconds + ending, resident + sum(timeline.peak_memory) / mesh.pipeline


def _apart_from_kernels(work: Workload, settings: Settings, mesh: Mesh) -> Price:
    network, ranks = Network(settings, mesh), mesh.pipeline
    whole, experts = work.totals(network)
    held, dealt = whole.shared_out(network), experts.dealt(network)
    seconds = network.sum_gradients(whole.gradient / ranks, [0])
    seconds += network.sum_expert_gradients(experts.gradient / network.expert_degree / ranks, 0)
    for_experts = sum(now + later for _, now, later in work.experts.added(network))
    updating = held.update_seconds + dealt.update_seconds
    seconds += (updating + settings.accumulate_steps * for_experts) / ranks
    gathers = network.gather_weights(whole.read / ranks)
    scatters = network.scatter_gradients(whole.gradient / ranks)
    if settings.overlaps:  # or else the weights may stay gathered
        scatters += 2 * gathers
    share = network.exposed(scatters, work.passes[-1] / ranks)
    seconds += settings.accumulate_steps * share * scatters
    transient = work.transient(0, work.count) / (settings.chunks or 1)
    return seconds, (held.size + dealt.size + transient) / ranks
