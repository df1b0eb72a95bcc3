"""Saves that are written while training goes on. Arguments: a folder, and how the job ends."""

import os
import sys
import threading
from pathlib import Path

import pytest

import transpiler
from passes.errors import CheckpointError
from tests.support import layers
from transpiler.checkpoint import folder

FOLDER, ENDING, WORLD = Path(sys.argv[1]), sys.argv[2], transpiler.world()
trainer = transpiler.parallelize(
    *layers.built(layers.Net, layers.adamw), layers.vectors(0), pipeline_degree=2
)
write_tensors, may_write = folder.write_tensors, threading.Event()


def held_up(*arguments):
    assert may_write.wait(60)
    write_tensors(*arguments)


def full_on_rank_1(*arguments):
    if WORLD.rank == 1:
        raise OSError("No space left on device")
    write_tensors(*arguments)


trainer.step(layers.vectors(0))
if ENDING == "well":
    folder.write_tensors = held_up
    transpiler.save_checkpoint(FOLDER, trainer, "first", wait=False)
    later = [trainer.step(layers.vectors(step)) for step in (1, 2)]
    assert not (FOLDER / "manifest.json").exists() and not list(FOLDER.glob("*/rank-*"))
    WORLD.barrier()
    may_write.set()
    assert tuple(transpiler.load_checkpoint(FOLDER, trainer)) == (1, "first")
    assert [trainer.step(layers.vectors(step)) for step in (1, 2)] == later

    folder.write_tensors = full_on_rank_1
    wait = transpiler.save_checkpoint(FOLDER, trainer, "lost", wait=False)
    with pytest.raises(CheckpointError, match=r"Rank 1 could not write.*No space left"):
        wait()
    assert len(list(FOLDER.glob("save-*"))) == 1
    with pytest.MonkeyPatch.context() as patch:
        if WORLD.rank == 1:
            patch.setattr(Path, "write_text", full_on_rank_1)
        wait = transpiler.save_checkpoint(FOLDER, trainer, "lost with its note", wait=False)
        with pytest.raises(CheckpointError, match=r"Rank 1 could not write.*No space left"):
            wait()
    assert tuple(transpiler.load_checkpoint(FOLDER, trainer)) == (1, "first")
folder.write_tensors = {
    "well": write_tensors,
    "full": full_on_rank_1,
    "killed": lambda *arguments: os._exit(9) if WORLD.rank else write_tensors(*arguments),
}[ENDING]
transpiler.save_checkpoint(FOLDER, trainer, ENDING, wait=False)
