"""Finds ranks that have the same device, which NCCL and its kin reject."""

import contextlib
import hashlib
import os
import socket
from collections.abc import Sequence
from pathlib import Path

from passes.errors import TranspileError
from transpiler.device_numbers import selection_variable
from transpiler.devices.base import Accelerator


def identity(device: Accelerator) -> str:
    """Equal on two ranks only if their device is surely the same.

    A container or SLURM's binding can show each rank its own device as number 0. Such ranks
    differ in their control group or their mounts.
    """
    facts, name = [socket.gethostname()], str(device.index)
    with contextlib.suppress(OSError):
        facts.append(Path("/proc/sys/kernel/random/boot_id").read_text())
        facts += [Path("/proc/self/cgroup").read_text(), os.readlink("/proc/self/ns/mnt")]
    # Other variables may hide devices too, such as ROCm's ROCR_VISIBLE_DEVICES.
    lists = {key: value for key, value in os.environ.items() if "VISIBLE" in key and value}
    known = next((key for key in device.visible_devices_variables if key in lists), None)
    if known and device.index < len(listed := lists[known].split(",")):
        name = listed[device.index].strip()
        del lists[known]
    return hashlib.blake2s(repr([facts, sorted(lists.items()), name]).encode()).hexdigest()


def check_not_shared(device: Accelerator, identities: Sequence[str]) -> None:
    first: dict[str, int] = {}
    for rank, each in enumerate(identities):
        if first.setdefault(each, rank) != rank:
            settings = [selection_variable(device.name), *device.visible_devices_variables]
            raise TranspileError(
                f"Ranks {first[each]} and {rank} would share one {device.name} device, but "
                f"{device.backend} needs one for each rank. Start at most as many ranks on a host "
                f"as it has devices, and check {' and '.join(settings)}. To share a device, set "
                "TRANSPILER_BACKEND=gloo."
            )
