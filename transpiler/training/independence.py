"""Tries whether an optimizer's own `step` can update each stage's parameters by themselves."""

import copy
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import paddle

from transpiler.bindings import eager, eager_memory
from transpiler.tracing.optimizers import parameters_of
from transpiler.tracing.python_state import PythonState
from transpiler.training.own_state import OwnState, as_array

_MOST = 8  # entries on each dim of a twin
_SCALES = (1e3, 1.0, 1e-3, 1e3)  # of the gradients, so that any clip both acts and does not


def global_clip_of(optimizer: Any) -> Any:
    clip = optimizer._grad_clip
    return clip if type(clip) is paddle.nn.ClipGradByGlobalNorm else None


def step_with_norm(optimizer: Any, squares: float) -> None:
    """`squares` is the sum of those of all gradients that the global clip takes, on any rank."""
    if (clip := global_clip_of(optimizer)) is None:
        optimizer.step()
        return
    factor = clip.clip_norm / max(squares**0.5, clip.clip_norm)
    for parameter in parameters_of(optimizer):
        if is_clipped(parameter):
            parameter.grad.scale_(factor)
    optimizer._grad_clip = None
    try:
        optimizer.step()
    finally:
        optimizer._grad_clip = clip


def is_clipped(parameter: Any) -> bool:
    return parameter.grad is not None and getattr(parameter, "need_clip", True)


def squares_of(parameter: Any) -> float:
    return float(parameter.grad.astype("float32").square().sum()) if is_clipped(parameter) else 0.0


def steps_apart(
    optimizer: Any, names: Mapping[int, str], groups: Sequence[Collection[str]]
) -> bool:
    """On small twins: each group must move as it does among all, and have state of its own."""
    python = PythonState({"optimizer": optimizer})
    generator = paddle.get_rng_state()
    try:
        wanted = _trained(optimizer, python, names, None, [])
        for group in groups:
            found = _trained(optimizer, python, names, group, wanted[1])[0]
            if not all(
                np.allclose(found[n], wanted[0][n], 1e-4, 1e-6) for n in found if n in group
            ):
                return False
    except Exception:  # it may need the real shapes, or every gradient
        return False
    finally:
        python.restore()
        paddle.set_rng_state(generator)
    return True


def _trained(
    optimizer: Any,
    python: PythonState,
    names: Mapping[int, str],
    group: Collection[str] | None,
    norms: list[float],
) -> tuple[dict[str, np.ndarray], list[float]]:
    """The twins' weights after some steps on a group or on all, and the sums of squares."""
    rng = np.random.default_rng(0)
    originals = {id(each): each for each in (*parameters_of(optimizer), *python.tensors())}
    twins = {known: _twin_of(each, rng) for known, each in originals.items()}
    twin = copy.deepcopy(optimizer, dict(twins))
    own = {names[id(p)]: twins[id(p)] for p in parameters_of(optimizer) if not p.stop_gradient}
    for step, scale in enumerate(_SCALES):
        for name, parameter in own.items():
            gradient = paddle.to_tensor(rng.normal(size=parameter.shape) * scale).astype(
                parameter.dtype
            )
            parameter.grad = gradient if group is None or name in group else None
        if group is None:
            norms.append(sum(map(squares_of, own.values())))
            twin.step()
        else:
            step_with_norm(twin, norms[step])
    entries = OwnState(
        twin, "", {id(twins[known]): name for known, name in names.items()}
    ).entries()
    if any(not each.parameter and as_array(each.value).size > 1 for each in entries.values()):
        raise LookupError("No rank could tell which part of that state is its own.")
    return {name: each.numpy() for name, each in own.items()}, norms


def _twin_of(tensor: Any, rng: np.random.Generator) -> Any:
    shape = [min(size, _MOST) for size in tensor.shape]
    if not eager.is_parameter(tensor):
        return tensor.clone() if shape == tensor.shape else paddle.zeros(shape, tensor.dtype)
    twin = type(tensor)(shape, tensor.dtype, name=tensor.name, trainable=not tensor.stop_gradient)
    vars(twin).update({n: x for n, x in vars(tensor).items() if not isinstance(x, paddle.Tensor)})
    values = paddle.to_tensor(rng.normal(size=shape)).astype(tensor.dtype)
    eager_memory.share(twin, eager_memory.dense_of(values))
    return twin
