"""`check --run`: trains a script's example in plain Paddle and compiled, and compares the two."""

import contextlib
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import paddle

from passes.errors import TranspileError
from passes.ir import NARROW
from passes.ops.eager import REGION
from passes.settings import AmpConfigs, GradientMergeConfigs
from transpiler.bindings import eager, eager_memory, pir, steady_draws, tensors
from transpiler.bindings.arrays import widened
from transpiler.bindings.patching import applied
from transpiler.cluster import session
from transpiler.comm.channels import Arrays
from transpiler.parallelizing import LayerJob
from transpiler.tracing import nests
from transpiler.tracing.importing import loss_in
from transpiler.training.programs import Traced
from transpiler.training.trainer import Trainer

_STEPS = 2
_SHARE, _FLOOR = 2e-3, 1e-5  # of a tensor's own norm, and of that of all like it
_NOISY = 1e-2  # a gradient's element that differs by this share is rounding noise


@dataclass
class Outcome:
    """Of one step. Each table is in the order in which a difference would spread."""

    results: dict[tuple[str, int], np.ndarray] = field(default_factory=dict)  # of sublayers
    gradients: Arrays = field(default_factory=dict)
    weights: Arrays = field(default_factory=dict)


def first_difference(run_script: Callable[[], LayerJob]) -> str | None:
    """Each side gets a run of the script, so that neither sees the other's changes."""
    plain = _seeded(run_script)
    before = _weights(plain.model)
    with applied(steady_draws.PATCHES, None):
        wanted = [_eager_step(plain) for _ in range(_STEPS)]
    job = _seeded(run_script)._replace(example=plain.example)
    exact = replace(
        job.settings,
        amp=False,
        amp_configs=AmpConfigs(),
        gradient_merge=False,
        gradient_merge_configs=GradientMergeConfigs(),
    )
    noisy: Arrays = {}
    with session.pretend(0, 1), applied(steady_draws.PATCHES, None):
        job.model.set_state_dict(before)
        trainer = job._replace(settings=exact).trainer()
        for number, eagers in enumerate(wanted, 1):
            found = _compiled_step(trainer, job)
            for difference in _differences(found, eagers, before, noisy):
                return f"Step {number} differs from plain Paddle's, first in {difference}."
            job.model.set_state_dict(before := eagers.weights)  # so that rounding does not add up
    return None


def _seeded(run_script: Callable[[], LayerJob]) -> LayerJob:
    for seed in (random.seed, np.random.seed, paddle.seed):
        seed(0)
    job = run_script()
    for parameter in job.model.parameters():
        if eager.is_lazy(parameter) and not eager_memory.has_data(parameter):
            parameter.initialize()
    if any(pir.dtype_name(each.dtype) in NARROW for each in job.model.parameters()):
        job.model.float()  # rounding would hide what is looked for
    return job


def _weights(model: Any) -> Arrays:
    own = model.state_dict(use_hook=False).items()
    return {key: tensor.numpy() for key, tensor in own if eager_memory.has_data(tensor)}


def _tensors_in(nest: Any) -> list[Any]:
    return [leaf for leaf in nests.leaves([nest]).values() if isinstance(leaf, paddle.Tensor)]


def _eager_step(job: LayerJob) -> Outcome:
    outcome, model = Outcome(), job.model

    def note(path: str, result: Any) -> None:
        for index, tensor in enumerate(_tensors_in(result)):
            outcome.results.pop((path, index), None)  # a sublayer's last call counts
            outcome.results[path, index] = tensor.numpy()

    def as_tensor(_: Any, leaf: Any) -> Any:
        return paddle.to_tensor(leaf) if isinstance(leaf, np.ndarray | np.generic) else leaf

    batch = nests.map_leaves(as_tensor, job.example)
    if not job.optimizers:
        model.eval()
    with contextlib.ExitStack() as hooks:
        for path, layer in model.named_sublayers():
            hook = layer.register_forward_post_hook(lambda _, __, out, path=path: note(path, out))
            hooks.callback(hook.remove)
        if job.loss and job.optimizers:
            result = job.loss(model, batch)
        else:
            result = model(*batch) if isinstance(batch, list | tuple) else model(**batch)
    if job.optimizers:
        result = loss_in(result)
    note("", result)
    if job.optimizers:
        result.backward()
        for key, parameter in reversed(list(model.named_parameters())):
            if parameter.grad is not None and parameter.grad.is_dense():
                outcome.gradients[key] = parameter.grad.numpy()
        for optimizer in job.optimizers:
            optimizer.step()
        model.clear_gradients()
    outcome.weights = _weights(model)
    return outcome


def _compiled_step(trainer: Trainer, job: LayerJob) -> Outcome:
    outcome, names = Outcome(), dict[tuple[str, int], str]()

    def fetches(traced: Traced) -> list[str]:
        assert traced.pipeline is not None
        pipeline, imported = traced.pipeline, traced.pipeline.imported
        _refuse_draws(traced)
        for path, values in traced.trace.sublayers.items():
            for index, value in enumerate(values):
                with contextlib.suppress(TranspileError):
                    name = imported.name_of(value, path)
                    is_fused = pipeline.program.aliases.get(name) == ()
                    if not (is_fused or pipeline.compiled.phases.is_metric(name)):
                        names[path, index] = name
        names["", 0] = traced.fetches[0]
        return list(names.values())

    if job.optimizers:
        arrays = trainer._train(job.example, fetches)
        outcome.results = {key: each for key, each in zip(names, arrays) if each is not None}
        runner = trainer._first.here.last_runner
        assert runner is not None
        for key, gradient in runner.program.gradients.items():
            outcome.gradients[key] = tensors.to_array(runner.interpreter.values[gradient])
    else:
        leaves = nests.leaves([trainer.predict(job.example)]).values()
        results = (each for each in leaves if isinstance(each, np.ndarray))
        outcome.results = {("", index): each for index, each in enumerate(results)}
    outcome.weights = _weights(job.model)
    return outcome


def _refuse_draws(traced: Traced) -> None:
    assert traced.pipeline is not None
    graph = traced.pipeline.imported.graph
    holders = {op.forward for op in graph.inner}
    for op in (*graph.ops, *graph.inner):
        if op.random and op.type not in (*steady_draws.STEADY, REGION) and op.key not in holders:
            raise TranspileError(
                f"`{op.type}` draws other numbers in a pipeline than in plain Paddle, so --run "
                "cannot compare the two. Turn it off for this check.",
                op.source,
            )


def _differences(found: Outcome, wanted: Outcome, before: Arrays, noisy: Arrays) -> Iterator[str]:
    """`noisy` gathers the elements whose gradients are noise, which Adam makes a whole step of."""
    for (path, index), array in wanted.results.items():
        if (own := found.results.get((path, index))) is not None:
            what = f"the result of `{path}`" if path else "the loss, or the model's result"
            yield from _gap(what, own, array, _SHARE * _norm(array) + _FLOOR)
    total = _norm(np.array([_norm(each) for each in wanted.gradients.values()]))
    for key, array in wanted.gradients.items():
        if (own := found.gradients.get(key)) is not None:
            allowed = _SHARE * _norm(array) + _FLOOR * total
            yield from _gap(f"the gradient of `{key}`", own, array, allowed)
            is_noise = np.abs(widened(own) - widened(array)) > _NOISY * np.abs(widened(array))
            noisy[key] = noisy.get(key, False) | is_noise
    for key, array in wanted.weights.items():
        own, old = found.weights.get(key, array[()] * np.nan), before.get(key, array)
        if key in noisy:
            own = np.where(noisy[key], array, own)
        moved = _norm(_numbers(array) - _numbers(old)) if old.shape == array.shape else 0.0
        yield from _gap(
            f"the new value of `{key}`", own, array, _NOISY * moved + 1e-6 * _norm(array)
        )


def _gap(what: str, found: np.ndarray, wanted: np.ndarray, allowed: float) -> Iterator[str]:
    if found.size != wanted.size:
        yield f"{what}, which has shape {[*found.shape]} in place of {[*wanted.shape]}"
        return
    ours, theirs = _numbers(found).ravel(), _numbers(wanted).ravel()
    apart = (ours != theirs) & ~(np.isnan(ours) & np.isnan(theirs))
    if not (gap := float(np.linalg.norm(ours[apart] - theirs[apart]))) <= allowed:
        yield f"{what}, which is off by {gap:.3g} where its norm is {_norm(wanted):.3g}"


def _numbers(array: np.ndarray) -> np.ndarray:
    return widened(array).astype(np.result_type(widened(array), np.float64))


def _norm(array: np.ndarray) -> float:
    numbers = _numbers(array)
    return float(np.linalg.norm(numbers[np.isfinite(numbers)]))
