"""Mixed precision: a rewrite of the forward program, which autodiff then follows.

Before: y = matmul(x, w)
After:  y = cast(matmul(cast(x, bfloat16), cast(w, bfloat16)), float32)

Parameters and all of the user's values stay float32.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from passes.errors import TranspileError
from passes.ir import Program
from transpiler.bindings import pir, precision
from transpiler.devices import accelerator
from transpiler.frontend.attributes import source_line
from transpiler.frontend.originals import Original

_WHITE_LIST = frozenset(
    "matmul bmm addmm linear_v2 fused_gemm_epilogue conv2d conv3d depthwise_conv2d "
    "conv2d_transpose conv3d_transpose depthwise_conv2d_transpose flash_attn".split()
)
# Their 16-bit kernels take the scale, bias and statistics in float32.
_NORMS = ("layer_norm", "instance_norm")
# Ops whose results' type is an attribute, or that are more than a function of their operands.
_UNCASTABLE = ("cast", "data", "full", "full_like", "assign_value", "share_data_")


@dataclass(frozen=True)
class Casting:
    dtype: str
    white_list: Collection[str] = ()
    black_list: Collection[str] = ()
    black_names: Collection[str] = ()  # an op that reads one of these stays in float32

    def check_device(self) -> None:
        if self.dtype == "float16" and not _has_kernels(self.dtype):
            raise TranspileError(
                f"amp computes in float16, for which Paddle has no {accelerator().name} kernels. "
                'Set amp_configs = {"use_pure_bf16": True} for bfloat16, which runs anywhere.'
            )

    def rewrite(self, user_main: pir.Program, mapping: pir.Mapping) -> list[pir.Operation]:
        """Rewrites the copy that `mapping` leads to, and updates it. Returns the 16-bit ops."""
        white = _op_types("custom_white_list", self.white_list)
        black = _op_types("custom_black_list", self.black_list)
        if both := white & black:
            raise TranspileError(
                f"`{min(both)}` is in both custom_white_list and custom_black_list. Choose one."
            )
        chosen, excluded = (_WHITE_LIST | white) - black, self._black_values(user_main)
        _check_parameters(user_main)
        rewritten = []
        for op in user_main.global_block().ops:
            type = op.name().removeprefix("pd_op.")
            if type not in chosen and type.rstrip("_") not in chosen:
                continue
            values = [v for v in (*op.operands_source(), *op.results()) if v.initialized()]
            if not excluded.isdisjoint(map(pir.identity, values)):
                continue
            if type in _UNCASTABLE or type.endswith("_") or any(map(pir.is_list, values)):
                if type.rstrip("_") in white - _WHITE_LIST:
                    raise TranspileError(
                        f"custom_white_list has `{type}`, but an op that sets a type, works in "
                        "place or takes a list of tensors cannot be cast. Leave it out.",
                        source_line(op.attrs().get("op_callstack", ())),
                    )
            elif operands := _float32_operands(op, type):
                copy = mapping.look_up(op.result(0)).get_defining_op()
                mapping.add(op.result(0), precision.cast_around(copy, operands, self.dtype))
                rewritten.append(copy)
        return rewritten

    def _black_values(self, program: pir.Program) -> set[int]:
        named = {}
        for op in program.global_block().ops if self.black_names else ():
            for attribute in ("parameter_name", "name", "output_name"):
                if op.has_attr(attribute):
                    value = op.result(0) if op.num_results() else op.operand_source(0)
                    named[op.str_attr(attribute)] = pir.identity(value)
        if unknown := set(self.black_names) - named.keys():
            raise TranspileError(
                f"custom_black_varnames has {min(unknown)!r}, which names no parameter or input "
                "of the program. Other values have no names in PIR: use custom_black_list."
            )
        return {named[name] for name in self.black_names}


def widen_where_needed(
    graph: Program, originals: Sequence[Original], keys: Collection[int]
) -> None:
    """Has the ops of these keys, and their gradient ops, use float32 kernels for bfloat16."""
    if keys and not _has_kernels("bfloat16"):
        for op in graph.ops:
            if op.key is not None and (op.key in keys or op.forward in keys):
                originals[op.key].widened = True


def _has_kernels(dtype: str) -> bool:
    """On the CPU, Paddle has 16-bit kernels for few ops, and only on some processors."""
    return accelerator().name != "cpu" and dtype in accelerator().dtypes


def _op_types(what: str, names: Collection[str]) -> set[str]:
    types = set()
    for name in sorted(names):
        type = precision.op_type(name.removeprefix("pd_op."))
        if type is None:
            raise TranspileError(
                f"{what} has {name!r}, which is not one of Paddle's ops. "
                "`transpiler dump` shows the names of the program's ops."
            )
        types.add(type)
    return types


def _check_parameters(program: pir.Program) -> None:
    for parameter in program.global_block().all_parameters():
        dtype = pir.type_of(parameter).dtype
        if dtype != "float32" and not parameter.stop_gradient:
            raise TranspileError(
                f"amp trains float32 parameters, but `{parameter.name}` is {dtype}. "
                "Build the model in float32, or turn amp off."
            )


def _float32_operands(op: pir.Operation, type: str) -> list[int]:
    if pir.type_of(op.result(0)).dtype != "float32":
        return []
    operands = [0] if type in _NORMS else precision.differentiable_operands(op)
    return [i for i in operands if pir.type_of(op.operand_source(i)).dtype == "float32"]
