"""From an imported program to its stages and its schedule."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace

from passes import progress
from passes.analysis.phases import Phases, likely_inputs
from passes.analysis.recomputed import Ladder, Recomputed
from passes.analysis.sharding.experts import ExpertPlan
from passes.analysis.sharding.search import TensorPlan, find_splits
from passes.analysis.sharding.tokens import TokenPlan, find_token_splits
from passes.analysis.sharding.weights import WeightPlan, plan_weights
from passes.ir import Program
from passes.layout import Layout
from passes.mesh import Mesh
from passes.planner.advice import does_not_fit
from passes.planner.choose import Choice, Planner
from passes.planner.kernels import kernels_of
from passes.schedules.costs import Costs
from passes.schedules.tasks import Schedule
from passes.settings import Settings

Observer = Callable[[str, Program], None]  # gets each pass's name and result


@dataclass(frozen=True)
class Plan:
    """Where each op runs, and in which order."""

    placed: Program  # the imported graph, with a stage for each forward and backward op
    layout: Layout
    schedule: Schedule
    costs: Costs
    settings: Settings
    tensors: TensorPlan = field(default_factory=TensorPlan)
    tokens: TokenPlan = field(default_factory=TokenPlan)
    weights: tuple[WeightPlan, ...] = ()
    recomputed: Recomputed = field(default_factory=Recomputed)
    experts: ExpertPlan = field(default_factory=ExpertPlan)
    is_evaluation: bool = False  # in which each replica has only its own rows to mind

    def splits(self, axis: str) -> TensorPlan:
        return self.tokens.context if axis == "context" else self.tokens.beside(self.tensors)

    def with_all_tokens(self) -> "Plan":
        """For a feed whose tokens cannot be shared out."""
        return replace(self, tokens=TokenPlan(TensorPlan(self.layout.mesh.context)))

    @property
    def replicas_share_weights(self) -> bool:
        is_sharded = any(each.weights and each.group.axis == "data" for each in self.weights)
        return is_sharded or bool(self.experts.weights)

    @property
    def gradient_replicas(self) -> int:
        """How many replicas share a gradient. Under local SGD, each has its own."""
        return 1 if self.settings.localsgd else self._replicas

    @property
    def _replicas(self) -> int:
        return 1 if self.is_evaluation else self.layout.mesh.data

    def likely_inputs(self, program: Program) -> frozenset[str]:
        return likely_inputs(program, self.settings, (self.gradient_replicas, self._replicas))

    def phases(self, program: Program, inputs: Collection[str], fetched: Collection[str]) -> Phases:
        replicas = self.gradient_replicas, self._replicas
        return Phases(program, inputs, self.settings, replicas, fetched)

    def for_graph(self, placed: Program, settings: Settings) -> "Plan":
        """For another trace of the model, whose weights are held as they are here."""
        held = {name: x for name, x in self.tensors.shards.items() if name in self.placed.state}
        tensors = find_splits(placed, self.tensors.parts, held)
        groups = [each.group for each in self.weights]
        gathered = frozenset(name for each in self.weights for name in each.gathered)
        weights = plan_weights(placed, tensors.shards, groups, gathered, self.experts.weights)
        tokens, recomputed = find_token_splits(placed, self.layout.mesh, tensors), Recomputed()
        level, share = self.recomputed.level, self.recomputed.share
        if level or share is not None:
            sizes = kernels_of(placed, settings, settings.rows).sizes
            recomputed = Ladder(placed, sizes, settings.checkpoints).at(level, share)
        own = {name: each for name, each in self.experts.weights.items() if name in placed.state}
        chosen = tensors, tokens, weights, recomputed, replace(self.experts, weights=own)
        return Plan(placed, self.layout, self.schedule, self.costs, settings, *chosen)


@progress.doing("planning")
def make_plan(
    graph: Program, settings: Settings, mesh: Mesh, observe: Observer | None = None
) -> Plan:
    planner = Planner(graph, settings, mesh)
    plan = plan_of(planner, fitting_choice(planner))
    if observe:
        observe("place-stages", plan.placed)
    return plan


def fitting_choice(planner: Planner) -> Choice:
    choice = planner.choose()
    if planner.settings.memory_limit and not planner.fits(choice):
        raise does_not_fit(planner, choice)
    return choice


def plan_of(planner: Planner, choice: Choice) -> Plan:
    layout, choice = planner.as_run(choice)
    costs = choice.estimate.costs
    placed = planner.placed(choice.cuts)
    settings, tensors = planner.settings, planner.tensors
    work = planner.work
    weights = plan_weights(
        placed, tensors.shards, work.network.groups, work.gathered, planner.experts.weights
    )
    chosen = tensors, planner.tokens, weights, work.recomputed, planner.experts
    return Plan(placed, layout, choice.schedule, costs, settings, *chosen)
