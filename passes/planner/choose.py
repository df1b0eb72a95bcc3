"""Chooses the chunks, the cuts and the schedule."""

import contextlib
import functools
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from passes.analysis.recomputed import RUNGS, Ladder
from passes.analysis.sharding.experts import plan_experts
from passes.analysis.sharding.search import find_splits
from passes.analysis.sharding.tokens import find_token_splits
from passes.errors import TranspileError
from passes.ir import Program
from passes.layout import Layout, resolve_layout
from passes.mesh import Mesh
from passes.ops.eager import regions_in
from passes.planner.estimate import Estimate, estimate
from passes.planner.kernels import kernels_of
from passes.planner.network import HOST_BYTES_PER_SECOND
from passes.planner.plans_with_casts import migrated_cuts
from passes.planner.saved import AGAIN, SavedPlan, fingerprint, rates_of
from passes.planner.search import CutSearch, splits_backward
from passes.planner.segments import Cuts, Segments, linearise
from passes.planner.sublayers import at_sublayers
from passes.planner.tensor_ranks import on_parts, split_alone
from passes.planner.timings import Timings, estimate_timings
from passes.planner.whole_batch import WholeBatch
from passes.planner.workload import Workload
from passes.rewrites.placement.place_stages import PlaceStages
from passes.schedules import fixed, modes
from passes.schedules.costs import with_tolerance
from passes.schedules.simulator import peak_memory, simulate
from passes.schedules.tasks import Placement, Schedule, Task
from passes.sections import BW, F, W
from passes.settings import Settings

_SMALL_SCHEDULE = 128  # stages × micro-batches up to which `auto` runs on every placement
_WORTH_MORE_STAGES = 0.99  # they must save a percent of the step


@dataclass(frozen=True)
class Choice:
    """A pipeline of `layout.degree` ranks, even where one process stands in for them."""

    cuts: Cuts
    schedule: Schedule
    estimate: Estimate

    @property
    def peak_bytes(self) -> float:
        return max(peak_memory(self.schedule, self.estimate.costs))

    @property
    def seconds(self) -> float:
        return self.estimate.step_seconds(simulate(self.schedule, self.estimate.costs))


class Findings:
    """What the planners of one graph can share, if their settings differ only in the layout."""

    def __init__(self, graph: Program, settings: Settings) -> None:
        self.as_marked = functools.cache(lambda stages: PlaceStages(stages)(graph))
        self.segments = functools.cache(lambda: linearise(graph, settings.loss_weight))
        self.whole_batch = WholeBatch(graph)
        self.splits = functools.cache(functools.partial(find_splits, graph))  # by the degree
        self.tokens = functools.cache(lambda x: find_token_splits(graph, x, self.splits(x.tensor)))
        self.split_alone = functools.cache(
            lambda mesh: split_alone(graph, self.splits(mesh.tensor), self.tokens(mesh))
        )
        self.kernels = kernels = functools.cache(functools.partial(kernels_of, graph, settings))
        self.timings = functools.cache(lambda rows: estimate_timings(kernels(rows), settings.rates))


class Planner:
    def __init__(
        self,
        graph: Program,
        settings: Settings,
        mesh: Mesh,
        timings: Timings | None = None,
        found: Findings | None = None,
    ) -> None:
        self.graph, self.settings, self.limit = graph, settings, settings.budget
        self.layout = layout = resolve_layout(graph.marks, settings, mesh)
        self.chunks = layout.stages // layout.degree
        modes.check_size(layout.degree, self.chunks, settings.accumulate_steps)
        found = found or Findings(graph, settings)
        # With marks, this also refuses a value that flows to an earlier stage.
        if graph.marks or not layout.planned:
            self._as_marked = found.as_marked(layout.stages)
        if layout.planned:
            self.segments = found.segments()
            if regions_in(graph):  # which no cut can part, so that some stages may stay idle
                self.segments = self.segments.padded(layout.stages)
            self.segments.refuse_too_few(layout.stages)
            if (named := at_sublayers(graph, self.segments)).count >= layout.stages:
                self.segments = named
        else:
            self.segments = Segments.of_stages(self._as_marked, layout.stages)
        stage_ranks = Mesh(context=mesh.context, tensor=mesh.tensor)
        self.tensors, self.tokens = found.splits(mesh.tensor), found.tokens(stage_ranks)
        self.experts = plan_experts(graph, settings.expert_degree if mesh.size > 1 else 1)
        self.rows = settings.rows
        self._saved = self._load(settings.plan, found) if settings.plan else None
        self.kernels = kernels = found.kernels(self.rows)
        if layout.planned and kernels.heads and not (self._saved or graph.marks):
            # Only a head that is on one stage can run in chunks.
            self.segments = self.segments.ending_with(graph, kernels.heads[-1].attrs["product"])
        saved_timings = self._saved.timings if self._saved else None
        self.timings = timings or saved_timings or found.timings(self.rows)
        mesh = replace(mesh, pipeline=layout.degree)
        priced = self.timings  # which stay those of the whole ops, as a saved plan has them
        if stage_ranks.size > 1:
            split = found.split_alone(stage_ranks)
            whole = found.timings(self.rows), priced
            kernels, priced = on_parts(graph, split, kernels, *whole, settings.rates, mesh)
        self.work = Workload(
            graph, self.segments, kernels, priced, settings, mesh, found.whole_batch
        )

    def choose(self) -> Choice:
        """The fastest that fits the memory limit, or else the one that comes closest.

        `work` then says what it recomputes and offloads, and which weights it keeps gathered.
        """
        self._share_out()
        tried: list[tuple[Choice, Workload]] = []
        for share in self._shares_to_try():
            for level in self._levels_to_try(share):
                self._recompute(level, share)
                tried.append((self._stages(), self.work))
            # Offload cannot beat recomputing what is cheap, and less of it saves only memory.
            if any(self.fits(x) and (share or work.recomputed.level <= 1) for x, work in tried):
                break
        fitting = [each for each in tried if self.fits(each[0])] or tried[-1:]
        choice, self.work = fitting[_fastest([choice for choice, _ in fitting])]
        return self._with_gathered(choice)

    def can_fit(self) -> bool:
        """Quicker than `choose`, since it does not look for the fastest."""
        self._share_out()
        self._recompute(RUNGS, self.least_share)
        return self._can_fit()

    @functools.cached_property
    def ladder(self) -> Ladder:
        return Ladder(self.graph, self.kernels.sizes, self.settings.checkpoints)

    @functools.cached_property
    def least_share(self) -> float | None:
        """That of `Recomputed` with which the device holds least."""
        return [*self._shares_to_try()][-1]

    def _share_out(self) -> None:
        """Context ranks take the stage that was asked for, unless the job then does not fit."""
        work, limit = self.work, self.limit
        self.work = work.holding(work.network) if work.gathered else work
        lean = work.network.with_lean_context()
        if lean.groups != work.network.groups and self.settings.usable_bytes:
            self.limit = self.settings.usable_bytes
            if not self._can_fit():
                self.work = work.holding(lean)
            self.limit = limit

    def _recompute(self, level: float, share: float | None) -> None:
        now = self.work.recomputed
        is_planned = self.settings.recompute == "auto" or share is not None
        if is_planned and (level, share) != (now.level, now.share):
            self.work = self.work.dropping(self.ladder.at(level, share))

    def _shares_to_try(self) -> Iterator[float | None]:
        """No offload, as much as the forward pass hides, and only the blocks' results."""
        settings, work = self.settings, self.work
        is_asked = bool(settings.enable_offload and settings.recompute and settings.can_offload)
        if not is_asked:
            yield None
        if settings.recompute == "auto" and settings.can_offload:
            least, most = (work.offloaded_bytes(self.ladder.at(0, share)) for share in (0, 1))
            room = self._room_on_the_host()
            hidden = min(work.forward[-1] * HOST_BYTES_PER_SECOND, room)
            if min(hidden, most) > least:
                yield min((hidden - least) / (most - least), 1.0)
            is_asked |= least <= room
        if is_asked:
            yield 0.0

    def _room_on_the_host(self) -> float:
        """For all stages of one micro-batch. A host is taken to have as much as its devices."""
        ranks, in_flight = self.layout.degree, self.settings.accumulate_steps
        if self.settings.schedule_mode != "F-then-B" and not self.work.whole.seconds:
            in_flight = min(in_flight, 2 * ranks - 1)
        return self.settings.rates.memory_bytes * ranks / in_flight

    def _levels_to_try(self, share: float | None) -> list[float]:
        """The lowest that fits. It may need uneven stages, so a pipeline also tries higher ones."""

        def fits_at(level: float) -> bool:
            self._recompute(level, share)
            return self.fits(self._stages()) if self._saved else self._can_fit()

        if self.settings.recompute != "auto" or self.limit is None:
            return [RUNGS if self.settings.recompute is True else 0.0]
        levels = self.ladder.levels
        lowest = 0.0 if fits_at(0.0) else levels[bisect_left(levels[:-1], True, key=fits_at)]
        if self._saved or not self.layout.planned or not (lowest or self._is_held_back()):
            return [lowest]
        return sorted({min(lowest + step, RUNGS) for step in (0.0, 0.5, 1.0)})

    def _is_held_back(self) -> bool:
        """Whether the fastest cuts and order would need more than the limit."""
        limit, self.limit = self.limit, None
        fastest = self._stages()
        self.limit = limit
        return not self.fits(fastest)

    def _with_gathered(self, choice: Choice) -> Choice:
        """Fills the memory that is left with whole weights, if that shortens the step."""
        if self.limit is None or self.work.network.parts(3) == 1:
            return choice
        work, placement, names = self.work, choice.schedule.placement, set()
        spare = [self.limit - peak for peak in peak_memory(choice.schedule, choice.estimate.costs)]
        for name, whole in work.sharded.items():
            ranks = {placement[bisect_right(choice.cuts, at) - 1] for at in work.state_uses[name]}
            if all(spare[rank] >= whole.read for rank in ranks):
                names.add(name)
                spare = [left - whole.read * (rank in ranks) for rank, left in enumerate(spare)]
        self.work = work.holding(work.network, frozenset(names))
        if (filled := self.priced(choice.cuts, choice.schedule)).seconds < choice.seconds:
            return filled
        self.work = work
        return choice

    def _stages(self) -> Choice:
        if self.settings.schedule_mode != "auto":
            return self._cut_for(self._fixed_schedule())
        drafts = [self._draft(placement) for placement in self._placements()]
        fitting = [draft for draft in drafts if self.fits(draft[1])]
        if not fitting:
            return min((choice for _, choice in drafts), key=lambda choice: choice.peak_bytes)
        if self.layout.stages * self.settings.accumulate_steps > _SMALL_SCHEDULE:
            # Searching for an order takes seconds, so only the best draft gets it.
            fitting = [fitting[_fastest([choice for _, choice in fitting])]]
        choices = [self._searched(*each) for each in fitting]
        return choices[_fastest(choices)]

    def _can_fit(self) -> bool:
        if self.settings.schedule_mode == "auto":
            schedules = [self._one_at_a_time(placement) for placement in self._placements()]
        else:
            schedules = [self._fixed_schedule()]
        return any(self._search(each).can_fit() for each in schedules)

    def fits(self, choice: Choice) -> bool:
        return self.limit is None or choice.peak_bytes <= with_tolerance(self.limit)

    def placed(self, cuts: Cuts) -> Program:
        """The program with a stage for each forward and backward op."""
        if not self.layout.planned:
            return self._as_marked
        marked = self.segments.marked(self.graph, cuts)
        return replace(PlaceStages(len(cuts) - 1)(marked), marks=self.graph.marks)

    def as_run(self, choice: Choice) -> tuple[Layout, Choice]:
        """In a world of one, the same stages take turns in one process."""
        layout = replace(self.layout, stages=len(choice.cuts) - 1)
        if layout.mesh.pipeline == layout.degree:
            return layout, choice
        mode = "1F1B" if self.settings.schedule_mode == "auto" else self.settings.schedule_mode
        schedule = modes.build_schedule(mode, 1, self.settings.accumulate_steps, layout.stages)
        return layout, self.priced(choice.cuts, schedule)

    def to_save(self, choice: Choice) -> SavedPlan:
        program = fingerprint(self.graph, self.segments)
        placement, rates = choice.schedule.placement, rates_of(self.settings.rates)
        return SavedPlan(program, self.rows, placement, choice.cuts, self.timings, rates)

    def priced(self, cuts: Cuts, schedule: Schedule) -> Choice:
        priced = estimate(self.work, cuts, schedule.placement, splits_backward(schedule))
        return Choice(cuts, self._in_order(schedule), priced)

    def _in_order(self, schedule: Schedule) -> Schedule:
        return schedule.forward_first() if self.work.whole.seconds else schedule

    def _search(self, schedule: Schedule) -> CutSearch:
        return CutSearch(self.work, self._in_order(schedule), self.limit)

    def _cut_for(self, schedule: Schedule) -> Choice:
        if self._saved:
            return self.priced(self._saved.cuts, schedule)
        if not self.layout.planned:
            return self.priced(tuple(range(self.layout.stages + 1)), schedule)
        return self.priced(self._search(schedule).best().cuts, schedule)

    def _fixed_schedule(self) -> Schedule:
        mode, batches = self.settings.schedule_mode, self.settings.accumulate_steps
        return modes.build_schedule(mode, self.layout.degree, batches, self.chunks)

    def _placements(self) -> list[Placement]:
        return [self._saved.placement] if self._saved else self._allowed_placements()

    def _allowed_placements(self) -> list[Placement]:
        ranks, chunks, settings = self.layout.degree, self.chunks, self.settings
        if settings.schedule_mode != "auto":
            return [modes.placement(settings.schedule_mode, ranks, chunks)]
        if settings.chunks or self.graph.marks or ranks == 1:
            return list(dict.fromkeys([fixed.wave(ranks, chunks), fixed.looped(ranks, chunks)]))
        found = []
        for chunks in range(1, min(3, self.segments.count // ranks) + 1):
            with contextlib.suppress(TranspileError):
                modes.check_size(ranks, chunks, settings.accumulate_steps)
                found.append(fixed.wave(ranks, chunks))
        return found

    def _draft(self, placement: Placement) -> tuple[Placement, Choice]:
        """Cuts for the fastest published schedule that fits, which stands in for `auto`."""
        for schedule in self._stand_ins(placement):
            choice = self._cut_for(schedule)
            leanest = self.priced(choice.cuts, self._one_at_a_time(placement))
            if self.fits(choice) and self.fits(leanest):
                break
        return placement, choice

    def _stand_ins(self, placement: Placement) -> Iterator[Schedule]:
        """A W task would hold on to what recompute has just made, so then there is none."""
        ranks, batches = self.layout.degree, self.settings.accumulate_steps
        looped = fixed.looped(ranks, len(placement) // ranks)
        if ranks > 1 and placement == fixed.wave(ranks, 2) and not self.work.recomputes:
            yield fixed.zero_bubble_v(placement, batches)
        elif ranks > 1:
            if not self.work.recomputes:
                yield fixed.one_forward_one_backward(looped, batches, split=True)
            yield fixed.one_forward_one_backward(looped, batches, split=False)
        yield self._one_at_a_time(placement)

    def _one_at_a_time(self, placement: Placement) -> Schedule:
        return fixed.one_at_a_time(placement, self.settings.accumulate_steps, split=False)

    def _searched(self, placement: Placement, draft: Choice) -> Choice:
        """Without a memory limit, the order may use as much as the draft does."""
        ranks, batches = self.layout.degree, self.settings.accumulate_steps
        lean = self.priced(draft.cuts, fixed.one_at_a_time(placement, 1, split=True))
        split = splits_backward(draft.schedule) and self.fits(lean)
        if not split:
            lean = self.priced(draft.cuts, self._one_at_a_time(placement))
        limit = self.limit or max(draft.peak_bytes, lean.peak_bytes)
        costs = lean.estimate.costs
        schedule = modes.build_schedule("auto", ranks, batches, 1, costs, limit, placement)
        found = self.priced(draft.cuts, schedule if split else _unsplit(schedule))
        is_rival = draft.schedule.placement == placement
        return draft if is_rival and draft.seconds < found.seconds else found

    def _load(self, path: str, found: Findings) -> SavedPlan:
        saved = SavedPlan.read(path)
        count = len(saved.timings.seconds)
        if saved.program != fingerprint(self.graph, self.segments) or count != len(self.graph.ops):
            cuts = migrated_cuts(saved, self.graph, self.segments, self.settings.loss_weight)
            if cuts is None:
                raise TranspileError(
                    f"The plan {path} was made for another program: its ops, shapes, marks or "
                    f"optimizer differ. {AGAIN}"
                )
            saved = replace(saved, cuts=cuts, timings=found.timings(self.rows))
        is_of_example = self.settings.example_rows and not self.settings.micro_batch_size
        if saved.rows != self.rows and is_of_example:
            saved = replace(saved, timings=found.timings(self.rows))  # the cuts still hold
        elif saved.rows != self.rows:
            raise TranspileError(
                f"The plan {path} is for micro_batch_size={saved.rows}, not {self.rows}. {AGAIN}"
            )
        if saved.placement not in self._allowed_placements():
            raise TranspileError(
                f"The plan {path} puts its stages on ranks {list(saved.placement)}, which does not "
                f"suit this job's pipeline_degree, chunks and schedule. {AGAIN}"
            )
        ranges = self.segments.ranges(len(saved.placement))
        ascending = list(saved.cuts) == sorted(set(saved.cuts))
        if not ascending or any(cut not in where for cut, where in zip(saved.cuts, ranges)):
            raise TranspileError(f"The plan {path} is corrupt: its cuts are not legal. {AGAIN}")
        return saved


def _fastest(choices: Sequence[Choice]) -> int:
    """The index of the fastest. Later ones have more stages, and must be clearly faster."""
    seconds = [choice.seconds / _WORTH_MORE_STAGES**i for i, choice in enumerate(choices)]
    return seconds.index(min(seconds))


def _unsplit(schedule: Schedule) -> Schedule:
    orders = (
        tuple(Task(F if kind == F else BW, *rest) for kind, *rest in order if kind != W)
        for order in schedule.ranks
    )
    return Schedule(schedule.placement, tuple(orders))
