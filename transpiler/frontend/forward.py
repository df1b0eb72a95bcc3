"""Imports a program that only computes: it has no optimizer, and changes no state."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import paddle

from passes.ir import FORWARD, Op, Program, row_types
from passes.settings import Settings
from transpiler.bindings import guards, pir
from transpiler.frontend.corrections import correct_shapes
from transpiler.frontend.importer import Importer
from transpiler.frontend.program import ImportedProgram, checked_axes, prepared
from transpiler.frontend.refusals import refuse_collectives


def import_forward(
    results: Sequence[pir.Value],
    loss: pir.Value | None,
    startup: pir.Program,
    settings: Settings,
    stored: Mapping[str, str] | None = None,
) -> ImportedProgram:
    """`loss` is the one of the results, if any, whose micro-batches are to add up exactly."""
    user_main, importer = results[0].block.program, Importer()
    main, mapping = pir.clone_program(user_main)
    refuse_collectives(main.global_block().ops)
    with guards.unmarked(), paddle.static.program_guard(main, startup):
        pir.leave_state_alone(main.global_block())
        correct_shapes(main)
        initialisers = importer.read_startup(startup, startup.global_block().num_ops())
        for op in main.global_block().ops:
            importer.read(op, FORWARD)
        for value in results:  # a constant becomes an op only when it is asked for
            importer.name_of(mapping.look_up(value))
    loss_name = None if loss is None else importer.name_of(mapping.look_up(loss))
    graph = Program(
        tuple(map(_in_own_mode, importer.ops)),
        importer.types | row_types(importer.types[loss_name] if loss_name else None),
        tuple(importer.feeds),
        importer.state,
        initialisers,
        loss=loss_name,
        inner=tuple(map(_in_own_mode, importer.inner)),
    )
    # A batch for prediction may lack inputs that training has, such as the labels.
    axes = {n: axis for n, axis in (settings.batch_axes or {}).items() if n in graph.feeds}
    graph = replace(graph, batch_axes=checked_axes(axes, graph))
    weight = settings.loss_weight if loss_name and settings.loss_weight in graph.types else None
    imported = ImportedProgram(
        graph,
        replace(settings, loss_weight=weight, checkpoints=(), recompute=False),
        importer.originals,
        main,
        startup,
        mapping,
        importer.names,
        importer.labels,
        [],
        [],
    )
    return prepared(imported, stored or {})


def _in_own_mode(op: Op) -> Op:
    """Says that an op trains in a way that outlasts an evaluation's setting of `is_test`."""
    if op.attrs.get("is_test", True):
        return op
    if op.random:
        return replace(op, attrs={k: v for k, v in op.attrs.items() if k != "is_test"})
    if "trainable_statistics" in op.attrs:
        return replace(op, attrs={**op.attrs, "trainable_statistics": True})
    return op
