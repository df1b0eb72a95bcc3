"""The price of one way to cut a program and to put its stages on ranks."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from passes.planner.segments import Cuts
from passes.planner.workload import Workload
from passes.schedules.costs import Costs
from passes.schedules.timeline import Span, Timeline
from passes.sections import Section


@dataclass(frozen=True)
class Estimate:
    """In seconds and bytes. `costs` prices the tasks, and the rest what follows them."""

    costs: Costs
    state_bytes: tuple[float, ...]  # by stage: weights, gradients and optimizer state
    sent_bytes: tuple[float, ...]  # by stage, for one micro-batch
    reduce: tuple[float, ...]  # by rank: summing gradients over replicas
    shared: tuple[tuple[tuple[int, ...], float], ...]  # the ranks that sum tied weights' gradients
    update: tuple[float, ...]  # by rank
    updates_meet: bool
    whole: tuple[float, ...]  # by stage: the ops on all rows, during which the pipeline stands

    def ending(self, timeline: Timeline) -> list[Span]:
        """The reductions and updates after the last tasks."""
        spans: list[Span] = []
        clock = [ends[-1] if ends else 0.0 for ends in timeline.ends]

        def run(kind: str, rank: int, start: float, seconds: float) -> None:
            clock[rank] = start + seconds
            spans.append(Span(rank, kind, None, None, start, start + seconds))

        for rank, seconds in enumerate(self.reduce):
            if seconds:
                run(Section.REDUCE, rank, clock[rank], seconds)
        for ranks, seconds in self.shared:
            start = max(clock[rank] for rank in ranks)
            for rank in ranks:
                run(Section.REDUCE, rank, start, seconds)
        last = max(clock)
        for rank, seconds in enumerate(self.update):
            run(Section.UPDATE, rank, last if self.updates_meet else clock[rank], seconds)
        return spans

    def step_seconds(self, timeline: Timeline) -> float:
        return max(span.end for span in self.ending(timeline)) + sum(self.whole)


def estimate(work: Workload, cuts: Cuts, placement: Sequence[int], split: bool) -> Estimate:
    """With `split`, weight gradients are tasks of their own."""
    runs, ranks, rates = list(pairwise(cuts)), max(placement) + 1, work.rates
    overhead, network = rates.task_seconds, work.network
    forward = [work.forward[end] - work.forward[start] + overhead for start, end in runs]
    backward = [work.backward[end] - work.backward[start] + overhead for start, end in runs]
    own_task = overhead if split else 0.0
    weight = [work.weight[end] - work.weight[start] + own_task for start, end in runs]
    messages, sent = {}, [0.0] * len(runs)
    latency = min(rates.within_node.latency_seconds, rates.between_nodes.latency_seconds)
    for (source, target), size in _messages(work, cuts, placement).items():
        seconds = network.link(placement[source], placement[target]).seconds(size)
        messages[source, target] = seconds - latency
        sent[source] += size
        if not rates.is_accelerator:  # the two cores do the copying
            tasks = forward if source < target else backward
            tasks[source] += seconds / 2
            tasks[target] += seconds / 2

    memory = [work.activations(*run) for run in runs]
    weight_memory = [work.for_weights.within(*run) if split else 0.0 for run in runs]
    if not split:
        backward, weight = [b + w for b, w in zip(backward, weight)], [0.0] * len(runs)

    resident, gradients, update = ([each] * ranks for each in work.common)
    transient, of_experts = [0.0] * ranks, [0.0] * ranks
    holders: dict[str, list[int]] = {}
    for (start, end), rank in zip(runs, placement):
        transient[rank] = max(transient[rank], work.transient(start, end, split))
        resident[rank] += work.state.before[end] - work.state.before[start]
        resident[rank] += work.whole_bytes[end] - work.whole_bytes[start]
        gradients[rank] += work.gradient_bytes.before[end] - work.gradient_bytes.before[start]
        of_experts[rank] += sum(work.expert_gradients[start:end])
        update[rank] += work.update.before[end] - work.update.before[start]
        for link in work.state.entering(start, end):
            known = holders.setdefault(link.name, [placement[bisect_right(cuts, link.first) - 1]])
            if rank not in known:
                known.append(rank)
                resident[rank] += work.held[link.name].size
                update[rank] += work.held[link.name].update_seconds
    tied: dict[tuple[int, ...], float] = defaultdict(float)
    for name, known in holders.items():
        if len(known) > 1 and (size := work.held[name].gradient_size):
            tied[tuple(sorted(known))] += size
            gradients[known[0]] -= size

    costs = Costs(
        tuple(forward),
        tuple(backward),
        tuple(weight),
        # What W needs can outgrow what F kept. `Costs` cannot say so: err on the safe side.
        tuple(map(max, memory, weight_memory)),
        tuple(weight_memory),
        latency,
        messages,
        tuple(a + b for a, b in zip(resident, transient)),
        work.settings.blocking_transfers,
    )
    return Estimate(
        costs,
        tuple(work.state.within(*run) for run in runs),
        tuple(sent),
        tuple(
            network.sum_gradients(size, [rank])
            + network.sum_expert_gradients(of_experts[rank], rank)
            for rank, size in enumerate(gradients)
        ),
        tuple((who, network.sum_gradients(size, who)) for who, size in tied.items()),
        tuple(seconds + overhead for seconds in update),
        work.updates_meet,
        tuple(work.whole_seconds[end] - work.whole_seconds[start] for start, end in runs),
    )


def _messages(work: Workload, cuts: Cuts, placement: Sequence[int]) -> dict[tuple[int, int], float]:
    """The bytes that go from stage to stage, between different ranks."""
    sizes: dict[tuple[int, int], float] = defaultdict(float)
    for stage, run in enumerate(pairwise(cuts)):
        for link in work.values.entering(*run):
            sizes[bisect_right(cuts, link.first) - 1, stage] += link.size
        for link in work.gradients.entering(*run):
            sizes[stage, bisect_right(cuts, link.before) - 1] += link.size
    return {edge: size for edge, size in sizes.items() if placement[edge[0]] != placement[edge[1]]}
