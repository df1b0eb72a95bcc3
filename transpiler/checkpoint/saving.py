"""`save_checkpoint`: every rank writes its share, and then the first one commits them all."""

import contextlib
import json
import os
from collections.abc import Callable
from typing import Any

from passes.errors import CheckpointError
from transpiler.checkpoint import background, folder, rank_state
from transpiler.checkpoint.borrowing import borrowed
from transpiler.checkpoint.holdings import holdings
from transpiler.checkpoint.keys import checkpoint_state
from transpiler.checkpoint.other_checkpoints import refuse_other_checkpoint
from transpiler.checkpoint.refusals import collective
from transpiler.checkpoint.writing import ADVICE, CALL, Save, replaced, warn_of_nan
from transpiler.runtime.pipeline import Pipeline
from transpiler.runtime.state import RankState
from transpiler.runtime.whole_steps import USE_STOP_REQUESTED, between_steps


def save_checkpoint(
    directory: str | os.PathLike[str],
    main: Any,
    extra: Any = None,
    layer: Any = None,
    wait: bool = True,
) -> Callable[[], None] | None:
    """Saves all that a run needs to go on, under any layout, to a folder that all ranks see.

    Every rank calls it. `extra` is JSON; the first rank's is kept. An earlier checkpoint in the
    folder is replaced atomically. With `layer`, and for a trainer, tensors go by the Layer's keys.
    Without `wait`, it returns once the state is copied, and gives a function that awaits the rest.
    """
    background.wait()
    with between_steps(CALL), borrowed(main, CALL) as target, contextlib.ExitStack() as held:
        with collective(CALL) as ranks:
            extra = _as_json(extra)
            path, pipeline = folder.as_path(directory), Pipeline.of(target, CALL)
            here, schedulers = pipeline.here, pipeline.imported.schedulers.values()
            here.started_scope(CALL)
            _refuse_torn(here)
            state = checkpoint_state(pipeline, layer)
            own_state = json.dumps(rank_state.capture(pipeline))
            at = f"step {here.steps}" + "".join(map(_epoch_of, schedulers))
            ranks.own = pipeline.id, at + ("" if wait else " with wait=False")
        _check_ranks_agree(ranks.all)
        with collective(CALL, advice=ADVICE) as begun:
            if here.rank == 0:
                with replaced(path) as old:
                    if old:
                        refuse_other_checkpoint(path, old, state, holdings(pipeline))
            begun.own = held.enter_context(folder.new_save(path)) if here.rank == 0 else None
        try:
            with collective(CALL, advice=ADVICE) as written:
                save = Save(path / begun.all[0], pipeline, state, own_state, extra)
                copies = [] if wait else list(save.arrays())
                written.own = save.write(save.arrays()) if wait else None
            if not wait:
                background.start(save, copies, held.pop_all())
                return background.wait
            with collective(CALL, advice=ADVICE) as first:
                first.own = save.commit(written.all) if here.rank == 0 else None
        except CheckpointError:
            with collective(CALL):  # so that no rank returns before the files are gone
                held.close()
                if here.rank == 0:
                    folder.tidy(path)
            raise
    warn_of_nan(first.all[0], path)
    return None


def _refuse_torn(here: RankState) -> None:
    if here.is_torn:
        raise CheckpointError(
            "A step or a load was cut short after it had changed some of the state, so this is "
            f"not the state of step {here.steps}, and nothing was saved. {USE_STOP_REQUESTED} "
            "state_dict still gives the weights as they are."
        )


def _epoch_of(scheduler: Any) -> str:
    return f" with its scheduler at {scheduler.last_epoch}"


def _check_ranks_agree(found: list[tuple[str, str]]) -> None:
    for rank, (program, step) in enumerate(found):
        if program != found[0][0]:
            raise CheckpointError(f"The ranks gave {CALL} different programs. Give all the same.")
        if step != found[0][1]:
            raise CheckpointError(
                f"Rank 0 is at {found[0][1]}, but rank {rank} at {step}. Save at the same point "
                f"of the loop on all ranks. {USE_STOP_REQUESTED}"
            )


def _as_json(extra: Any) -> Any:
    try:
        copy = json.loads(json.dumps(extra, allow_nan=False))
        _check_keys(extra)
    except (TypeError, ValueError, RecursionError) as error:
        raise CheckpointError(
            f"`extra` is not JSON: {error}. Give strings, finite numbers, booleans and None, or "
            "lists and dicts of them. For NumPy's values, use .tolist()."
        ) from None
    return copy


def _check_keys(value: Any) -> None:
    if isinstance(value, dict):
        for key in value:
            if not isinstance(key, str):
                raise TypeError(f"the key {key!r} is not a string")
        value = list(value.values())
    if isinstance(value, list | tuple):
        for item in value:
            _check_keys(item)
