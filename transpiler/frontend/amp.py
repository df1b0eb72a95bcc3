"""Mixed precision: a rewrite of the forward program, which autodiff then follows.

Before: y = matmul(x, w)
After:  y = cast(matmul(cast(x, bfloat16), cast(w, bfloat16)), float32)

Parameters and all of the user's values stay float32. Level O2 is in `pure_amp`.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

from passes.errors import TranspileError
from passes.ir import Op, Program, Trait
from passes.ops.registry import rule_of
from passes.settings import AmpConfigs
from transpiler.bindings import pir, precision
from transpiler.bindings.autodiff import AutodiffTrace
from transpiler.devices import accelerator
from transpiler.frontend.amp_lists import AmpLists, has_kernels, lacks_kernel
from transpiler.frontend.attributes import source_line
from transpiler.frontend.fused_attention import fuse_attention
from transpiler.frontend.importer import Importer
from transpiler.frontend.originals import Original
from transpiler.frontend.pure_amp import in_16_bits


def check_device(amp: AmpConfigs) -> None:
    if amp.dtype == "float16" and not has_kernels(amp.dtype):
        raise TranspileError(
            f"amp computes in float16, for which Paddle has no {accelerator().name} kernels. "
            'Set amp_configs = {"use_pure_bf16": True} for bfloat16, which runs anywhere.'
        )


def cast_forward(
    amp: AmpConfigs, user_main: pir.Program, main: pir.Program, mapping: pir.Mapping
) -> AmpRewrite | PureAmpRewrite:
    """Rewrites `main`, the copy that `mapping` leads to, and updates that."""
    lists = AmpLists.of(amp)
    excluded = _named_values(user_main, amp.custom_black_varnames)
    _check_parameters(user_main)
    amp_rewrite = AmpRewrite(amp.dtype)
    for op in user_main.global_block().ops:
        type = op.name().removeprefix("pd_op.")
        if not lists.asks_for(type):
            continue
        values = [v for v in (*op.operands_source(), *op.results()) if v.initialized()]
        if not excluded.isdisjoint(map(pir.identity, values)):
            continue
        if rule_of(type).amp == "never" or type.endswith("_") or any(map(pir.is_list, values)):
            if type.rstrip("_") in lists.added:
                raise TranspileError(
                    f"custom_white_list has `{type}`, but an op that sets a type, works in "
                    "place or takes a list of tensors cannot be cast. Leave it out.",
                    source_line(op.attrs().get("op_callstack", ())),
                )
        elif not amp.use_pure_fp16 and (operands := _float32_operands(op, type)):
            copy = mapping.look_up(op.result(0)).get_defining_op()
            result, casts = precision.round_around(copy, operands, amp.dtype)
            mapping.add(op.result(0), result)
            amp_rewrite.ops.append(copy.id())
            amp_rewrite.inner_casts.update(cast.id() for cast in casts)
    if amp.use_pure_fp16:
        made = (v for op in user_main.global_block().ops for v in op.results() if v.initialized())
        users = {pir.identity(mapping.look_up(value)): value for value in made}
        for replaced, result in fuse_attention(main, lists).items():
            mapping.add(users[replaced], result)
        return PureAmpRewrite(lists, amp.custom_black_varnames)
    return amp_rewrite


def _named_values(program: pir.Program, names: Collection[str]) -> set[int]:
    if not names:
        return set()
    named = {}
    for op in program.global_block().ops:
        for attribute in ("parameter_name", "name", "output_name"):
            if op.has_attr(attribute):
                value = op.result(0) if op.num_results() else op.operand_source(0)
                named[op.str_attr(attribute)] = pir.identity(value)
    if unknown := set(names) - named.keys():
        raise TranspileError(
            f"custom_black_varnames has {min(unknown)!r}, which names no parameter or input "
            "of the program. Other values have no names in PIR: use custom_black_list."
        )
    return {named[name] for name in names}


@dataclass
class AmpRewrite:
    """The ops that are to work in 16 bits, by their ids, and the casts that keep them float32."""

    dtype: str = ""
    ops: list[int] = field(default_factory=list)
    inner_casts: set[int] = field(default_factory=set)

    def finish(self, main: pir.Program, trace: AutodiffTrace) -> None:
        """After autodiff, gives the ops and their gradient ops their real types."""
        if not self.ops:
            return
        doomed = set(self.inner_casts)
        for start, end, forward in trace.spans:
            if forward in self.inner_casts:
                doomed.update(range(start + 1, end + 1))
        merged = {}
        for op in main.global_block().ops:
            if op.id() in doomed and op.name() == "pd_op.cast":
                merged[pir.identity(op.result(0))] = pir.identity(op.operand_source(0))
                precision.dissolve(op)
        trace.gradient_of = {
            gradient: merged.get(value, value)
            for gradient, value in trace.gradient_of.items()
            if gradient not in merged
        }

    def mark(self, graph: Program, importer: Importer) -> Program:
        """Gives the 16-bit ops their trait, and float32 kernels if they have no others."""
        if not self.ops:
            return graph
        keys, ops = {importer.keys[number] for number in self.ops}, []
        for op in graph.ops:
            if op.key is not None and (op.key in keys or op.forward in keys):
                if lacks_kernel(op.type, self.dtype):
                    _widen(op, importer.originals[op.key], graph)
                op = replace(op, traits=op.traits | {Trait.AMP})
            ops.append(op)
        return graph.with_ops(ops)


def _widen(op: Op, original: Original, graph: Program) -> None:
    def narrow(names: Sequence[str]) -> list[int]:
        return [n for n, x in enumerate(names) if x and graph.types[x].dtype in precision.NARROW]

    original.casts = dict.fromkeys(narrow(op.inputs), ("float32",))
    original.computed = dict.fromkeys(narrow(op.outputs), "float32")


@dataclass
class PureAmpRewrite:
    """It works on the imported graph, so autodiff sees no casts."""

    lists: AmpLists
    excluded: Collection[str]  # by the user's names

    def finish(self, main: pir.Program, trace: AutodiffTrace) -> None:
        pass

    def mark(self, graph: Program, importer: Importer) -> Program:
        excluded = {importer.labels.get(name, name) for name in self.excluded}
        return in_16_bits(graph, importer.originals, self.lists, excluded)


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
    operands = [0] if rule_of(type).amp == "first" else precision.differentiable_operands(op)
    return [i for i in operands if pir.type_of(op.operand_source(i)).dtype == "float32"]
