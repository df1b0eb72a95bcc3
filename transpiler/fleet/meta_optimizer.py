"""The meta-optimizer as `fleet.distributed_optimizer` makes it, from a strategy."""

import copy
import warnings
from typing import Any, NoReturn

from paddle.distributed.fleet import DistributedStrategy

from passes.errors import TranspileError, TranspileWarning
from transpiler.config.strategy import changed_fields, options_of
from transpiler.optimizer import PipelineOptimizer


class GivenStrategy:
    """A strategy as it was when a call got it. Paddle, too, takes a copy then."""

    def __init__(self, strategy: Any, call: str) -> None:
        if not isinstance(strategy, DistributedStrategy):
            raise TranspileError(
                f"The strategy is a {type(strategy).__name__}. Give a fleet.DistributedStrategy."
            )
        self.copy, self._original, self._call = copy.deepcopy(strategy), strategy, call

    def warn_if_changed(self) -> None:
        then, now = changed_fields(self.copy), changed_fields(self._original)
        if late := sorted(name for name in {*then, *now} if then.get(name) != now.get(name)):
            warnings.warn(
                f"strategy.{late[0]} was changed after {self._call}, which took a copy, so the "
                "change has no effect. Set it before that call.",
                TranspileWarning,
                stacklevel=4,
            )


class FleetOptimizer(PipelineOptimizer):
    def __init__(self, optimizer: Any, strategy: GivenStrategy, options: dict[str, Any]) -> None:
        super().__init__(optimizer, **options_of(strategy.copy, options))
        self._strategy = strategy
        self.user_defined_optimizer = optimizer

    def amp_init(self, *args: Any, **kwargs: Any) -> None:
        """Does nothing. Paddle casts the parameters here, but ours stay float32."""

    def get_loss_scaling(self) -> NoReturn:
        raise TranspileError(
            "The loss scale is not a value of your program. On every rank, read "
            "transpiler.last_step(main).loss_scale."
        )

    def _check_can_minimize(self, loss: Any, startup: Any) -> None:
        self._strategy.warn_if_changed()
        super()._check_can_minimize(loss, startup)
