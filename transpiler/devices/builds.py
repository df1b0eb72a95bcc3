"""Finds a device's build of Paddle that the CPU's has overwritten. All use the same folder."""

import os
import re
import warnings
from importlib.metadata import distributions

from passes.errors import TranspileError, TranspileWarning

_CPU_BUILD = "paddlepaddle"
_DEVICE_BUILD = re.compile(r"paddlepaddle-(gpu|xpu|dcu|rocm)")


def check_one_build(device: str) -> None:
    """`device` is the kind that the process is about to train on."""
    names = {str(each.name).lower().replace("_", "-") for each in distributions()}
    others = sorted(filter(_DEVICE_BUILD.fullmatch, names))
    if not others or _CPU_BUILD not in names:
        return
    both = f"{_CPU_BUILD} and {others[0]} are both installed, and overwrite each other's files"
    way_out = f"Run `pip uninstall {_CPU_BUILD} {others[0]}`, and install {others[0]} again."
    if device == "cpu" and not os.environ.get("TRANSPILER_DEVICE", "").strip():
        raise TranspileError(
            f"{both}, so this process would train on the CPU. {way_out} If that is what you "
            "want, set TRANSPILER_DEVICE=cpu."
        )
    warnings.warn(f"{both}. {way_out}", TranspileWarning, stacklevel=2)
