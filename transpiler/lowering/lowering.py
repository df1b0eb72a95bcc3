"""Turns a run of IR ops into a PIR program."""

import functools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import paddle

from passes.ir import NARROW, OPAQUE, Op, Program, Trait, Type
from passes.mesh import FIRST, WITHIN_REPLICA, Axes
from passes.ops.eager import EAGER
from passes.ops.experts import BY_EXPERT
from passes.ops.inserted import HEADS
from passes.ops.nn import batch_sum_attrs
from passes.ops.registry import forward_rule_of, is_gradient, rule_of
from passes.sharding import UNSHARDED, Shard, Sharding
from transpiler.bindings import guards, pir, precision
from transpiler.devices import accelerator
from transpiler.frontend.amp import has_kernels, lacks_kernel
from transpiler.frontend.originals import Original
from transpiler.frontend.program import ImportedProgram
from transpiler.lowering import (
    attention,
    batch_norm,
    builders,
    empty_tensors,
    experts,
    fast_forms,
    fast_kernels,  # noqa: F401  (it adds builders)
    heads,
    unread,
    unsafe_kernels,
)
from transpiler.lowering.resharding import LocalPart, as_first_addend
from transpiler.lowering.stage_rank import StageRank, resized


class Block(NamedTuple):
    """Ops that read `inputs` and `state` from their scope, and leave `outputs` there."""

    ops: Sequence[Op]
    inputs: Sequence[str]
    outputs: Sequence[str]
    state: Sequence[str] = ()


@dataclass(frozen=True)
class Lowering:
    originals: Sequence[Original]
    types: Mapping[str, Type]
    test_mode: bool = False
    stage_rank: StageRank | None = None
    shardings: Mapping[str, Sharding] = field(default_factory=dict)
    at: Axes = FIRST
    empty: Collection[str] = ()  # the values of which this rank's part is empty

    @staticmethod
    def of(
        program: Program, imported: ImportedProgram, at: Axes, test_mode: bool = False
    ) -> "Lowering":
        part = StageRank(program, at) if any(map(program.shards_on, WITHIN_REPLICA)) else None
        sharded = {name: each for name, each in program.shardings.items() if each.is_sharded}
        empty = {
            name
            for name, each in sharded.items()
            for _, shard in each.shards()
            if not shard.length and not each.local_shape(at, program.types[name].shape)[shard.dim]
        }
        # A program with no optimizer was built in the mode that it is to run in.
        test_mode = test_mode and bool(imported.params_grads)
        lengths = {x.length for each in sharded.values() for _, x in each.shards() if x.period < 0}
        types = {**program.types_on(at), **dict.fromkeys(filter(None, lengths), Type("int64"))}
        return Lowering(imported.originals, types, test_mode, part, program.shardings, at, empty)

    def lower(self, block: Block, on_host: Collection[str] = ()) -> pir.Program:
        """The inputs `on_host` stay there. Paddle moves all others to the executor's device."""
        ops, inputs, outputs, state = block
        program = paddle.static.Program()
        with (
            guards.unmarked(),
            precision.without_auto_cast(),
            precision.wide_by_default(),
            paddle.static.program_guard(program, paddle.static.Program()),
        ):
            values = {
                name: pir.declare(name, self.types[name], on_host=name in on_host)
                for name in inputs
            }
            values.update({name: pir.declare(name, self.types[name], True) for name in state})
            if self.stage_rank:
                needed = self.lengths_for(ops)
                self.stage_rank.lengths = {name: values[name] for name in needed}
            for op in ops:
                operands = [values[name] for name in op.inputs]
                if op.key is None:
                    results = self._build(op, operands)
                elif op.type in attention.FORMS:
                    results = attention.lower(op, self.types, operands)
                elif op.type in BY_EXPERT:
                    results = experts.lower(op, self.types, operands)
                else:
                    results = self._clone(op, self.originals[op.key], operands)
                if self.stage_rank or any(map(self._is_sharded, op.outputs)):
                    self._declare_shapes(op, results)
                if self.empty and any(name in self.empty for name in op.inputs):
                    results = self._without_stand_ins(op, results)
                values.update(zip(op.outputs, results))
                self._give_source(op, results)
            for name in outputs:
                pir.publish(values[name], published(name))
        pir.share_constants(program)
        pir.drop_unpopped_pushes(program)
        pir.protect_written(program)
        if self.test_mode:
            pir.enter_test_mode(program)
        return program

    def lengths_for(self, ops: Sequence[Op]) -> list[str]:
        """The numbers of tokens that a block of these ops needs among its inputs."""
        return sorted(self.stage_rank.lengths_for(ops)) if self.stage_rank else []

    def data_read_by(self, ops: Sequence[Op]) -> set[str]:
        """The inputs whose contents the ops need. Of the others they need only the shape."""
        names: set[str] = set()
        for op in ops:
            is_rebuilt = op.type in (*attention.FORMS, *EAGER, *BY_EXPERT)
            is_rebuilt |= Trait.SYNCHRONISED in op.traits
            if op.key is None or is_rebuilt or not is_gradient(op.type) or self._widens(op):
                names.update(op.inputs)
            else:
                original = self.originals[op.key]
                skipped = unread.declared_unread(original) | self._unread_factors(original)
                names.update(n for place, n in enumerate(op.inputs) if place not in skipped)
        return names

    def _unread_factors(self, original: Original) -> set[int]:
        """Those that get a stand-in. A plug-in without the kernel would copy it from the host."""
        return unread.unread_factors(original) if accelerator().name == "cpu" else set()

    def _widens(self, op: Op) -> bool:
        """Whether a float32 kernel must compute on the op's 16-bit values."""
        dtypes = {self.types[name].dtype for name in op.inputs}.intersection(NARROW)
        if Trait.AMP not in op.traits:  # the graph was built so
            is_product = rule_of(op.type).flops or forward_rule_of(op.type).flops
            return bool(is_product) and not all(map(has_kernels, dtypes))
        return any(lacks_kernel(op.type, dtype) for dtype in dtypes)

    def _is_sharded(self, name: str) -> bool:
        return self.shardings.get(name, UNSHARDED).is_sharded

    def _declare_shapes(self, op: Op, results: list[pir.Value]) -> None:
        """A clone has the shapes of the whole, and Paddle cannot infer all of a part's."""
        for name, result in zip(op.outputs, results):
            if (
                name
                and self.types[name].dtype != OPAQUE
                and pir.type_of(result) != self.types[name]
            ):
                pir.set_shape(result, self.types[name].shape)

    def _without_stand_ins(self, op: Op, results: list[pir.Value]) -> list[pir.Value]:
        """An empty part adds nothing to a partial sum, whatever its stand-in has come to hold."""
        return [
            x if not name or name in self.empty or name in op.inputs else pir.full_like(x, 0.0)
            for name, x in zip(op.outputs, results)
        ]

    def _reshard(self, op: Op, x: pir.Value) -> pir.Value:
        axis, (source,), (result,) = op.attrs["axis"], op.inputs, op.outputs
        part, whole = (source, result) if op.attrs.get("partial") else (result, source)
        shard, index = self.shardings.get(part, UNSHARDED).on(axis), getattr(self.at, axis)
        if not isinstance(shard, Shard):
            return as_first_addend(x, index)
        if part in self.empty:
            return builders.fill_constant(self.types[result], 0.0)
        size = self.types[whole].shape[shard.dim]
        local = LocalPart(shard.over(size), index, size)
        return local.among_zeros(x) if part is source else local.taken_from(x)

    def _give_source(self, op: Op, results: list[pir.Value]) -> None:
        """Paddle's errors quote an op's call stack, which gradients and fused ops lack."""
        made = next((r for n, r in zip(op.outputs, results) if n and n not in op.inputs), None)
        if made is not None and op.forward is not None:
            forward = self.originals[op.forward].op
            if forward.has_attr("op_callstack"):
                made.get_defining_op().callstack = forward.callstack
        elif made is not None and op.key is None and op.source:
            file, _, line = op.source.rpartition(":")
            made.get_defining_op().callstack = [f'  File "{file}", line {line}, in {op.type}']

    def _build(self, op: Op, operands: list[pir.Value]) -> list[pir.Value]:
        if op.type == "reshard":
            return [self._reshard(op, *operands)]
        if op.type in HEADS:
            run = self.stage_rank.words_of(op.inputs[0]) if self.stage_rank else None
            return heads.lower(op, self.types, operands, run)
        results = self.stage_rank.build(op, operands) if self.stage_rank else None
        results = results or builders.build(
            op, self.types.get(next(iter(op.outputs), "")), operands
        )
        for index, (name, result) in enumerate(zip(op.outputs, results)):
            if name in op.inputs:
                target = operands[op.inputs.index(name)]
                if result is not target and not pir.overwritten_operands(result.get_defining_op()):
                    results[index] = pir.ops.assign_out_(result, target)
        return results

    def _clone(self, op: Op, original: Original, operands: list[pir.Value]) -> list[pir.Value]:
        # `detach` aliases its operand, which the executor may overwrite while it is in use.
        if op.type == "share_data_":
            return [builders.copy_as(operands[0], self.types[op.outputs[0]].dtype)]
        # Paddle's op works in place, but the IR promises that a renamed input stays as it was.
        spoilt = {i for o, i in original.overwrites.items() if op.outputs[o] != op.inputs[i]}
        if op.type == "while":  # its variables start in the memory of its operands
            spoilt.update(range(original.op.num_operands()))
        for index in spoilt:
            if self.types[op.inputs[index]].dtype != OPAQUE:
                operands[index] = pir.ops.assign(operands[index])

        if widens := self._widens(op):
            operands = [*map(precision.widen, operands)]
        for index in self._unread_factors(original):
            operands[index] = unread.stand_in(operands[index])

        copy = functools.partial(self._copy, op, original)
        copy = functools.partial(unsafe_kernels.lower, op, copy)
        if Trait.SYNCHRONISED in op.traits:
            channels = batch_sum_attrs(op, self.types)["channels"]
            copy = functools.partial(batch_norm.synchronised, op, original, channels, self.at.data)
        if Trait.FAST_FORM in op.traits:
            copy = functools.partial(fast_forms.lower, op, original.op, self.types, copy)
        if self.stage_rank:
            copy = functools.partial(self.stage_rank.clone, op, copy)
        if Trait.MAY_BE_EMPTY in op.traits:
            results = empty_tensors.lower(op, original.op, operands, self.types, copy)
        else:
            results = copy(operands)
        for index, name in enumerate(op.outputs if widens or Trait.AMP in op.traits else ()):
            if name and (dtype := self.types[name].dtype) in NARROW:
                precision.set_dtype(results[index], "float32" if widens else dtype)
                results[index] = precision.cast(results[index], dtype)
        return results

    def _copy(self, op: Op, original: Original, operands: list[pir.Value]) -> list[pir.Value]:
        mapping = original.mapping_to(operands)
        for part in (*original.before, original.op, *original.after):
            sizes = self._local_sizes(op, part, mapping) if part is original.op else {}
            copy = pir.clone_op(part, mapping)
            for index, value in sizes.items():
                copy.operand(index).set_source(value)
            if copy.has_attr("persistable"):  # it would stay in the user's scope for good
                copy.erase_attr("persistable")

        results = []
        for index, (name, old) in enumerate(zip(op.outputs, original.outputs)):
            new = operands[original.overwrites[index]] if old is None else mapping.look_up(old)
            if not name:
                pir.drop_result(new)
            results.append(new)
        return results

    def _local_sizes(
        self, op: Op, original: pir.Operation, mapping: pir.Mapping
    ) -> dict[int, pir.Value]:
        """By their places, the operands that must have this rank's sizes."""
        found = {}
        for slot, resize in (self.stage_rank.resizes(op) if self.stage_rank else {}).items():
            index = original.get_input_names().index(slot)
            given = op.attrs.get(slot) or mapping.look_up(original.operand_source(index))
            found[index] = resized(given, resize)
        return found


def published(name: str) -> str:
    """An output's name in the scope, apart from the state or input that it may be named after."""
    return f"{name}@OUT"
