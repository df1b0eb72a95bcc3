"""A Layer's tensors, under the names that they have in the pipeline."""

import hashlib
import sys
from collections.abc import Iterable
from types import FrameType
from typing import Any

import paddle

from passes.errors import TranspileError
from passes.ir import Type
from transpiler.bindings import eager, pir
from transpiler.bindings.tensors import Tensor
from transpiler.devices import accelerator
from transpiler.frontend.narrow_weights import WAY_OUT, first_narrow
from transpiler.tracing.callers import users_line

AGAIN = (
    "Call model.set_state_dict(transpiler.state_dict(trainer)), and then parallelize again, with "
    "this batch as the example."
)


class LayerWeights:
    """A weight is named by its first key. A tensor that has no key is named when it is met."""

    def __init__(self, model: Any, trained: Iterable[Any]) -> None:
        self.tensors: dict[str, Any] = {}
        self._names: dict[int, str] = {}
        own = model.state_dict(use_hook=False)
        self.keys = {key: self.name_of(tensor, key) for key, tensor in own.items()}
        for key, tensor in model.named_buffers():
            self.name_of(tensor, key)
        others = [tensor for tensor in trained if id(tensor) not in self._names]
        for index, tensor in enumerate(others):  # such as those of a loss function
            self.keys[f"extra_parameter_{index}"] = self.name_of(tensor, f"extra_parameter_{index}")
        self.keyed = dict.fromkeys(self.keys.values())

    def name_of(self, tensor: Any, key: str | None = None) -> str:
        if id(tensor) not in self._names:
            name = key or f"captured_{len(self.tensors)}"
            self._names[id(tensor)], self.tensors[name] = name, tensor
        return self._names[id(tensor)]

    def has_key(self, tensor: Any) -> bool:
        return self._names.get(id(tensor)) in self.keyed

    def type_of(self, name: str) -> Type:
        tensor = self.tensors[name]
        # An RNN has a buffer with no data, for a GPU's dropout to use.
        is_scratch = not (eager.has_data(tensor) or eager.is_parameter(tensor))
        return Type(pir.dtype_name(tensor.dtype), (0,) if is_scratch else tuple(tensor.shape))

    def first_value(self, name: str, seed: int) -> Tensor:
        """A copy on the device. A lazy parameter is drawn from the seed and its key alone."""
        tensor, device = self.tensors[name], accelerator()
        if eager.has_data(tensor):
            return eager.copied(tensor, device.place)
        digest = hashlib.blake2s(repr((seed, name)).encode()).digest()
        before = device.get_rng_state()
        device.manual_seed(int.from_bytes(digest[:7], "little"))
        try:
            return eager.drawn(tensor, device.place)
        finally:
            device.set_rng_state(before)

    def check(self, on_cpu: bool) -> None:
        for name, tensor in self.tensors.items():
            if eager.is_parameter(tensor) and not (eager.has_data(tensor) or eager.is_lazy(tensor)):
                raise TranspileError(
                    f"`{name}` has neither a value nor an initialiser. Give it one with set_value."
                )
        parameters = (name for name, tensor in self.tensors.items() if eager.is_parameter(tensor))
        if on_cpu and (narrow := first_narrow((name, self.type_of(name)) for name in parameters)):
            raise TranspileError(f"{narrow}, for which Paddle lacks CPU kernels. {WAY_OUT}")

    def check_trained(self, trained: Iterable[Any]) -> None:
        for tensor in trained:
            if not self.has_key(tensor):
                raise TranspileError(
                    f"The optimizer has `{tensor.name}`, which is newer than the trainer. {AGAIN}"
                )
            if not tensor.stop_gradient and eager.hooks_so_far(tensor):
                _refuse_hook(self.name_of(tensor), tensor)

    def replaced_in(self, model: Any) -> list[str]:
        """The Layer's keys that are new, or that stand for other tensors now."""
        own = model.state_dict(use_hook=False)
        return [key for key in own if own[key] is not self.tensors.get(self.keys.get(key, ""))]


def _refuse_hook(name: str, parameter: Any) -> None:
    """Paddle cannot list a tensor's hooks, so this sees whether a gradient runs any Python."""
    lines: list[str | None] = [] if eager.has_data(parameter) else [None]

    def on_call(frame: FrameType, event: str, argument: Any) -> None:
        if event == "call":
            lines.extend(filter(None, [users_line([(frame, frame.f_code.co_firstlineno)])]))

    if not lines:
        profile, pending = sys.getprofile(), parameter.grad is not None and parameter.grad.clone()
        parameter.clear_gradient(False)
        sys.setprofile(on_call)
        try:
            with paddle.enable_grad():
                parameter.sum().backward()
        finally:
            sys.setprofile(profile)
        if not bool((parameter.grad == 1).all()):  # one of Paddle's functions, used as a hook
            lines.append(None)
        parameter.clear_gradient(False)
        if pending is not False:
            parameter.grad = pending
    if lines:
        raise TranspileError(
            f"`{name}` has a gradient hook, which a pipeline would not call. Remove it: use the "
            "optimizer's grad_clip, a rate for that parameter, or a PyLayer in the forward pass.",
            lines[0],
        )
