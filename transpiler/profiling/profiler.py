"""Measures a program's costs on this machine, on the sections that training would run."""

from collections.abc import Callable
from dataclasses import replace

from passes.analysis.likely_shapes import likely_shapes
from passes.analysis.phases import Phases, likely_inputs
from passes.analysis.symbols import ASSUMED_SIZE
from passes.compile import Plan, compile_training
from passes.errors import TranspileError
from passes.hardware import nearest
from passes.layout import Layout
from passes.mesh import Mesh
from passes.ops.eager import regions_in
from passes.planner.calibration import calibrated, even_slices
from passes.planner.choose import Choice, Planner
from passes.planner.plan import fitting_choice
from passes.planner.search import splits_backward
from passes.planner.segments import Cuts
from passes.schedules.costs import Costs
from passes.schedules.modes import build_schedule
from passes.settings import GradientMergeConfigs
from transpiler.devices import accelerator
from transpiler.frontend.program import ImportedProgram
from transpiler.profiling.replay import measure_ranks

_SLICES = 24
_ROUNDS = 2  # of measuring the chosen stages, if the choice keeps changing
_MICRO_BATCHES = 2


def profile(
    imported: ImportedProgram, mesh: Mesh, report: Callable[[str], None] = lambda _: None
) -> tuple[Planner, Choice]:
    """Thin slices tell where the time goes. The chosen stages then tell what they really take."""
    if regions := regions_in(imported.graph):
        raise TranspileError(
            "--profile times ops on made-up values, which an eager region may not take. Leave it "
            "out, or time real steps with last_step.",
            regions[0].source,
        )
    device = accelerator().name
    hardware = imported.settings.hardware or nearest(device != "cpu")
    if hardware.is_accelerator == (device == "cpu"):
        raise TranspileError(
            f"--profile measures this machine's {device}, but the hardware is of the kind "
            f'"{hardware.kind}". Leave one of them out.'
        )
    settings = replace(imported.settings, plan=None, hardware=hardware)
    if mesh.tensor > 1:  # the ops are timed whole, and their parts are priced in proportion
        unsplit = replace(imported, settings=replace(settings, memory_limit=None))
        whole, _ = profile(unsplit, replace(mesh, tensor=1), report)
        planner = Planner(imported.graph, settings, mesh, whole.timings)
        return planner, fitting_choice(planner)
    planner = Planner(imported.graph, settings, mesh)
    choice = fitting_choice(planner)
    split = splits_backward(choice.schedule)
    if planner.layout.planned:
        cuts = even_slices(planner.work, max(_SLICES, 2 * planner.layout.stages))
        report(f"Timing {len(cuts) - 1} slices of the program")
        planner = _corrected(imported, planner, cuts, split)
        choice = fitting_choice(planner)
    for _ in range(_ROUNDS):
        cuts = choice.cuts
        report(f"Timing the {len(cuts) - 1} stages")
        planner = _corrected(imported, planner, cuts, splits_backward(choice.schedule))
        choice = fitting_choice(planner)
        if choice.cuts == cuts:
            break
    return planner, choice


def _corrected(imported: ImportedProgram, planner: Planner, cuts: Cuts, split: bool) -> Planner:
    graph, stages = planner.graph, len(cuts) - 1
    phases = Phases(graph, likely_inputs(graph, planner.settings, (2, 2)), planner.settings, (2, 2))
    is_whole = any(phase.moved for phase in phases)
    alone = replace(
        planner.settings,
        accumulate_steps=_MICRO_BATCHES,
        sharding=False,
        expert_degree=1,
        gradient_merge_configs=GradientMergeConfigs(),
        localsgd=False,
        # Ranks are timed one by one, so each micro-batch goes through all ops on its own.
        whole_batch=False,
        loss_reduction=planner.settings.loss_reduction or ("mean" if is_whole else None),
    )
    schedule = build_schedule("ZBH1" if split else "1F1B", stages, _MICRO_BATCHES)
    layout = Layout(Mesh(pipeline=stages), stages, stages)
    compiled = compile_training(
        Plan(planner.placed(cuts), layout, schedule, Costs.uniform(stages), alone)
    )
    try:
        measured = measure_ranks(imported, compiled, likely_shapes(graph, planner.rows))
    except (ValueError, RuntimeError, OSError, MemoryError, IndexError) as error:
        raise TranspileError(
            f"The program does not run on made-up inputs (integers are 1, unknown sizes are "
            f"{ASSUMED_SIZE}). Declare the inputs' sizes, or plan without --profile.\n"
            f"{type(error).__name__}: {error}"
        ) from error
    mesh, work = planner.layout.mesh, planner.work
    if work.whole.seconds:
        work = Planner(
            graph, replace(planner.settings, whole_batch=False), mesh, planner.timings
        ).work
    timings = calibrated(graph, planner.timings, work, cuts, measured)
    return Planner(graph, planner.settings, mesh, timings)
