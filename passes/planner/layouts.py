"""Ranks whole layouts of a job: degrees, micro-batches, schedule, recompute and sharding.

Planning a layout takes seconds, and there are hundreds. So each gets a quick, hopeful estimate,
then a simulation with even stages, and last a plan; but only while it is the best that is left.
"""

import heapq
import math
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from itertools import product

from passes import progress
from passes.analysis.shapes import likely_batch_inputs
from passes.analysis.sharding.experts import expert_degrees
from passes.analysis.sharding.summary import too_little
from passes.errors import TranspileError
from passes.garbage import without_cycle_collection
from passes.ir import Program
from passes.layout import resolve_layout
from passes.mesh import AXES, Mesh
from passes.planner.advice import format_bytes
from passes.planner.choose import Choice, Findings, Planner
from passes.planner.even import EvenStages
from passes.planner.forecast import Forecast, forecast, timeline_of
from passes.planner.plan import Plan, plan_of
from passes.settings import HybridConfigs, Settings, ShardingConfigs

SHOWN = 5
_MOST_PLANS = 30
_MOST_TENSOR_RANKS = 8
_MOST_SIZES = 12  # of a micro-batch, for each number of replicas
_LEAST_TOKENS = 2048  # of a row, for each context rank
_SCHEDULES = (("1F1B", 1), ("ZBH1", 1), ("VPP", 2), ("ZBV", 2))


@dataclass(frozen=True)
class Candidate:
    """The options that the search sets."""

    tensor_degree: int
    context_degree: int
    pipeline_degree: int
    expert_degree: int
    micro_batch_size: int
    accumulate_steps: int
    schedule_mode: str
    chunks: int
    recompute: bool | str
    sharding_stage: int
    offload: bool

    @property
    def keywords(self) -> dict[str, object]:
        """As a script gives them. Those of features that are not in use are left out."""
        found = asdict(self) | {"sharding": bool(self.sharding_stage)}
        stage, offload = found.pop("sharding_stage"), found.pop("offload")
        if stage > 1 or offload:
            found["sharding_configs"] = {"stage": stage} | ({"offload": True} if offload else {})
        unused = [name for name in ("context_degree", "expert_degree") if found[name] == 1]
        return {name: value for name, value in found.items() if name not in unused}


@dataclass(frozen=True)
class Ranked:
    options: Candidate
    mesh: Mesh
    expected: Forecast


class LayoutSearch:
    def __init__(self, graph: Program, settings: Settings, world_size: int, rows: int) -> None:
        """`rows` are those of a step, over all replicas."""
        self.graph, self.world_size, self.rows = graph, world_size, rows
        self._own_stages = resolve_layout(graph.marks, settings, Mesh()).stages
        limit = settings.usable_bytes
        self.settings = replace(
            settings, pipeline=True, plan=None, memory_limit=limit, hybrid_configs=HybridConfigs()
        )
        self._found = Findings(graph, settings)
        self._even = EvenStages(graph, self._found)
        self.candidates = list(self._candidates())
        self.planned = 0
        self._refusal: TranspileError | None = None
        self._unfit: list[tuple[float, Candidate]] = []

    @without_cycle_collection()
    @progress.doing("searching")
    def best(self, check: Callable[[Plan], object]) -> list[Ranked]:
        """The fastest few that fit, and that `check` does not refuse."""
        limit = self.settings.memory_limit or math.inf
        layouts = progress.counted(self.candidates, "estimating layout")
        hoped = [self._even.hoped(*self._job(each)) for each in layouts]
        queue = [(seconds, 0, n) for n, (seconds, size) in enumerate(hoped) if size <= limit]
        heapq.heapify(queue)
        plans: dict[int, tuple[Planner, Choice]] = {}
        found: list[Ranked] = []
        while queue and len(found) < SHOWN:
            _, level, number = heapq.heappop(queue)
            candidate = self.candidates[number]
            progress.at(f"{self.planned} planned, {len(found)} of the best {SHOWN} verified")
            try:
                if level == 2:
                    check(plan_of(*(best := plans.pop(number))))
                    found.append(_ranked(candidate, *best))
                elif self.planned >= _MOST_PLANS:
                    continue
                elif level == 0:
                    seconds, size = self._even.simulated(*self._job(candidate))
                    if size <= limit:
                        heapq.heappush(queue, (seconds, 1, number))
                elif plan := self._plan(candidate):
                    plans[number] = plan
                    seconds = plan[1].estimate.step_seconds(timeline_of(plan[1]))
                    heapq.heappush(queue, (seconds, 2, number))
            except TranspileError as error:
                self._refusal = self._refusal or error
                if level == 2 and not found and not plans:
                    break
        return sorted(found, key=lambda each: each.expected.step_seconds) or self._leanest(
            [size for _, size in hoped], check
        )

    def _plan(self, candidate: Candidate) -> tuple[Planner, Choice] | None:
        planner = Planner(self.graph, *self._job(candidate), found=self._found)
        choice = planner.choose()
        self.planned += 1
        if not planner.fits(choice):
            self._unfit.append((choice.peak_bytes, candidate))
            return None
        return planner, choice

    def _leanest(self, sizes: list[float], check: Callable[[Plan], object]) -> list[Ranked]:
        """When no fast layout fits: the first of the smallest that does, or how far they miss."""
        tried = 0
        for _, number in sorted(zip(sizes, range(len(sizes)))):
            candidate = self.candidates[number]
            try:
                plan = self._plan(candidate)
            except TranspileError as error:
                self._refusal = self._refusal or error
                continue
            if plan:
                check(plan_of(*plan))
                return [_ranked(candidate, *plan)]
            if (tried := tried + 1) == SHOWN:
                break
        if not self._unfit:
            raise self._refusal or TranspileError(
                f"No layout of {self.world_size} ranks gives each replica an equal share of "
                f"{self.rows} rows, in whole micro-batches. Change --global-batch."
            )
        size, closest = min(self._unfit, key=lambda each: each[0])
        limit = self.settings.memory_limit or 0
        raise TranspileError(
            f"No layout of {self.world_size} ranks fits in {format_bytes(limit)} a rank. The "
            f"closest needs {format_bytes(size)}, which is {format_bytes(size - limit)} too "
            f"much: {as_keywords(closest.keywords)}.\nTake more ranks, amp or shorter rows."
        )

    def _job(self, candidate: Candidate) -> tuple[Settings, Mesh]:
        options = asdict(candidate)
        degrees = {axis: options[f"{axis}_degree"] for axis in AXES if axis != "data"}
        mesh, stage = Mesh.filling(self.world_size, **degrees), options.pop("sharding_stage")
        assert mesh
        configs = ShardingConfigs(stage=stage or 1, offload=options.pop("offload"))
        options |= {"sharding": bool(stage), "sharding_configs": configs}
        return replace(self.settings, **options), mesh

    def _candidates(self) -> Iterator[Candidate]:
        settings = self.settings
        may_deal = [1] if settings.localsgd else expert_degrees(self.graph)
        for mesh in self._meshes():
            degree, replicas = mesh.pipeline, mesh.data
            if self.rows % replicas:
                continue
            rows = self.rows // replicas
            most = 3 if replicas * mesh.context > 1 else 0
            shardings = [(stage, False) for stage in range(most + 1)]
            shardings += [(most or 1, True)] if settings.rates.is_accelerator else []
            for experts, size, (mode, chunks), sharding in product(
                [each for each in may_deal if not replicas % each],
                self._sizes(rows),
                _SCHEDULES if degree > 1 else _SCHEDULES[:1],
                shardings[:1] if settings.localsgd else shardings,
            ):
                moves_marks = self.graph.marks and 1 < degree * chunks != self._own_stages
                # A W task would hold on to what recompute has just made.
                may_recompute = not mode.startswith("ZB")
                recompute = self._recompute() if may_recompute else False
                if not moves_marks and (may_recompute or not settings.checkpoints):
                    passes = size, rows // size, mode, chunks
                    yield Candidate(
                        mesh.tensor, mesh.context, degree, experts, *passes, recompute, *sharding
                    )

    def _recompute(self) -> bool | str:
        """A script that names checkpoints has chosen for itself."""
        if self.settings.checkpoints:
            return self.settings.recompute
        return "auto" if self.settings.memory_limit else False

    def _meshes(self) -> Iterator[Mesh]:
        """Tensor ranks stay within a node. They and context ranks need something to split."""
        graph, found, shapes = self.graph, self._found, self._found.kernels(1).shapes
        tokens = max((shapes[n][1] for n in likely_batch_inputs(graph) if shapes[n][1:]), default=0)
        for tensor, context, degree in product(_divisors(self.world_size), repeat=3):
            mesh = Mesh.filling(self.world_size, pipeline=degree, context=context, tensor=tensor)
            is_near = tensor <= min(self.settings.rates.ranks_per_node, _MOST_TENSOR_RANKS)
            if not (mesh and is_near) or any(too_little(graph, found.splits(tensor))):
                continue
            if context == 1 or (
                tokens >= context * _LEAST_TOKENS
                and found.tokens(Mesh(context=context, tensor=tensor)).context.shards
            ):
                yield mesh

    def _sizes(self, rows: int) -> list[int]:
        """Inputs that all declare their rows leave one size for a micro-batch."""
        graph = self.graph
        inputs = likely_batch_inputs(graph)
        declared = {graph.types[name].shape[graph.batch_axis(name) or 0] for name in inputs}
        sizes = [size for size in _divisors(rows) if size in declared or -1 in declared]
        return sizes[:: math.ceil(len(sizes) / _MOST_SIZES) or 1]


def _ranked(candidate: Candidate, planner: Planner, choice: Choice) -> Ranked:
    if not (planner.work.recomputes or planner.settings.checkpoints):
        candidate = replace(candidate, recompute=False)
    return Ranked(candidate, planner.layout.mesh, forecast(planner, choice))


def as_keywords(options: dict[str, object]) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in options.items())


def _divisors(number: int) -> list[int]:
    small = [each for each in range(1, math.isqrt(number) + 1) if number % each == 0]
    return sorted({*small, *(number // each for each in small)})
