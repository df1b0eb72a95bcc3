"""The kernels that a device would run for a program, and the memory that they work on.

A graph that is built on a CPU differs from an accelerator's, where attention is one kernel, a
product adds its own bias and a reshape copies nothing. The result is for pricing only. Its ops keep
their indices, so an op that another has absorbed stays, with no operands.
"""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from passes.analysis.dataflow import producers
from passes.analysis.likely_shapes import Shape, likely_shapes
from passes.ir import ATTENTION, BACKWARD, FORWARD, Op, Program, Trait
from passes.ops.registry import forward_rule_of, rule_of
from passes.settings import AmpConfigs, Settings

ABSORBED = "absorbed"


@dataclass(frozen=True)
class Kernels:
    graph: Program
    shapes: Mapping[str, Shape]  # for one micro-batch
    sizes: Mapping[str, int]  # in bytes
    storage: Mapping[str, str]  # for a value with no memory of its own, the one whose it uses
    read: Sequence[tuple[str, ...]]  # by op: the operands of which it needs more than the shape
    amp: AmpConfigs

    def dtype_of(self, op: Op) -> str:
        """What a product computes in."""
        is_narrow = self.amp.use_pure_fp16 and Trait.AMP in op.traits
        return self.amp.dtype if is_narrow else self.graph.types[op.inputs[0]].dtype

    def widened(self, op: Op) -> list[str]:
        """At level O2: the 16-bit values that the op's float32 kernel needs a cast for."""
        if not self.amp.use_pure_fp16 or Trait.AMP in op.traits or op.type == "cast":
            return []
        names = (name for name in (*op.inputs, *op.outputs) if name)
        return [name for name in names if self.graph.types[name].dtype == self.amp.dtype]

    def is_free(self, op: Op) -> bool:
        """Whether no kernel runs for it."""
        shared = [name in self.storage for name in op.outputs if name]
        return op.type == ABSORBED or (bool(shared) and all(shared))


def kernels_of(graph: Program, settings: Settings, rows: int) -> Kernels:
    shapes, storage = likely_shapes(graph, rows), {}
    if settings.rates.is_accelerator:
        graph = _with_fused_attention(graph)
        storage = _shared_storage(graph)
    sizes = {name: math.prod(shapes[name]) * t.item_bytes for name, t in graph.types.items()}
    return Kernels(graph, shapes, {**sizes, "": 0}, storage, data_read(graph), settings.amp_configs)


def data_read(graph: Program) -> list[tuple[str, ...]]:
    operands = {op.key: op.inputs for op in graph.ops if op.role == FORWARD}
    read = []
    for op in graph.ops:
        unread: Sequence[str] = ()
        if op.forward in operands and forward_rule_of(op.type).gradient_needs_only_shapes:
            floats = (name for name in operands[op.forward] if graph.types[name].is_float)
            unread = [name for name in floats if op.inputs.count(name) == 1]
        read.append(tuple(name for name in op.inputs if name not in unread))
    return read


def _with_fused_attention(graph: Program) -> Program:
    ops = list(graph.ops)
    uses = Counter(name for op in ops for name in op.inputs)
    gradient_ops: dict[int | None, list[int]] = {}
    for index, op in enumerate(ops):
        if op.role == BACKWARD and op.forward is not None:
            gradient_ops.setdefault(op.forward, []).append(index)
    for forward in _attention_calls(graph.ops):
        parts = [ops[index] for index in forward]
        inside = Counter(name for op in parts for name in op.inputs)
        backward = sorted(index for op in parts for index in gradient_ops.get(op.key, ()))
        gradients = [ops[index] for index in backward]
        inside.update(name for op in gradients for name in op.inputs)
        if any(uses[name] > inside[name] for op in parts[:-1] for name in op.outputs if name):
            continue  # the caller asked for the attention's weights
        fused = _fused(parts)
        for index in (*forward, *backward):
            ops[index] = replace(ops[index], type=ABSORBED, inputs=(), outputs=())
        ops[forward[-1]] = fused
        if gradients:
            ops[backward[0]] = replace(
                gradients[0],
                type="flash_attn_grad",
                inputs=(*fused.inputs, *fused.outputs, gradients[0].inputs[-1]),
                outputs=tuple(n for op in gradients for n in op.outputs if n and not inside[n]),
                forward=fused.key,
                traits=fused.traits,
            )
    return graph.with_ops(ops)


def _attention_calls(ops: Sequence[Op]) -> Iterator[list[int]]:
    """The indices of each call's ops. A call ends with a transpose, after its second product."""
    call: list[int] = []
    for index, op in enumerate(ops):
        if op.part_of == ATTENTION:
            call.append(index)
            if op.type == "transpose" and sum(ops[each].type == "matmul" for each in call) == 2:
                yield call
                call = []


def _fused(parts: Sequence[Op]) -> Op:
    made_by = producers(parts)

    def argument(name: str) -> str:
        return argument(made_by[name].inputs[0]) if name in made_by else name

    scores, weighted = (op for op in parts if op.type == "matmul")
    operands = tuple(map(argument, (*scores.inputs, weighted.inputs[1])))
    masks = {name: None for op in parts for name in op.inputs if name not in (*made_by, *operands)}
    attrs = {
        "causal": any(op.type in ("triu", "fused_softmax_mask_upper_triangle") for op in parts)
    }
    inputs = *operands, *masks
    return replace(parts[-1], type="flash_attn", inputs=inputs, attrs=attrs, traits=scores.traits)


def _shared_storage(graph: Program) -> dict[str, str]:
    types, made_by, storage = graph.types, producers(graph.ops), dict[str, str]()
    biased: set[int | None] = set()
    for op in graph.ops:
        source = None
        if op.type == "cast" or rule_of(op.type).view:
            source = op.inputs[0]
        elif op.role == FORWARD and _adds_bias_of_product(op, graph, made_by):
            source = op.inputs[0]
            biased.add(op.key)
        elif forward_rule_of(op.type).view or (op.type == "add_grad" and op.forward in biased):
            source = op.inputs[-1]
        if source and op.outputs[0] and types[source].dtype == types[op.outputs[0]].dtype:
            storage[op.outputs[0]] = storage.get(source, source)
    return storage


def _adds_bias_of_product(op: Op, graph: Program, made_by: Mapping[str, Op]) -> bool:
    """A CUDA build makes one op of a linear layer."""
    if op.type != "add" or op.inputs[1] not in graph.state:
        return False
    product = made_by.get(op.inputs[0])
    if product and product.type == "cast":
        product = made_by.get(product.inputs[0])
    is_vector = len(graph.types[op.inputs[1]].shape) == 1
    return bool(product and product.type == "matmul" and product.source == op.source and is_vector)
