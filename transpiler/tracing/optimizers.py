"""What a trainer reads of an eager optimizer: its parameters, its rate and its settings."""

import inspect
import re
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
    try:
        inspect.signature(optimizer.step).bind()
    except TypeError:
        raise TranspileError(
            f"{type(optimizer).__name__}'s `step` needs an argument, such as a closure that runs "
            "the model again. Use an optimizer that needs only the gradients."
        ) from None


def has_own_step(optimizer: Any) -> bool:
    """Whether a graph of Paddle's update ops would differ from what its `step` does."""
    is_paddles = str(getattr(optimizer.step, "__module__", "")).startswith("paddle.optimizer.")
    learning = [id(each) for each in parameters_of(optimizer) if not each.stop_gradient]
    return (
        not is_paddles
        or is_users_class(optimizer._create_optimization_pass)
        or any(callable(getattr(type(optimizer), name, None)) for name in vars(optimizer))
        or len(set(learning)) < len(learning)  # it updates one twice
        or isinstance(optimizer, paddle.optimizer.ASGD)  # whose graph keeps other gradients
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


def learning_of(optimizer: Any) -> list[Any]:
    """What a graph that only gives it gradients depends on."""
    return [(id(p), eager.hooks_so_far(p)) for p in parameters_of(optimizer) if not p.stop_gradient]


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
