"""Lets a trace build the ops of a 16-bit model, and the ops that have only 16-bit kernels."""

from typing import Any

import paddle

from transpiler.bindings import pir, precision
from transpiler.bindings.patching import Patch, Patches, Plain
from transpiler.tracing.recording import Recording


def widen(run: Recording, name: str, plain: Plain, /, *args: Any, **kwargs: Any) -> Any:
    def wide(given: Any) -> Any:
        is_widened = pir.is_data_type(given) and pir.dtype_name(given) == run.widened
        return paddle.float32 if is_widened else given

    return plain(*(map(wide, args) if run.widened else args), **kwargs)


def flash(run: Recording, name: str, plain: Plain, /, *args: Any) -> Any:
    """As `auto_cast` would. `fuse-attention` takes the casts into its op."""
    operands = [run.value_of(each) for each in args[:3]]
    if run.amp_dtype is None or any(each.dtype != paddle.float32 for each in operands):
        return plain(*args)
    result, *others = plain(*(precision.cast(x, run.amp_dtype) for x in operands), *args[3:])
    return precision.widen(result), *others


def attention_kernel(run: Recording, plain: Plain, call: Any) -> str:
    """Paddle takes two free lengths for equal, and cannot give a mask a free number of rows."""
    chosen, mask = plain(call), call.attn_mask_shape
    is_unsure = len(mask) == 2 if mask else call.is_causal and -1 in call.seq_len
    return "math" if chosen == "flash_attn" and is_unsure else str(chosen)


_OPS = "paddle._C_ops"
PATCHES = (
    Patches(
        _OPS,
        r"cast|(full|empty)\w*|arange|gaussian|uniform|assign_value_?",
        widen,
        "Gives float32 for the weights' 16-bit type, if the device has no kernels for that.",
    ),
    Patches(
        _OPS, "flash_attn(_v3)?|flashmask_attention(_v2)?", flash, "Takes float32 under `amp`."
    ),
    Patch(
        "paddle.nn.functional.sdpa",
        "select_sdp_for_sdpa",
        attention_kernel,
        "Leaves the kernel to `fuse-attention` where a free size decides it.",
    ),
)
