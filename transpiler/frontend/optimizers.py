"""One optimizer, or a list of them over disjoint parameters."""

from collections.abc import Callable, Iterable
from typing import Any

import paddle

from passes.errors import TranspileError
from transpiler.bindings import autodiff, pir


def listed(optimizer: Any) -> list[Any]:
    optimizers = list(optimizer) if isinstance(optimizer, list | tuple) else [optimizer]
    if not optimizers:
        raise TranspileError("The list of optimizers is empty. Give at least one.")
    for each in optimizers:
        if not isinstance(each, paddle.optimizer.Optimizer):
            raise TranspileError(
                f"Expected one of Paddle's optimizers, not a {type(each).__name__}. "
                "Wrap the optimizer once, and ask for mixed precision through the strategy."
            )
    return optimizers


def with_parameters(
    optimizers: list[Any],
    chosen: Iterable[Any] | None,
    look_up: Callable[[Iterable[Any] | None], list[pir.Value]],
) -> list[tuple[Any, list[pir.Value]]]:
    """`chosen`, the list that `minimize` got, replaces one optimizer's, and narrows several."""
    if len(optimizers) == 1:
        return [(optimizers[0], look_up(chosen or autodiff.own_parameters(optimizers[0])))]
    owners: dict[str, int] = {}
    only, shares = {parameter.name for parameter in look_up(chosen)}, []
    for number, optimizer in enumerate(optimizers):
        own = look_up(autodiff.own_parameters(optimizer))
        if not own:
            raise TranspileError(
                f"Optimizer {number} of the list, {type(optimizer).__name__}, does not say which "
                "parameters it trains. Make each one with parameters=[...]."
            )
        for parameter in own:
            if (other := owners.setdefault(parameter.name, number)) != number:
                raise TranspileError(
                    f"Optimizers {other} and {number} of the list both train `{parameter.name}`. "
                    "Give each parameter to one of them."
                )
        if trained := [parameter for parameter in own if not only or parameter.name in only]:
            shares.append((optimizer, trained))
    if unowned := only - owners.keys():
        raise TranspileError(
            f"The list of parameters has `{min(unowned)}`, which none of the optimizers trains. "
            "Add it to the parameters of one of them."
        )
    return shares
