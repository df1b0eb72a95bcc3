"""Slow, plain definitions of a correct schedule, which share no code with the product."""

import networkx as nx
from hypothesis import strategies as st

from passes.schedules.costs import Costs
from passes.schedules.modes import MODES, build_schedule
from passes.schedules.tasks import Task, Transfer


def duration(task, costs):
    times = {"F": costs.forward, "B": costs.backward, "W": costs.weight}
    return sum(times[part][task.stage] for part in task.kind)


def makespan(schedule, costs):
    """The longest path through ranks' orders and the chain of stages. A deadlock raises."""
    graph, last = nx.DiGraph(), len(schedule.placement) - 1
    for order in schedule.ranks:
        for task, following in zip(order, [*order[1:], "end"]):
            graph.add_edge(task, following, weight=duration(task, costs))
    backward = "B" if Task("B", 0, 0) in graph else "BW"
    for task in (task for order in schedule.ranks for task in order):
        kind, stage, batch = task
        if kind == "W":
            source = Task("B", stage, batch)
        elif kind == backward:
            source = Task("F", last, batch) if stage == last else Task(kind, stage + 1, batch)
        elif stage > 0:
            source = Task("F", stage - 1, batch)
        else:
            continue
        weight = duration(source, costs)
        if schedule.placement[source.stage] != schedule.placement[stage]:
            weight += costs.latency + costs.transfer.get((source.stage, stage), 0)
        graph.add_edge(source, task, weight=weight)
    return nx.dag_longest_path_length(graph)


def peak_memory(schedule, costs):
    peaks = []
    for rank, order in enumerate(schedule.ranks):
        held, peak = {}, 0
        for kind, stage, batch in order:
            left = {"F": costs.memory[stage], "B": costs.weight_memory[stage]}
            held[stage, batch] = left.get(kind, 0)
            peak = max(peak, sum(held.values()))
        peaks.append(peak + (costs.fixed_memory[rank] if costs.fixed_memory else 0))
    return peaks


def assert_complete(schedule, micro_batches):
    """Every task runs once, on its stage's rank, in micro-batch order."""
    kinds = {task.kind for order in schedule.ranks for task in order}
    assert kinds in ({"F", "BW"}, {"F", "B", "W"})
    for stage, rank in enumerate(schedule.placement):
        for kind in kinds:
            batches = [task[2] for task in schedule.ranks[rank] if task[:2] == (kind, stage)]
            assert batches == list(range(micro_batches))
    assert sum(map(len, schedule.ranks)) == len(kinds) * len(schedule.placement) * micro_batches


def completes_when_blocking(orders):
    """A blocking send and its receive are one event, so the events must have no cycle."""

    def event(item):
        if isinstance(item, Transfer) and item.kind == "RECV":
            return Transfer("SEND", item.peer_stage, item.micro_batch, item.stage)
        return item

    graph = nx.DiGraph()
    for order in orders:
        nx.add_path(graph, map(event, order))
    return nx.is_directed_acyclic_graph(graph)


@st.composite
def uneven_costs(draw, ranks, stages):
    def amounts(count):
        amount = st.sampled_from([1.0, 0.0, 0.3, 0.7, 2.0, 5.5])
        return tuple(draw(st.lists(amount, min_size=count, max_size=count)))

    memory = amounts(stages)
    share = draw(st.sampled_from([0.0, 0.4, 1.0]))
    return Costs(
        amounts(stages),
        amounts(stages),
        amounts(stages),
        memory,
        tuple(share * each for each in memory),
        latency=draw(st.sampled_from([0.0, 0.1, 3.0])),
        transfer={(0, 1): draw(st.sampled_from([0.0, 0.5]))},
        fixed_memory=amounts(ranks),
    )


@st.composite
def schedules(draw):
    """A schedule in any mode, with its costs."""
    mode, ranks = draw(st.sampled_from(MODES)), draw(st.integers(2, 4))
    chunks = 2 if mode == "ZBV" else draw(st.integers(1, 3))
    costs = draw(uneven_costs(ranks, ranks * chunks))
    return build_schedule(mode, ranks, draw(st.integers(1, 7)), chunks, costs), costs
