"""The meta-optimizer."""

from __future__ import annotations

import contextlib
import gc
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import paddle

from passes.compile import Compiled, compile_training, make_plan
from passes.errors import TranspileError, TranspileWarning
from transpiler import capture
from transpiler.bindings import pir
from transpiler.cluster import session
from transpiler.compat import hooks
from transpiler.compat.idioms import MissingAttribute
from transpiler.compat.lost_marks import check_marks_were_seen
from transpiler.config.options import Options
from transpiler.devices import accelerator
from transpiler.frontend.program import prepare
from transpiler.runtime.pipeline import Pipeline
from transpiler.runtime.startup import Startup

hooks.install()


@contextlib.contextmanager
def _without_cycle_collection() -> Iterator[None]:
    """Transpiling makes millions of lasting objects, which Python would scan over and over."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class PipelineOptimizer:
    """Wraps a Paddle optimizer, so that `minimize` makes the program a pipeline.

    The keyword arguments are those of `fleet.distributed_optimizer`, and the strategy's fields
    under their own names: `accumulate_steps`, `schedule_mode`, `recompute` and so on.
    """

    def __init__(self, optimizer: Any, **options: Any) -> None:
        if not isinstance(optimizer, paddle.optimizer.Optimizer):
            raise TranspileError(
                f"Expected one of Paddle's optimizers, not a {type(optimizer).__name__}. "
                "Wrap the optimizer once, and ask for mixed precision through the strategy."
            )
        self._optimizer, self._options = optimizer, Options.from_keywords(options)
        self._is_used = False

    def __getattr__(self, name: str) -> Any:
        if name in ("backward", "apply_gradients", "apply_optimize", "step"):
            raise MissingAttribute(f"`{name}` would bypass the pipeline. Call minimize(loss).")
        if name.startswith("__") or name == "_optimizer":
            raise AttributeError(name)
        return getattr(self._optimizer, name)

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
        if self._options.pipeline:
            check_marks_were_seen(main, job.membership.size)
        casting = self._options.casting()
        if casting and not job.offline:
            casting.check_device()
        with _without_cycle_collection():
            prepared = prepare(
                self._optimizer, loss, startup, parameter_list or parameters, no_grad_set, casting
            )
            settings = self._options.settings(prepared, job.membership.size)
            if not job.offline:
                device = accelerator()
                settings = settings.on_device(device.name == "cpu", device.backend != "gloo")
            capture.offer(prepared, settings)
            compiled = compile_training(make_plan(prepared.graph, settings))
        warn_of_mixed_rows(compiled)
        Startup.register(startup, Pipeline(prepared, compiled, main, self._options.timeout))
        if prepared.scheduler is not None:
            main.lr_scheduler = prepared.scheduler
        self._is_used = True
        return prepared.optimize_ops, prepared.params_grads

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


def warn_of_mixed_rows(compiled: Compiled) -> None:
    plan = compiled.plan
    places = list(dict.fromkeys(f"`{op.type}` at {op.source}" for op in compiled.rows.mixing))
    if places and plan.settings.micro_batches * plan.layout.replicas > 1:
        more = f" and {len(places) - 3} more" if len(places) > 3 else ""
        warnings.warn(
            f"Some ops mix the rows of a batch: {', '.join(places[:3])}{more}. They will see one "
            "micro-batch at a time, as under gradient accumulation, unlike in one process.",
            TranspileWarning,
            stacklevel=3,
        )
