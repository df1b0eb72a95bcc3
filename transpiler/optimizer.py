"""The meta-optimizer."""

import warnings
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import paddle

from passes import progress
from passes.analysis.sharding.summary import too_little
from passes.compile import Compiled, compile_job
from passes.doubts import doubts
from passes.errors import TranspileError, TranspileWarning
from passes.garbage import without_cycle_collection
from passes.layout import resolve_mesh
from passes.settings import Settings
from transpiler.bindings import pir
from transpiler.cluster import session
from transpiler.compat import patches
from transpiler.compat.idioms import MissingAttribute
from transpiler.compat.lost_marks import check_marks_were_seen
from transpiler.devices import accelerator
from transpiler.frontend import amp, optimizers
from transpiler.frontend.program import ImportedProgram, import_program
from transpiler.runtime import unpipelined
from transpiler.runtime.pipeline import Pipeline
from transpiler.runtime.startup import Startup

patches.install()


class PipelineOptimizer:
    """Wraps a Paddle optimizer, so that `minimize` makes the program a pipeline.

    A list of optimizers with disjoint `parameters` shares one backward pass.

    The keyword arguments are those of `fleet.distributed_optimizer`, and the strategy's fields
    under their own names: `accumulate_steps`, `schedule_mode`, `recompute` and so on.
    """

    def __init__(self, optimizer: Any, **options: Any) -> None:
        self._optimizers, self._settings = (
            optimizers.listed(optimizer),
            Settings.from_keywords(options),
        )
        self._is_used = False

    def __getattr__(self, name: str) -> Any:
        if name in ("backward", "apply_gradients", "apply_optimize", "step"):
            raise MissingAttribute(f"`{name}` would bypass the pipeline. Call minimize(loss).")
        if name.startswith("__") or name == "_optimizers":
            raise AttributeError(name)
        if len(self._optimizers) > 1:
            raise MissingAttribute(
                f"Each optimizer of the list has its own `{name}`. Ask that one."
            )
        return getattr(self._optimizers[0], name)

    def minimize(
        self,
        loss: Any,
        startup_program: Any = None,
        parameter_list: Iterable[Any] | None = None,
        no_grad_set: Iterable[Any] | None = None,
        *,
        parameters: Iterable[Any] | None = None,
    ) -> tuple[list[Any], list[tuple[Any, Any]]]:
        """Transpiles and verifies the loss's program. Returns (optimize_ops, params_grads)."""
        self._check_can_minimize(loss, startup_program)
        main = loss.block.program
        startup = startup_program or paddle.static.default_startup_program()
        job = session.current()
        if self._settings.pipeline:
            check_marks_were_seen(main, job.membership.size)
        settings = on_this_device(self._settings)
        with without_cycle_collection(), progress.doing("minimize"):
            imported = import_program(
                self._optimizers, loss, startup, settings, parameter_list or parameters, no_grad_set
            )
            job.on_minimize(imported)
            check_precision(imported)
            mesh = resolve_mesh(imported.graph.marks, settings, job.membership.size)
            compiled = compile_job(imported.graph, imported.settings, mesh)
        warn_of_doubts(compiled)
        pipeline = Pipeline(main, imported, compiled)
        unpipelined.note(pipeline, compiled)
        Startup.register(startup, pipeline)
        if imported.schedulers:
            main.lr_scheduler = next(iter(imported.schedulers.values()))
        self._is_used = True
        return imported.optimize_ops, imported.params_grads

    def _check_can_minimize(self, loss: Any, startup: Any) -> None:
        if paddle.in_dynamic_mode():
            raise TranspileError(
                "Paddle is in dynamic mode, but a pipeline is cut from a static graph. "
                "Call paddle.enable_static() before building the model."
            )
        if not pir.is_value(loss):
            raise TranspileError(
                f"The loss is a {type(loss).__name__}, not a value of a PIR program. Build the "
                "model in static mode, and leave FLAGS_enable_pir_api on."
            )
        if self._is_used or Pipeline.find(loss.block.program):
            raise TranspileError(
                "minimize was already called with this optimizer or on this program. Add the "
                "losses up and minimize once, or use a second program and optimizer."
            )
        if not pir.type_of(loss).is_scalar:
            raise TranspileError(
                f"The loss has shape {loss.shape}, but must be one number. Take its mean or sum."
            )
        if startup is not None and not pir.is_program(startup):
            raise TranspileError(f"startup_program is a {type(startup).__name__}, not a program.")


def on_this_device(settings: Settings) -> Settings:
    if session.current().offline:
        return settings.on_device(True, False)  # the CPU
    device = accelerator()
    settings = settings.on_device(device.name == "cpu", device.backend == "bkcl")
    is_stated = settings.memory_limit or settings.hardware
    if settings.recompute != "auto" or is_stated or not settings.on_accelerator:
        return settings
    if not (total := device.total_memory()):
        raise TranspileError(
            'recompute="auto" needs a budget, but the device does not say how much memory it has. '
            "Give memory_limit, in bytes."
        )
    # Whole GiB, since devices of one model differ slightly, and all ranks must plan alike.
    return replace(settings, hardware=replace(settings.rates, memory_bytes=total >> 30 << 30))


def check_precision(imported: ImportedProgram) -> None:
    if not session.current().offline:
        amp.check_device(imported.settings, imported.graph)


def warn_of_doubts(compiled: Compiled) -> None:
    plan = compiled.plan
    for doubt in (*doubts(compiled.phases), *too_little(plan.placed, plan.tensors)):
        warnings.warn(doubt, TranspileWarning, stacklevel=3)
