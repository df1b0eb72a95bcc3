"""Keeps the optimizer's state on the host, and lends the device one bucket of it at a time."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from passes.ir import Op, Program, Type
from passes.sections import Section
from passes.settings import Settings
from transpiler.bindings import device_memory, tensors
from transpiler.bindings.gloo import HOST
from transpiler.bindings.tensors import Tensor
from transpiler.runtime.host_ops import Host
from transpiler.runtime.units import Unit, units_of

Run = Callable[[list[Tensor]], Sequence[Tensor] | None]


class Offload(NamedTuple):
    names: frozenset[str] = frozenset()
    bucket_bytes: int = 0

    @staticmethod
    def of(program: Program, settings: Settings) -> "Offload":
        """Scalars stay on the device, and so does what any task reads."""
        if not (settings.offloads and settings.on_accelerator):
            return Offload()
        in_use = {n for op in program.ops if op.section != Section.UPDATE for n in op.inputs}
        own = (name for name, state in program.state.items() if state.kind == "optimizer")
        large = frozenset(name for name in own if program.types[name].size > 1)
        return Offload(large - in_use, settings.bucket_bytes)

    def in_buckets(self, units: Iterable[Unit], types: Mapping[str, Type]) -> Iterator[Unit]:
        for unit in units:
            if self.names.isdisjoint((*unit.reads, *unit.defines)):
                yield unit
                continue
            ops: list[Op] = []
            size = 0
            for op in unit.ops:
                ops.append(op)
                touched = self.names.intersection((*op.inputs, *op.outputs))
                size += sum(types[name].size * types[name].item_bytes for name in touched)
                if touched and size >= self.bucket_bytes:
                    yield from units_of(ops)
                    ops, size = [], 0
            yield from units_of(ops)

    def lending(self, run: Run, unit: Unit, inputs: Sequence[str], host: Host) -> Run:
        """Runs the unit on copies, and brings back those that it has changed."""
        places = [place for place, name in enumerate(inputs) if name in self.names]
        written = {name for op in unit.ops for name in op.outputs}

        def with_copies(given: list[Tensor]) -> Sequence[Tensor] | None:
            held = {place: given[place] for place in places}
            copies = {n: device_memory.on_place(x, host.device.place) for n, x in held.items()}
            for place, copy in copies.items():
                given[place] = device_memory.alias(copy)
            results = run(given)
            host.drain()
            for place, tensor in held.items():
                if tensor._numel() and not device_memory.is_on_host(tensor):  # the script made it
                    tensor._share_data_nocheck_with(on_host(copies[place]))
                elif inputs[place] in written:
                    device_memory.copy_into(tensor, copies[place])
            return results

        return with_copies if places else run


def on_host(tensor: Tensor) -> Tensor:
    return tensors.from_array(tensors.to_array(tensor), HOST)
