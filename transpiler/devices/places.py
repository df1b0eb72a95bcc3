"""What happens when a script's executor names another place than the accelerator's."""

import os
import warnings
from typing import Any

from passes.errors import TranspileError, TranspileWarning
from transpiler.bindings.devices import kind_and_index
from transpiler.devices.registry import accelerator


def check_executor_place(place: Any) -> None:
    """A pipeline always runs on the accelerator. Speaks up if the script meant another place."""
    device, (kind, index) = accelerator(), kind_and_index(place)
    # Device 0 is what an executor gets by default, so it does not stand for a choice.
    if kind == device.name and index in (0, device.index):
        return
    conflict = (
        f"The executor was made for {kind}:{index}, but this rank trains on "
        f"{device.name}:{device.index}."
    )
    if kind == device.name:
        advice = f"To choose a rank's device, set FLAGS_selected_{kind}s."
    elif os.environ.get("TRANSPILER_DEVICE"):
        advice = "TRANSPILER_DEVICE takes precedence."
    else:
        raise TranspileError(
            f"{conflict} Give the executor no place, or choose the device before the job starts, "
            f'with TRANSPILER_DEVICE={kind} or paddle.set_device("{kind}").'
        )
    warnings.warn(f"{conflict} {advice}", TranspileWarning, stacklevel=3)
