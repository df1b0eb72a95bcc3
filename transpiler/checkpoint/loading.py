"""`load_checkpoint`: every rank checks and reads its share, and only then does any take it."""

import contextlib
import os
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from passes.errors import CheckpointError, TranspileWarning
from passes.rewrites.precision.keep_masters import MASTER
from passes.rewrites.update.dynamic_loss_scale import LOSS_SCALE
from passes.rewrites.update.merge_gradients import window_of
from transpiler.bindings.arrays import array_dtype, converted
from transpiler.checkpoint import background, rank_state
from transpiler.checkpoint.borrowing import borrowed
from transpiler.checkpoint.folder import as_path, pinned
from transpiler.checkpoint.holdings import Holdings, holdings
from transpiler.checkpoint.keys import checkpoint_state
from transpiler.checkpoint.manifest import Manifest, no_checkpoint
from transpiler.checkpoint.reader import Reader
from transpiler.checkpoint.refusals import collective, some
from transpiler.checkpoint.signs import sign_of_checkpoint
from transpiler.comm.channels import Arrays
from transpiler.runtime.pipeline import Pipeline
from transpiler.runtime.reports import Report
from transpiler.runtime.whole_steps import between_steps

_CALL = "load_checkpoint"
_WEIGHTS_ONLY = "take only the weights, with `transpiler export` and set_state_dict."
_SAME_MODEL = (
    "Build the same model. Names follow the order in which layers are made, unless a trainer or "
    "layer= gives keys in both the save and the load."
)
_RATE = re.compile(r"learning_rate_\d+")
_WINDOW = window_of("")


@dataclass(frozen=True)
class Resumed(Report):
    """Unpacks as `step, extra`."""

    step: int
    extra: Any


def load_checkpoint(
    directory: str | os.PathLike[str], main: Any, missing_ok: bool = False, layer: Any = None
) -> Resumed:
    """Restores what `save_checkpoint` saved, under any layout. Every rank calls it.

    With `missing_ok`, a place with no sign of a checkpoint changes nothing, and gives step 0.
    With `layer`, and for a trainer, tensors are matched by the Layer's keys.
    """
    background.wait()
    with between_steps(_CALL), contextlib.ExitStack() as held:
        path, manifest = _find(directory, main, held)
        if manifest is not None:
            entries = manifest.tensors.items()
            saved = {key: each.type.widened for key, each in entries if each.kind == "optimizer"}
            with borrowed(main, _CALL, expected=saved) as target:
                return _load(path, manifest, Pipeline.of(target, _CALL), layer)
    if missing_ok:
        return Resumed(0, None)
    raise no_checkpoint(path, "Check the path, or pass missing_ok=True to start afresh.")


def _find(
    directory: str | os.PathLike[str], main: Any, held: contextlib.ExitStack
) -> tuple[Path, Manifest | None]:
    """Pins one save on all ranks. Another job may commit as they look, so they look twice."""
    before = None
    while True:
        with collective(_CALL) as found:
            path, pipeline = as_path(directory), Pipeline.of(main, _CALL)
            pipeline.here.started_scope(_CALL)
            held.close()
            manifest = held.enter_context(pinned(path))
            sign = None if manifest else sign_of_checkpoint(path, Path(directory))
            found.own = manifest and manifest.folder, sign
        saves, signs = zip(*found.all)
        other = next((rank for rank, save in enumerate(saves) if save != saves[0]), None)
        if other is None and not any(signs):
            return path, manifest
        if found.all == before:
            break
        before = found.all
    if other is None:
        raise no_checkpoint(path, next(filter(None, signs)))
    raise CheckpointError(
        f"Ranks 0 and {other} do not see the same checkpoint. Give every rank the same folder, "
        "on a file system that they share."
    )


def _load(path: Path, manifest: Manifest, pipeline: Pipeline, layer: Any) -> Resumed:
    with collective(_CALL):
        state, reader = checkpoint_state(pipeline, layer), Reader(path, manifest)
        weights = {key for key, entry in manifest.tensors.items() if entry.kind != "optimizer"}
        if not weights <= state.keys() and weights <= (by_name := holdings(pipeline)).keys():
            state = by_name  # it was saved without `layer`
        _check_fit(path, manifest, state, pipeline)
        # Between them, the ranks also check the files that none of them needs.
        reader.check(list(manifest.files)[pipeline.here.rank :: pipeline.mesh.size])
        arrays = dict(_share(reader, manifest, state, pipeline))
        mesh = replace(
            pipeline.mesh, tensor=pipeline.mesh.tensor * pipeline.mesh.context, context=1
        )
        saved = reader.rank_state(manifest.mesh.rank_at(mesh.coordinates(pipeline.here.rank)))
        if manifest.mesh != mesh:
            saved["schedulers"] = reader.rank_state(0)["schedulers"]
        restore = rank_state.restorer(pipeline, saved)
        rates = {
            state[key].parts[0].name: reader.tensor(key) for key in _constant_rates(state, pipeline)
        }
        for message in _surprises(manifest, state, arrays, pipeline):
            warnings.warn(message, TranspileWarning, stacklevel=3)
    here = pipeline.here
    here.tear()
    here.write(arrays)
    restore()
    pipeline.resume(rates, saved.get("with_gradients", ()))
    here.reach(manifest.step)
    here.last_runner = None
    return Resumed(manifest.step, manifest.extra)


def _is_strategy_state(key: str) -> bool:
    """The loss scale and merged gradients, which a run may gain or lose when it resumes."""
    return key.startswith("@") or key.endswith(_WINDOW)


def _source(key: str, manifest: Manifest) -> str:
    """The saved tensor to load it from. A master that was not saved starts as its 16-bit weight."""
    weight = manifest.tensors.get(key.removesuffix(MASTER))
    is_new = key not in manifest.tensors and weight is not None and weight.type.is_narrow
    return key.removesuffix(MASTER) if is_new else key


def _check_fit(path: Path, manifest: Manifest, state: Holdings, pipeline: Pipeline) -> None:
    for what, is_optimizer, way_out in [
        ("model", False, _SAME_MODEL),
        ("optimizer", True, f"Use the same optimizer and parameters, or {_WEIGHTS_ONLY}"),
    ]:
        theirs, ours = (
            {
                key: each.type
                for key, each in tensors.items()
                if (each.kind == "optimizer") == is_optimizer and not _is_strategy_state(key)
            }
            for tensors in (manifest.tensors, state)
        )
        if is_optimizer:  # that of 16-bit weights is float32 now, however it was saved
            theirs = {key: type.widened for key, type in theirs.items()}
            theirs |= {key: ours[key] for key in ours if _source(key, manifest) != key}
            ours = {key: type.widened for key, type in ours.items()}
        problems = [
            f"its `{key}` is {theirs[key]}, not {type}"
            for key, type in ours.items()
            if theirs.get(key, type) != type
        ][:2]
        if missing := sorted(ours.keys() - theirs.keys()):
            problems.append(f"it lacks {some(missing)}")
        # A key that is not in the state may be a second key of a tensor that is.
        if unknown := sorted(theirs.keys() - ours.keys() - pipeline.keys.keys()):
            problems.append(f"this program has no {some(unknown)}")
        if problems:
            raise CheckpointError(
                f"The checkpoint in {path} is of another {what}: {'; '.join(problems)}. {way_out}"
            )
    for key, entry in manifest.tensors.items():
        is_own = entry.distributed and entry.kind != "optimizer" and manifest.replicas > 1
        if is_own and not (manifest.replicas == pipeline.mesh.data and state[key].distributed):
            raise CheckpointError(
                f"`{key}` was saved with is_distributed, so each of the {manifest.replicas} "
                f"replicas in {path} has its own. Resume with as many replicas and the same "
                f"mark, or {_WEIGHTS_ONLY}"
            )


def _share(
    reader: Reader, manifest: Manifest, state: Holdings, pipeline: Pipeline
) -> Iterator[tuple[str, np.ndarray]]:
    """The new value of each of this rank's tensors."""
    settings = pipeline.settings
    saved = set(manifest.tensors)
    if manifest.merge_steps != settings.gradient_merge_configs.k_steps:
        saved -= {key for key in saved if key.endswith(_WINDOW)}
    if settings.amp and not settings.amp_configs.use_dynamic_loss_scaling:
        saved.discard(LOSS_SCALE)  # a fixed scale is a setting
    # A window holds scaled gradients, so it must follow a change of the loss scale.
    old = new = reader.tensor(LOSS_SCALE).item() if LOSS_SCALE in manifest.tensors else 1.0
    if LOSS_SCALE not in state or LOSS_SCALE not in saved:
        new = pipeline.here.read(LOSS_SCALE).item() if LOSS_SCALE in state else 1.0
    for key, holding in state.items():
        keeps_own = holding.by_replica and manifest.replicas == pipeline.mesh.data
        for part in holding.parts_on(pipeline.here.rank):
            if (source := _source(key, manifest)) in saved and holding.type.size:
                replica = pipeline.here.at.data if keeps_own else 0
                array = converted(reader.tensor(source, replica, part.region), holding.type.dtype)
                is_stale = key.endswith(_WINDOW) and new != old
                yield part.name, np.asarray(array * (new / old), array.dtype) if is_stale else array
            elif key.endswith(_WINDOW):
                type = holding.type_of(part)
                yield part.name, np.zeros(type.shape, array_dtype(type.dtype))


def _constant_rates(state: Holdings, pipeline: Pipeline) -> list[str]:
    rates = filter(_RATE.fullmatch, state)
    return [key for key in rates if state[key].parts[0].name not in pipeline.imported.schedulers]


def _surprises(
    manifest: Manifest, state: Holdings, arrays: Arrays, pipeline: Pipeline
) -> Iterator[str]:
    before, now = manifest.merge_steps, pipeline.settings.gradient_merge_configs.k_steps
    if before != now and (manifest.step % before or manifest.step % now):
        yield (
            f"The checkpoint was saved at step {manifest.step} with an update every {before} "
            f"steps, and this run makes one every {now}. The next update sees only the gradients "
            "from here on. Save at a multiple of both to avoid that."
        )
    way_out = "call set_lr after the load." if pipeline.layer else _WEIGHTS_ONLY
    for key in _constant_rates(state, pipeline):
        for part in state[key].parts_on(pipeline.here.rank):
            if (own := pipeline.here.read(part.name)) != (saved := arrays[part.name]):
                yield (
                    f"The learning rate is now the checkpoint's {saved.item():g}, in place of this "
                    f"program's {own.item():g}. To train at another rate, {way_out}"
                )
