"""The eager tensors in which optimizers keep their state, by the keys that holdings give them."""

from collections.abc import Iterator, Sequence
from typing import Any

import paddle

from passes.errors import TranspileError
from passes.ir import Type
from passes.rewrites.precision.keep_masters import MASTER
from transpiler.bindings import eager_memory
from transpiler.tracing.optimizers import parameters_of
from transpiler.tracing.weights import LayerWeights


class OptimizerState:
    """A key is a parameter's, the kind of state and a 0, as in `head.weight_moment1_0`."""

    def __init__(self, optimizers: Sequence[Any], weights: LayerWeights) -> None:
        self._optimizers, self._weights = optimizers, weights

    def signature(self) -> list[Any]:
        """Changes when an optimizer gains a tensor, or is given a state."""
        return [
            (
                [len(tensors) for tensors in each._accumulators.values()],
                [id(master) for master in each._master_weights.values()],
                len(each._accumulators_holder),
            )
            for each in self._optimizers
        ]

    def tensors(self) -> Iterator[tuple[str, Any]]:
        for optimizer in self._optimizers:
            names = self._names(optimizer)
            _take_in_loaded_state(optimizer, names)
            for own, master in optimizer._master_weights.items():
                if own in names:
                    yield names[own] + MASTER, master
            for kind, tensors in optimizer._accumulators.items():
                for own, tensor in tensors.items():
                    if own in names:
                        yield f"{names[own]}_{kind}_0", tensor

    def owners(self) -> dict[str, Any]:
        """The optimizer of each parameter, by the parameter's name in the pipeline."""
        return {name: each for each in self._optimizers for name in self._names(each).values()}

    def add(self, optimizer: Any, parameter: str, key: str, type: Type) -> Any:
        """An empty tensor, where and as the optimizer's own first step would have made it."""
        own = self._weights.tensors[parameter].name
        kind = key.removeprefix(f"{parameter}_").removesuffix("_0")
        if key == parameter + MASTER:
            table, stem = optimizer._master_weights, own
            optimizer._multi_precision = True  # so that its own step and state go by the masters
        else:
            master = optimizer._master_weights.get(own)
            own = stem = own if master is None else master.name
            table = optimizer._accumulators[kind]
        name = paddle.utils.unique_name.generate(f"{stem}_{kind}")
        table[own] = eager_memory.without_data(name, type)
        return table[own]

    def _names(self, optimizer: Any) -> dict[str, str]:
        """From Paddle's names of its parameters, and of their float32 copies, to the pipeline's."""
        names = {each.name: self._weights.name_of(each) for each in parameters_of(optimizer)}
        masters = optimizer._master_weights.items()
        return names | {master.name: names[own] for own, master in masters if own in names}


def stem_of(key: str, names: Any) -> str | None:
    """The longest of the names that the key goes on from, as state does from its parameter."""
    ends = (index for index in reversed(range(len(key))) if key[index] in "_@")
    return next((key[:end] for end in ends if key[:end] in names), None)


def _take_in_loaded_state(optimizer: Any, names: dict[str, str]) -> None:
    """`set_state_dict` keeps aside what the optimizer has no tensor for until its next step."""
    loaded = optimizer._accumulators_holder
    for key in loaded:
        if stem_of(key, names) is None:
            raise TranspileError(
                f"The optimizer was given the state `{key}`, which is of none of its parameters. "
                "Load the state of the same model."
            )
    for key, value in loaded.items():
        own = stem_of(key, names)
        tensors = optimizer._accumulators[key.removeprefix(f"{own}_").rpartition("_")[0]]
        if own not in tensors:
            tensors[own] = paddle.to_tensor(value)
            tensors[own].name = key
    optimizer._accumulators_holder = {}
