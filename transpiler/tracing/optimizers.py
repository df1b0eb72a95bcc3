"""What a trainer reads of an eager optimizer: its parameters, its rate and its settings."""

import re
from collections import Counter
from typing import Any

import numpy as np
import paddle

from passes.errors import TranspileError
from transpiler.bindings import eager
from transpiler.tracing.callers import is_users_class

_HELPERS = (paddle.nn.clip.ClipGradBase, paddle.regularizer.WeightDecayRegularizer)
# An optimizer's parameters, state and rate, and Paddle's bookkeeping of those.
_NO_SETTING = re.compile(
    r"_(parameter_list|param_groups|accumulators.*|master_.*|learning_rate|opti_name_list|.*_dict)"
)
BY_PARAMETER = ("_lr_ratio", "_exclude_from_weight_decay_fn")  # the user's functions


def check(optimizer: Any) -> None:
    home = str(getattr(optimizer.step, "__module__", ""))
    if not home.startswith("paddle.optimizer.") or isinstance(optimizer, paddle.optimizer.LBFGS):
        raise TranspileError(
            f"{type(optimizer).__name__} has a `step` of its own, which a pipeline would not call. "
            "Use one of the first-order optimizers in paddle.optimizer."
        )
    own_pass = is_users_class(optimizer._create_optimization_pass)
    replaced = [name for name in vars(optimizer) if callable(getattr(type(optimizer), name, None))]
    if own_pass or replaced:
        name = "_create_optimization_pass" if own_pass else replaced[0]
        raise TranspileError(
            f"This {type(optimizer).__name__} has a `{name}` of its own, which a pipeline would "
            "not call. Put the update into `_append_optimize_op`, in a subclass."
        )
    learning = [each for each in parameters_of(optimizer) if not each.stop_gradient]
    counts = Counter(map(id, learning))
    if twice := [each.name for each in learning if counts[id(each)] > 1]:
        raise TranspileError(
            f"The optimizer lists `{twice[0]}` twice, so an eager step would update it twice. List "
            "each parameter once, as the model's own parameters() does."
        )
    if isinstance(optimizer, paddle.optimizer.ASGD):
        raise TranspileError(
            "In a graph, Paddle's ASGD does not keep its gradients as it does in eager mode. Use "
            "another optimizer."
        )


def groups_of(optimizer: Any) -> list[dict[str, Any]]:
    groups = optimizer._param_groups
    return groups if groups and isinstance(groups[0], dict) else [{"params": groups}]


def parameters_of(optimizer: Any) -> list[Any]:
    return [parameter for group in groups_of(optimizer) for parameter in group["params"]]


class Rate(paddle.optimizer.lr.LRScheduler):
    """Whatever rate the eager optimizer has at each step, from `set_lr` or from a scheduler."""

    def __init__(self, optimizer: Any) -> None:
        self.optimizer = optimizer

    def __call__(self) -> float:
        return float(paddle.optimizer.Optimizer.get_lr(self.optimizer))

    @property
    def scheduler(self) -> Any:
        rate = self.optimizer._learning_rate
        return rate if isinstance(rate, paddle.optimizer.lr.LRScheduler) else None


def settings_of(optimizer: Any) -> list[Any]:
    """What goes into the update as constants, to notice a change between steps."""
    own = {
        name: value for name, value in vars(optimizer).items() if not _NO_SETTING.fullmatch(name)
    }
    groups = [{**group, "params": len(group["params"])} for group in groups_of(optimizer)]
    parameters = [_settings_of_parameter(each, optimizer) for each in parameters_of(optimizer)]
    return [_frozen(own), _frozen(groups), parameters]


def _frozen(setting: Any) -> Any:
    """A copy of its present contents, as plain data."""
    if isinstance(setting, bool | int | float | str | None):
        return setting
    if isinstance(setting, np.generic | np.ndarray | paddle.Tensor):
        return setting.tolist()
    if isinstance(setting, dict):
        return {name: _frozen(value) for name, value in setting.items()}
    if isinstance(setting, set | frozenset):
        return frozenset(setting)
    if isinstance(setting, list | tuple):
        return [_frozen(each) for each in setting]
    if isinstance(setting, _HELPERS):
        return type(setting), _frozen(vars(setting))
    return type(setting)


def _settings_of_parameter(parameter: Any, optimizer: Any) -> Any:
    if parameter.stop_gradient:
        return None
    own, settings = vars(parameter), vars(optimizer)
    found = [own.get("optimize_attr"), own.get("need_clip"), own.get("regularizer")]
    if decays := settings.get("_apply_decay_param_fun"):
        found.append(decays(parameter.name))
    found += [settings[name](parameter) for name in BY_PARAMETER if settings.get(name)]
    return id(parameter), _frozen(found), eager.hooks_so_far(parameter)
