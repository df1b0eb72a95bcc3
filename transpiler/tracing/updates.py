"""An eager optimizer, as one that builds the same update in a static graph."""

import copy
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import paddle

from passes.errors import TranspileError
from transpiler.tracing import own_updates
from transpiler.tracing.optimizers import BY_PARAMETER, Rate, groups_of, parameters_of
from transpiler.tracing.tracer import Trace
from transpiler.tracing.weights import LayerWeights

# An eager step calls none of these, so a subclass's own must not run here either.
_STATIC_ONLY = ("minimize", "backward", "apply_gradients", "_pir_create_optimization_pass")
_POWERS_OF_TENSORS = {"beta1": 0.9, "beta2": 0.999}  # where Adam starts if a beta is a tensor


def for_graph(optimizers: Sequence[Any], weights: LayerWeights, trace: Trace) -> list[Any]:
    """Copies with no state, for the values of a trace, of those that have something to train."""
    copies = (_copy_of(each, weights, trace) for each in optimizers)
    if found := [each for each in copies if each._parameter_list]:
        return found
    raise TranspileError("All of the optimizer's parameters are frozen: check stop_gradient.")


class OnlyGradients(paddle.optimizer.Optimizer):
    """Stands for an optimizer whose own `step` follows the graph's. It has that one's rate."""

    def __init__(self, optimizer: Any) -> None:
        super().__init__(0.0, list({id(p): p for p in parameters_of(optimizer)}.values()))
        self.stands_for = optimizer

    def _append_optimize_op(self, block: Any, param_and_grad: Any) -> None:
        """There is none."""


class _InGroups:
    """Updates each group of parameters in turn, as an eager `step` does."""

    static_groups: list[dict[str, Any]]
    first_powers: dict[str, float]

    def _create_global_learning_rate(self) -> None:
        """Paddle would make one for each group."""

    def _apply_optimize(self, loss: Any, startup_program: Any, params_grads: Any) -> list[Any]:
        super()._create_global_learning_rate()  # type: ignore[misc]
        before = len(loss.block.ops)
        for group in self.static_groups:
            if own := [pair for pair in params_grads if pair[0].name in group["params"]]:
                given = {**group, "params": own} if len(group) > 1 else own
                super()._apply_optimize(loss, startup_program, given)  # type: ignore[misc]
        return list(loss.block.ops[before:])

    def _add_accumulator(self, name: str, param: Any, *args: Any, **kwargs: Any) -> Any:
        if name in self.first_powers:
            kwargs["fill_value"] = self.first_powers[name]
        return super()._add_accumulator(name, param, *args, **kwargs)  # type: ignore[misc]

    def _finish_update(self, block: Any, pairs: Any) -> None:
        if isinstance(self, paddle.optimizer.Adamax) and isinstance(pairs, dict):
            pairs = pairs["params"]  # its code for groups knows only the legacy IR
        super()._finish_update(block, pairs)  # type: ignore[misc]


def _copy_of(optimizer: Any, weights: LayerWeights, trace: Trace) -> Any:
    static, kind = copy.copy(optimizer), type(optimizer)
    static.first_powers = {
        f"{beta}_pow_acc": power
        for beta, power in _POWERS_OF_TENSORS.items()
        if isinstance(getattr(optimizer, f"_{beta}", None), paddle.Tensor)
    }
    static.static_groups = []
    for group in groups_of(optimizer):
        names = dict.fromkeys(weights.name_of(p) for p in group["params"] if not p.stop_gradient)
        static.static_groups.append({**_with_numbers(group), "params": names})
        if "grad_clip" in group:
            static.static_groups[-1]["grad_clip"] = _static_clip(group["grad_clip"])
    values = [trace.state[name] for group in static.static_groups for name in group["params"]]
    settings = {name: vars(static)[name] for name in own_updates.paddles_attributes(static)}
    vars(static).update(
        _with_numbers(settings),
        _parameter_list=values,
        _param_groups=values,
        _grad_clip=_static_clip(optimizer._grad_clip),
        _learning_rate=Rate(getattr(optimizer, "stands_for", optimizer)),
        _learning_rate_map={},
        _accumulators=defaultdict(dict),
        _accumulators_holder={},
        _master_weights={},
        _already_create_accumulator=set(),
    )
    if isinstance(optimizer, paddle.optimizer.Rprop):
        static._sign = True  # its first step makes tensors of its settings, unless it has
    # The user's functions know the parameters as they are in the Layer.
    if decays := getattr(optimizer, "_apply_decay_param_fun", None):
        static._apply_decay_param_fun = lambda name: decays(weights.tensors[name].name)
    for name in BY_PARAMETER:
        if function := getattr(optimizer, name, None):
            setattr(static, name, lambda x, f=function: f(weights.tensors[x.name]))
    paddles = next(each for each in kind.__mro__ if str(each.__module__).startswith("paddle."))
    methods = {name: getattr(paddles, name) for name in _STATIC_ONLY}
    static.__class__ = type(kind.__name__, (_InGroups, kind), methods)
    own_updates.trace_if_needed(static, optimizer, weights, trace)
    return static


def _with_numbers(settings: dict[str, Any]) -> dict[str, Any]:
    """A setting may be a tensor. A change of its contents is noticed like any other."""
    tensors = {name: each for name, each in settings.items() if isinstance(each, paddle.Tensor)}
    return settings | {name: each.numpy().squeeze().tolist() for name, each in tensors.items()}


def _static_clip(clip: Any) -> Any:
    """A clip with only an eager form, or with a newer one, builds its ops with that."""
    if not isinstance(clip, paddle.nn.clip.ClipGradBase):
        return clip
    static = copy.copy(clip)
    newest = next(
        vars(cls) for cls in type(clip).__mro__ if vars(cls).keys() & {"_pir_clip", "_dygraph_clip"}
    )
    if "_pir_clip" not in newest:
        static._pir_clip = static._dygraph_clip
    if getattr(clip, "auto_skip_clip", False):  # which only saves time, by a branch on the norm
        static.auto_skip_clip = False
    return static
