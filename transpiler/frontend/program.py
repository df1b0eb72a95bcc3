"""Differentiates a copy of the user's program, adds the optimizer's ops, and imports the result."""

import bisect
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import paddle

from passes import progress
from passes.compile import prepare
from passes.errors import TranspileError
from passes.garbage import without_cycle_collection
from passes.ir import (
    BACKWARD,
    EVERYWHERE,
    FORWARD,
    OPTIMIZE,
    Program,
    State,
    Trait,
    row_types,
)
from passes.ops.registry import rule_of
from passes.settings import Settings
from transpiler.bindings import autodiff, guards, in_place, pir
from transpiler.bindings.precision import without_auto_cast
from transpiler.frontend import amp, optimizers
from transpiler.frontend.attributes import source_line
from transpiler.frontend.branches import isolate_branches
from transpiler.frontend.corrections import correct_shapes
from transpiler.frontend.importer import Importer
from transpiler.frontend.originals import Original
from transpiler.frontend.refusals import refuse_collectives, refuse_lost_writes
from transpiler.frontend.side_losses import read_copies, with_side_losses

AS_READ = "import"  # stands for the graph before the first pass


class NoGradient(TranspileError):
    """Paddle's autodiff has failed, rather than the optimizer."""


@dataclass
class ImportedProgram:
    """The imported graph, and its ties to Paddle."""

    graph: Program
    settings: Settings
    originals: list[Original]
    main: pir.Program  # the copies, which own the original ops
    startup: pir.Program
    mapping: pir.Mapping  # from the user's values to the copy's
    names: dict[int, str]
    labels: dict[str, str]
    optimize_ops: list[pir.Operation]
    params_grads: list[tuple[pir.Value, pir.Value]]
    shares_startup: bool = False  # with another main program
    schedulers: dict[str, Any] = field(default_factory=dict)  # by the name of their rate
    # The weights that the startup program only pretends to initialise, and the user's line.
    placeholders: dict[str, str | None] = field(default_factory=dict)
    idle: frozenset[str] = frozenset()  # the parameters whose gradients are zeros by design
    # What gives the graph after each pass so far.
    history: Mapping[str, Callable[[], Program]] = field(default_factory=dict)

    def name_of(self, value: Any, what: str) -> str:
        """The IR's name for one of the user's values, or for a name that the user gave."""
        name = None
        if isinstance(value, str):
            name = value if value in self.graph.types else self.labels.get(value)
        elif pir.is_value(value):
            own = self.mapping.look_up(value) if self.mapping.has(value) else value
            name = self.names.get(pir.identity(own))
        if name is None:
            shown = repr(value) if isinstance(value, str) else f"a {type(value).__name__}"
            raise TranspileError(
                f"{what} has {shown}, which is not a value of the program as it was at minimize. "
                "Give values of that program, and build them before minimize."
            )
        return name


@without_cycle_collection()
def import_program(
    optimizer: Any,
    loss: pir.Value,
    user_startup: pir.Program,
    settings: Settings,
    parameters: Iterable[Any] | None = None,
    no_grad_set: Iterable[Any] | None = None,
    zeroed: Collection[str] = (),
    stored: Mapping[str, str] | None = None,
) -> ImportedProgram:
    """The user's programs and optimizer, or list of optimizers, stay as they are.

    The parameters that are `zeroed` get a gradient of zeros if the loss gives them none.
    `stored` has the 16-bit dtype of state that the program declares as float32.
    """
    user_main = loss.block.program
    main, mapping = pir.clone_program(user_main)
    startup = user_startup.clone()
    startup_ops = startup.global_block().num_ops()
    by_name = {p.name: p for p in user_main.global_block().all_parameters()}

    def copies(values: Iterable[Any] | None, what: str) -> list[pir.Value]:
        found = []
        for given in values or ():
            value = by_name.get(given) if isinstance(given, str) else given
            if not pir.is_value(value) or not mapping.has(value):
                shown = repr(given) if isinstance(given, str) else f"a {type(given).__name__}"
                raise TranspileError(
                    f"{what} has {shown}, which is not a value of the loss's program. "
                    "Give its parameters, or their names."
                )
            found.append(mapping.look_up(value))
        return found

    given = optimizers.listed(optimizer)
    shares = optimizers.with_parameters(
        given, parameters, lambda values: copies(values, "The list of parameters")
    )
    refuse_collectives([*startup.global_block().ops, *main.global_block().ops])
    refuse_lost_writes(main.global_block())
    with guards.unmarked(), without_auto_cast(), paddle.static.program_guard(main, startup):
        frozen = copies(no_grad_set, "no_grad_set")
        _adapt_forward(main, given)
        latest = in_place.follow_writes(main.global_block(), {})
        correct_shapes(main)
        isolate_branches(main)
        own_loss = latest.get(pir.identity(mapping.look_up(loss)), mapping.look_up(loss))
        try:
            progress.at("building the gradients and the update")
            objective = with_side_losses(own_loss, mapping)
            trace = autodiff.minimize(shares, objective, startup, frozen, zeroed)
        except Exception as error:
            kinds = " or ".join(dict.fromkeys(type(each).__name__ for each in given))
            if isinstance(error, TranspileError):
                raise
            is_autodiffs = isinstance(error, autodiff.Undifferentiable)
            cause = (is_autodiffs and error.__cause__) or error
            raise (NoGradient if is_autodiffs else TranspileError)(
                f"Paddle's own {kinds}.minimize fails on this program, with or "
                f"without a pipeline: {type(cause).__name__}: {cause}",
                source_line(getattr(error, "callstack", ())),
            ) from cause
        if len(trace.gradients) == len(trace.idle):
            raise TranspileError(
                "The loss depends on no trainable parameter, so there is nothing to learn. "
                "Check stop_gradient, parameter_list and no_grad_set."
            )
        refuse_collectives(trace.optimize_ops)
        read_copies(main.global_block().ops, mapping)
        importer = Importer()
        graph = _import(importer, main, startup, startup_ops, objective, trace)
    if not objective.is_same(own_loss):
        importer.names[pir.identity(own_loss)] = importer.name_of(objective)
        graph = graph.with_ops(
            replace(op, traits=op.traits | {Trait.SIDE_LOSS}) if graph.loss in op.outputs else op
            for op in graph.ops
        )
    importer.names.update({known: importer.name_of(last) for known, last in latest.items()})
    imported = ImportedProgram(
        graph,
        settings,
        importer.originals,
        main,
        startup,
        mapping,
        importer.names,
        importer.labels,
        trace.optimize_ops,
        [(by_name[parameter.name], gradient) for parameter, gradient in trace.gradients],
        shares_startup=not importer.state.keys() <= graph.state.keys(),
        schedulers=trace.schedulers,
        placeholders=_placeholders(user_startup, graph),
        idle=frozenset(trace.idle),
    )
    graph = replace(imported.graph, batch_axes=checked_axes(settings.batch_axes or {}, graph))
    settings = _with_ir_names(settings, imported)
    return prepared(replace(imported, graph=graph, settings=settings), stored or {})


def prepared(imported: ImportedProgram, stored: Mapping[str, str]) -> ImportedProgram:
    """After the passes that come before planning."""
    graph = imported.graph
    narrow = {n: graph.types[n].dtype for n in graph.state if graph.types[n].is_narrow} | {**stored}
    weights = {n: dtype for n, dtype in narrow.items() if graph.state[n].kind == "parameter"}
    settings = amp.for_model(imported.settings, weights)
    if settings.amp:
        configs = amp.with_ir_names(settings.amp_configs, graph, imported.labels)
        settings = replace(settings, amp_configs=configs)
    history: dict[str, Callable[[], Program]] = {}

    def note(name: str, program: Program) -> None:
        history[name] = lambda: program

    note(AS_READ, graph)
    graph = prepare(graph, settings, amp.attention_for(settings), narrow, note)
    return replace(imported, graph=graph, settings=settings, history=history)


def checked_axes(given: Mapping[str, int | None], graph: Program) -> dict[str, int | None]:
    axes = {}
    for name, axis in given.items():
        if name not in graph.feeds:
            raise TranspileError(
                f"batch_axes has {name!r}, but the inputs are {list(graph.feeds)}."
            )
        rank = len(graph.types[name].shape)
        if axis is not None and not -rank <= axis < rank:
            raise TranspileError(
                f"batch_axes gives `{name}` axis {axis}, but it is {graph.types[name]}."
            )
        axes[name] = None if axis is None else int(axis) % rank
    return axes


def _with_ir_names(settings: Settings, imported: ImportedProgram) -> Settings:
    weight = settings.loss_weight
    if weight is not None:
        weight = imported.name_of(weight, "loss_weight")
        if not (type := imported.graph.types[weight]).is_scalar:
            raise TranspileError(f"loss_weight must be one number, but is {type}. Give its sum.")
    try:
        checkpoints = tuple(imported.name_of(each, "checkpoints") for each in settings.checkpoints)
    except TranspileError as error:
        raise TranspileError(
            f"{error} Activations have no names under PIR: list the values themselves, in "
            "recompute_configs or as distributed_optimizer(..., checkpoints=[hidden])."
        ) from None
    return replace(settings, loss_weight=weight, checkpoints=checkpoints)


def _adapt_forward(main: pir.Program, given: list[Any]) -> None:
    for op in main.global_block().ops:
        name = op.name()
        if rule_of(name.removeprefix("pd_op.")).update:
            raise TranspileError(
                "minimize was already called on this program: it holds an optimizer's ops. "
                "Call it once, on the distributed optimizer only."
            )
        if name == "pd_op.embedding" and op.attrs()["sparse"]:
            if _is_updated_lazily(op.operand_source(1), given):
                raise TranspileError(
                    "lazy_mode needs sparse gradients, but micro-batches add theirs up densely. "
                    "Turn off lazy_mode."
                )
            op.set_bool_attr("sparse", False)


def _is_updated_lazily(table: pir.Value, given: list[Any]) -> bool:
    lazy = [each for each in given if autodiff.updates_lazily(each)]
    if len(given) == 1 or not table.persistable:
        return bool(lazy)
    return any(p.name == table.name for each in lazy for p in autodiff.own_parameters(each) or ())


def _placeholders(startup: pir.Program, graph: Program) -> dict[str, str | None]:
    """`to_static` leaves the weights in the Layer, and its startup program fills in zeros."""
    found = {}
    for op in startup.global_block().ops:
        if op.name() == "builtin.set_parameter" and op.str_attr("parameter_name") in graph.state:
            fill = op.operand_source(0).get_defining_op()
            is_fill = fill.name() == "pd_op.full" and fill.has_attr("op_callstack")
            stack = fill.callstack if is_fill else ()
            if any("parameter_recorder.py" in frame for frame in stack):
                found[op.str_attr("parameter_name")] = source_line(stack)
    return found


def _own_state(importer: Importer) -> dict[str, State]:
    """Leaves out what a shared startup program makes for other main programs."""
    own = importer.declared | {name for op in importer.ops for name in op.outputs}
    return {n: kept for n, kept in importer.state.items() if n in own or kept.kind == "optimizer"}


def _import(
    importer: Importer,
    main: pir.Program,
    startup: pir.Program,
    startup_ops: int,
    loss: pir.Value,
    trace: autodiff.AutodiffTrace,
) -> Program:
    initialisers = importer.read_startup(startup, optimizer_from=startup_ops)
    importer.gradient_of = trace.gradient_of
    ends = [end for _, end, _ in trace.spans]
    role = FORWARD
    for op in progress.counted(main.global_block().ops, "reading op"):
        number, forward = op.id(), None
        if role == BACKWARD and (index := bisect.bisect_left(ends, number)) < len(ends):
            start, _, forward_id = trace.spans[index]
            forward = importer.keys.get(forward_id) if start < number else None
        importer.read(op, role, forward)
        if number == trace.last_forward:
            loss_name, role = importer.name_of(loss), BACKWARD
        elif number == trace.last_backward:
            role = OPTIMIZE

    declared = {importer.names[pir.identity(p)] for p in main.global_block().all_parameters()}
    used = {name for op in importer.ops if op.role == FORWARD for name in op.inputs}
    guarded = {name for op in importer.ops if op.stage is not None for name in op.inputs}
    # A layer that is built under a guard, and called under none, runs where it was built.
    built_on = {importer.state[name].stage for name in declared & (used - guarded)}
    return Program(
        tuple(importer.ops),
        importer.types | row_types(importer.types[loss_name]),
        tuple(importer.feeds),
        _own_state(importer),
        initialisers,
        frozenset(importer.marks | {s for s in built_on if s is not None and s != EVERYWHERE}),
        loss_name,
        next(op.outputs[0] for op in importer.ops if op.role == BACKWARD),
        {p.name: importer.name_of(gradient) for p, gradient in trace.gradients},
        shardings=importer.shardings,
        inner=tuple(importer.inner),
        primals=importer.primals,
    )
