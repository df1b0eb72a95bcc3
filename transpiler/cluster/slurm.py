"""Reads the compressed lists in SLURM's variables."""

import os
import re
from collections.abc import Mapping

# Step ids from here up stand for the batch script, salloc's shell and the like.
_FIRST_SPECIAL_STEP = 0xFFFFFFF0


def is_allocation_shell(environ: Mapping[str, str]) -> bool:
    """Whether this is in the one shell of sbatch, salloc or `srun --pty`, which has no peers."""
    if "SLURM_JOB_ID" not in environ or environ.get("SLURM_PROCID", "0") != "0":
        return False
    step = environ.get("SLURM_STEP_ID", "")
    return not step.isdecimal() or int(step) >= _FIRST_SPECIAL_STEP or _was_typed(environ)


def _was_typed(environ: Mapping[str, str]) -> bool:
    """Whether the task is an interactive shell, which gives each command a process group.

    The tasks of an srun that is typed there inherit SLURM_PTY_PORT, but not the terminal.
    """
    if "SLURM_PTY_PORT" not in environ:
        return False
    task = environ.get("SLURM_TASK_PID")
    return task is None or (task != str(os.getpgrp()) and _has_terminal())


def _has_terminal() -> bool:
    try:
        os.close(os.open(os.ctermid(), os.O_RDONLY | os.O_NONBLOCK))
    except OSError:
        return False
    return True


def first_node(environ: Mapping[str, str], of_step: bool) -> str | None:
    """The host of rank 0: "gpu03" for "gpu[03-05,9],login1"."""
    names = ["SLURM_JOB_NODELIST", "SLURM_NODELIST"]
    if of_step:
        names.insert(0, "SLURM_STEP_NODELIST")
    for name in names:
        if name in environ:
            return re.sub(r"\[(\w+)[^\]]*\]", r"\1", environ[name]).split(",")[0]
    return None


def tasks_on_this_node(environ: Mapping[str, str]) -> int | None:
    """This node's entry in a list such as "2(x3),1"."""
    node = environ.get("SLURM_NODEID", "")
    if not node.isdecimal():
        return None
    nodes = 0
    listed = environ.get("SLURM_STEP_TASKS_PER_NODE", "")
    for tasks, repeats in re.findall(r"(\d+)(?:\(x(\d+)\))?", listed):
        nodes += int(repeats or 1)
        if int(node) < nodes:
            return int(tasks)
    return None
