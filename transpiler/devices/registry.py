"""Finds the process's accelerator."""

import os
from functools import cache
from importlib.metadata import entry_points

import paddle

from passes.errors import TranspileError
from transpiler.bindings.devices import device_count
from transpiler.devices.base import Accelerator
from transpiler.devices.kinds import Cpu, CustomDevice, Gpu, Xpu

ENTRY_POINT_GROUP = "transpiler.accelerators"
BUILT_IN: dict[str, type[Accelerator]] = {"cpu": Cpu, "gpu": Gpu, "xpu": Xpu}


def accelerator(name: str | None = None) -> Accelerator:
    """The device that this process trains on or, given a name such as "gpu", that kind of device.

    The process's device is the one in TRANSPILER_DEVICE, or else Paddle's current one at the first
    call. TRANSPILER_BACKEND=gloo makes its transfers go through the host.
    """
    return _of_process() if name is None else _of_kind(_canonical(name))


def _canonical(name: str) -> str:
    if not isinstance(name, str):
        raise TranspileError(f'A device is named by a string, such as "gpu", not by {name!r}.')
    return "gpu" if name.lower() == "cuda" else name.lower() if name.lower() in BUILT_IN else name


@cache
def _of_process() -> Accelerator:
    name = os.environ.get("TRANSPILER_DEVICE", "").strip()
    try:
        device = accelerator(name or paddle.get_device().partition(":")[0])
    except TranspileError as error:
        if not name:
            raise
        raise TranspileError(f"TRANSPILER_DEVICE is {name!r}. {error}") from None
    backend = os.environ.get("TRANSPILER_BACKEND", "").strip().lower() or device.backend
    if backend not in (device.backend, "gloo"):
        choices = " or ".join(sorted({device.backend, "gloo"}))
        raise TranspileError(
            f"TRANSPILER_BACKEND is {backend!r}, which cannot carry {device.name} tensors. "
            f"Use {choices}, or unset it."
        )
    device.backend = backend
    return device


@cache
def _of_kind(name: str) -> Accelerator:
    registered = _registered(name)
    if registered is None and name != "cpu" and device_count(name) == 0:
        raise TranspileError(_why_absent(name))
    return (registered or BUILT_IN.get(name, CustomDevice))(name)


def _registered(name: str) -> type[Accelerator] | None:
    """The class that another package has registered for a kind of device."""
    for entry in entry_points(group=ENTRY_POINT_GROUP, name=name):
        where = f"The accelerator {name!r}, registered as {entry.value},"
        try:
            kind = entry.load()
        except (ImportError, AttributeError) as error:
            raise TranspileError(f"{where} did not load: {error}. Reinstall it.") from error
        if not (isinstance(kind, type) and issubclass(kind, Accelerator)):
            raise TranspileError(f"{where} must be a subclass of transpiler.devices.Accelerator.")
        return kind
    return None


def _why_absent(name: str) -> str:
    plug_ins = paddle.device.get_all_custom_device_type() or []
    present = ", ".join(
        ["cpu", *(kind for kind in ["gpu", "xpu", *plug_ins] if device_count(kind))]
    )
    built = {"gpu": paddle.is_compiled_with_cuda(), "xpu": paddle.is_compiled_with_xpu()}
    if ":" in name:
        advice = "Give the kind alone: each rank's device follows from its local rank."
    elif built.get(name) or name in plug_ins:
        advice = "Paddle finds none: check the driver, and the variable that makes devices visible."
    elif name in built:
        advice = f"This build of Paddle cannot use one: install paddlepaddle-{name} in its place."
    else:
        advice = "Install its Paddle plug-in, or point CUSTOM_DEVICE_ROOT at the plug-in's folder."
    return f"There is no {name!r} device here, only: {present}. {advice}"
