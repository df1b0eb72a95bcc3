"""From an imported program to its stages and its schedule."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from passes.analysis.phases import Phases, likely_inputs
from passes.analysis.sharding.search import TensorPlan
from passes.ir import Program
from passes.layout import Layout
from passes.mesh import Mesh
from passes.planner.advice import does_not_fit
from passes.planner.choose import Choice, Planner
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

    @property
    def gradient_replicas(self) -> int:
        """How many replicas share a gradient. Under local SGD, each has its own."""
        return 1 if self.settings.localsgd else self.layout.mesh.data

    def likely_inputs(self, program: Program) -> frozenset[str]:
        return likely_inputs(
            program, self.settings, (self.gradient_replicas, self.layout.mesh.data)
        )

    def phases(self, program: Program, inputs: Collection[str], fetched: Collection[str]) -> Phases:
        replicas = self.gradient_replicas, self.layout.mesh.data
        return Phases(program, inputs, self.settings, replicas, fetched)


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
    if not planner.fits(choice):
        raise does_not_fit(planner, choice)
    return choice


def plan_of(planner: Planner, choice: Choice) -> Plan:
    layout, choice = planner.as_run(choice)
    costs = choice.estimate.costs
    placed = planner.placed(choice.cuts)
    return Plan(placed, layout, choice.schedule, costs, planner.settings, planner.tensors)
