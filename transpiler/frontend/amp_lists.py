"""Which ops the user wants in 16 bits, and which of them the device has kernels for."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

from passes.errors import TranspileError
from passes.ops.registry import types_with
from passes.settings import AmpConfigs
from transpiler.bindings import precision
from transpiler.bindings.device_executor import has_kernel
from transpiler.devices import accelerator


@dataclass(frozen=True)
class AmpLists:
    dtype: str
    chosen: frozenset[str]
    added: frozenset[str]  # those of them that only the user's list has
    black: frozenset[str]

    @staticmethod
    def of(amp: AmpConfigs) -> AmpLists:
        white = _op_types("custom_white_list", amp.custom_white_list)
        black = _op_types("custom_black_list", amp.custom_black_list)
        if both := white & black:
            raise TranspileError(
                f"`{min(both)}` is in both custom_white_list and custom_black_list. Choose one."
            )
        by_default = types_with(amp="all")
        return AmpLists(amp.dtype, (by_default | white) - black, white - by_default, black)

    def asks_for(self, type: str) -> bool:
        return type in self.chosen or type.rstrip("_") in self.chosen

    def forbids(self, type: str) -> bool:
        return type in self.black or type.rstrip("_") in self.black


def _op_types(what: str, names: Collection[str]) -> frozenset[str]:
    types = set()
    for name in sorted(names):
        type = precision.op_type(name.removeprefix("pd_op."))
        if type is None:
            raise TranspileError(
                f"{what} has {name!r}, which is not one of Paddle's ops. "
                "`transpiler dump` shows the names of the program's ops."
            )
        types.add(type)
    return frozenset(types)


def has_kernels(dtype: str) -> bool:
    """On the CPU, Paddle has 16-bit kernels for few ops, and only on some processors."""
    return accelerator().name != "cpu" and dtype in accelerator().dtypes


def lacks_kernel(type: str, dtype: str) -> bool:
    """Whether the op's float32 kernel must compute on its 16-bit values."""
    if not has_kernels(dtype):
        return dtype == "bfloat16"  # float16 gets here only to be dumped
    return not has_kernel(type, accelerator().name, dtype)
