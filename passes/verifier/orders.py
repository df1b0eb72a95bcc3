"""Checks the order tables, so that one micro-batch can then stand for all."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from passes.errors import VerificationError
from passes.schedules.tasks import Order
from passes.sections import AFTER_TASKS, BEFORE_TASKS, TASKS, Section
from passes.verifier.deadlock import Call
from passes.verifier.sections import Rank, RankSection

Route = tuple[RankSection, ...]  # those that one micro-batch goes through on a rank, in order


class Timetable:
    """One rank's order, in which each section runs exactly once for each micro-batch."""

    def __init__(self, rank: Rank, order: Order, micro_batches: int) -> None:
        self.rank = rank
        self.entries: list[tuple[RankSection, int | None]] = []
        routes: dict[int, list[RankSection]] = {index: [] for index in range(micro_batches)}
        for task in order:
            if task.kind == Section.WHOLE:  # it is on the way of every micro-batch
                for section in rank.once([Section.WHOLE]):
                    self.entries.append((section, None))
                    for route in routes.values():
                        route.append(section)
                continue
            if task.kind not in TASKS or task.micro_batch not in routes:
                raise VerificationError(
                    f"Rank {rank.pipeline_rank}'s order has {task}, which is not a task of one "
                    f"of the step's {micro_batches} micro-batches."
                )
            if own := rank.sections.get(task.section_key):
                self.entries.append((own, task.micro_batch))
                routes[task.micro_batch].append(own)
        # Each distinct route, with the first micro-batch that takes it.
        self.routes: dict[Route, int] = {}
        for index, route in routes.items():
            self.routes.setdefault(tuple(route), index)
        self._check_complete()

    @property
    def first_route(self) -> Route:
        return next(iter(self.routes))

    def calls(self) -> Iterator[Call]:
        """All that the rank communicates in a step."""
        yield from calls_of(self.rank.once(BEFORE_TASKS))
        for section, micro_batch in self.entries:
            for op, ring in section.calls:
                yield Call(op, ring, section, micro_batch)
        yield from calls_of(self.rank.once(AFTER_TASKS))

    def _check_complete(self) -> None:
        tasks = [section for key, section in self.rank.sections.items() if key.section in TASKS]
        tasks += self.rank.once([Section.WHOLE])
        for route, index in self.routes.items():
            if len(route) != len(tasks) or len(set(route)) != len(tasks):
                wrong = next(section for section in tasks if route.count(section) != 1)
                raise VerificationError(
                    f"Rank {wrong.rank} runs {wrong} {route.count(wrong)} times for micro-batch "
                    f"{index}, and must run it once."
                )

    def check_dependencies(self, totals: set[str]) -> None:
        """Sections that share a value keep the first route's order. Totals take any order."""
        if len(self.routes) == 1:
            return
        conflicts = _conflicts(self.first_route, totals)
        for route, index in self.routes.items():
            place = {section: number for number, section in enumerate(route)}
            for (earlier, later), name in conflicts.items():
                if place[earlier] > place[later]:
                    raise VerificationError(
                        f"Rank {later.rank} runs {later} before {earlier} for micro-batch {index}, "
                        f"but after it for micro-batch 0, and one writes `{name}` for the other."
                    )


def calls_of(sections: Sequence[RankSection]) -> Iterator[Call]:
    return (Call(op, ring, section) for section in sections for op, ring in section.calls)


def _conflicts(route: Route, totals: set[str]) -> dict[tuple[RankSection, RankSection], str]:
    once = (op for each in route if each.key.section == Section.WHOLE for op in each.ops)
    joined = {name for op in once if op.type != "accumulate" for name in op.inputs}
    writers: dict[str, list[int]] = defaultdict(list)
    for number, section in enumerate(route):
        for name in section.writes - (totals - joined):
            writers[name].append(number)
    found: dict[tuple[RankSection, RankSection], str] = {}
    for number, section in enumerate(route):
        for name in sorted((section.reads - section.writes) | section.overwrites):
            for writer in writers.get(name, ()):
                if writer != number:
                    found.setdefault((route[min(writer, number)], route[max(writer, number)]), name)
    return found
