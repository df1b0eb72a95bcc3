"""A PyLayer as PIR's `pylayer` op. Paddle's own way there rewrites source code, and often fails."""

from typing import Any

import paddle

from transpiler.bindings import pir
from transpiler.tracing import nests
from transpiler.tracing.callers import users_line
from transpiler.tracing.recording import Recording
from transpiler.tracing.untraceable import Untraceable


class LayerContext:
    """What a PyLayer's forward leaves for its backward."""

    def __init__(self) -> None:
        self.saved: tuple[Any, ...] = ()
        self.constant: list[int] = []

    def save_for_backward(self, *tensors: Any) -> None:
        self.saved = tensors

    def saved_tensor(self) -> tuple[Any, ...]:
        return self.saved

    def mark_non_differentiable(self, *tensors: Any) -> None:
        self.constant += map(pir.identity, tensors)

    def mark_not_inplace(self, *tensors: Any) -> None:
        """No result is."""


def apply(run: Recording, cls: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    context, given = LayerContext(), nests.map_leaves(lambda _, x: run.value_of(x), (args, kwargs))
    inputs = nests.values_in(given)
    returned, line = [], users_line()

    def forward(*_: Any) -> list[pir.Value]:
        returned.append(cls.forward(context, *given[0], **given[1]))
        if kept := nests.values_in(vars(context)):
            pir.push_for_backward(kept)
        # The op cannot yield one of its own operands.
        return [paddle.assign(value) for value in nests.values_in(returned)]

    def backward(*gradients: pir.Value) -> list[pir.Value | None]:
        popped = pir.pop_in_backward()
        own = LayerContext()
        vars(own).update(nests.with_values(vars(context), popped))
        try:
            found = run.outside_the_call(lambda: cls.backward(own, *gradients))
        except Untraceable as error:
            error.source, error.variable = line, None  # a region must hold the forward function
            raise
        return list(nests.leaves([found]).values())

    if all(value.stop_gradient for value in inputs) or not paddle.is_grad_enabled():
        with paddle.no_grad():
            return cls.forward(context, *given[0], **given[1])
    results = nests.values_in([paddle.static.nn.static_pylayer(forward, inputs, backward)])
    for result, inner in zip(results, nests.values_in(returned)):
        result.stop_gradient = pir.identity(inner) in context.constant or (
            not pir.type_of(result).is_float
        )
    return nests.with_values(returned[0], results)
