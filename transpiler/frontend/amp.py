"""What mixed precision and attention need to know of Paddle's names and of the device."""

from collections.abc import Collection, Mapping
from dataclasses import replace

from passes.errors import TranspileError
from passes.ir import Program
from passes.rewrites.graph.fuse_attention import FuseAttention
from passes.settings import AmpConfigs, Settings
from transpiler.bindings import precision
from transpiler.bindings.device_executor import has_kernel
from transpiler.devices import accelerator
from transpiler.devices.cuda import flash_version

# Listing one of these ops lists attention, which stands for them.
_FOR_ATTENTION = frozenset(("matmul", "flash_attn"))


def for_model(settings: Settings, weights: Mapping[str, str]) -> Settings:
    """`weights` has the dtype of each parameter that is stored in 16 bits."""
    by_dtype = {dtype: name for name, dtype in sorted(weights.items(), reverse=True)}
    if len(by_dtype) > 1:
        found = " and ".join(f"`{name}` is {dtype}" for dtype, name in sorted(by_dtype.items()))
        raise TranspileError(f"{found}. Build the model in one 16-bit type.")
    return settings.for_weights_in(*by_dtype) if by_dtype else settings


def check_device(settings: Settings, graph: Program) -> None:
    """A model that is built in float16 has no other choice."""
    weights = (graph.types[n] for n, state in graph.state.items() if state.kind == "parameter")
    is_chosen = settings.amp and not any(type.is_narrow for type in weights)
    if is_chosen and settings.amp_configs.dtype == "float16" and not has_kernels("float16"):
        raise TranspileError(
            f"amp computes in float16, for which Paddle has no {accelerator().name} kernels. "
            'Set amp_configs = {"use_pure_bf16": True} for bfloat16, which runs anywhere.'
        )


def lacks_kernel(type: str, dtype: str) -> bool:
    """Whether the op's float32 kernel must compute on its 16-bit values."""
    return not (has_kernels(dtype) and has_kernel(type, accelerator().name, dtype))


def has_kernels(dtype: str) -> bool:
    """On the CPU, Paddle has 16-bit kernels for few ops, and only on some processors."""
    return accelerator().name != "cpu" and dtype in accelerator().dtypes


def attention_for(settings: Settings) -> FuseAttention:
    """`settings` have the IR's names."""
    amp, on_cpu = settings.amp_configs, accelerator().name == "cpu"
    if not settings.amp or "attention" in amp.custom_black_list:
        return FuseAttention(on_cpu=on_cpu)
    version = flash_version(accelerator(), amp.dtype) if has_kernels(amp.dtype) else None
    return FuseAttention(amp.dtype, version, on_cpu)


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
