"""One program under construction, and what the calls of the model have done to it."""

from __future__ import annotations

import bisect
import contextlib
import sys
import traceback
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple, NoReturn

import numpy as np
import paddle

from passes.errors import TranspileError
from passes.ir import Type
from transpiler.bindings import eager, pir
from transpiler.bindings.patching import Lift
from transpiler.tracing.callers import users_line
from transpiler.tracing.sizes import Guard, Number, Reads, Sizes, UnknownSize
from transpiler.tracing.untraceable import Untraceable
from transpiler.tracing.weights import LayerWeights

# In eager mode, the results of these share their operand's memory.
VIEWS = frozenset(
    f"pd_op.{name}"
    for name in "slice strided_slice reshape transpose squeeze unsqueeze flatten share_data_ "
    "unbind split split_with_num expand diagonal as_strided view_shape tensor_unfold "
    "memcpy".split()
) | {"builtin.split", "builtin.slice"}
# The methods by which Python gets a tensor's contents.
CONVERSIONS: dict[str, Callable[[np.ndarray], Any]] = {
    "numpy": np.copy,
    "__array__": np.copy,
    "tolist": np.ndarray.tolist,
    "item": np.ndarray.item,
    "__bool__": bool,
    "__int__": lambda array: int(array.item()),
    "__index__": lambda array: int(array.item()),
    "__float__": lambda array: float(array.item()),
    "__complex__": lambda array: complex(array.item()),
}
_Value = paddle.pir.Value


class Overwrite(NamedTuple):
    old: pir.Value
    last_op: int  # the id of the last op before it took effect
    source: str | None


def refuse_to_read(run: Recording, value: pir.Value, how: str) -> NoReturn:
    run.refuse(
        "This needs a tensor's value in Python, which a trace does not have",
        "Keep to tensors: choose with paddle.where or paddle.static.nn.cond, and compute with "
        "Paddle's ops or with .item().",
    )


class Recording:
    """Ops go to the current program. If `is_free`, the inputs have free sizes, like `sizes`."""

    def __init__(
        self,
        weights: LayerWeights,
        trained: Collection[int],
        paths: Mapping[int, str],
        sizes: Sizes,
        training: bool,
        is_free: bool,
    ) -> None:
        self.weights, self.sizes, self.training, self.is_free = weights, sizes, training, is_free
        self.trained, self.paths = trained, paths  # by the ids of tensors, and of Layers
        self.main, self.startup = paddle.static.Program(), paddle.static.Program()
        self.block = self.main.global_block()
        self.state: dict[str, pir.Value] = {}
        self.inputs: dict[int, str] = {}  # by identity, as are the next
        self.state_names: dict[int, str] = {}
        self.is_double = any(each.dtype == paddle.float64 for each in weights.tensors.values())
        self.amp_dtype: str | None = None
        self.widened = weights.widened_dtype()
        self.quotients: list[tuple[pir.Value, float]] = []  # that are products, and their divisors
        self.read_by_python: dict[str, str | None] = {}  # tensors, each with a line that did
        self.outside_the_call: Callable[[Callable[[], Any]], Any] = lambda function: function()
        self.refusal: TranspileError | None = None  # in case the model catches it
        self.guards: list[Guard] = []
        self.feed_guards: list[Any] = []
        self.reads = Reads()
        self.decide: Callable[[Recording, pir.Value, str], Any] = refuse_to_read
        self.answer: Callable[[pir.Value, str], Any] | None = None  # while a region is traced
        self.hooked: Mapping[str, str | None] = {}  # the weights that have hooks, and their lines
        self.lifted: Lift = contextlib.nullcontext  # the patches
        self.routing: Any = None  # of the latest call
        self.is_recomputing = False
        self.calls = 0
        self.reads_earlier_number = False  # one that an earlier call left in Python's state
        self._at_start: dict[str, pir.Value] = {}
        self.start_call()

    def keep_changes(self) -> None:
        """Each later call starts from the weights as they are now, such as after `eval()`."""
        self._at_start = {name: _Value(handle) for name, handle in self._handles.items()}

    def start_call(self) -> None:
        self.calls += 1
        self.guards, self.feed_guards, self.reads = [], [], Reads()
        self.gradients_at: str | None = None  # the line of a call of `paddle.grad`
        self.indexed: dict[Any, int] = {}  # the latest index into each axis of unknown size
        self.overwrites: list[Overwrite] = []
        self.results: dict[str, Any] = {}  # of each sublayer
        self.recomputed: list[Any] = []  # what went into and came out of fleet's recompute
        self.replaced: dict[tuple[int, str], tuple[Any, Any]] = {}  # a Layer, and its own buffer
        self._handles = {name: _Value(value) for name, value in self._at_start.items()}
        self._frozen: set[str] = set()  # the weights that this call has frozen
        self._entries: list[tuple[int, str]] = [(-1, "")]  # from which op on, which sublayer

    def put_buffers_back(self) -> None:
        for (_, name), (layer, own) in self.replaced.items():
            vars(layer)["_buffers"][name] = own

    @property
    def last_op(self) -> int:
        return int(self.block.back().id())

    @property
    def path(self) -> str:
        """Of the innermost sublayer that is being called."""
        return self._entries[-1][1]

    def refuse(
        self,
        cause: str,
        way_out: str = "",
        source: str | None = None,
        since: int | None = None,
        until: int | None = None,
    ) -> NoReturn:
        """For what an eager region can do. `Untraceable` has the meanings."""
        if self.refusal is None:
            error = self.refusal = Untraceable(cause, source or users_line(), way_out)
            error.since, error.until = since, self.last_op if until is None else until
            error.frames = [frame for frame, _ in traceback.walk_stack(sys._getframe())]
        raise self.refusal

    def forbid(self, message: str) -> NoReturn:
        """For what no eager region can do either."""
        self.refusal = TranspileError(message, users_line())
        raise self.refusal

    def refusal_for(self, error: Exception) -> TranspileError:
        """What an error that has come out of the model means."""
        if self.refusal or isinstance(error, TranspileError):
            return self.refusal or error  # type: ignore[return-value]
        frames = list(traceback.walk_tb(error.__traceback__))[::-1]
        free = ", with its inputs' sizes free" if self.is_free else ""
        refusal = self.refusal = Untraceable(
            f"The model fails here when it is traced{free}",
            users_line(frames) or users_line(),
            "If it runs in eager mode on this batch, write this line with other ops.\n"
            f"{type(error).__name__}: {error}",
        )
        refusal.frames = [frame for frame, _ in (*frames, *traceback.walk_stack(frames[-1][0]))]
        refusal.until, refusal.is_fault, refusal.__cause__ = self.last_op, True, error
        return refusal

    def read(self, value: pir.Value, how: str) -> Any:
        """Python asks for a value's contents, by one of the `CONVERSIONS`."""
        return self.answer(value, how) if self.answer else self.decide(self, value, how)

    @contextlib.contextmanager
    def outside(self) -> Iterator[None]:
        """Plain eager mode, in the middle of a call."""
        lifted, self.lifted, tracer = self.lifted, contextlib.nullcontext, sys.gettrace()
        sys.settrace(None)
        try:
            with lifted(), eager.dynamic_mode():
                yield
        finally:
            self.lifted = lifted
            sys.settrace(tracer)

    def value_of(self, tensor: Any) -> Any:
        """The value that stands for an eager tensor. Anything else stands for itself."""
        if not isinstance(tensor, paddle.Tensor):
            return tensor
        name = self.weights.name_of(tensor)
        if name not in self._handles and not tensor.stop_gradient and not tensor.is_leaf:
            self.forbid(
                "This uses a tensor that was computed from parameters before the call, so it "
                "would stay as it is now. Compute it in forward, or detach it."
            )
        if name in self.hooked and not tensor.stop_gradient and paddle.is_grad_enabled():
            self.refuse(
                f"`{name}` has a gradient hook, which a graph would not call",
                "Use the optimizer's grad_clip, a rate for that parameter, or a PyLayer.",
                self.hooked[name],
            )
        handle = self.handle_of(name)
        return handle if tensor is self.weights.tensors[name] else handle.detach()

    def handle_of(self, name: str) -> pir.Value:
        """It follows the changes that this call makes to the weight."""
        if name not in self._handles:
            self._handles[name] = _Value(self.declared(name))
        return self._handles[name]

    def traced(self, type: Type) -> Type:
        """The type of a value that stands for such a tensor."""
        return type.widened if type.dtype == self.widened else type

    def declared(self, name: str) -> pir.Value:
        if name not in self.state:
            tensor, type = self.weights.tensors[name], self.traced(self.weights.type_of(name))
            learns = id(tensor) in self.trained and not tensor.stop_gradient
            value = self.state[name] = pir.declare_state(
                name, type, eager.is_parameter(tensor) or learns
            )
            value.stop_gradient = not learns
            for setting in pir.PARAMETER_SETTINGS:
                if learns and getattr(tensor, setting, None) is not None:
                    setattr(value, setting, getattr(tensor, setting))
            self.state_names[pir.identity(value)] = name
        return self.state[name]

    def shape_of(self, value: pir.Value, shape: Any) -> Any:
        """As eager code sees it, with a Number for each free size."""
        index = len(self.reads.shapes)
        self.reads.shapes.append(tuple(shape))
        if -1 not in shape:
            return shape
        name, whole = self.inputs.get(pir.identity(value)), paddle.shape(value)

        def number(axis: int) -> Number:
            def formula(sizes: Sizes) -> int:
                size = sizes.inputs[name][axis] if name else sizes.reads.shapes[index][axis]
                if size < 0:
                    raise UnknownSize
                return size

            return Number(whole[axis], self, formula if self.is_free else None)

        return [number(axis) if size == -1 else size for axis, size in enumerate(shape)]

    def tensor_behind(self, value: pir.Value) -> Any:
        """The eager tensor that a value stands for, if any."""
        return self.weights.tensors.get(self.state_names.get(pir.identity(value), ""))

    def state_behind(self, value: pir.Value) -> pir.Value | None:
        """The parameter or buffer that a value is, or that it was detached from."""
        if name := self._name_of_handle(value):
            return self.state[name]
        while (op := value.get_defining_op()) and op.name() == "pd_op.share_data_":
            value = op.operand_source(0)
        name = self.state_names.get(pir.identity(value))
        return None if name is None else self.state[name]

    def overwrite(self, target: pir.Value, new: pir.Value) -> pir.Value:
        """From here on, whoever holds `target` holds the new value."""
        state, maker = self.state_behind(target), new.get_defining_op()
        if state is not None:
            name, written = self.state_names[pir.identity(state)], self.write_state(state, new)
            handle = self._handles[name]
            handle.value_assign(written.detach() if name in self._frozen else written)
            self.overwrites.append(Overwrite(state, self.last_op, users_line()))
            if target is not handle:
                target.value_assign(handle.detach())
            return target
        if not (paddle.is_grad_enabled() or target.stop_gradient):
            # Eager autodiff does not see the change, so the gradient goes on to the old contents.
            with paddle.enable_grad():
                new = new.detach() + (target - target.detach()).reshape(paddle.shape(new))
        if maker.name() not in VIEWS:  # `unsqueeze_` and its kin leave the memory as it is
            self.overwrites.append(Overwrite(_Value(target), self.last_op, users_line()))
        target.value_assign(new)
        return target

    def stop_gradient(self, value: pir.Value, stops: bool) -> None:
        """For later uses. In a graph, the flag would also stop the gradients of earlier ones."""
        if (name := self._name_of_handle(value)) is None:
            if stops and not value.stop_gradient:
                value.value_assign(value.detach())
            elif not stops and value.stop_gradient and value.get_defining_op().num_operands():
                # Autodiff adds up the gradients of a value only if its op has a gradient.
                value.value_assign(pir.ops.assign(value))
            value.stop_gradient = stops
        elif stops != (tensor := self.weights.tensors[name]).stop_gradient:
            if stops:
                self._frozen.add(name)
                value.value_assign(value.detach())
            elif name not in self._frozen:
                self.forbid("This thaws a weight in the forward pass. Do it before parallelize.")
            else:
                self._frozen.remove(name)
                if self.training:
                    value.value_assign(self.state[name])
            object.__setattr__(tensor, "stop_gradient", stops)

    def _name_of_handle(self, value: pir.Value) -> str | None:
        return next((name for name, handle in self._handles.items() if handle is value), None)

    def replace_buffer(self, layer: Any, name: str, new: pir.Value) -> None:
        """A buffer that the next call could read is state. Any other is a local variable."""
        buffers = vars(layer)["_buffers"]
        own = self.replaced.get((id(layer), name), (None, buffers[name]))[1]
        if isinstance(own, paddle.Tensor):
            known = self.weights.name_of(own)
            if self.weights.has_key(own) or known in self._handles:
                new = self._shaped_like(self.declared(known), new)
            fits = new.stop_gradient and pir.type_of(new) == self.traced(
                self.weights.type_of(known)
            )
            if fits or self.weights.has_key(own) or known in self._handles:
                state = self.declared(known)
                if known in self._handles:  # whoever holds the old tensor keeps its contents
                    self._handles.pop(known).value_assign(paddle.assign(state))
                self.write_state(state, new.detach())
                self.replaced[id(layer), name] = layer, own
        buffers[name] = new

    def write_state(self, state: pir.Value, new: pir.Value) -> pir.Value:
        """Returns what later ops are to read. Outside training, the change lasts for one call."""
        name, new = self.state_names[pir.identity(state)], self._shaped_like(state, new)
        if pir.type_of(new) != pir.type_of(state):
            message = f"This makes `{name}` {pir.type_of(new)}, but it is {pir.type_of(state)}"
            way_out = "Keep its shape and dtype, or use a local variable."
            if name in self.weights.keyed:
                self.forbid(f"{message}, and stays so from step to step. {way_out}")
            self.refuse(message, way_out)
        if not new.stop_gradient:
            self.forbid(
                f"This changes `{name}` in place with a value that has a gradient. Do it under "
                "paddle.no_grad(), or use a local variable."
            )
        if not self.training:
            return new
        learns = not state.stop_gradient
        pir.ops.assign_out_(new, state)
        state.stop_gradient = not learns
        return state

    def _shaped_like(self, state: pir.Value, new: pir.Value) -> pir.Value:
        """Paddle cannot infer every size, such as that of a queue that is cut to its length."""
        own, wanted = pir.type_of(new).shape, pir.type_of(state).shape
        sizes = self.shape_of(new, own)
        if -1 in own and len(own) == len(wanted) and all(a == b for a, b in zip(sizes, wanted)):
            return new.reshape(wanted)
        return new

    @contextlib.contextmanager
    def within(self, path: str) -> Iterator[None]:
        """The ops that are built meanwhile are that sublayer's."""
        outer = self.path
        self._entries.append((self.last_op, path))
        try:
            yield
        finally:
            self._entries.append((self.last_op, outer))

    def name_sublayers(self) -> None:
        starts = [start for start, _ in self._entries]
        for op in self.block.ops:
            op.set_str_attr(pir.SUBLAYER, self._entries[bisect.bisect_left(starts, op.id()) - 1][1])
