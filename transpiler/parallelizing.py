"""The way in for eager Layers."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import paddle
from paddle.distributed.fleet import DistributedStrategy

from passes import progress
from passes.errors import TranspileError
from passes.garbage import without_cycle_collection
from passes.settings import Settings
from transpiler.bindings.precision import without_auto_cast
from transpiler.cluster import session
from transpiler.config.strategy import options_of
from transpiler.frontend.optimizers import listed
from transpiler.optimizer import on_this_device
from transpiler.tracing import optimizers
from transpiler.training import auto_cast
from transpiler.training.programs import LayerPrograms
from transpiler.training.trainer import Trainer


class LayerJob(NamedTuple):
    """What a script has given to `parallelize`."""

    model: Any
    optimizers: Sequence[Any]
    example: Any
    loss: Callable[[Any, Any], Any] | None
    cuts: Sequence[str] | None
    settings: Settings

    def trainer(self) -> Trainer:
        settings = on_this_device(self.settings)
        programs = LayerPrograms(self.model, self.optimizers, self.loss, settings, self.cuts or ())
        with without_auto_cast(), without_cycle_collection(), progress.doing("parallelize"):
            return Trainer(programs, self.example, self.cuts)


def parallelize(
    model: Any,
    optimizer: Any,
    example: Any,
    *,
    loss: Callable[[Any, Any], Any] | None = None,
    cuts: Sequence[str] | None = None,
    strategy: Any = None,
    **options: Any,
) -> Trainer:
    """Traces a Layer on an example batch, and starts it as a pipeline. Every rank calls it.

    `optimizer` is one of Paddle's, a list of them, or None for inference. `loss(model, batch)`
    returns the loss, or that and a dict of metrics. `cuts` has the paths of the sublayers at
    which stages 1, 2, ... begin. The options are those of `fleet.distributed_optimizer`.
    """
    if not paddle.in_dynamic_mode():
        raise TranspileError(
            "parallelize takes an eager Layer, but Paddle is in static mode. Leave out "
            "paddle.enable_static(), or use fleet.distributed_optimizer."
        )
    if not isinstance(model, paddle.nn.Layer):
        raise TranspileError(f"The model is a {type(model).__name__}. Give a paddle.nn.Layer.")
    if loss is not None and not callable(loss):
        raise TranspileError(f"loss is {loss!r}. Give a function loss(model, batch).")
    if cuts is not None and not (
        isinstance(cuts, list | tuple) and all(isinstance(path, str) for path in cuts)
    ):
        raise TranspileError(f'cuts is {cuts!r}. Give a list of paths, such as ["layers.8"].')
    given = [] if optimizer is None else listed(optimizer)
    for each in given:
        optimizers.check(each)
    settings = auto_cast.taken_in(_settings(strategy, options))
    arguments = LayerJob(model, given, example, loss, cuts, settings)
    session.start().on_parallelize(arguments)
    return arguments.trainer()


def _settings(strategy: Any, options: dict[str, Any]) -> Settings:
    if strategy is None:
        return Settings.from_keywords(options)
    if not isinstance(strategy, DistributedStrategy):
        raise TranspileError(
            f"The strategy is a {type(strategy).__name__}. Give a fleet.DistributedStrategy."
        )
    # A Layer has no stage marks for `strategy.pipeline` to switch off.
    return Settings.from_keywords(options_of(strategy, {"pipeline": True, **options}))
