"""Reads the compressed lists in SLURM's variables."""

import re
from collections.abc import Mapping

# Step ids from here up stand for the batch script, salloc's shell and the like.
_FIRST_SPECIAL_STEP = 0xFFFFFFF0


def is_allocation_shell(environ: Mapping[str, str]) -> bool:
    """Whether this is sbatch's or salloc's one shell, which has SLURM_NTASKS but no peers."""
    if "SLURM_JOB_ID" not in environ or environ.get("SLURM_PROCID", "0") != "0":
        return False
    step = environ.get("SLURM_STEP_ID", "")
    return not step.isdecimal() or int(step) >= _FIRST_SPECIAL_STEP


def first_node(environ: Mapping[str, str]) -> str | None:
    """The host of rank 0: "gpu03" for "gpu[03-05,9],login1"."""
    for name in ("SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST", "SLURM_NODELIST"):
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
