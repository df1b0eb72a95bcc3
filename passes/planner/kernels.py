"""The kernels that a device would run for a program, and the memory that they work on.

A graph that is built on a CPU differs from an accelerator's, where attention is one kernel, a
product adds its own bias and a reshape copies nothing. The result is for pricing only.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from passes.analysis.dataflow import data_read, producers
from passes.analysis.likely_shapes import Shape, likely_shapes
from passes.ir import BACKWARD, FORWARD, Op, Program, Trait, Type
from passes.ops.registry import forward_rule_of, rule_of
from passes.rewrites.graph.heads import Head, heads_in
from passes.settings import AmpConfigs, Settings


@dataclass(frozen=True)
class Kernels:
    graph: Program
    shapes: Mapping[str, Shape]  # for one micro-batch
    sizes: Mapping[str, int]  # in bytes
    storage: Mapping[str, str]  # for a value with no memory of its own, the one whose it uses
    read: Sequence[tuple[str, ...]]  # as `data_read` has it
    amp: AmpConfigs
    heads: Sequence[Head] = ()  # these run in chunks

    def dtype_of(self, op: Op) -> str:
        """What a product computes in."""
        return self.amp.dtype if Trait.AMP in op.traits else self.graph.types[op.inputs[0]].dtype

    def casts(self, op: Op) -> list[tuple[int, int]]:
        """For each value that is cast for the op: its bytes as it is stored, and in the kernel.

        Weights are cast once a step. A backward op reads what the forward pass has rounded.
        """
        found = []
        for name, dtype in zip((*op.inputs, *op.outputs), op.casts):
            is_kept = op.role == BACKWARD and name not in self.graph.primals
            if dtype and name not in self.graph.state and not (is_kept and dtype == self.amp.dtype):
                size, stored = self.sizes[name], self.graph.types[name].item_bytes
                found.append((size, size * Type(dtype).item_bytes // stored))
        return found

    def is_free(self, op: Op) -> bool:
        """Whether no kernel runs for it."""
        shared = [name in self.storage for name in op.outputs if name]
        return bool(shared) and all(shared)


def kernels_of(graph: Program, settings: Settings, rows: int) -> Kernels:
    shapes, storage, dropped = likely_shapes(graph, rows), {}, {""}
    if settings.rates.is_accelerator:
        graph = graph.with_ops([_as_flash(op, dropped) for op in graph.ops])
        storage = _shared_storage(graph)
    sizes = {name: math.prod(shapes[name]) * t.item_bytes for name, t in graph.types.items()}
    sizes.update(dict.fromkeys(dropped, 0))
    heads = list(heads_in(graph, rows))
    read = data_read(graph, on_cpu=not settings.rates.is_accelerator)
    return Kernels(graph, shapes, sizes, storage, read, settings.amp_configs, heads)


def _as_flash(op: Op, dropped: set[str]) -> Op:
    """It keeps no scores for its gradient."""
    if Trait.STAND_IN not in op.traits and "flash" not in op.attrs:
        return op
    if op.role == FORWARD:
        dropped.update(op.outputs[1:])
        return replace(op, type="flash_attn")
    return replace(op, type="flash_attn_grad")


def _shared_storage(graph: Program) -> dict[str, str]:
    types, made_by, storage = graph.types, producers(graph.ops), dict[str, str]()
    biased: set[int | None] = set()
    for op in graph.ops:
        source = None
        if rule_of(op.type).view:
            source = op.inputs[0]
        elif op.role == FORWARD and _adds_bias_of_product(op, graph, made_by):
            source = op.inputs[0]
            biased.add(op.key)
        elif forward_rule_of(op.type).view or op.forward in biased:
            source = op.inputs[-1]
        if source and op.outputs[0] and types[source].dtype == types[op.outputs[0]].dtype:
            storage[op.outputs[0]] = storage.get(source, source)
    return storage


def _adds_bias_of_product(op: Op, graph: Program, made_by: Mapping[str, Op]) -> bool:
    """A CUDA build makes one op of a linear layer."""
    if rule_of(op.type).arithmetic != "+" or op.inputs[1] not in graph.state:
        return False
    product = made_by.get(op.inputs[0])
    is_vector = len(graph.types[op.inputs[1]].shape) == 1
    is_layer = product and rule_of(product.type).product and product.source == op.source
    return bool(is_layer and is_vector)
