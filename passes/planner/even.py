"""Quick, hopeful prices for a layout: as if the program could be cut into equal stages."""

from dataclasses import replace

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
        self._uncut: dict[object, Workload] = {}

    def hoped(self, settings: Settings, mesh: Mesh) -> Price:
        """No rank waits once it has its first input, or keeps more than one micro-batch."""
        work, stages = self._work(settings), mesh.pipeline * (settings.chunks or 1)
        filling = work.forward[-1] / stages * (mesh.pipeline - 1)
        passes = settings.accumulate_steps * work.passes[-1] / mesh.pipeline
        ending, resident = self._apart_from_tasks(settings, mesh)
        return filling + passes + ending, resident + work.activations(0, work.count) / mesh.pipeline

    def simulated(self, settings: Settings, mesh: Mesh) -> Price:
        work, chunks = self._work(settings), settings.chunks or 1
        stages, overhead = mesh.pipeline * chunks, settings.rates.task_seconds
        # Micro-batches past those that fill the pipeline add only their own work.
        batches = min(settings.accumulate_steps, 2 * mesh.pipeline)
        schedule = build_schedule(settings.schedule_mode, mesh.pipeline, batches, chunks)
        split, kept = splits_backward(schedule), work.activations(0, work.count)
        forward, backward = (each[-1] / stages + overhead for each in (work.forward, work.backward))
        weight = work.weight[-1] / stages + (overhead if split else 0.0)
        for_weights = min(kept, work.for_weights.within(0, work.count))
        costs = Costs.uniform(
            stages, forward, backward, weight, kept / stages, for_weights / stages
        )
        timeline = simulate(schedule, costs)
        seconds = max(ends[-1] for ends in timeline.ends)
        seconds += (settings.accumulate_steps - batches) * chunks * (forward + backward + weight)
        ending, resident = self._apart_from_tasks(settings, mesh)
        return seconds + ending, resident + sum(timeline.peak_memory) / mesh.pipeline

    def _apart_from_tasks(self, settings: Settings, mesh: Mesh) -> Price:
        work, shards = self._work(settings), mesh.data if settings.sharding else 1
        gradients = work.gradient_bytes.before[-1] / mesh.pipeline
        seconds = Network(settings, mesh).sum_gradients(gradients, [0])
        seconds += work.update.before[-1] / mesh.pipeline / shards
        state = work.state.before[-1] - work.optimizer_bytes * (1 - 1 / shards)
        transient = work.transient(0, work.count) / (settings.chunks or 1)
        return seconds, (state + transient) / mesh.pipeline

    def _work(self, settings: Settings) -> Workload:
        key = settings.micro_batch_size, settings.recompute, settings.tensor_degree
        if key not in self._uncut:
            whole = replace(settings, pipeline=False, sharding=False, whole_batch=False)
            mesh = Mesh(tensor=settings.tensor_degree)
            self._uncut[key] = Planner(self._graph, whole, mesh, found=self._found).work
        return self._uncut[key]
