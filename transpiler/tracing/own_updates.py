"""Traces the user's own code in an optimizer, a clip or a regularizer, as a model is traced."""

import inspect
import sys
from collections.abc import Iterator
from typing import Any

import paddle

from passes.errors import TranspileError
from transpiler.bindings import eager, pir
from transpiler.tracing import comparing
from transpiler.tracing.callers import is_users, is_users_class, users_line
from transpiler.tracing.python_state import PythonState
from transpiler.tracing.recording import Overwrite, Recording
from transpiler.tracing.sizes import Number, Sizes
from transpiler.tracing.slots import same
from transpiler.tracing.tracer import Trace, as_eager
from transpiler.tracing.weights import LayerWeights

_Value = paddle.pir.Value
_USE_ACCUMULATORS = "Keep an optimizer's state in accumulators, with `_add_accumulator`."


class UntraceableUpdate(TranspileError):
    """The optimizer's own `step` can do what its graph cannot."""

    optimizer: Any


def trace_if_needed(static: Any, optimizer: Any, weights: LayerWeights, trace: Trace) -> None:
    """Makes a copy of an optimizer build its update under the tracer, if the user wrote any."""
    if not any(map(_has_users_code, _parts_of(static, weights))):
        return
    kind = type(static)

    def apply_optimize(self: Any, loss: Any, startup_program: Any, params_grads: Any) -> Any:
        # A change in place gives a handle another value, and autodiff's record must keep its own.
        pairs = [(parameter, _Value(gradient)) for parameter, gradient in params_grads]
        run = _UpdateRecording(weights)
        try:
            return run.update(
                self, lambda: kind._apply_optimize(self, loss, startup_program, pairs), trace
            )
        except TranspileError as error:
            refusal = UntraceableUpdate(str(error))
            refusal.optimizer, refusal.source = optimizer, error.source
            raise refusal from error.__cause__

    static.__class__ = type(kind.__name__, (kind,), {"_apply_optimize": apply_optimize})


def paddles_attributes(thing: Any) -> set[str]:
    """Those of its attributes that Paddle's own classes gave it."""
    inits = (inspect.unwrap(vars(cls).get("__init__", id)) for cls in type(thing).__mro__)
    own = (each for each in inits if not is_users_class(each))
    codes = (each.__code__ for each in own if inspect.isfunction(each))
    return vars(thing).keys() & {name for code in codes for name in code.co_names}


def _parts_of(optimizer: Any, weights: LayerWeights) -> Iterator[Any]:
    groups = optimizer.static_groups
    parts = [optimizer, optimizer._grad_clip, optimizer.regularization]
    parts += [group.get(name) for group in groups for name in ("grad_clip", "weight_decay")]
    parts += [getattr(weights.tensors[n], "regularizer", None) for g in groups for n in g["params"]]
    return iter({id(each): each for each in parts if hasattr(each, "__dict__")}.values())


def _has_users_code(thing: Any) -> bool:
    members = (item for cls in type(thing).__mro__ for item in vars(cls).items())
    functions = [each for name, each in members if name != "__init__"] + [thing]
    return any(inspect.isfunction(each) and is_users_class(each) for each in functions)


class _TracedRate(Number):
    """Stands for a constant rate, and for a scheduler."""

    def __call__(self) -> Number:
        return self


class _ByEitherName(dict[str, Any]):
    """Accumulators, for Paddle's code and for the user's, which know a parameter by two names."""

    def __init__(self, names: dict[str, str]) -> None:
        self._names = names

    def __contains__(self, name: object) -> bool:
        return super().__contains__(self._names.get(str(name), name))

    def __getitem__(self, name: str) -> Any:
        return super().__getitem__(self._names.get(name, name))


class _UpdateRecording(Recording):
    """Ops go to the program that autodiff has made. Any persistable value is state."""

    def __init__(self, weights: LayerWeights) -> None:
        super().__init__(weights, (), {}, Sizes({}), training=True, is_free=False)
        self.main = paddle.static.default_main_program()
        self.block = self.main.global_block()
        self._assigned: dict[tuple[int, str], tuple[Any, Any, str | None]] = {}

    def update(self, optimizer: Any, build: Any, trace: Trace) -> Any:
        parts = list(_parts_of(optimizer, self.weights))
        names = {tensor.name: name for name, tensor in self.weights.tensors.items()}
        optimizer._accumulators.default_factory = lambda: _ByEitherName(names)
        python = PythonState(
            {
                f"{type(part).__name__}.{name}": vars(part)[name]
                for part in parts
                for name in vars(part).keys()
                - paddles_attributes(part)
                - {"static_groups", "_pir_clip"}
            }
        )
        kinds = [type(part) for part in parts]
        try:
            for part in parts:
                self._watch(part)
            with python.discovering(), paddle.no_grad():
                ops = as_eager(self, eager.not_translating()(build))
            self._check_python(python)
        finally:
            python.restore()
            for part, kind in zip(parts, kinds):
                if type(part) is not kind:
                    part.__class__ = kind
        comparing.check_overwrites(self, comparing.described(ops), ())
        trace.later_state.append(python)
        return ops

    def value_of(self, tensor: Any) -> Any:
        if isinstance(tensor, paddle.Tensor):
            self.forbid(f"The update uses a tensor of the script's. {_USE_ACCUMULATORS}")
        return tensor

    def tensor_behind(self, value: pir.Value) -> Any:
        return self.weights.tensors.get(value.name) if value.persistable else None

    def state_behind(self, value: pir.Value) -> pir.Value | None:
        while (op := value.get_defining_op()) and op.name() == "pd_op.share_data_":
            value = op.operand_source(0)
        if not value.persistable:
            return None
        self.state_names[pir.identity(value)] = value.name
        return value

    def overwrite(self, target: pir.Value, new: pir.Value) -> pir.Value:
        if (state := self.state_behind(target)) is None:
            return super().overwrite(target, new)
        self.write_state(state, new.detach())
        self.overwrites.append(Overwrite(_Value(state), self.last_op, users_line()))
        if not target.is_same(state):
            target.value_assign(state.detach())
        return target

    def _watch(self, part: Any) -> None:
        """Notes what the user's code assigns to it, and gives that code the rate as a value."""
        if inspect.isroutine(part):
            return

        def set_attribute(owner: Any, name: str, value: Any) -> None:
            if is_users(sys._getframe(1)):
                noted = owner, getattr(owner, name, None), users_line()
                self._assigned.setdefault((id(owner), name), noted)
            object.__setattr__(owner, name, value)

        def traced_rate(owner: Any) -> Number:
            return _TracedRate(owner._global_learning_rate().reshape([]), self)

        def rate(owner: Any) -> Any:
            return (
                traced_rate(owner) if is_users(sys._getframe(1)) else vars(owner)["_learning_rate"]
            )

        members: dict[str, Any] = {"__setattr__": set_attribute}
        if isinstance(part, paddle.optimizer.Optimizer):
            members |= {"_learning_rate": property(rate), "get_lr": traced_rate}
        part.__class__ = type(type(part).__name__, (type(part),), members)

    def _check_python(self, python: PythonState) -> None:
        changed = [
            (f"{type(owner).__name__}.{name}", line)
            for (_, name), (owner, old, line) in self._assigned.items()
            if not same(old, getattr(owner, name))
        ]
        if change := next(python.changes(), None):
            changed.append((change[0].name(change[1]), None))
        if changed:
            raise TranspileError(
                f"`{changed[0][0]}` changes with each update, but the optimizer's Python runs only "
                f"while it is traced. {_USE_ACCUMULATORS}",
                changed[0][1],
            )
        if drawn := python.first_draw():
            raise TranspileError(
                f"The update draws from {drawn[0].label}, and a trace would repeat one draw at "
                "every step. Use Paddle's random ops, such as paddle.rand."
            )
