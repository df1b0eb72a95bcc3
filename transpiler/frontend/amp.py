"""What mixed precision and attention need to know of Paddle's names and of the device."""

from collections.abc import Collection, Mapping
from dataclasses import replace

from paddle.nn.functional.sdpa import check_flash_attention_hardware_support

from passes.errors import TranspileError
from passes.ir import Program
from passes.rewrites.graph.fuse_attention import FuseAttention
from passes.settings import AmpConfigs, Settings
from transpiler.bindings import precision
from transpiler.bindings.device_executor import has_kernel
from transpiler.devices import accelerator

# Listing one of these ops lists attention, which stands for them.
_FOR_ATTENTION = frozenset(("matmul", "flash_attn"))


def check_device(amp: AmpConfigs) -> None:
    if amp.dtype == "float16" and not _has_kernels(amp.dtype):
        raise TranspileError(
            f"amp computes in float16, for which Paddle has no {accelerator().name} kernels. "
            'Set amp_configs = {"use_pure_bf16": True} for bfloat16, which runs anywhere.'
        )


def lacks_kernel(type: str, dtype: str) -> bool:
    """Whether the op's float32 kernel must compute on its 16-bit values."""
    if not _has_kernels(dtype):
        return dtype == "bfloat16"  # float16 gets here only to be dumped
    return not has_kernel(type, accelerator().name, dtype)


def _has_kernels(dtype: str) -> bool:
    """On the CPU, Paddle has 16-bit kernels for few ops, and only on some processors."""
    return accelerator().name != "cpu" and dtype in accelerator().dtypes


def attention_for(settings: Settings) -> FuseAttention:
    """`settings` have the IR's names."""
    amp, device = settings.amp_configs, accelerator()
    if not settings.amp or "attention" in amp.custom_black_list:
        return FuseAttention(on_cpu=device.name == "cpu")
    kernels = (has_kernel(op, device.name, amp.dtype) for op in ("flash_attn", "flash_attn_grad"))
    has_flash = _has_kernels(amp.dtype) and all(kernels)
    if has_flash and device.name == "gpu":
        has_flash = bool(check_flash_attention_hardware_support(device.index))
    return FuseAttention(amp.dtype, has_flash, device.name == "cpu")


def with_ir_names(amp: AmpConfigs, graph: Program, labels: Mapping[str, str]) -> AmpConfigs:
    """`labels` are the names that the user gave to values."""
    white = _op_types("custom_white_list", amp.custom_white_list)
    black = _op_types("custom_black_list", amp.custom_black_list)
    if both := white & black:
        raise TranspileError(
            f"`{min(both)}` is in both custom_white_list and custom_black_list. Choose one."
        )
    if black & _FOR_ATTENTION:
        black.add("attention")
    if unknown := set(amp.custom_black_varnames) - {*graph.feeds, *graph.state, *labels}:
        raise TranspileError(
            f"custom_black_varnames has {min(unknown)!r}, which names no parameter or input "
            "of the program. Other values have no names in PIR: use custom_black_list."
        )
    return replace(
        amp,
        custom_white_list=tuple(sorted(white)),
        custom_black_list=tuple(sorted(black)),
        custom_black_varnames=tuple(labels.get(name, name) for name in amp.custom_black_varnames),
    )


def _op_types(what: str, names: Collection[str]) -> set[str]:
    types = set()
    for name in sorted(names):
        type = name if name == "attention" else precision.op_type(name.removeprefix("pd_op."))
        if type is None:
            raise TranspileError(
                f"{what} has {name!r}, which is not one of Paddle's ops. "
                "`transpiler dump` shows the names of the program's ops."
            )
        types.add(type)
    return types
