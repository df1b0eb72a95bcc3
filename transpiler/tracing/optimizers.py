"""An eager optimizer, as one that builds the same update in a static graph."""

import copy
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import paddle

from passes.errors import TranspileError
from transpiler.bindings import eager, pir
from transpiler.tracing.weights import LayerWeights

_SIMPLE = (bool, int, float, str)
_BY_PARAMETER = ("_lr_ratio", "_exclude_from_weight_decay_fn")  # the user's functions


def check(optimizer: Any) -> None:
    home = getattr(optimizer.step, "__module__", "")
    if not home.startswith("paddle.optimizer.") or isinstance(optimizer, paddle.optimizer.LBFGS):
        raise TranspileError(
            f"{type(optimizer).__name__} has a `step` of its own, which a pipeline would not call. "
            "Use one of the first-order optimizers in paddle.optimizer."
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


def learning_rate(optimizer: Any) -> Any:
    """A float or a scheduler."""
    return optimizer._learning_rate


def loaded_state(optimizer: Any) -> Any:
    """What `set_state_dict` last gave it."""
    return optimizer._accumulators_holder


def settings_of(optimizer: Any) -> list[Any]:
    """What goes into the update as constants, to notice a change between steps."""
    groups = groups_of(optimizer)
    helpers = [optimizer._grad_clip, optimizer.regularization]
    helpers += [group.get(name) for group in groups for name in ("grad_clip", "weight_decay")]
    tables = [vars(optimizer), *groups, *(getattr(each, "__dict__", {}) for each in helpers)]
    return [
        *(
            (name, value)
            for table in tables
            for name, value in table.items()
            if type(value) in _SIMPLE and name != "_learning_rate"
        ),
        *(type(each) for each in helpers),
        *(_settings_of_parameter(each) for each in parameters_of(optimizer)),
    ]


def _settings_of_parameter(parameter: Any) -> Any:
    if parameter.stop_gradient:
        return None
    own = vars(parameter)
    rate, decay = own.get("optimize_attr", {}).get("learning_rate"), own.get("regularizer")
    return rate, own.get("need_clip"), decay and str(decay), eager.hooks_so_far(parameter)


class _InGroups:
    """Updates each group of parameters in turn, as an eager `step` does."""

    static_groups: list[dict[str, Any]]

    def _create_global_learning_rate(self) -> None:
        """Paddle would make one for each group."""

    def _apply_optimize(self, loss: Any, startup_program: Any, params_grads: Any) -> list[Any]:
        super()._create_global_learning_rate()  # type: ignore[misc]
        ops = []
        for group in self.static_groups:
            if own := [pair for pair in params_grads if pair[0].name in group["params"]]:
                given = {**group, "params": own} if len(group) > 1 else own
                ops += super()._apply_optimize(loss, startup_program, given)  # type: ignore[misc]
        return ops

    def _finish_update(self, block: Any, pairs: Any) -> None:
        if isinstance(self, paddle.optimizer.Adamax) and isinstance(pairs, dict):
            pairs = pairs["params"]  # its code for groups knows only the legacy IR
        super()._finish_update(block, pairs)  # type: ignore[misc]


def for_graph(optimizer: Any, weights: LayerWeights, state: Mapping[str, pir.Value]) -> Any:
    """A copy with no state, for the values of a trace."""
    static = copy.copy(optimizer)
    static.__class__ = type(type(optimizer).__name__, (_InGroups, type(optimizer)), {})
    static.static_groups = []
    for group in groups_of(optimizer):
        names = dict.fromkeys(weights.name_of(p) for p in group["params"] if not p.stop_gradient)
        static.static_groups.append({**group, "params": names})
        if "grad_clip" in group:
            static.static_groups[-1]["grad_clip"] = _static_clip(group["grad_clip"])
    values = [state[name] for group in static.static_groups for name in group["params"]]
    if not values:
        raise TranspileError("All of the optimizer's parameters are frozen: check stop_gradient.")
    vars(static).update(
        _parameter_list=values,
        _param_groups=values,
        _grad_clip=_static_clip(optimizer._grad_clip),
        _learning_rate_map={},
        _accumulators=defaultdict(dict),
        _accumulators_holder={},
        _master_weights={},
        _already_create_accumulator=set(),
    )
    if isinstance(optimizer, paddle.optimizer.Rprop) and not optimizer._sign:
        for name in ("_learning_rate_range", "_etas"):  # which its first step made tensors of
            setattr(static, name, getattr(optimizer, name).numpy().tolist())
        static._sign = True
    # The user's functions know the parameters as they are in the Layer.
    if decays := getattr(optimizer, "_apply_decay_param_fun", None):
        static._apply_decay_param_fun = lambda name: decays(weights.tensors[name].name)
    for name in _BY_PARAMETER:
        if function := getattr(optimizer, name, None):
            setattr(static, name, lambda value, f=function: f(weights.tensors[value.name]))
    return static


def _static_clip(clip: Any) -> Any:
    """A clip with only an eager form, or with a newer one, builds its ops with that."""
    for cls in type(clip).__mro__:
        if "_pir_clip" in vars(cls):
            break
        if "_dygraph_clip" in vars(cls):
            return clip._dygraph_clip
    return clip


def state_of(optimizer: Any, weights: LayerWeights) -> Iterator[tuple[str, Any]]:
    """What steps or set_state_dict have left in it, by the names that the graph gives it."""
    names = {each.name: weights.name_of(each) for each in parameters_of(optimizer)}
    for own, master in optimizer._master_weights.items():
        names[master.name] = f"{names[own]}_fp32_master_0"
        yield names[master.name], master
    for kind, tensors in optimizer._accumulators.items():
        yield from ((f"{names[own]}_{kind}_0", tensor) for own, tensor in tensors.items())
    for key, tensor in optimizer._accumulators_holder.items():
        own = max((name for name in names if key.startswith(f"{name}_")), key=len, default=None)
        if own is None:
            raise TranspileError(
                f"The optimizer was given the state `{key}`, which is of none of its parameters. "
                "Load the state of the same model."
            )
        yield f"{names[own]}{key[len(own) :].rpartition('_')[0]}_0", tensor
