"""One small interface over the devices that Paddle computes on."""

from transpiler.devices.base import Accelerator, Memory
from transpiler.devices.kinds import CustomDevice
from transpiler.devices.registry import accelerator

__all__ = ["Accelerator", "CustomDevice", "Memory", "accelerator"]
