"""Stands in for the training script of a saved program."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import paddle

from passes.errors import TranspileError
from passes.settings import Settings
from transpiler.bindings import pir, saved_programs
from transpiler.frontend.program import ImportedProgram, import_program

_MOST_LISTED = 20


def import_saved(
    path: Path, loss: str | None = None, optimizer: str = "AdamW", **keywords: Any
) -> ImportedProgram:
    """`loss` and `optimizer` are names. The `keywords` are those of PipelineOptimizer."""
    paddle.enable_static()
    is_json = path.suffix.lower() == ".json"
    try:
        main, named = (saved_programs.load_json if is_json else saved_programs.load_pdmodel)(path)
    except TranspileError:
        raise
    except Exception as error:  # Paddle's C++ errors arrive as many types
        raise TranspileError(
            f"Paddle cannot load {path} as a program: {str(error).strip()}\n"
            "Give the .json or .pdmodel file that paddle.static.save writes."
        ) from None
    value = _find_loss(path, named, loss)
    saved_programs.end_at(main, value)
    inner = getattr(paddle.optimizer, optimizer)(learning_rate=1e-3)
    settings = Settings.from_keywords(keywords)
    imported = import_program(inner, value, saved_programs.zero_startup(main), settings)
    graph = imported.graph  # its source lines would be ours, not the user's
    ops, startup = ([replace(op, source=None) for op in ops] for ops in (graph.ops, graph.startup))
    return replace(imported, graph=graph.with_ops(ops, startup=tuple(startup)))


def _find_loss(path: Path, named: saved_programs.Named, name: str | None) -> pir.Value:
    candidates = [each for each, value in named.items() if _could_be_loss(value)]
    if name in candidates:
        return named[name]
    if not candidates:
        raise TranspileError(
            f"{path} computes no single number that has a gradient, so it has no loss. "
            "Save the program with its loss, or give the training script."
        )
    problem = "needs --loss NAME" if name is None else f"has no loss named {name!r}"
    listed = ", ".join(candidates[-_MOST_LISTED:])
    if len(candidates) > _MOST_LISTED:
        listed = f"..., {listed}"
    raise TranspileError(f"{path} {problem}. The candidates, in program order: {listed}.")


def _could_be_loss(value: pir.Value) -> bool:
    if not value.initialized():
        return False
    type = pir.type_of(value)
    return type.is_float and type.is_scalar and not value.stop_gradient
