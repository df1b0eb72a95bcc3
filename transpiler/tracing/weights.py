"""A Layer's tensors, under the names that they have in the pipeline."""

import contextlib
import gc
import sys
import weakref
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from types import FrameType
from typing import Any

import paddle

from passes.errors import TranspileError
from passes.ir import Type
from transpiler.bindings import eager, eager_memory, pir
from transpiler.frontend.amp import has_kernels
from transpiler.tracing.callers import users_line

_CAPTURED = "captured_"


class LayerWeights:
    """A weight is named by its first key. A tensor that has no key is named when it is met.

    One that was detached from a weight is that weight, with no gradient.
    """

    def __init__(self, model: Any, trained: Callable[[], Iterable[Any]]) -> None:
        self._model, self._trained = model, trained
        self.tensors: dict[str, Any] = {}
        self.keys: dict[str, str] = {}  # the name under each key of the state dict
        self.keyed: dict[str, None] = {}  # those names
        self.generation = 0  # counts the changes of `tensors`
        self.renamings = 0  # counts those after which a name stands for another tensor, or none
        self._names: dict[int, str] = {}
        self._types: dict[str, Type] = {}
        self._captured = 0
        self.of_regions: set[tuple[int, Any]] = set()  # variables, by their dict's id and their key
        self._views: list[tuple[weakref.ref[Any], weakref.ref[Any]]] = []  # that share memory
        self.refresh()
        self.note_views()

    def refresh(self) -> None:
        """Follows a script that has added, replaced or converted tensors of the Layer."""
        own = self._model.state_dict(use_hook=False)
        known = set(map(id, own.values()))
        others = {id(each): each for each in self._trained() if id(each) not in known}
        own |= {f"extra_parameter_{n}": each for n, each in enumerate(others.values())}
        names: dict[int, str] = {}
        tensors = {}
        captured = [pair for pair in self.tensors.items() if pair[0].startswith(_CAPTURED)]
        listed = [*own.items(), *self._buffers(), *captured]
        bases = _bases(tensor for _, tensor in listed)
        for key, tensor in listed:
            if bases[id(tensor)] is tensor:
                tensors[names.setdefault(id(tensor), key)] = tensor
        is_renamed = any(tensors.get(name) is not each for name, each in self.tensors.items())
        is_grown, self.tensors, self._names = tensors.keys() != self.tensors.keys(), tensors, names
        types = {name: self.type_of(name) for name in tensors}
        is_renamed |= any(types.get(name) != type for name, type in self._types.items())
        self._types = types
        self.renamings += is_renamed
        self.generation += is_renamed or is_grown
        self.keys.clear()  # in place, since pipelines share it
        self.keys.update({key: names[id(bases[id(tensor)])] for key, tensor in own.items()})
        self.keyed = dict.fromkeys(self.keys.values())

    def _buffers(self) -> list[tuple[str, Any]]:
        """An eager region may leave a tensor on a Layer, and then only its own rank has that."""
        layers = self._model.sublayers(include_self=True) if self.of_regions else ()
        tables = (vars(layer)["_buffers"] for layer in layers)
        left = {
            id(x) for each in tables for n, x in each.items() if (id(each), n) in self.of_regions
        }
        return [pair for pair in self._model.named_buffers() if id(pair[1]) not in left]

    def name_of(self, tensor: Any) -> str:
        if (name := self.known_name(tensor)) is None:
            name = f"{_CAPTURED}{self._captured}"
            self._names[id(tensor)], self.tensors[name] = name, tensor
            self._captured += 1
            self.generation += 1
        return name

    def known_name(self, tensor: Any) -> str | None:
        if id(tensor) in self._names or not (tensor.stop_gradient and _has_value(tensor)):
            return self._names.get(id(tensor))
        dense = eager_memory.dense_of(tensor)
        held = ((name, each) for name, each in self.tensors.items() if _has_value(each))
        return next((name for name, each in held if eager_memory.dense_of(each) is dense), None)

    def forget_all_but(self, names: Collection[str]) -> None:
        """Lets go of the captured tensors that no trace uses any longer."""
        for name in [n for n in self.tensors if n.startswith(_CAPTURED) and n not in names]:
            del self._names[id(self.tensors.pop(name))]
            self._types.pop(name, None)
            self.generation += 1

    def note_views(self) -> None:
        """While the weights are whole. Once a rank lets go of one, its views no longer show it."""
        live = (each for each in gc.get_objects() if issubclass(type(each), paddle.Tensor))
        own = set(map(eager_memory.allocation_of, self.tensors.values()))
        near = (each for each in live if eager_memory.allocation_of(each) in own)
        self._views += [(weakref.ref(a), weakref.ref(b)) for a, b in eager_memory.overlapping(near)]

    def check_apart(self, used: Collection[str], written: Collection[str]) -> None:
        """A pipeline keeps each tensor by itself, so a write to one would not reach another."""
        changing = {*written, *(self.name_of(p) for p in self._trained() if not p.stop_gradient)}
        noted = [(one(), other()) for one, other in self._views]
        for pair in (*noted, *eager_memory.overlapping(self.tensors.values())):
            one, other = (self._names.get(id(each)) for each in pair)
            if one != other and {one, other} <= {*used, *changing} and {one, other} & changing:
                raise TranspileError(
                    f"`{one}` and `{other}` share their memory, and training changes it. Keep one "
                    "of them, and take the view of it in the forward pass."
                )

    def take_in(self, layer: Any) -> None:
        """Names all tensors of a Layer of which a trace uses some, such as a frozen reference."""
        own = layer.state_dict().values() if isinstance(layer, paddle.nn.Layer) else ()
        if any(map(self.known_name, own)):
            for tensor in own:
                self.name_of(tensor)

    def has_key(self, tensor: Any) -> bool:
        return self.known_name(tensor) in self.keyed

    def type_of(self, name: str) -> Type:
        tensor = self.tensors[name]
        # An RNN has a buffer with no data, for a GPU's dropout to use.
        is_scratch = not (_has_value(tensor) or eager.is_parameter(tensor))
        return Type(pir.dtype_name(tensor.dtype), (0,) if is_scratch else tuple(tensor.shape))

    def check(self) -> None:
        for name, tensor in self.tensors.items():
            if eager.is_parameter(tensor) and not (_has_value(tensor) or eager.is_lazy(tensor)):
                raise TranspileError(
                    f"`{name}` has neither a value nor an initialiser. Give it one with set_value."
                )

    def widened_dtype(self) -> str | None:
        """The parameters' 16-bit type, if the device has no kernels to build ops in it.

        A trace then has float32 in its place, and level O2 chooses what is rounded.
        """
        types = (self._types[n] for n in self._types if eager.is_parameter(self.tensors[n]))
        narrow = sorted({type.dtype for type in types if type.is_narrow})
        return next((dtype for dtype in narrow if not has_kernels(dtype)), None)

    def hooked(self) -> dict[str, str | None]:
        """The weights that have gradient hooks, each with the line of one."""
        learning = (each for each in self._trained() if not each.stop_gradient)
        found = ((each, _hooks_of(each)) for each in learning if eager.hooks_so_far(each))
        return {self.name_of(tensor): lines[0] for tensor, lines in found if lines}


def _bases(tensors: Iterable[Any]) -> dict[int, Any]:
    """By its id, the tensor that each was detached from, or else itself."""
    bases = {id(each): each for each in tensors}
    denses = [(eager_memory.dense_of(each), each) for each in bases.values() if _has_value(each)]
    groups = defaultdict(list)
    for dense, tensor in denses:
        groups[id(dense)].append(tensor)
    for group in groups.values():
        base = min(group, key=lambda each: (each.stop_gradient, not eager.is_parameter(each)))
        bases.update({id(each): base for each in group if each.stop_gradient})
    return bases


def _has_value(tensor: Any) -> bool:
    return eager_memory.has_data(tensor) or eager_memory.absence_of(tensor) is not None


def _hooks_of(parameter: Any) -> list[str | None]:
    """Paddle cannot list a tensor's hooks, so this sees whether a gradient would run any Python."""
    lines: list[str | None] = []

    def on_call(frame: FrameType, event: str, argument: Any) -> None:
        if event == "call" and (line := users_line([(frame, frame.f_code.co_firstlineno)])):
            lines.append(line)
            raise InterruptedError  # before it has any effect

    profile, pending = sys.getprofile(), parameter.grad is not None and parameter.grad.clone()
    parameter.grad, zeros = None, paddle.zeros(parameter.shape, parameter.dtype)
    with eager_memory.lent(parameter, eager_memory.dense_of(zeros)), paddle.enable_grad():
        total = parameter.sum()
        with contextlib.suppress(Exception):
            sys.setprofile(on_call)
            total.backward()
        sys.setprofile(profile)
    if not lines and not bool((parameter.grad == 1).all()):  # one of Paddle's functions
        lines.append(None)
    parameter.grad = None if pending is False else pending
    return lines
