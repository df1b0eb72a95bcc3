"""All of the verifier's checks, top to bottom."""

from collections.abc import Collection
from dataclasses import dataclass
from itertools import chain

from passes import progress
from passes.analysis.dataflow import random_streams
from passes.errors import VerificationError
from passes.ir import Program
from passes.planner.plan import Plan
from passes.rewrites.loss.gather_rows import GatherRows
from passes.sections import Section
from passes.verifier import results, structure
from passes.verifier.deadlock import Matcher, simulate_blocking
from passes.verifier.environment import TermEnvironment
from passes.verifier.execution import Process, execute
from passes.verifier.offload import check_offload, check_offloaded_at_start
from passes.verifier.operators import Operators
from passes.verifier.orders import Timetable, calls_of
from passes.verifier.reference import Reference
from passes.verifier.sections import read_ranks
from passes.verifier.sharding import Completed, check_shardings
from passes.verifier.startup import check_startup
from passes.verifier.streams import check_streams
from passes.verifier.terms import Terms
from passes.verifier.updates import added_state, endings


@dataclass(frozen=True)
class Summary:
    """What was checked. All but `ops` count over every replica."""

    ranks: int
    ops: int  # of one pipeline, startup included
    transfers: int  # in a step
    collectives: int  # at startup and in a step
    updates: int  # the copies of trained parameters

    def __str__(self) -> str:
        return ", ".join(f"{n:,} {what[:-1] if n == 1 else what}" for what, n in vars(self).items())


def verify(
    program: Program,
    plan: Plan,
    batch_inputs: Collection[str] | None = None,
    fetched: Collection[str] = (),
) -> Summary:
    """Raises VerificationError unless `program` does on all ranks what `plan.placed` does on one.

    `batch_inputs` are the inputs that have rows.
    """
    inputs = plan.likely_inputs(plan.placed) if batch_inputs is None else batch_inputs
    advice = (
        "Correct the passes that were given in `passes`, or leave them out."
        if plan.settings.passes
        else "The program cannot be pipelined as it is, or this is a fault of the transpiler."
    )
    progress.at("verifying")
    try:
        return _verify(program, plan, inputs, fetched)
    except VerificationError as error:
        error.args = (f"{error}\n{advice}",)
        raise
    except (LookupError, TypeError, AttributeError, ValueError, AssertionError) as error:
        # A pass may return any data at all in the fields of a Program.
        raise VerificationError(
            f"The program is malformed ({type(error).__name__}: {error}).\n{advice}"
        ) from error


def _verify(
    program: Program, plan: Plan, inputs: Collection[str], fetched: Collection[str]
) -> Summary:
    graph, settings, replicas = plan.placed, plan.settings, plan.layout.mesh.data
    phases = plan.phases(graph, inputs, fetched)
    terms, nonlinear = Terms(settings.accumulate_steps, replicas), phases.analysis.nonlinear
    operators = Operators(GatherRows(phases)(graph), program.types, terms, nonlinear)
    structure.check_declarations(program, graph, plan.layout.mesh.pipeline)
    ranks = read_ranks(program, plan.layout.mesh)
    streams = random_streams(graph)
    for rank in ranks:
        for section in rank.sections.values():
            structure.check_section(section, program, operators, streams)
    structure.check_fast_forms(operators, ranks)
    structure.check_precisions(program, graph, ranks)
    if graph.gradients:  # an evaluation borrows the state of its training program
        structure.check_holders(program, ranks, added_state(graph, settings))
    held = [structure.state_on(rank, program) for rank in ranks]

    tables = [Timetable(*each, settings.accumulate_steps) for each in zip(ranks, program.orders)]
    matcher = Matcher(program, plan.layout.mesh)
    simulate_blocking([calls_of(rank.once([Section.STARTUP])) for rank in ranks], matcher)
    simulate_blocking([table.calls() for table in tables], matcher)
    for rank, table, holdings in zip(ranks, tables, held):
        check_streams(rank.once([Section.STARTUP]))
        check_streams(rank.step(chain.from_iterable(table.routes)))
        check_offloaded_at_start(rank, holdings, program)
        check_offload(rank.step(table.first_route), program)

    completed = check_shardings(program, plan, phases, tables)
    check_startup(program, plan, ranks, held, completed)
    reference = Reference(operators, settings, plan.gradient_replicas, phases)
    _check_step(program, reference, tables, held, completed)
    copies = sum(len(program.holders[name]) for name in graph.gradients)
    size, ops = plan.layout.mesh.size, len(program.startup) + len(program.ops)
    return Summary(size, ops, matcher.transfers, matcher.collectives, copies * replicas)


def _check_step(
    program: Program,
    reference: Reference,
    tables: list[Timetable],
    held: list[list[str]],
    completed: Completed,
) -> None:
    replicas, processes, scripts = reference.terms.replicas, [], []
    for table, holdings in zip(tables, held):
        env = TermEnvironment(program, reference.terms)
        env.values.update((name, reference.initial_value(name)) for name in holdings)
        env.values.update(reference.lasting)
        processes.append(Process(table.rank, env, reference.operators))
        scripts.append(processes[-1].step(table.first_route, reference.given, reference.changing))
    execute(processes, scripts, completed)
    wanted = list(endings(reference, replicas))
    for process, table, holdings in zip(processes, tables, held):
        table.check_dependencies(process.totals)
        results.check_update(process, holdings, wanted)
        results.check_loss(process, reference)
    results.check_fetches(processes, reference)
